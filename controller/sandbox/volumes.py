"""A PVC for each volume claim template."""

from api import Key, PersistentVolumeClaim, Sandbox, VolumeClaimTemplate
from api.model import Json
from api.sandboxes import names
from controller.runtime.context import Context
from controller.runtime.ownership import child_of
from controller.sandbox.children import (
    adoption,
    create_or_find,
    hash_label,
    other_owners,
    reported_as,
    require_ours_or_adoptable,
)


def volume_key(sandbox: Sandbox, template: VolumeClaimTemplate) -> Key:
    return Key(sandbox.namespace, f"{template.metadata.name}-{sandbox.name}")


async def sync_volumes(sandbox: Sandbox, ctx: Context) -> str:
    """Return what a new pod would have to wait for; empty if it may mount them all."""
    waiting = ""
    for template in sandbox.spec.volume_claim_templates:
        with reported_as("SandboxVolumeFailed"):
            volume = ctx.cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
            volume = volume or await create_or_find(_new_volume(sandbox, template), ctx)
            require_ours_or_adoptable(volume, sandbox)
            if volume.deleting:
                waiting = f'waiting for PVC "{volume.name}" to be deleted'
            elif ownership := _ownership_patch(volume, sandbox):
                await ctx.patch(volume, {"metadata": ownership})
    return waiting


def _is_retained(sandbox: Sandbox) -> bool:
    return sandbox.spec.persistent_volume_claim_retention_policy.when_deleted == "Retain"


def _new_volume(sandbox: Sandbox, template: VolumeClaimTemplate) -> PersistentVolumeClaim:
    metadata = child_of(
        sandbox,
        volume_key(sandbox, template).name,
        labels={**template.metadata.labels, **hash_label(sandbox)},
        annotations=template.metadata.annotations,
    )
    if _is_retained(sandbox):
        metadata = metadata.replace(owner_references=())
    return PersistentVolumeClaim(metadata=metadata, spec=template.spec)


def _ownership_patch(volume: PersistentVolumeClaim, sandbox: Sandbox) -> Json:
    if not _is_retained(sandbox):
        return adoption(volume, sandbox)
    # With no owner, the hash label alone says whose it is, and keeps other Sandboxes off it.
    mine = hash_label(sandbox)
    if not volume.controller_ref and volume.labels.get(names.NAME_HASH) == mine[names.NAME_HASH]:
        return {}
    labels = {**mine, names.ADOPTABLE: None}
    return {"ownerReferences": other_owners(volume, sandbox), "labels": labels}
