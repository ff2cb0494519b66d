"""Give each new Sandbox of a template that names a snapshot that snapshot's files."""

import functools
from collections.abc import Iterable
from datetime import timedelta

from api import Key, PersistentVolumeClaim, Pod, Sandbox
from api.sandboxes import names
from api.sandboxes.copy import SandboxCopy
from api.sandboxes.sandbox import volume_key
from api.sandboxes.snapshot import SEEDING, SandboxSnapshot
from api.sandboxes.workspace import workspace_of, workspace_volume
from controller import Cache, Context, Controller, Watch
from controller.podsecurity.sandbox_policy import sandbox_of
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.snapshot.filling import (
    Filling,
    awaits_files,
    copy_key,
    delete_copy,
    stop_awaiting,
    usable_snapshot,
    workspace_claim,
)
from controller.snapshot.progress import Failed, Pending
from controller.snapshot.source import require_own_workspace

_RETRY = timedelta(minutes=1)


def seeding_controller(settings: Settings) -> Controller[Sandbox]:
    return Controller(
        Sandbox,
        functools.partial(_reconcile, settings),
        name="seeding",
        when=awaits_files,
        owns=[SandboxCopy],
        watches=[
            Watch(SandboxSnapshot, _sandboxes_awaiting),
            *([Watch(Pod, _sandbox_if_awaiting)] if settings.csi_snapshots else []),
            Watch(PersistentVolumeClaim),
        ],
        writes_status=False,
        longest_backoff=LONGEST_BACKOFF_SECONDS,
    )


async def _reconcile(settings: Settings, sandbox: Sandbox, ctx: Context) -> None:
    for key in by_awaited_snapshot(sandbox):
        try:
            await _seed(sandbox, key, settings, ctx)
        except Pending:
            return
        except Failed as failure:
            ctx.warn(sandbox, failure.reason, str(failure))
            copy = ctx.cache.get(SandboxCopy, copy_key(sandbox))
            if not (copy and copy.created + _RETRY <= ctx.now):
                ctx.wake_at(ctx.now + _RETRY)
                return
        else:
            await stop_awaiting(sandbox, sandbox.annotations[names.AWAITING_FILES], ctx)
    await delete_copy(sandbox, ctx)


async def _seed(sandbox: Sandbox, key: Key, settings: Settings, ctx: Context) -> None:
    if (template := workspace_volume(sandbox)) is None:  # its next pod would have no files
        cause = f"a template that names a snapshot needs a volume at {workspace_of(sandbox)}"
        raise Failed("NoVolume", cause)
    volume = workspace_claim(sandbox, ctx.cache)
    volume = volume or await ctx.fetch(PersistentVolumeClaim, volume_key(sandbox, template))
    if volume and volume.annotations.get(names.CREATED_FOR) != sandbox.uid:
        return  # an earlier Sandbox of this name left it, with its user's files
    require_own_workspace(sandbox)
    snapshot = usable_snapshot(key, ctx.cache.get(SandboxSnapshot, key))
    await Filling(sandbox, [sandbox], settings, ctx).from_snapshot(snapshot, may_clone=True)


def by_awaited_snapshot(sandbox: Sandbox) -> list[Key]:
    mark = sandbox.annotations.get(names.AWAITING_FILES, "")
    return [Key(sandbox.namespace, mark.removeprefix(SEEDING))] if mark.startswith(SEEDING) else []


def _sandboxes_awaiting(snapshot: SandboxSnapshot, cache: Cache) -> Iterable[Key]:
    return (each.key for each in cache.lookup(Sandbox, by_awaited_snapshot, snapshot.key))


def _sandbox_if_awaiting(pod: Pod, cache: Cache) -> Iterable[Key]:
    sandbox = sandbox_of(pod, cache)
    return [sandbox.key] if sandbox and by_awaited_snapshot(sandbox) else []
