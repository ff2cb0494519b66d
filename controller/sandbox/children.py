"""What holds for every child of a Sandbox: whose it is, and how a failure is reported."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from api import AlreadyExists, ApiError, Invalid, Resource, Sandbox
from api.model import Json
from api.resource import R
from api.sandboxes import names
from controller import Context, RetryError, controller_reference, reported_as

_NOUNS = {"Pod": "pod", "Service": "service", "PersistentVolumeClaim": "PVC"}


def child_errors(reason: str) -> AbstractContextManager[None]:
    """Around a write to a child. Clients expect to see any error of the API server's."""
    return reported_as(reason, retry=(ApiError,), terminal=(Invalid,))


def hash_label(sandbox: Sandbox) -> dict[str, str]:
    return {names.NAME_HASH: names.name_hash(sandbox.name)}


def pod_selector(sandbox: Sandbox) -> dict[str, str]:
    """With the UID, because two names can have the same hash."""
    return hash_label(sandbox) | {names.SANDBOX_UID: sandbox.uid}


def require_ours_or_adoptable(child: Resource, sandbox: Sandbox) -> None:
    noun, owner = _NOUNS[child.info.kind], child.controller_ref
    if owner and owner.uid != sandbox.uid:
        raise RetryError(
            "NameTaken",
            f'{noun} "{child.name}" is owned by {owner.kind}/{owner.name} (UID: {owner.uid}),'
            f' not by sandbox "{sandbox.name}"',
        )
    offered = child.labels.get(names.ADOPTABLE) == "true"
    if not (owner or offered or hash_label(sandbox).items() <= child.labels.items()):
        raise RetryError(
            "NameTaken",
            f'cannot adopt unowned {noun} "{child.name}": missing required pool authorization'
            f' label ("{names.ADOPTABLE}") or sandbox tracking label ("{names.NAME_HASH}")',
        )


def adoption(child: Resource, sandbox: Sandbox) -> Json:
    """The metadata patch that makes `sandbox` the child's controller; empty if it is."""
    if child.controlled_by(sandbox):
        return {}
    return {"ownerReferences": [*other_owners(child, sandbox), controller_reference(sandbox)]}


async def patch_child(child: R, patch: Json, sandbox: Sandbox, ctx: Context) -> R:
    """Taking back what an orphaning delete freed would get it collected."""
    if child.controller_ref is None and patch.get("metadata", {}).get("ownerReferences"):
        await ctx.require_alive(sandbox)
    return await ctx.patch(child, patch)


def other_owners(child: Resource, sandbox: Sandbox) -> list[object]:
    return [owner for owner in child.metadata.owner_references if owner.uid != sandbox.uid]


async def create_or_find(child: R, ctx: Context, extra: Mapping[str, Any] | None = None) -> R:
    """What holds the name may be outside the cache's label filter, so it is read live."""
    try:  # strictly: a pod must not start without a setting that this cluster is too old for
        return await ctx.create(child, extra, strict=True)
    except AlreadyExists:
        if (holder := await ctx.fetch(type(child), child.key)) is None:
            raise
        return holder
