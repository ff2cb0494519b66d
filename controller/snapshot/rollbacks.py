"""Reconcile a SandboxRollback: close the sandbox, replace its files, and open it again."""

import contextlib
from collections.abc import Iterable

from api import Key, Sandbox
from api.sandboxes import names
from api.sandboxes.copy import SandboxCopy
from api.sandboxes.snapshot import SandboxFork, SandboxRollback, SandboxSnapshot
from api.sandboxes.volume_snapshots import NO_SOURCE
from controller import Cache, Context, Controller, Permission, Watch
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.snapshot.filling import (
    COPYING,
    Filling,
    by_needed_snapshot,
    cancel_copy,
    copy_key,
    stop_awaiting,
    usable_snapshot,
)
from controller.snapshot.progress import Failed, Pending, report, require_guard
from controller.snapshot.source import (
    confinement_of,
    decode_source,
    require_own_workspace,
    require_usable,
)
from workqueue import Priority


class RollbackReconciler:
    """A sandbox is closed to requests for as long as its files may yet be replaced.

    The finalizer, which is there for just that time, keeps a deletion from leaving it closed.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxRollback]:
        return Controller(
            SandboxRollback,
            self.reconcile,
            owns=[SandboxCopy],
            watches=[Watch(SandboxSnapshot, _rollbacks_to)],
            permissions=[Permission(SandboxRollback, "patch")],
            include_deleting=True,
            priority=lambda rollback, cache: Priority.HIGH,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, rollback: SandboxRollback, ctx: Context) -> None:
        if not (rollback.status.finished or rollback.deleting):
            try:
                await self._roll_back(rollback, ctx)
                await report(rollback, None, ctx)
            except Pending as pending:
                await report(rollback, pending, ctx)
            except Failed as failure:
                if await _has_changed_nothing(rollback, ctx):
                    await report(rollback, failure, ctx)
        rollback = ctx.latest(rollback)
        is_over = rollback.status.finished or rollback.deleting
        if is_over and names.ROLLBACK_FINALIZER in rollback.metadata.finalizers:
            with contextlib.suppress(Pending):
                await cancel_copy(rollback, ctx)
                if sandbox := await ctx.fetch(Sandbox, _sandbox_key(rollback)):
                    await stop_awaiting(sandbox, _mark(rollback), ctx)
                await ctx.remove_finalizer(rollback, names.ROLLBACK_FINALIZER)

    async def _roll_back(self, rollback: SandboxRollback, ctx: Context) -> None:
        copy = ctx.cache.get(SandboxCopy, copy_key(rollback))
        if copy and copy.status.phase == "Succeeded":  # whatever has become of the snapshot
            return
        if copy and copy.status.phase == "Committing":
            raise Pending(COPYING)
        if not rollback.status.phase:
            await require_guard(rollback.namespace, ctx)
        key, snapshot_key = _sandbox_key(rollback), Key(rollback.namespace, rollback.spec.snapshot)
        named = ctx.cache.get(Sandbox, key) or await ctx.fetch(Sandbox, key)
        sandbox = require_usable(named, key, rollback, ctx.now)
        found = ctx.cache.get(SandboxSnapshot, snapshot_key)
        snapshot = usable_snapshot(
            snapshot_key, found or await ctx.fetch(SandboxSnapshot, snapshot_key)
        )
        source, rules = decode_source(snapshot.status.source), confinement_of(sandbox, ctx.cache)
        if source.uid != sandbox.uid and source.confinement != rules:
            cause = f"the snapshot was taken under {source.confinement}, and not under {rules}"
            raise Failed("PolicyDiffers", cause)
        require_own_workspace(sandbox)
        if (mark := sandbox.annotations.get(names.AWAITING_FILES)) is None:
            await _require_no_reader(sandbox, ctx)
            rollback = await ctx.add_finalizer(rollback, names.ROLLBACK_FINALIZER)
            await ctx.require_current(rollback)
            closing = {names.AWAITING_FILES: _mark(rollback), names.VOLUME_SOURCE: NO_SOURCE}
            sandbox = await ctx.patch(sandbox, {"metadata": {"annotations": closing}})
        elif mark != _mark(rollback):
            raise Pending(f'Sandbox "{key.name}" is being given other files')
        filling = Filling(rollback, [sandbox], self._settings, ctx)
        await filling.from_snapshot(snapshot, may_clone=False)


async def _has_changed_nothing(rollback: SandboxRollback, ctx: Context) -> bool:
    """The cache may lack a commit. If so, the copy's next change brings us back."""
    copy = await ctx.fetch(SandboxCopy, copy_key(rollback))
    if copy and copy.status.phase in ("Committing", "Succeeded"):
        return False
    if copy and not copy.status.finished:
        await ctx.delete_if_unchanged(copy)
    return True


async def _require_no_reader(sandbox: Sandbox, ctx: Context) -> None:
    """A snapshot or a fork that was asked for earlier must get the files as they were."""
    snapshots = await ctx.fetch_all(SandboxSnapshot, sandbox.namespace)
    forks = await ctx.fetch_all(SandboxFork, sandbox.namespace)
    readers: list[SandboxSnapshot | SandboxFork] = [*snapshots, *forks]
    for reader in readers:
        if reader.spec.sandbox == sandbox.name and not (reader.status.finished or reader.deleting):
            raise Pending(f'waiting for {reader.info.kind} "{reader.name}"')


def _mark(rollback: SandboxRollback) -> str:
    return f"rollback/{rollback.name}/{rollback.uid}"


def _sandbox_key(rollback: SandboxRollback) -> Key:
    return Key(rollback.namespace, rollback.spec.sandbox)


def _rollbacks_to(snapshot: SandboxSnapshot, cache: Cache) -> Iterable[Key]:
    return (each.key for each in cache.lookup(SandboxRollback, by_needed_snapshot, snapshot.key))
