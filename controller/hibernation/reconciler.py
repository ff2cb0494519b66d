"""Reconcile a Sandbox that has idle rules, a hibernation record, or a request for an archive."""

import contextlib
import functools
from dataclasses import replace
from datetime import timedelta

from api import NamespaceTerminating, ObjectMeta, Pod, Sandbox, SandboxActivity
from api.clock import EARLIEST
from api.sandboxes import names
from api.sandboxes.activity import ActivitySpec
from api.sandboxes.hibernation import Record, UnreadableRecord, record_of
from api.sandboxes.sandbox import is_unclaimed
from controller import (
    Cache,
    Context,
    Controller,
    Finalizer,
    Permission,
    RequeueAfter,
    TerminalError,
    child_of,
)
from controller.hibernation import freezing, guards, records, resize
from controller.hibernation.executor import Executor, JobSlots
from controller.hibernation.observed import Observed
from controller.hibernation.retention import keeps_archive
from controller.hibernation.watches import (
    by_archived_sandbox,
    concerns_hibernation,
    rules_for,
    watches,
)
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings

# The other reconcilers already have every other permission that this one needs.
ACTIVITY_PERMISSIONS = [
    Permission(SandboxActivity, "get", "list", "watch", "create", "patch", "delete"),
    Permission(SandboxActivity, "patch", subresource="status"),
]
# While a Sandbox has one of these, the garbage collector would take a new archiver pod.
_COLLECTOR_FINALIZERS = {"orphan", "foregroundDeletion"}
_RESIZE_RETRY = timedelta(seconds=10)
_UNFINISHED = RequeueAfter(LONGEST_BACKOFF_SECONDS)  # A watch event normally comes first.
# No decision about a terminating Sandbox reads its activity, which may have gone.
_NO_ACTIVITY = SandboxActivity(metadata=ObjectMeta(), spec=ActivitySpec(active_until=EARLIEST))


