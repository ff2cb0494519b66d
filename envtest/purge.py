"""Remove a test's objects at once, where a controller that sees every namespace would meet them."""

import contextlib
from collections.abc import Iterable

from api import Client, Conflict, Namespace, NotFound, NotServed, Resource
from api.client.client import object_path


async def purge(objects: Iterable[Resource], client: Client, *, real: bool) -> None:
    """No finalizer runs, and unless pods are `real`, a namespace goes before what is in it."""
    for obj in objects:
        with contextlib.suppress(Conflict, NotFound, NotServed):
            if not (remaining := await client.delete(obj, grace_seconds=0)):
                continue
            if remaining.metadata.finalizers:
                await client.patch(type(obj), obj.key, {"metadata": {"finalizers": None}})
            if obj.info.qualified_name == Namespace.info.qualified_name and not real:
                bare = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": obj.name}}
                await client.request("PUT", f"{object_path(obj.info, obj.key)}/finalize", bare)
