"""A PVC for each volume claim template."""

from api import PersistentVolumeClaim, Sandbox, VolumeClaimTemplate, unpack
from api.mergepatch import changes, merge, pruned
from api.model import Json
from api.quantities import parse_quantity
from api.sandboxes import names
from api.sandboxes.hibernation import Record
from api.sandboxes.sandbox import volume_key
from api.sandboxes.snapshot import fork_mark_of
from api.sandboxes.volume_snapshots import VolumeSource, data_source
from api.sandboxes.workspace import workspace_volume
from controller import Context, TerminalError, child_of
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

_SOURCES = ("dataSource", "dataSourceRef")  # an archive or a snapshot takes their place


async def sync_volumes(sandbox: Sandbox, ctx: Context, record: Record) -> str:
    """Return what a new pod would have to wait for; empty if it may mount them all."""
    waiting = ""
    for template in sandbox.spec.volume_claim_templates:
        with child_errors("SandboxVolumeFailed"):
            volume = ctx.cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
            if volume is None and not may_create_volumes(record):
                continue
            if volume is None and _awaits_its_source(sandbox, template):
                waiting = f'waiting for the files of volume "{template.metadata.name}"'
                continue
            if volume is None and (sandbox.status.conditions or record.archive):
                await ctx.require_current(sandbox)  # it may have been archived meanwhile
            volume = volume or await create_or_find(_new_volume(sandbox, template, record), ctx)
            require_ours_or_adoptable(volume, sandbox)
            _require_new_if_forked(volume, sandbox)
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


def _awaits_its_source(sandbox: Sandbox, template: VolumeClaimTemplate) -> bool:
    """Whoever is to fill its workspace first says whether that volume is to be a clone."""
    marks = sandbox.annotations
    undecided = names.AWAITING_FILES in marks and names.VOLUME_SOURCE not in marks
    return undecided and template is workspace_volume(sandbox)


def _require_new_if_forked(volume: PersistentVolumeClaim, sandbox: Sandbox) -> None:
    """A fork's files would replace those that an earlier Sandbox of its name left."""
    is_new = volume.annotations.get(names.CREATED_FOR) == sandbox.uid
    if fork_mark_of(sandbox) and sandbox.launch_type == "cold" and not is_new:
        cause = f'PVC "{volume.name}" was there before, and may hold other files'
        raise TerminalError("VolumeInTheWay", cause)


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
    source = None
    if names.AWAITING_FILES in sandbox.annotations:
        if template is workspace_volume(sandbox):
            source = VolumeSource.parse(sandbox.annotations.get(names.VOLUME_SOURCE, ""))
        metadata = metadata.replace(
            annotations={**metadata.annotations, names.CREATED_FOR: sandbox.uid}
        )
    spec = {name: value for name, value in unpack(template.spec).items() if name not in _SOURCES}
    if record.archive is None:
        return PersistentVolumeClaim(
            metadata=metadata, spec=_clone(spec, source) if source else template.spec
        )
    if capacity := record.capacities.get(template.metadata.name):
        spec = merge(spec, {"resources": {"requests": {"storage": capacity}}})
    marked = {**metadata.annotations, names.RESTORES: record.archive.mark_for(sandbox)}
    return PersistentVolumeClaim(metadata=metadata.replace(annotations=marked), spec=spec)


def _clone(spec: Json, source: VolumeSource) -> Json:
    asked = spec.get("resources", {}).get("requests", {}).get("storage", source.size)
    size = {"resources": {"requests": {"storage": max(asked, source.size, key=parse_quantity)}}}
    return merge(spec, size) | data_source(source.snapshot)


def _ownership_patch(volume: PersistentVolumeClaim, sandbox: Sandbox) -> Json:
    labels: dict[str, str | None] = {**hash_label(sandbox)}
    owners = adoption(volume, sandbox)
    if sandbox.retains_volumes:
        # With no owner, the hash label alone says whose it is, and keeps other Sandboxes off it.
        labels[names.ADOPTABLE] = None
        owners = {"ownerReferences": other_owners(volume, sandbox)} if volume.controller_ref else {}
    return pruned({"metadata": {"labels": changes(volume.labels, labels), **owners}})
