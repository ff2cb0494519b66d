"""One pass over a Sandbox that has idle rules, a record, or a request for an archive."""

from collections.abc import Iterable
from typing import Any

from api import (
    Key,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxActivity,
    SandboxPolicy,
    ShortSandbox,
)
from api.sandboxes import names
from api.sandboxes.activity import ActivitySpec
from api.sandboxes.hibernation import Record, UnreadableRecord, record_of
from api.sandboxes.sandbox import by_volume, is_unclaimed
from controller import (
    Cache,
    Context,
    Controller,
    Permission,
    TerminalError,
    Watch,
    child_of,
    generation_changed,
    same_key,
)
from controller.hibernation import helpers, records
from controller.hibernation.idle_schedule import rules_for
from controller.hibernation.jobs import Jobs
from controller.hibernation.notices import Notices
from controller.hibernation.removal import finalize
from controller.hibernation.retention import keeps_archive
from controller.hibernation.steps import Steps
from controller.hibernation.subject import Subject
from controller.podsecurity.sandbox_policy import by_policy
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from informers import Change

# All else that it does, the other reconcilers may do already.
ACTIVITY_PERMISSIONS = [
    Permission(SandboxActivity, "get", "list", "watch", "create", "patch", "delete"),
    Permission(SandboxActivity, "patch", subresource="status"),
]


class HibernationReconciler:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings, self._cache = settings, cache
        self._jobs, self._notices = Jobs(settings), Notices()

    def controller(self) -> Controller[Sandbox]:
        watches: list[Watch[Any]] = [
            Watch(SandboxActivity, same_key),
            Watch(SandboxPolicy, _under_it, when=_idle_rules_changed),
            Watch(ShortSandbox, _made_for_it, when=generation_changed),
            Watch(Pod, _served_by),
            Watch(PersistentVolumeClaim, _mounting_it),
        ]
        return Controller(
            Sandbox,
            self.reconcile,
            name="hibernation",
            when=self._concerns_us,
            watches=watches,
            permissions=ACTIVITY_PERMISSIONS,
            include_deleting=True,
            workers=50,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            events=self._settings.sandbox_events,
        )

    async def reconcile(self, sandbox: Sandbox, ctx: Context) -> None:
        if sandbox.deleting and sandbox.annotations.get(names.KEEP_ARCHIVE) == "true":
            await ctx.remove_finalizer(sandbox, names.ARCHIVE_FINALIZER)  # whatever its record
            return
        activity = ctx.cache.get(SandboxActivity, sandbox.key)
        ours = activity if activity and activity.controlled_by(sandbox) else None
        try:
            record = record_of(sandbox, ours)
        except UnreadableRecord as error:
            raise TerminalError("InvalidConfiguration", str(error)) from None
        it = Subject(ctx, sandbox, record, rules_for(sandbox, ctx.cache))
        if sandbox.deleting:
            await finalize(it, self._jobs)
            return
        if activity and not ours:  # a freed one is what tells the finalizer to keep the archive
            await ctx.require_alive(sandbox)
        tended = _is_tended(it, ours)
        if activity and not (ours and tended):
            await ctx.delete(activity)
        if tended:
            await self._tend(it, ours or await _create_activity(it))
        await helpers.clear_away(it.sandbox, it.record, ctx)

    async def _tend(self, it: Subject, activity: SandboxActivity) -> None:
        record = it.record
        if record.uid != it.sandbox.uid:
            record = records.adopted(record, it.sandbox)
        if (keep := keeps_archive(it.sandbox, self._cache)) is not None:
            record = record.replace(keep=keep)
        if _must_be_stored(it, record):
            await it.store(record)
        it.record = record
        await Steps(it, activity, self._jobs, self._notices).run()

    def _concerns_us(self, change: Change[Sandbox]) -> bool:
        return any(
            _has_our_annotations(sandbox)
            or names.ARCHIVE_FINALIZER in sandbox.metadata.finalizers
            or rules_for(sandbox, self._cache)
            for sandbox in change.versions
        )


def _is_tended(it: Subject, activity: SandboxActivity | None) -> bool:
    record = it.record
    unfinished = record.hibernating or record.archive or record.job or records.has_garbage(record)
    if is_unclaimed(it.sandbox):
        return False
    if it.rules or unfinished or it.requested:
        return True
    # The rules may be back soon, and whoever keeps it awake counts on that.
    return activity is not None and not it.has_come(activity.spec.active_until)


def _must_be_stored(it: Subject, record: Record) -> bool:
    """A Sandbox that has never slept needs none. One that was replaced whole gets it back."""
    if names.HIBERNATION not in it.sandbox.annotations:
        return record.archive is not None
    held = names.ARCHIVE_FINALIZER in it.sandbox.metadata.finalizers
    return record != it.record or held != records.needs_finalizer(record)


async def _create_activity(it: Subject) -> SandboxActivity:
    spec = ActivitySpec(active_until=it.ctx.now)
    return await it.ctx.create(SandboxActivity(metadata=child_of(it.sandbox), spec=spec))


def _has_our_annotations(sandbox: Sandbox) -> bool:
    annotations = sandbox.annotations
    return names.HIBERNATION in annotations or names.ARCHIVE_REQUESTED in annotations


def _idle_rules_changed(change: Change[SandboxPolicy]) -> bool:
    old, new = (p and p.spec.idle and (p.spec.idle, p.deleting) for p in (change.old, change.new))
    return old != new


def _under_it(policy: SandboxPolicy, cache: Cache) -> Iterable[Key]:
    return (sandbox.key for sandbox in cache.lookup(Sandbox, by_policy, policy.key))


def _made_for_it(short: ShortSandbox, cache: Cache) -> Iterable[Key]:
    return (each.key for each in cache.owned_by(short, Sandbox) if _has_our_annotations(each))


def _served_by(pod: Pod, cache: Cache) -> Iterable[Key]:
    key = pod.controller_key(Sandbox)
    if key and cache.track(SandboxActivity).store.get(key):
        return (key,)
    return helpers.helped_by(pod)


def _mounting_it(volume: PersistentVolumeClaim, cache: Cache) -> Iterable[Key]:
    return (s.key for s in cache.lookup(Sandbox, by_volume, volume.key) if _has_our_annotations(s))
