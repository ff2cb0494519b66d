"""A PVC for each volume claim template."""

from api import PersistentVolumeClaim, Sandbox, VolumeClaimTemplate, unpack
from api.mergepatch import changes, merge, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import Record
from api.sandboxes.sandbox import volume_key
from controller import Context, child_of
from controller.sandbox.children import (
    adoption,
    child_errors,
    create_or_find,
    hash_label,
    other_owners,
    patch_child,
    require_ours_or_adoptable,
)
from controller.sandbox.hibernation import may_create_volumes, unrestored

_SOURCES = ("dataSource", "dataSourceRef")  # the archive takes their place


async def sync_volumes(sandbox: Sandbox, ctx: Context, record: Record) -> str:
    """Return what a new pod would have to wait for; empty if it may mount them all."""
    waiting = ""
    for template in sandbox.spec.volume_claim_templates:
        with child_errors("SandboxVolumeFailed"):
            volume = ctx.cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
            if volume is None and not may_create_volumes(record):
                continue
            if volume is None and (sandbox.status.conditions or record.archive):
                await ctx.require_current(sandbox)  # it may have been archived meanwhile
            volume = volume or await create_or_find(_new_volume(sandbox, template, record), ctx)
            require_ours_or_adoptable(volume, sandbox)
            if volume.deleting:
                waiting = f'waiting for PVC "{volume.name}" to be deleted'
            else:
                await patch_child(volume, _ownership_patch(volume, sandbox), sandbox, ctx)
    return waiting or unrestored(sandbox, record, ctx.cache)


async def disown_retained_volumes(sandbox: Sandbox, ctx: Context) -> None:
    """For an expired Sandbox, which creates and adopts nothing."""
    if sandbox.retains_volumes:
        for volume in ctx.cache.owned_by(sandbox, PersistentVolumeClaim):
            await ctx.patch(volume, _ownership_patch(volume, sandbox))


def _new_volume(
    sandbox: Sandbox, template: VolumeClaimTemplate, record: Record
) -> PersistentVolumeClaim:
    metadata = child_of(
        sandbox,
        volume_key(sandbox, template).name,
        labels={**template.metadata.labels, **hash_label(sandbox)},
        annotations=template.metadata.annotations,
    )
    if sandbox.retains_volumes:
        metadata = metadata.replace(owner_references=())
    if record.archive is None:
        return PersistentVolumeClaim(metadata=metadata, spec=template.spec)
    spec = {name: value for name, value in unpack(template.spec).items() if name not in _SOURCES}
    if capacity := record.capacities.get(template.metadata.name):
        spec = merge(spec, {"resources": {"requests": {"storage": capacity}}})
    marked = {**metadata.annotations, names.RESTORES: record.archive.mark_for(sandbox)}
    return PersistentVolumeClaim(metadata=metadata.replace(annotations=marked), spec=spec)


def _ownership_patch(volume: PersistentVolumeClaim, sandbox: Sandbox) -> Json:
    labels: dict[str, str | None] = {**hash_label(sandbox)}
    owners = adoption(volume, sandbox)
    if sandbox.retains_volumes:
        # With no owner, the hash label alone says whose it is, and keeps other Sandboxes off it.
        labels[names.ADOPTABLE] = None
        owners = {"ownerReferences": other_owners(volume, sandbox)} if volume.controller_ref else {}
    return pruned({"metadata": {"labels": changes(volume.labels, labels), **owners}})
