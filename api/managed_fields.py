"""Read `metadata.managedFields`, the server's record of which writer owns each field.

A writer's `fieldsV1` is a tree. `f:name` is a field, `k:{...}` the item of a list with those keys,
and `v:...` a value in a set. Whoever changes or removes a field takes it from its earlier owners.
"""

import json
from typing import Any

from api.model import Json


def entries_of(stored: Json) -> list[Json]:
    entries: list[Json] = stored["metadata"].get("managedFields") or []
    return entries


def still_applied(manifest: Json, stored: Json, manager: str) -> bool:
    """Whether nobody has touched any field since `manager` applied this manifest."""
    ours = (e for e in entries_of(stored) if (e["manager"], e["operation"]) == (manager, "Apply"))
    metadata = {k: v for k, v in manifest["metadata"].items() if k not in ("name", "namespace")}
    body = {k: v for k, v in manifest.items() if k not in ("apiVersion", "kind")}
    return any(_owned(body | {"metadata": metadata}, stored, entry["fieldsV1"]) for entry in ours)


def _owned(wanted: Any, stored: Any, fields: Json | None) -> bool:
    if wanted == stored or (wanted == [] and stored is None):
        return True
    if fields is None:
        return False
    has_parts = any(key != "." for key in fields)
    if isinstance(wanted, dict):
        held = stored if isinstance(stored, dict) else {}
        if not has_parts:  # it is owned as a whole, or has lost all of its fields
            return not wanted or bool(held)
        return all(_owned(v, held.get(k), fields.get(f"f:{k}")) for k, v in wanted.items())
    if isinstance(wanted, list) and has_parts:
        return all(_item_owned(item, stored or [], fields) for item in wanted)
    return True


def _item_owned(item: Any, stored: list[Any], fields: Json) -> bool:
    if not isinstance(item, dict):
        return item in stored
    for name, inner in fields.items():
        keys = json.loads(name[2:]) if name.startswith("k:") else None
        # The server may have supplied a key, such as a port's protocol.
        if keys and all(item.get(key, value) == value for key, value in keys.items()):
            found = next((each for each in stored if keys.items() <= each.items()), None)
            return _owned(item, found, inner)
    return False


def as_if_applied(stored: Json, manager: str, modelled: Json) -> list[Json] | None:
    """Its managedFields, with what `manager` created or patched counted as applied by it.

    Otherwise those fields would outlive every apply that drops them. Metadata, and fields that are
    not in `modelled`, may have come from other code of that manager: they stay, with no owner.
    None if `manager` has no such fields.
    """

    def is_earlier(entry: Json) -> bool:
        writer = (entry["manager"], entry["operation"], entry.get("subresource"))
        return writer == (manager, "Update", None) and entry["apiVersion"] == stored["apiVersion"]

    entries = entries_of(stored)
    if (earlier := next(filter(is_earlier, entries), None)) is None:
        return None
    body = {key: value for key, value in modelled.items() if key not in ("metadata", "status")}
    applied = earlier | {"operation": "Apply", "fieldsV1": _within(earlier["fieldsV1"], body)}
    return [applied if entry is earlier else entry for entry in entries]


def _within(fields: Json, value: Any) -> Json:
    if not isinstance(value, dict):
        return fields
    kept = {}
    for key, inner in value.items():
        if (owned := fields.get(f"f:{key}")) is not None:
            narrowed = _within(owned, inner)
            if narrowed or not owned:  # an empty tree would mean the whole of it
                kept[f"f:{key}"] = narrowed
    return kept


def last_writers(stored: Json, subresource: str, apart_from: str) -> list[str]:
    """The other managers that changed it most recently."""
    others = [
        entry
        for entry in entries_of(stored)
        if entry["manager"] != apart_from
        and (entry.get("subresource") == "status") == (subresource == "status")
    ]
    latest = max((entry.get("time", "") for entry in others), default="")
    return sorted({entry["manager"] for entry in others if entry.get("time", "") == latest})
