"""Notice a controller whose writes never settle, name the cause, and slow the loop down."""

import re
import time
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from prometheus_client import Counter
from structlog.typing import FilteringBoundLogger

from api.mergepatch import diff
from api.model import Json, to_json
from api.resource import Key, ObjectVersion, Resource, object_version
from controller.runtime.events import Recorder

_MOST_FOLLOWED = 4096
_WINDOW_SECONDS = 60
_REPEATS = 20
_ECHOES = 25
# Longer than it takes to notice again at the slower rate.
_SLOWED_SECONDS = 120
_REST_SECONDS = 1.0
_MOST_FIELDS_NAMED = 3
_TRANSITION_TIME = re.compile(rb'"lastTransitionTime":"[^"]*"')


class Writes:
    """What one reconcile has written."""

    def __init__(self) -> None:
        self.versions: set[ObjectVersion] = set()
        self.created = False
        self.need_no_reconcile = False
        self.patched: dict[str, list[Resource]] = {}
        """By UID: the object as it was found, and then as each patch left it."""


@dataclass(slots=True)
class _Streak:
    of: Hashable
    length: int = 0
    fields: str = ""


class _Report(NamedTuple):
    slowed: bool
    until: float


class Fights:
    """One controller's. There are three ways to fight:

    - A reconcile undoes its own write. Those writes then cause no further reconcile.
    - Each reconcile's write causes the next, as with a status that holds the present time.
    - The same write is needed again and again, because someone keeps undoing it.
    """

    def __init__(self, recorder: Recorder, log: FilteringBoundLogger, counter: Counter) -> None:
        self._recorder = recorder
        self._log = log
        self._counter = counter
        # Plain dicts, since every write of the claim path comes by here.
        self._streaks: dict[Hashable, _Streak] = {}
        self._reported: dict[Key, _Report] = {}
        self._window_ends = 0.0

    def rest_seconds(self, key: Key) -> float:
        report = self._report_on(key)
        return _REST_SECONDS if report and report.slowed else 0.0

    def review(
        self, obj: Resource, writes: Writes, changes: Set[ObjectVersion | None]
    ) -> set[ObjectVersion]:
        """After a reconcile: of the changes that would cause another, those to ignore."""
        undone = set()
        for versions in writes.patched.values():
            if _ends_where_it_began(versions):
                undone |= {*map(object_version, versions[1:])}
                fields = _changed_fields(*versions[:2])
                cause = f"each reconcile changes {fields}, and then changes it back"
                # Another controller may be woken by them, and wake this one in turn.
                often = self._extend((obj.key, versions[0].uid), None).length >= _ECHOES
                self._report(obj, cause, slow_down=often)
        if writes.created or not changes - undone or not changes <= writes.versions:
            self._streaks.pop(obj.key, None)
        elif self._extend(obj.key, frozenset(writes.patched)).length >= _ECHOES:
            first, *_, last = next(iter(writes.patched.values()))
            cause = f"each reconcile changes {_changed_fields(first, last)}, which causes the next"
            self._report(obj, cause, slow_down=True)
        return undone

    def count(self, key: Key, old: Resource, new: Resource, subresource: str, body: bytes) -> None:
        """For each patch that changed something."""
        streak = self._extend((key, old.uid, subresource), hash(_TRANSITION_TIME.sub(b"", body)))
        # To remove a mark again and again is how a controller acknowledges requests.
        if streak.length == _REPEATS and any(v is not None for v in _changes(old, new).values()):
            streak.fields = _changed_fields(old, new)

    def keeps_being_undone(self, key: Key, obj: Resource, subresource: str) -> str:
        """Which fields of `obj`, if that is yet to be reported."""
        streak = self._streaks.get((key, obj.uid, subresource))
        return streak.fields if streak and not self.rest_seconds(key) else ""

    def report_opponents(self, obj: Resource, fields: str, managers: Sequence[str]) -> None:
        who = " or ".join(managers) or "this controller, or someone who only removes it,"
        self._report(obj, f"{who} keeps undoing the write to {fields}", slow_down=True)

    def _report(self, obj: Resource, cause: str, *, slow_down: bool = False) -> None:
        if (earlier := self._report_on(obj.key)) and earlier.slowed >= slow_down:
            return
        self._reported[obj.key] = _Report(slow_down, time.monotonic() + _SLOWED_SECONDS)
        self._counter.inc()
        self._log.warning("writes do not settle", object=str(obj.key), cause=cause)
        self._recorder.record(obj, "Warning", "ControllerFight", "Reconciling", cause)

    def _report_on(self, key: Key) -> _Report | None:
        report = self._reported.get(key)
        return report if report and time.monotonic() < report.until else None

    def _extend(self, subject: Hashable, what: Hashable) -> _Streak:
        if (now := time.monotonic()) > self._window_ends or len(self._streaks) > _MOST_FOLLOWED:
            self._window_ends, self._streaks = now + _WINDOW_SECONDS, {}
            self._reported = {key: r for key, r in self._reported.items() if now < r.until}
        streak = self._streaks.get(subject)
        if streak is None or streak.of != what:
            streak = self._streaks[subject] = _Streak(what)
        streak.length += 1
        return streak


def _ends_where_it_began(versions: Sequence[Resource]) -> bool:
    # The labels settle it for a claim's Sandbox, with no encoding.
    if len(versions) < 3 or versions[0].labels != versions[-1].labels:
        return False
    first, *between, last = map(_essence, versions)
    return first == last and any(each != first for each in between)


def _essence(obj: Resource) -> bytes:
    bare = obj.replace(metadata=obj.metadata.replace(resource_version="", generation=0))
    content = to_json(bare)
    if isinstance(conditions := (content.get("status") or {}).get("conditions"), list):
        conditions.sort(key=lambda each: str(each.get("type")))
    return _TRANSITION_TIME.sub(b"", msgspec.json.encode(content, order="sorted"))


def _changed_fields(old: Resource, new: Resource) -> str:
    """Such as `status.checkedAt of Banner default/hi`. It gives no value, which may be secret."""
    paths = [*_changes(old, new)][:_MOST_FIELDS_NAMED]
    return f"{', '.join(paths) or 'a field'} of {new.info.kind} {new.key}"


def _changes(old: Resource, new: Resource) -> Json:
    """Each new value by its path. None is a removal."""
    changes = dict(_leaves(diff(to_json(old), to_json(new)), ""))
    for path in ("metadata.resourceVersion", "metadata.generation"):
        changes.pop(path, None)
    return changes


def _leaves(patch: Json, prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in patch.items():
        is_branch = isinstance(value, dict)
        yield from _leaves(value, f"{prefix}{key}.") if is_branch else [(prefix + key, value)]
