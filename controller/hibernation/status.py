"""A SandboxActivity's status, from its Sandbox's record."""

from datetime import datetime, timedelta

from api import Pod, SandboxActivity
from api.sandboxes import names
from api.sandboxes.activity import ActivityStatus, State
from api.sandboxes.idle import seconds_in
from controller.hibernation import usage
from controller.hibernation.desired import why_waiting
from controller.hibernation.helpers import helper_key
from controller.hibernation.idle_schedule import why_idleness_cannot_archive
from controller.hibernation.subject import Subject

_RELEASE_PATIENCE = timedelta(seconds=10)


def state_of(it: Subject, activity: SandboxActivity) -> State:
    if it.record.hibernating:
        return it.record.phase
    starting = activity.status.state not in (None, "Running") and not (it.ready or it.held)
    return "Waking" if starting else "Running"


def status_of(
    it: Subject, activity: SandboxActivity, state: State, now: datetime
) -> ActivityStatus:
    old, rules = activity.status, it.rules
    status = old.replace(
        state=state,
        message="; ".join(filter(None, [_why_up(it, activity, state), _message(it)])),
        archive=it.record.archive.id if it.record.archive else "",
        record=it.sandbox.annotations.get(names.HIBERNATION, "") if it.record.archive else "",
        suspend_after_seconds=(rules and seconds_in(rules.suspend_after)) or 0,
        probe_requested_at=old.probe_requested_at if state == "Running" else None,
        held=it.held,
    )
    if state not in ("Running", "Waking") and (activity.awake or it.held):
        status = status.replace(slept_at_generation=activity.metadata.generation)
    return _timed(status, activity, now)


def _timed(status: ActivityStatus, activity: SandboxActivity, now: datetime) -> ActivityStatus:
    if status.held:
        status = status.replace(woken_at=None)
    elif status.state == "Running" and status.woken_at:
        elapsed = (now - status.woken_at).total_seconds()
        status = status.replace(woken_at=None, last_wake_ms=max(1, round(elapsed * 1000)))
    elif activity.wake_requested and not status.woken_at and status.state != "Running":
        status = status.replace(woken_at=now)
    if status.state in ("Suspended", "Archiving", "Archived", "Deleting") and not status.held:
        return status.replace(asleep_since=status.asleep_since or now)
    return status.replace(asleep_since=None, saved_seconds=round(activity.saved_seconds(now)))


def _why_up(it: Subject, activity: SandboxActivity, state: State) -> str:
    if it.rules is None or it.held or state != "Running":
        return ""
    if it.would_lose_files:
        return usage.why_never_suspended(it.sandbox, it.rules)
    asked = None if activity.probe_response else activity.status.probe_requested_at
    overdue = it.has_come(asked and asked + usage.answer_timeout(activity))
    return usage.why_up(it.sandbox, it.rules, activity, overdue)


def _message(it: Subject) -> str:
    record = it.record
    helper = record.job and it.ctx.cache.get(Pod, helper_key(it.sandbox, record, record.job))
    if helper and (waiting := why_waiting(helper)):
        return f"the helper pod has not started: {waiting}"
    if record.failure:
        return str(record.failure)
    for volume in it.copied_volumes() if record.phase == "Archived" else ():
        deleted = volume.metadata.deletion_timestamp
        if deleted and it.has_come(deleted + _RELEASE_PATIENCE):
            return f'it cannot wake until PVC "{volume.name}" has gone; a pod or finalizer holds it'
    if record.phase == "Suspended" and it.volumes() and it.usable_volumes() is None:
        return "one of its PVCs is missing"
    if it.rules and it.rules.archive_after and (why := why_idleness_cannot_archive(it.sandbox)):
        return f"it is never archived: {why}"
    return ""
