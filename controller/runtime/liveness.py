"""An orphaning delete frees an owner's children before the cache hears that the owner is going."""

from api.errors import Conflict
from api.resource import Resource
from controller.runtime.context import Context


async def require_alive(owner: Resource, ctx: Context) -> None:
    """Ask the server, before doing anything to a child that `owner` seems to have lost."""
    live = await ctx.fetch(type(owner), owner.key)
    if live is None or live.uid != owner.uid or live.deleting:
        raise Conflict(f"{owner.info.kind} {owner.key} is being deleted", 409)
