"""An operator whose children are in other namespaces, for a campaign's process to import."""

from api import Namespace, Secret
from controller import Controller, Operator, Watch, child_of
from tests.support.gadgets import Gadget


async def mirror(obj, ctx):
    for namespace in ctx.cache.list(Namespace):
        if namespace.labels.get("mirror") == obj.namespace:
            await ctx.ensure(Secret(metadata=child_of(obj, namespace=namespace.name)))


MIRRORS = Operator(
    "mirrors",
    crds=[Gadget],
    controllers=[Controller(Gadget, mirror, owns_elsewhere=[Secret], watches=[Watch(Namespace)])],
)
