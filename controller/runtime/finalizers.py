"""The finalizer protocol, in one place."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic

from api.resource import R
from controller.runtime.context import Context


@dataclass(frozen=True)
class Finalizer(Generic[R]):
    """Holds an object's deletion until `cleanup` has returned. `cleanup` may run many times."""

    name: str
    cleanup: Callable[[R, Context], Awaitable[None]]


async def add_finalizer(obj: R, name: str, ctx: Context) -> R:
    """Call before the side effects that it guards."""
    if name in obj.metadata.finalizers or obj.deleting:
        return obj
    return await ctx.patch(obj, {"metadata": {"finalizers": [*obj.metadata.finalizers, name]}})


async def remove_finalizer(obj: R, name: str, ctx: Context) -> None:
    # The patch replaces the whole list. Its version check keeps other people's entries right.
    obj = ctx.latest(obj)
    if name in obj.metadata.finalizers:
        rest = [finalizer for finalizer in obj.metadata.finalizers if finalizer != name]
        await ctx.patch(obj, {"metadata": {"finalizers": rest}})


async def finalize(obj: R, finalizer: Finalizer[R], ctx: Context) -> None:
    if finalizer.name in obj.metadata.finalizers:
        await finalizer.cleanup(obj, ctx)
        await remove_finalizer(obj, finalizer.name, ctx)