class HibernationReconciler:
    """Moves idle Sandboxes through the phases of hibernation, and back when they are wanted.

    It deletes no volume before a verified archive of it is in the record, and removes no archive
    that a Sandbox still needs. It never creates or deletes the pod of a Sandbox that stays: the
    Sandbox reconciler does that, as the record says.
    """

    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings, self._cache = settings, cache
        self._slots = JobSlots(settings.archive_helpers)

    def controller(self) -> Controller[Sandbox]:
        return Controller(
            Sandbox,
            self.reconcile,
            name="hibernation",
            when=functools.partial(concerns_hibernation, self._cache),
            watches=watches(),
            permissions=ACTIVITY_PERMISSIONS + resize.RESIZE_PERMISSIONS * self._settings.resize,
            # The write that records a save adds the finalizer, so the framework need not.
            finalizer=Finalizer(names.ARCHIVE_FINALIZER, self._clean_up, when=lambda *_: False),
            workers=50,
            sharded=True,  # so that it shares a cache with the Sandbox's own reconciler
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            events=self._settings.sandbox_events,
        )

    async def reconcile(self, sandbox: Sandbox, ctx: Context) -> None:
        found, activity = ctx.cache.get(SandboxActivity, sandbox.key), _own_activity(sandbox, ctx)
        record, rules = _read_record(sandbox, ctx), rules_for(sandbox, ctx.cache)
        if found and not activity:  # An orphaned activity tells the finalizer to keep the archive.
            await ctx.require_alive(sandbox)
        managed = not is_unclaimed(sandbox) and bool(
            rules
            or records.is_unfinished(record)
            or names.ARCHIVE_REQUESTED in sandbox.annotations
            or _is_kept_awake(activity, ctx)
        )
        if not managed:  # Before its activity goes, which is what brings it here after a restart.
            await self._follow_freeze(sandbox, ctx, frozen=False)
        if found and not (activity and managed):
            await ctx.delete(found)
        if managed:
            activity = activity or await _create_activity(sandbox, ctx)
            record = await self._hibernate(Observed(sandbox, record, activity, rules), ctx)
        for pod in ctx.cache.lookup(Pod, by_archived_sandbox, sandbox.key):
            if pod.name != record.pod_name:
                await ctx.delete(pod)

    async def _hibernate(self, seen: Observed, ctx: Context) -> Record:
        """Take every action that is due, write the status, and return the record as it now is."""
        keep = keeps_archive(seen.sandbox, ctx.cache)
        record = records.refreshed(seen.record, seen.sandbox, keep)
        executor = Executor(ctx, self._settings, self._slots, replace(seen, record=record))
        if records.must_be_written(record, seen.record, seen.sandbox):
            await executor.write_record(record)
        if seen.activity.status.state != "Deleting":
            await guards.require_current_if_at_odds(executor.seen, ctx)
            if _idle_time_restarts(seen, ctx):
                await ctx.patch(seen.activity, seen.activity.report(ctx.clock.now()))
            losing = await guards.would_lose_files(executor.observe(), ctx, ctx.now)
            executor.seen = replace(executor.seen, would_lose_files=losing)
        await executor.run()
        if executor.seen.activity.status.state != "Deleting":
            frozen = freezing.is_frozen(executor.observe(), ctx.clock.now())
            trouble = await self._follow_freeze(seen.sandbox, ctx, frozen=frozen)
            executor.seen = replace(executor.seen, cpu_trouble=trouble)
            await executor.write_status()
        return executor.seen.record

    async def _follow_freeze(self, sandbox: Sandbox, ctx: Context, *, frozen: bool) -> str:
        pods = [pod for pod in ctx.cache.owned_by(sandbox, Pod) if not (pod.deleting or pod.ended)]
        if not (pods and self._settings.resize):
            return ""
        trouble = await resize.follow_freeze(sandbox, pods[0], frozen, ctx)
        if trouble and not frozen:
            ctx.wake_at(ctx.now + _RESIZE_RETRY)
        return trouble

    async def _clean_up(self, sandbox: Sandbox, ctx: Context) -> RequeueAfter | None:
        """A deleted Sandbox's archive goes with it, unless it is to be kept."""
        if sandbox.annotations.get(names.KEEP_ARCHIVE) == "true":  # Whatever its record says.
            return None
        seen = Observed(sandbox, _read_record(sandbox, ctx), _NO_ACTIVITY)
        if _COLLECTOR_FINALIZERS.intersection(sandbox.metadata.finalizers):
            return _UNFINISHED
        if seen.record.uid == sandbox.uid and not await guards.must_keep_archive(seen, ctx):
            # In a terminating namespace no archiver pod can start, and the Secret is going.
            with contextlib.suppress(NamespaceTerminating):
                await (executor := Executor(ctx, self._settings, self._slots, seen)).run()
                return _UNFINISHED if records.has_garbage(executor.seen.record) else None
        ctx.log.info("leaving archives in storage", family=seen.record.family)
        return None


def _own_activity(sandbox: Sandbox, ctx: Context) -> SandboxActivity | None:
    activity = ctx.cache.get(SandboxActivity, sandbox.key)
    return activity if activity and activity.controlled_by(sandbox) else None


def _read_record(sandbox: Sandbox, ctx: Context) -> Record:
    try:
        return record_of(sandbox, _own_activity(sandbox, ctx))
    except UnreadableRecord as error:
        raise TerminalError("InvalidConfiguration", str(error)) from None


def _is_kept_awake(activity: SandboxActivity | None, ctx: Context) -> bool:
    """Then its activity stays even without rules, because they may be back soon."""
    if activity is None or activity.spec.active_until <= ctx.clock.now():
        return False
    ctx.wake_at(activity.spec.active_until)
    return True


def _idle_time_restarts(seen: Observed, ctx: Context) -> bool:
    """A resume counts as activity. So do new rules, because without any no proxy reports."""
    activity, rules = seen.activity, seen.rules
    has_steps = rules and (rules.suspend_after or freezing.rules_of(seen, ctx.now))
    unreported = activity.has_started and not activity.first_step_seconds
    return bool(has_steps and unreported) or (activity.status.held and not seen.held(ctx.now))


async def _create_activity(sandbox: Sandbox, ctx: Context) -> SandboxActivity:
    spec = ActivitySpec(active_until=ctx.now)
    return await ctx.create(SandboxActivity(metadata=child_of(sandbox), spec=spec))
