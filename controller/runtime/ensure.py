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
_ADOPT = "adopt"  # as that value, it hands over an object that has no owner


@dataclass
class _Verified:
    """A digest of a request together with a content of the child that is known to satisfy it."""

    digest: str = ""


async def ensure(desired: R, cache: Cache, writer: Writer) -> R:
    check_child(desired, cache)
    if (informer := cache.tracked(type(desired))) and not informer.scope.includes(desired):
        cached = ", ".join(filter(None, [informer.scope.namespace, str(informer.scope.selector)]))
        raise ValueError(f"{desired.info.kind} {desired.key} would be outside the cache ({cached})")
    mark = _ENSURED_BY + "-".join(re.findall("[A-Za-z0-9]+", writer.field_manager[-63:]))
    manifest = _manifest(desired, mark)
    if (current := cache.get(type(desired), desired.key)) is None:
        try:
            return await _apply(desired, manifest, None, cache, writer)
        except Conflict:  # the cache lags, or holds only objects with some label
            if (current := await writer.fetch(type(desired), desired.key)) is None:
                raise
    offered = current.annotations.get(mark) == _ADOPT and owner_uid(current) is None
    if not offered:
        require_same_owner(current, desired)
    if offered or mark not in current.annotations:
        current = await _take_over(current, mark, writer)
    elif await _is_satisfied(manifest, mark, current, cache, writer):
        return current
    return await _apply(desired, manifest, current, cache, writer)


async def _apply(desired: R, manifest: Json, current: R | None, cache: Cache, writer: Writer) -> R:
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


async def _take_over(current: R, mark: str, writer: Writer) -> R:
    """For a child that was made with `create`, or whose mark someone has removed."""
    stored, manager = await writer.read_whole(current), writer.field_manager
    if stored["metadata"]["resourceVersion"] != current.metadata.resource_version:
        raise Conflict(f"{current.info.kind} {current.key} has changed", 409)
    ours = [e for e in entries_of(stored) if e["manager"] == manager and "subresource" not in e]
    if not (owner_uid(current) or mark in current.annotations or _looks_ours(ours, stored)):
        raise RetryError(
            "NameTaken",
            f"{current.info.kind} {current.key} already exists, and may be someone else's."
            f" To hand it over, annotate it with {mark}={_ADOPT}",
        )
    if any(entry["operation"] == "Apply" for entry in ours):
        return current
    if entries := as_if_applied(stored, manager, to_json(current)):
        return await writer.patch(current, {"metadata": {"managedFields": entries}})
    return current


def _looks_ours(ours: list[Json], stored: Json) -> bool:
    """The server does not record who made an object, but it does who has set each field."""
    others = [e for e in entries_of(stored) if e not in ours and "subresource" not in e]
    if ours:
        return not any(entry["fieldsV1"].keys() - {"f:metadata"} for entry in others)
    return not others and stored.keys() <= {"apiVersion", "kind", "metadata"}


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
