"""Keep a child that confines a sandbox, of which nobody else may set any part.

`ctx.ensure` leaves alone the fields that others add. Here such a field could open the sandbox.
"""

import hashlib
from dataclasses import dataclass

import msgspec

from api.mergepatch import changes, diff, pruned
from api.model import Json, to_json
from api.resource import R, Resource
from controller import Context, require_same_owner


@dataclass
class _Overwritten:
    """A child's resourceVersion, and a digest of what had been asked of that version."""

    match: tuple[str, bytes] | None = None


async def overwrite(desired: R, ctx: Context) -> R:
    """Create it, or reset every field that its class has. Others' labels and annotations stay."""
    current = ctx.cache.get(type(desired), desired.key)
    digest = hashlib.sha256(msgspec.json.encode(desired)).digest()
    if current is None:
        current = await ctx.create(desired)
    else:
        require_same_owner(current, desired)
        if ctx.state(current, _Overwritten).match == (current.metadata.resource_version, digest):
            return current
        current = await ctx.patch(current, _alignment(current, desired))
    # Server defaults can make the two differ for ever. Remember that this version is right.
    ctx.state(current, _Overwritten).match = current.metadata.resource_version, digest
    return current


def _alignment(current: Resource, desired: Resource) -> Json:
    metadata = {
        "labels": changes(current.labels, desired.labels),
        "annotations": changes(current.annotations, desired.annotations),
    }
    return diff(_body(current), _body(desired)) | pruned({"metadata": metadata})


def _body(obj: Resource) -> Json:
    return {k: value for k, value in to_json(obj).items() if k not in ("metadata", "status")}
