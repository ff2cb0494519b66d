"""Ask the server before a write that is based on one object, but conditional only on another."""

from api.errors import Conflict
from api.resource import Resource
from controller.runtime.context import Context


async def require_alive(owner: Resource, ctx: Context) -> None:
    """An orphaning delete frees children before the cache hears that their owner is going."""
    live = await ctx.fetch(type(owner), owner.key)
    if live is None or live.uid != owner.uid or live.deleting:
        raise Conflict(f"{owner.info.kind} {owner.key} is being deleted", 409)


async def require_current(obj: Resource, ctx: Context) -> None:
    """A cache has this process's writes, but may lack a person's or an earlier leader's."""
    live = await ctx.fetch(type(obj), obj.key)
    if live is None or live.metadata.resource_version != ctx.latest(obj).metadata.resource_version:
        raise Conflict(f"{obj.info.kind} {obj.key} has changed", 409)
