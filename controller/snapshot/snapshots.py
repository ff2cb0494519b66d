"""Reconcile a SandboxSnapshot: take it, archive it if asked, and delete it when it expires."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from api import Key, Sandbox, SandboxPolicy, SandboxTemplate
from api.clock import later
from api.sandboxes import names
from api.sandboxes.copy import CopyEnd, CopySpec, SandboxCopy
from api.sandboxes.idle import seconds_in
from api.sandboxes.snapshot import SandboxFork, SandboxRollback, SandboxSnapshot, snapshot_named_by
from api.sandboxes.volume_snapshots import StorageClass, VolumeSnapshot, VolumeSnapshotClass
from controller import Cache, Context, Controller, Permission, Watch
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.snapshot import csi
from controller.snapshot.archiving import archive, snapshots_archiving
from controller.snapshot.filling import (
    awaits_files,
    by_needed_snapshot,
    copied,
    copy_key,
    delete_copy,
    end_of,
)
from controller.snapshot.progress import Failed, Pending, report, require_guard
from controller.snapshot.seeding import by_awaited_snapshot
from controller.snapshot.source import Source, decode_source, require_usable, source_of
from controller.snapshot.store import ensure_store, store_key

# The admission policy lets whoever has this ask for anything. No such path exists.
_UNCHECKED = Permission(SandboxSnapshot, "create", subresource="unchecked")
_RECHECK = timedelta(minutes=1)


class SnapshotReconciler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxSnapshot]:
        csi_kinds = [VolumeSnapshot] * self._settings.csi_snapshots
        watches: list[Watch[Any]] = [
            Watch(Sandbox, snapshots_archiving, when=awaits_files),
            Watch(SandboxRollback),
        ]
        if csi_kinds:
            watches += [Watch(StorageClass), Watch(VolumeSnapshotClass)]
        return Controller(
            SandboxSnapshot,
            self.reconcile,
            owns=[Sandbox, SandboxPolicy, SandboxCopy, SandboxFork, *csi_kinds],
            watches=watches,
            permissions=[Permission(SandboxSnapshot, "create", "delete"), _UNCHECKED],
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, snapshot: SandboxSnapshot, ctx: Context) -> None:
        expiry = later(snapshot.created, timedelta(seconds=seconds_in(snapshot.spec.ttl) or 0))
        if ctx.now >= expiry and not _is_needed(snapshot, ctx.cache):
            await ctx.delete_if_unchanged(snapshot)
            return
        ctx.wake_at(expiry if ctx.now < expiry else ctx.now + _RECHECK)
        if not snapshot.status.finished:
            try:
                await report(
                    snapshot, None, ctx, expires_at=expiry, **await self._take(snapshot, ctx)
                )
            except (Failed, Pending) as outcome:
                await report(snapshot, outcome, ctx, expires_at=expiry)
        snapshot = ctx.latest(snapshot)
        if snapshot.status.finished:
            status = snapshot.status.replace(expires_at=expiry)
            snapshot = await ctx.set_status(snapshot, status, if_unchanged=True)
            await self._tidy(snapshot, ctx)
        if snapshot.status.phase == "Succeeded":
            await archive(snapshot, ctx)

    async def _take(self, snapshot: SandboxSnapshot, ctx: Context) -> dict[str, Any]:
        key = Key(snapshot.namespace, snapshot.spec.sandbox)
        if not snapshot.status.source:
            snapshot = await self._begin(snapshot, key, ctx)
        source = decode_source(snapshot.status.source)
        copy = ctx.cache.get(SandboxCopy, copy_key(snapshot))
        if not (copy and copy.status.phase == "Succeeded"):  # after that, the source may go
            found = ctx.cache.get(Sandbox, key) or await ctx.fetch(Sandbox, key)
            same = found if found and found.uid == source.uid else None
            if names.AWAITING_FILES in require_usable(same, key, snapshot, ctx.now).annotations:
                raise Pending(f'Sandbox "{key.name}" is being given other files')
        left_out = ", ".join(source.other_volumes)
        note = left_out and f"It holds only the workspace, and not these volumes: {left_out}"
        return {"note": note, **await self._save(snapshot, source, ctx)}

    async def _begin(self, snapshot: SandboxSnapshot, key: Key, ctx: Context) -> SandboxSnapshot:
        await require_guard(snapshot.namespace, ctx)
        sandbox = require_usable(await ctx.fetch(Sandbox, key), key, snapshot, ctx.now)
        source = source_of(sandbox, ctx.cache)
        by_csi = not snapshot.spec.direct and csi.class_for(source, self._settings, ctx.cache)
        fields = {"source": source.encoded(), "method": "CSI" if by_csi else "Copy"}
        return await report(snapshot, Pending("it is being taken"), ctx, **fields)

    async def _save(
        self, snapshot: SandboxSnapshot, source: Source, ctx: Context
    ) -> dict[str, Any]:
        sandbox = CopyEnd(name=source.name, uid=source.uid)
        if snapshot.status.method == "Copy":
            store = end_of(await ensure_store(snapshot, self._settings, ctx), packed=True)
            done = await copied(snapshot, CopySpec(source=sandbox, targets=(store,)), ctx)
            return {"paused_ms": done.paused_ms, "size_bytes": done.size_bytes}
        if not (source.volume and (chosen := csi.class_for(source, self._settings, ctx.cache))):
            raise Failed("Refused", "its VolumeSnapshotClass has gone")
        name, paused = await csi.take(snapshot, sandbox, source.volume.name, chosen, ctx)
        return {"paused_ms": paused, "volume_snapshot": name}

    async def _tidy(self, snapshot: SandboxSnapshot, ctx: Context) -> None:
        """One that has failed holds no storage."""
        await delete_copy(snapshot, ctx)
        if snapshot.status.phase == "Failed":
            key = store_key(snapshot)
            taken = (
                ctx.cache.owned_by(snapshot, VolumeSnapshot) if self._settings.csi_snapshots else []
            )
            for child in (ctx.cache.get(Sandbox, key), ctx.cache.get(SandboxPolicy, key), *taken):
                if child:
                    await ctx.delete(child)


def _is_needed(snapshot: SandboxSnapshot, cache: Cache) -> bool:
    key = snapshot.key
    return bool(
        (cache.tracked(SandboxTemplate) and cache.lookup(SandboxTemplate, _by_snapshot, key))
        or cache.lookup(Sandbox, by_awaited_snapshot, key)
        or cache.lookup(SandboxFork, by_needed_snapshot, key)
        or cache.lookup(SandboxRollback, by_needed_snapshot, key)
        or cache.owned_by(snapshot, SandboxFork)
        or snapshot.controller_key(SandboxFork)
    )


def _by_snapshot(template: SandboxTemplate) -> Iterable[Key]:
    return filter(None, [snapshot_named_by(template)])
