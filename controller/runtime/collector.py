"""Garbage collection for remote children, which Kubernetes does not know to be owned."""

from collections.abc import Iterable
from typing import Any

from api.rbac import Permission
from api.resource import Key, Resource
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, Watch
from controller.runtime.ownership import remote_owner


def collector_for(owner: Controller[Any], kind: type[Resource]) -> Controller[Any]:
    """A controller that deletes each child of this kind whose owner has gone.

    Unlike a finalizer on the owner, it also finds a child whose create landed after that.
    """

    async def collect(child: Resource, ctx: Context) -> None:
        named = remote_owner(child)
        if named is None or named.resource != owner.kind.info.qualified_name:
            return
        found = ctx.cache.get(owner.kind, named.key)
        if found is None or found.uid != named.uid:  # the cache may lag, or hold only some
            found = await ctx.fetch(owner.kind, named.key)
        if found is None or found.uid != named.uid:
            await ctx.delete_if_unchanged(child)

    def children(gone: Resource, cache: Cache) -> Iterable[Key]:
        return (child.key for child in cache.owned_by(gone, kind))

    return Controller(
        kind,
        collect,
        name=f"{owner.label}-{kind.info.plural}-collector",
        watches=[Watch(owner.kind, children, when=lambda change: change.new is None)],
        permissions=[Permission(kind, "delete")],
        writes_status=False,
    )
