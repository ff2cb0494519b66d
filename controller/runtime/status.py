"""Work out the status to write, so that no write undoes another. No I/O."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, TypeVar

from api.conditions import Condition, Status
from api.mergepatch import diff
from api.model import (
    Json,
    Model,
    classes_in,
    fields_of,
    provenance,
    set_provenance,
    to_json,
    to_wire,
)
from api.resource import Resource

S = TypeVar("S", bound=Model)


def status_of(obj: Resource) -> Any:
    return getattr(obj, "status")  # noqa: B009 - Resource itself has none


def require_status_class(obj: Resource, status: Model) -> None:
    """Another class would erase the fields that it lacks."""
    if type(status) is type(getattr(obj, "status", None)):
        return
    name = type(obj).__name__
    declared = next((f.type for f in fields_of(type(obj)) if f.name == "status"), None)
    if declared is None:
        raise TypeError(f"{name} has no status")
    classes = tuple(classes_in(declared))
    if classes and not isinstance(status, classes):
        raise TypeError(f"{name}.status is a {classes[0].__name__}, not a {type(status).__name__}")


def intended(given: S, read: object, latest: object, set_singly: Collection[str]) -> S:
    """What the author means by `given`, who last saw `read`, when this reconcile has left `latest`.

    A status made from nothing sets every field but the conditions. One made by `replace` sets only
    what was replaced. Neither undoes a `set_condition`, whose types are `set_singly`.
    """
    if not (isinstance(latest, Model) and isinstance(given, type(latest))):
        return given
    origin, kept = provenance(given), _untouched(given, read, latest)
    if isinstance(given, Status) and isinstance(latest, Status):
        if "conditions" not in origin.written and not given.conditions:
            kept["conditions"] = latest.conditions
        elif latest is not read:
            seen = read.conditions if isinstance(read, Status) else ()
            kept["conditions"] = _conditions(given.conditions, seen, latest.conditions, set_singly)
    return _with(given, kept)


def _untouched(given: Model, read: object, latest: object) -> dict[str, Any]:
    """The fields that `replace` only carried over from `read`, at any depth, as they are now."""
    origin, kept = provenance(given), {}
    if origin.whole or latest is read or type(latest) is not type(given):
        return {}
    for name in given.__struct_fields__:
        ours, seen, now = (getattr(each, name, None) for each in (given, read, latest))
        if name not in origin.written and ours == seen:
            kept[name] = now
        elif isinstance(ours, Model):
            kept[name] = _with(ours, _untouched(ours, seen, now))
    return kept


def _conditions(
    given: Iterable[Condition],
    read: Iterable[Condition],
    latest: Iterable[Condition],
    set_singly: Collection[str],
) -> tuple[Condition, ...]:
    seen, now = _by_type(read), _by_type(latest)
    # By identity: one that was made anew is meant, even if it equals what was read.
    merged = {c.type: now.get(c.type) if c is seen.get(c.type) else c for c in given}
    unmentioned = (c for c in latest if c.type not in merged)
    merged |= {c.type: c for c in unmentioned if c.type in set_singly or c.type not in seen}
    return tuple(filter(None, merged.values()))


def stamped(status: S, latest: object, generation: int, now: datetime) -> S:
    """Give conditions that were built by hand their time and generation."""
    if not isinstance(status, Status):
        return status
    if not (bare := [c for c in status.conditions if c.last_transition_time is None]):
        return status
    earlier = latest if isinstance(latest, Status) else Status()
    done = _by_type(earlier.with_conditions(bare, generation, now).conditions)
    whole = tuple(c if c.last_transition_time else done[c.type] for c in status.conditions)
    return _with(status, {"conditions": whole})


def rebased(wanted: S, old: object, new: object) -> S | None:
    """Our change to `old`, on top of another's that gave `new`. None if both changed one field."""
    if old == new:
        return wanted
    if not (isinstance(old, Model) and isinstance(new, Model) and isinstance(wanted, type(old))):
        return None
    ours, before, theirs = _parts(wanted), _parts(old), _parts(new)
    for part in before | theirs:
        if theirs.get(part) != before.get(part):
            if ours.get(part) not in (before.get(part), theirs.get(part)):
                return None
            ours[part] = theirs.get(part)
    merged = {name: ours[name] for name in old.__struct_fields__ if name in ours}
    if isinstance(wanted, Status):
        merged["conditions"] = tuple(c for part, c in ours.items() if part not in merged and c)
    return _with(wanted, merged)


def _parts(status: Model) -> dict[str, Any]:
    """Its fields, where each condition counts as one."""
    parts = {name: getattr(status, name) for name in status.__struct_fields__}
    if isinstance(status, Status):
        parts |= {f"condition {each.type}": each for each in parts.pop("conditions")}
    return parts


def status_patch(current: object, wanted: Model, read: object) -> Json:
    """Empty if the two agree. `read` is the status that this reconcile began with."""
    # Where the server had no status, even a written default is news. Later a zero hides its lack.
    never_stored = isinstance(read, Model) and provenance(read).whole
    if wanted == current and not (never_stored and provenance(wanted).written):
        return {}
    changed = diff(to_json(current) or {}, to_wire(wanted))
    return {"status": changed} if changed else {}


def _by_type(conditions: Iterable[Condition]) -> dict[str, Condition]:
    return {condition.type: condition for condition in conditions}


def _with(status: S, values: dict[str, Any]) -> S:
    """As `replace`, but the values do not count as written by the author."""
    if not (changes := {k: v for k, v in values.items() if v != getattr(status, k)}):
        return status
    copy = status.replace(**changes)
    set_provenance(copy, provenance(status))
    return copy
