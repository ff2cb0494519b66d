"""Garbage collection for remote children, which Kubernetes does not know to be owned."""

from collections.abc import Iterable
from typing import Any

from api.rbac import Permission
from api.resource import Key, Resource
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, RequeueAfter, Watch
from controller.runtime.ownership import remote_owner

_RECHECK_SECONDS = 60


def collector_for(owner: Controller[Any], kind: type[Resource]) -> Controller[Any]:
    """A controller that deletes each child of this kind whose owner has gone.

    Unlike a finalizer on the owner, it also finds a child whose create landed after that.
    """

    async def collect(child: Resource, ctx: Context) -> RequeueAfter | None:
        named = remote_owner(child)
        if named is None or named.resource != owner.kind.info.qualified_name:
            return None
        if (cached := ctx.cache.get(owner.kind, named.key)) and cached.uid == named.uid:
            return None
        if (live := await ctx.fetch(owner.kind, named.key)) and live.uid == named.uid:
            return RequeueAfter(_RECHECK_SECONDS)  # a cache with a selector will not see it go
        await ctx.delete_if_unchanged(child)
        return None

    def children(gone: Resource, cache: Cache) -> Iterable[Key]:
        return (child.key for child in cache.owned_by(gone, kind))

    return Controller(
        kind,
        collect,
        name=f"{owner.label}-{kind.info.plural}-collector",
        watches=[Watch(owner.kind, children, when=lambda change: change.new is None)],
        permissions=[Permission(kind, "delete")],
        writes_status=False,
        sharded=owner.sharded,
    )
