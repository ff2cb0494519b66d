"""Put a snapshot in object storage, as an archive like any other.

The snapshot is forked, and the fork is archived and deleted. Nothing runs in that fork once it has
the files, and no request reaches it.
"""

from collections.abc import Iterable

from api import Condition, Key, Sandbox
from api.clock import micro_time
from api.sandboxes import names
from api.sandboxes.hibernation import readable_record_of
from api.sandboxes.snapshot import ARCHIVED, SandboxFork, SandboxForkSpec, SandboxSnapshot
from controller import Cache, Context, child_of
from controller.snapshot.filling import helper_key
from controller.snapshot.forks import fork_awaited_by, sandboxes_of
from controller.snapshot.progress import Failed, Pending, create_or_fail
from controller.snapshot.source import decode_source


async def archive(snapshot: SandboxSnapshot, ctx: Context) -> None:
    """After a failure it tries again only when the spec has been edited."""
    said = snapshot.status.condition(ARCHIVED)
    has_failed = (
        said
        and said.reason != "Pending"
        and said.observed_generation == snapshot.metadata.generation
    )
    if snapshot.spec.archive and not (snapshot.status.archive or has_failed):
        archive_id = ""
        try:
            archive_id = await _archived(snapshot, ctx)
            condition = Condition.true(ARCHIVED, ARCHIVED, f"Archive {archive_id}")
        except Failed as failure:
            condition = Condition.false(ARCHIVED, failure.reason, str(failure))
        except Pending as pending:
            condition = Condition.false(ARCHIVED, "Pending", str(pending))
        status = snapshot.status.with_conditions([condition], snapshot.metadata.generation, ctx.now)
        await ctx.set_status(snapshot, status.replace(archive=archive_id), if_unchanged=True)
        if condition.reason == "Pending":
            return
    if fork := _own_fork(snapshot, ctx.cache):
        await ctx.delete(fork)


async def _archived(snapshot: SandboxSnapshot, ctx: Context) -> str:
    if decode_source(snapshot.status.source).volume is None:
        raise Failed("NotArchivable", "no volume held the sandbox's workspace")
    fork = _own_fork(snapshot, ctx.cache) or await _create_fork(snapshot, ctx)
    ready = fork.status.condition("Ready")
    if ready and fork.status.phase == "Failed":
        raise Failed(ready.reason, ready.message)
    if fork.status.phase != "Succeeded":
        raise Pending(ready.message if ready else "waiting for its fork")
    [sandbox] = await sandboxes_of(fork, ctx)
    record = readable_record_of(sandbox)
    if names.ARCHIVE_REQUESTED not in sandbox.annotations:
        if record.last_kept:
            return record.last_kept
        if record.failure:
            raise Failed(record.failure.reason, record.failure.message)
        request = {names.ARCHIVE_REQUESTED: micro_time(ctx.now)}
        await ctx.patch(sandbox, {"metadata": {"annotations": request}})
    raise Pending("waiting for an archiver pod")


async def _create_fork(snapshot: SandboxSnapshot, ctx: Context) -> SandboxFork:
    await ctx.require_current(snapshot)  # or a second archive would be made
    spec = SandboxForkSpec(snapshot=snapshot.name, direct=True)
    metadata = child_of(snapshot, helper_key(snapshot).name)
    return await create_or_fail(SandboxFork(metadata=metadata, spec=spec), ctx)


def _own_fork(snapshot: SandboxSnapshot, cache: Cache) -> SandboxFork | None:
    fork = cache.get(SandboxFork, helper_key(snapshot))
    return fork if fork and fork.spec.snapshot == snapshot.name and fork.spec.count == 1 else None


def snapshots_archiving(sandbox: Sandbox, cache: Cache) -> Iterable[Key]:
    fork = (key := fork_awaited_by(sandbox)) and cache.get(SandboxFork, key)
    return filter(None, [fork.controller_key(SandboxSnapshot)]) if fork else ()
