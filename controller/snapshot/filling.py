"""Give Sandboxes that await files those of a snapshot or of another Sandbox."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from api import Key, PersistentVolumeClaim, Pod, Resource, Sandbox, unpack
from api.sandboxes import names
from api.sandboxes.copy import CopyEnd, CopySpec, CopyStatus, SandboxCopy
from api.sandboxes.policy import POLICY_FAULTS
from api.sandboxes.sandbox import volume_key
from api.sandboxes.snapshot import SandboxFork, SandboxRollback, SandboxSnapshot
from api.sandboxes.volume_snapshots import NO_SOURCE, VolumeSource
from api.sandboxes.workspace import workspace_volume
from controller import Cache, Context, child_of
from controller.settings import Settings
from controller.snapshot.progress import Failed, Pending, create_or_fail
from controller.snapshot.source import decode_source
from controller.snapshot.store import ensure_store, store_key
from informers import Change

COPYING = "waiting for a router to copy the files"

_TROUBLE = ("ReconcilerError", "InvalidConfiguration", *POLICY_FAULTS)


def copy_key(owner: Resource) -> Key:
    return Key(owner.namespace, f"{owner.name[:40].rstrip('-.')}-{owner.uid}")


def helper_key(owner: SandboxSnapshot | SandboxFork) -> Key:
    """Of a fork's own snapshot, or a snapshot's own fork. Users can edit owners, but not names."""
    return Key(owner.namespace, f"{owner.name[:41].rstrip('-')}-{owner.uid[:8]}")


def end_of(sandbox: Sandbox, *, packed: bool = False) -> CopyEnd:
    return CopyEnd(name=sandbox.name, uid=sandbox.uid, packed=packed)


async def ensure_copy(owner: Resource, spec: CopySpec, ctx: Context) -> SandboxCopy:
    """An owner has one. Raises Failed if that has."""
    if (copy := ctx.cache.get(SandboxCopy, key := copy_key(owner))) is None:
        await ctx.require_current(owner)  # if it has finished, a second copy would undo later work
        copy = await create_or_fail(SandboxCopy(metadata=child_of(owner, key.name), spec=spec), ctx)
    if copy.status.phase == "Failed":
        raise Failed("CopyFailed", copy.status.message)
    return copy


async def copied(owner: Resource, spec: CopySpec, ctx: Context) -> CopyStatus:
    """Raises Pending or Failed, unless the copy has succeeded."""
    copy = await ensure_copy(owner, spec, ctx)
    if copy.status.phase != "Succeeded":
        raise Pending(why_unfinished(copy, ctx.cache))
    return copy.status


def why_unfinished(copy: SandboxCopy, cache: Cache) -> str:
    for end in (copy.spec.source, *copy.spec.targets):
        sandbox = cache.get(Sandbox, Key(copy.namespace, end.name))
        if sandbox and (trouble := trouble_of(sandbox)):
            return trouble
    said = f"; {copy.status.message}" if copy.status.message else ""
    return COPYING + said


def trouble_of(sandbox: Sandbox) -> str:
    ready, scheduled = sandbox.status.condition("Ready"), sandbox.status.condition("PodScheduled")
    if scheduled and scheduled.reason == "Unschedulable":
        return f'Sandbox "{sandbox.name}" has no node: {scheduled.message}'
    if ready and (ready.reason in _TROUBLE or '; container "' in ready.message):
        return f'Sandbox "{sandbox.name}" cannot start: {ready.message}'
    return ""


async def cancel_copy(owner: Resource, ctx: Context) -> None:
    """Raises Pending while it is replacing files. After this, it never will."""
    if copy := await ctx.fetch(SandboxCopy, copy_key(owner)):
        if copy.status.phase == "Committing":
            raise Pending("its files are being replaced, which cannot be cancelled")
        await ctx.delete_if_unchanged(copy)


async def delete_copy(owner: Resource, ctx: Context) -> None:
    if copy := ctx.cache.get(SandboxCopy, copy_key(owner)):
        await ctx.delete(copy)


def awaits_files(change: Change[Any]) -> bool:
    """For the watches on kinds that every claim changes, so that a claim pays next to nothing."""
    return any(names.AWAITING_FILES in each.annotations for each in change.versions)


async def stop_awaiting(sandbox: Sandbox, mark: str, ctx: Context) -> None:
    if ctx.latest(sandbox).annotations.get(names.AWAITING_FILES) == mark:
        removed = dict.fromkeys([names.AWAITING_FILES, names.VOLUME_SOURCE])
        await ctx.patch(sandbox, {"metadata": {"annotations": removed}})


def workspace_claim(sandbox: Sandbox, cache: Cache) -> PersistentVolumeClaim | None:
    template = workspace_volume(sandbox)
    return cache.get(PersistentVolumeClaim, volume_key(sandbox, template)) if template else None


def by_needed_snapshot(request: SandboxFork | SandboxRollback) -> Iterable[Key]:
    name = None if request.status.finished else request.spec.snapshot
    return [Key(request.namespace, name)] if name else []


def usable_snapshot(key: Key, found: SandboxSnapshot | None) -> SandboxSnapshot:
    if found is None or found.deleting:
        raise Failed("SnapshotNotFound", f'there is no SandboxSnapshot "{key.name}"')
    said = (ready := found.status.condition("Ready")) and f": {ready.message}"
    if found.status.phase == "Failed":
        raise Failed("SnapshotFailed", f'SandboxSnapshot "{key.name}" has failed{said}')
    if found.status.phase != "Succeeded":
        raise Pending(f'waiting for SandboxSnapshot "{key.name}"{said or ""}')
    return found


@dataclass
class Filling:
    """Its methods raise Pending or Failed, until every target has the files."""

    owner: Resource
    targets: Sequence[Sandbox]
    settings: Settings
    ctx: Context
    seal: bool = False

    async def from_sandbox(self, source: CopyEnd) -> CopyStatus:
        await self._choose_volumes(NO_SOURCE)
        ends = tuple(map(end_of, self.targets))
        return await copied(
            self.owner, CopySpec(source=source, targets=ends, seal=self.seal), self.ctx
        )

    async def from_snapshot(self, snapshot: SandboxSnapshot, *, may_clone: bool) -> None:
        volume, is_csi = (
            decode_source(snapshot.status.source).volume,
            snapshot.status.method == "CSI",
        )
        if may_clone and is_csi and volume:
            source = VolumeSource(snapshot.status.volume_snapshot, volume.size)
            if all(self._can_clone(each, source, volume.storage_class) for each in self.targets):
                await self._clone(source)
                return
        key = store_key(snapshot)
        if is_csi:
            await ensure_store(snapshot, self.settings, self.ctx)
        if (
            store := self.ctx.cache.get(Sandbox, key) or await self.ctx.fetch(Sandbox, key)
        ) is None:
            raise Failed("SnapshotLost", f'Sandbox "{key.name}", which held its files, was deleted')
        await self.from_sandbox(end_of(store, packed=not is_csi))

    def _can_clone(self, target: Sandbox, source: VolumeSource, storage_class: str | None) -> bool:
        if chosen := target.annotations.get(names.VOLUME_SOURCE):
            return chosen == str(source)
        template = workspace_volume(target)
        wanted = template and unpack(template.spec).get("storageClassName", storage_class)
        return (
            bool(template)
            and wanted == storage_class
            and not workspace_claim(target, self.ctx.cache)
        )

    async def _clone(self, source: VolumeSource) -> None:
        await self._choose_volumes(str(source))
        for target in self.targets:
            # Until a pod has the volume, its driver may still need the VolumeSnapshot.
            if not any(pod.ready for pod in self.ctx.cache.owned_by(target, Pod)):
                raise Pending(
                    trouble_of(target) or "waiting for the CSI driver to clone the volume"
                )

    async def _choose_volumes(self, source: str) -> None:
        """A Sandbox that awaits files gets no new PVC until it is told what to make that from."""
        for target in map(self.ctx.latest, self.targets):
            lacks_one = workspace_volume(target) and not workspace_claim(target, self.ctx.cache)
            if lacks_one and names.VOLUME_SOURCE not in target.annotations:
                await self.ctx.patch(
                    target, {"metadata": {"annotations": {names.VOLUME_SOURCE: source}}}
                )
