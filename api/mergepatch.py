"""JSON merge patches (RFC 7386): make them, and apply them."""

from collections.abc import Mapping
from typing import Any

from api.model import Json


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> Json:
    """The smallest patch that turns `old` into `new`; empty if they are equal."""
    patch: Json = dict.fromkeys(key for key in old if key not in new)
    for key, value in new.items():
        previous = old.get(key)
        if isinstance(value, Mapping) and isinstance(previous, Mapping):
            if nested := diff(previous, value):
                patch[key] = nested
        elif not _same(value, previous):
            patch[key] = value
    return patch


def _same(one: Any, other: Any) -> bool:
    """To Python, True is 1 and False is 0. To JSON they are not."""
    if one != other:
        return False
    if isinstance(one, Mapping):
        return all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple):
        return all(map(_same, one, other))
    return isinstance(one, bool) == isinstance(other, bool)


def merge(target: Mapping[str, Any], patch: Mapping[str, Any]) -> Json:
    merged = dict(target)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            previous = merged.get(key)
            merged[key] = merge(previous if isinstance(previous, Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def changes(current: Mapping[str, str], wanted: Mapping[str, str | None]) -> Json:
    """The entries of `wanted` that would change a label or annotation map. None removes."""
    return {key: value for key, value in wanted.items() if current.get(key) != value}


def pruned(patch: Mapping[str, Any]) -> Json:
    """Drop the branches of a patch that hold no change."""
    kept = {}
    for key, value in patch.items():
        if not isinstance(value, dict):  # quicker than asking for any Mapping
            kept[key] = value
        elif value and (branch := pruned(value)):
            kept[key] = branch
    return kept
