"""Keep a child as its author describes it, by server-side apply, and write only when needed.

The server remembers which fields this controller asked for. So it can remove those that are no
longer asked for, and leave alone those that others have set.
"""

import hashlib
import re
from dataclasses import dataclass

import msgspec

from api.core import Secret
from api.errors import Conflict
from api.managed_fields import as_if_applied, entries_of, still_applied
from api.model import Json, to_json
from api.resource import R, Resource
from controller.runtime.cache import Cache
from controller.runtime.errors import RetryError
from controller.runtime.ownership import check_child, owner_uid, require_same_owner
from controller.runtime.writer import Writer

# Followed by the controller's name. Its value is a digest of what that controller last asked for.
_ENSURED_BY = "ensured.sandbox.k8s.io/"


@dataclass
class _Verified:
    """A digest of a request together with a content of the child that is known to satisfy it."""

    digest: str = ""


async def ensure(desired: R, cache: Cache, writer: Writer) -> R:
    check_child(desired, cache)
    mark = _ENSURED_BY + "-".join(re.findall("[A-Za-z0-9]+", writer.field_manager[-63:]))
    manifest = _manifest(desired, mark)
    if (current := cache.get(type(desired), desired.key)) is not None:
        require_same_owner(current, desired)
        if mark not in current.annotations:
            current = await _take_over(current, writer)
        elif await _is_satisfied(manifest, mark, current, cache, writer):
            return current
    applied = await writer.apply(desired, manifest, current)
    cache.state.of(applied, _Verified).digest = _digest([manifest, _content(applied)])
    return applied


def _manifest(desired: Resource, mark: str) -> Json:
    manifest = desired.manifest()
    manifest.pop("status", None)
    kept = ("name", "namespace", "labels", "annotations", "ownerReferences", "finalizers")
    manifest["metadata"] = metadata = {k: v for k, v in manifest["metadata"].items() if k in kept}
    if not desired.info.namespaced:
        metadata.pop("namespace", None)
    metadata.setdefault("annotations", {}).pop(mark, None)
    # Annotations are shown where a Secret's values are not, and a digest would let one guess them.
    hidden = {"data": sorted(manifest.get("data", ()))} if _is_secret(desired) else {}
    metadata["annotations"][mark] = _digest(manifest | hidden)
    return manifest


async def _is_satisfied(
    manifest: Json, mark: str, current: Resource, cache: Cache, writer: Writer
) -> bool:
    if current.annotations[mark] != manifest["metadata"]["annotations"][mark]:
        return False
    content = _content(current)
    verified, digest = cache.state.of(current, _Verified), _digest([manifest, content])
    if verified.digest == digest or _is_plainly(manifest, content):
        return True
    if _is_secret(current) and not _includes(content, manifest, "data"):
        return False
    # The difference may be the server's defaults, or others' fields. Only the server knows.
    stored = await writer.read_whole(current)
    same_request = stored["metadata"].get("annotations", {}).get(mark) == current.annotations[mark]
    if same_request and still_applied(manifest, stored, writer.field_manager):
        verified.digest = digest
    return verified.digest == digest


def _is_plainly(manifest: Json, content: Json) -> bool:
    wanted, found = manifest["metadata"], content["metadata"]
    body = manifest.keys() - {"apiVersion", "kind", "metadata"}
    lists = wanted.keys() & {"ownerReferences", "finalizers"}
    return (
        all(content.get(key) == manifest[key] for key in body)
        and all(found.get(key) == wanted[key] for key in lists)
        and all(_includes(found, wanted, key) for key in ("labels", "annotations"))
    )


def _includes(whole: Json, part: Json, key: str) -> bool:
    return bool(part.get(key, {}).items() <= whole.get(key, {}).items())


async def _take_over(current: R, writer: Writer) -> R:
    """For a child that was made with `create`, or whose mark someone has removed."""
    stored, manager = await writer.read_whole(current), writer.field_manager
    if stored["metadata"]["resourceVersion"] != current.metadata.resource_version:
        raise Conflict(f"{current.info.kind} {current.key} has changed", 409)
    ours = [e for e in entries_of(stored) if e["manager"] == manager and "subresource" not in e]
    # With no owner, only the server's record can show that it is ours.
    if owner_uid(current) is None and not (ours and _made_it(ours, stored)):
        what = f"{current.info.kind} {current.key}"
        raise RetryError("NameTaken", f"{what} already exists, and this controller did not make it")
    if any(entry["operation"] == "Apply" for entry in ours):
        return current
    if entries := as_if_applied(stored, manager, to_json(current)):
        return await writer.patch(current, {"metadata": {"managedFields": entries}})
    return current


def _made_it(ours: list[Json], stored: Json) -> bool:
    """Not if this controller only put a label or a finalizer on it."""
    return ours == entries_of(stored) or any(e["fieldsV1"].keys() - {"f:metadata"} for e in ours)


def _content(obj: Resource) -> Json:
    """All that an apply could change. A busy status must not have it checked again and again."""
    content: Json = to_json(obj)
    content.pop("status", None)
    content["metadata"].pop("resourceVersion", None)
    return content


def _is_secret(obj: Resource) -> bool:
    return obj.info.qualified_name == Secret.info.qualified_name


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
