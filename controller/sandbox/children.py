"""What holds for every child of a Sandbox: whose it is, and how a failure is reported."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from api import AlreadyExists, ApiError, Invalid, NamespaceTerminating, Resource, Sandbox
from api.model import Json
from api.resource import R
from api.sandboxes import names
from controller import STALE_CACHE, Context, controller_reference

_NOUNS = {"Pod": "pod", "Service": "service", "PersistentVolumeClaim": "PVC"}


class Problem(Exception):
    """A child cannot be made as it should be. The text goes into the Ready condition."""

    def __init__(self, message: str, event: str, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.event = event
        self.permanent = permanent


@contextlib.contextmanager
def reported_as(event: str) -> Iterator[None]:
    """Turn the API server's refusals into Problems. Lost races are not worth reporting."""
    try:
        yield
    except (*STALE_CACHE, NamespaceTerminating):
        raise
    except ApiError as error:
        raise Problem(error.message, event, permanent=isinstance(error, Invalid)) from error


def hash_label(sandbox: Sandbox) -> dict[str, str]:
    return {names.NAME_HASH: names.name_hash(sandbox.name)}


def pod_selector(sandbox: Sandbox) -> dict[str, str]:
    """With the UID, because two names can have the same hash."""
    return hash_label(sandbox) | {names.SANDBOX_UID: sandbox.uid}


def require_ours_or_adoptable(child: Resource, sandbox: Sandbox) -> None:
    noun, owner = _NOUNS[child.info.kind], child.controller_ref
    if owner and owner.uid != sandbox.uid:
        raise Problem(
            f'{noun} "{child.name}" is owned by {owner.kind}/{owner.name} (UID: {owner.uid}),'
            f' not by sandbox "{sandbox.name}"',
            "NameTaken",
        )
    offered = child.labels.get(names.ADOPTABLE) == "true"
    if not (owner or offered or hash_label(sandbox).items() <= child.labels.items()):
        raise Problem(
            f'cannot adopt unowned {noun} "{child.name}": missing required pool authorization'
            f' label ("{names.ADOPTABLE}") or sandbox tracking label ("{names.NAME_HASH}")',
            "NameTaken",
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
