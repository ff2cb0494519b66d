"""Take a snapshot with a CSI driver, while a router keeps the sandbox paused."""

from api import Key
from api.sandboxes.copy import CopyEnd, CopySpec
from api.sandboxes.snapshot import SandboxSnapshot
from api.sandboxes.volume_snapshots import (
    DEFAULT_CLASS,
    StorageClass,
    VolumeSnapshot,
    VolumeSnapshotClass,
    VolumeSnapshotSource,
    VolumeSnapshotSpec,
)
from controller import Cache, Context, Permission, child_of
from controller.settings import Settings
from controller.snapshot.filling import delete_copy, ensure_copy, why_unfinished
from controller.snapshot.progress import Failed, Pending, create_or_fail
from controller.snapshot.source import Source

CSI_KINDS = (VolumeSnapshot, VolumeSnapshotClass, StorageClass)
CSI_PERMISSIONS = [
    *(Permission(kind, "get", "list", "watch") for kind in CSI_KINDS),
    Permission(VolumeSnapshot, "create", "patch", "delete"),
]

_MOST_PAUSES = 3


class _Pauses:
    """A snapshot's state: how many of its pauses have broken."""

    broken = 0


def class_for(source: Source, settings: Settings, cache: Cache) -> str | None:
    """The VolumeSnapshotClass to use. None if the files must be copied.

    A rollback reads a CSI snapshot as the files' owner, who must be known and cannot be root.
    """
    volume, has_user = source.volume, source.user or settings.platform.openshift
    if not (settings.csi_snapshots and volume and volume.storage_class and has_user):
        return None
    storage = cache.get(StorageClass, Key("", volume.storage_class))
    classes = [
        each
        for each in cache.list(VolumeSnapshotClass)
        if storage and each.driver == storage.provisioner and each.deletion_policy == "Delete"
    ]
    classes = [each for each in classes if each.annotations.get(DEFAULT_CLASS) == "true"] or classes
    return classes[0].name if len(classes) == 1 else None


async def take(
    snapshot: SandboxSnapshot, sandbox: CopyEnd, volume: str, class_name: str, ctx: Context
) -> tuple[str, int]:
    """Returns the VolumeSnapshot's name, and the pause in milliseconds. Raises Pending or Failed.

    A VolumeSnapshot is named after the pause in which it was asked for. It counts only if the
    router confirms that this pause lasted until the driver had cut it.
    """
    try:
        pause = await ensure_copy(snapshot, CopySpec(source=sandbox), ctx)
    except Failed:
        pauses = ctx.state(snapshot, _Pauses)
        if pauses.broken + 1 >= _MOST_PAUSES:
            raise
        await delete_copy(snapshot, ctx)
        pauses.broken += 1
        raise Pending("its pause was cut short, and will be tried again") from None
    name = f"{snapshot.name}-{pause.uid[:8]}"
    for stray in ctx.cache.owned_by(snapshot, VolumeSnapshot):
        if stray.name != name:
            await ctx.delete(stray)
    if pause.status.phase not in ("Paused", "Succeeded"):
        raise Pending(why_unfinished(pause, ctx.cache))
    if (taken := ctx.cache.get(VolumeSnapshot, Key(snapshot.namespace, name))) is None:
        await ctx.require_current(pause)
        if pause.spec.released:
            raise Failed("SnapshotLost", f'VolumeSnapshot "{name}" was deleted')
        source = VolumeSnapshotSource(persistent_volume_claim_name=volume)
        spec = VolumeSnapshotSpec(source=source, volume_snapshot_class_name=class_name)
        taken = await create_or_fail(
            VolumeSnapshot(metadata=child_of(snapshot, name), spec=spec), ctx
        )
    if taken.status.creation_time and not pause.spec.released:
        await ctx.patch(pause, {"spec": {"released": True}})
    if not (pause.status.phase == "Succeeded" and taken.status.ready_to_use):
        said = f": {taken.status.error.message}" if taken.status.error else ""
        raise Pending(f'waiting for VolumeSnapshot "{name}"{said}')
    return name, pause.status.paused_ms
