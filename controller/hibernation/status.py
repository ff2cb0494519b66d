"""A SandboxActivity's status, from what was observed. No I/O."""

from datetime import datetime, timedelta

from api import IdleRules, SandboxActivity
from api.clock import later
from api.sandboxes import names
from api.sandboxes.activity import ActivityStatus, State
from api.sandboxes.idle import seconds_in
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod
from controller.hibernation import freezing, idle_schedule
from controller.hibernation.desired import why_waiting
from controller.hibernation.observed import Observed

_VOLUME_DELETION_TIMEOUT = timedelta(seconds=10)
_UNASKED = "set idle.waitForJobs: false to suspend it unasked"


def state_of(seen: Observed, now: datetime) -> State:
    if seen.record.hibernating:
        return seen.record.phase
    was_down = seen.activity.status.state is not None and not seen.activity.has_started
    return "Waking" if was_down and not (seen.ready or seen.held(now)) else "Running"


def status_of(seen: Observed, state: State, now: datetime) -> ActivityStatus:
    activity, rules, archive, held = seen.activity, seen.rules, seen.record.archive, seen.held(now)
    why_up = _why_up(seen, rules, now) if rules and state == "Running" and not held else ""
    of_freezing = [freezing.message(seen, now), seen.cpu_trouble] if state == "Running" else []
    status = activity.status.replace(
        state=state,
        message="; ".join(filter(None, [*of_freezing, why_up, _why_stuck(seen, now)])),
        freezing=freezing.rules_of(seen, now),
        ignored_requests=rules.ignore_requests if rules else (),
        archive=archive.id if archive else "",
        record=seen.sandbox.annotations.get(names.HIBERNATION, "") if archive else "",
        suspend_after_seconds=(rules and seconds_in(rules.suspend_after or "")) or 0,
        probe_requested_at=activity.status.probe_requested_at if state == "Running" else None,
        held=held,
    )
    if state not in ("Running", "Waking") and (activity.awake or held):
        status = status.replace(slept_at_generation=activity.metadata.generation)
    status = _timed(status, activity, now)
    is_frozen = state == "Running" and freezing.is_frozen(seen, now)
    return status.replace(state="Frozen") if is_frozen else status


def message_changes_at(seen: Observed, now: datetime) -> datetime | None:
    """When time alone will next change the status's message."""
    moments = [_probe_deadline(seen.activity), *_volume_deadlines(seen).values()]
    return min((moment for moment in moments if moment and moment > now), default=None)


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


def _why_up(seen: Observed, rules: IdleRules, now: datetime) -> str:
    activity, result = seen.activity, seen.activity.probe_result
    if seen.would_lose_files:
        return _why_never_suspended(seen, rules)
    if rules.wait_for_jobs and (deadline := _probe_deadline(activity)) and deadline <= now:
        return f"kept up: no router has asked it whether it is in use; {_UNASKED}"
    if result is None:
        return ""
    if activity.spec.active_until > later(result.requested_at, idle_schedule.PROBE_VALID_FOR):
        return ""  # Something else has kept it up since.
    if result.failure:
        return f"kept up: {result.failure}; {_UNASKED}" if rules.wait_for_jobs else ""
    use = idle_schedule.latest_use(result, seen.sandbox, rules)
    recent = use and use.seconds_ago < activity.status.suspend_after_seconds
    return f"kept up by {idle_schedule.describe_use(use.kind)}" if use and recent else ""


def _why_never_suspended(seen: Observed, rules: IdleRules) -> str:
    remedy = "mount one there, or set idle.discardFiles: true"
    if workspace_outlives_pod(seen.sandbox):
        remedy = "the next pod will have one, so copy the files out, then suspend and resume it"
    if span := idle_schedule.span_until_stop(rules, would_lose_files=True):
        remedy += f". It is still deleted after {span} of idleness"
    return f"it is never suspended: no volume holds {workspace_of(seen.sandbox)}; {remedy}"


def _why_stuck(seen: Observed, now: datetime) -> str:
    if seen.job_pod and (waiting := why_waiting(seen.job_pod)):
        return f"the archiver pod has not started: {waiting}"
    if seen.record.failure:
        return str(seen.record.failure)
    for name, deadline in _volume_deadlines(seen).items():
        if deadline <= now:
            return f'it cannot wake until PVC "{name}" has gone; a pod or finalizer holds it'
    if seen.record.phase == "Suspended" and seen.volumes and seen.usable_volumes is None:
        return "one of its PVCs is missing"
    archives = seen.rules and seen.rules.archive_after
    if archives and (why := idle_schedule.why_idleness_cannot_archive(seen.sandbox)):
        return f"it is never archived: {why}"
    return ""


def _probe_deadline(activity: SandboxActivity) -> datetime | None:
    asked = None if activity.probe_response else activity.status.probe_requested_at
    return asked and asked + idle_schedule.probe_timeout(activity)


def _volume_deadlines(seen: Observed) -> dict[str, datetime]:
    """By name, when each archived PVC that is terminating should have gone."""
    return {
        volume.name: volume.metadata.deletion_timestamp + _VOLUME_DELETION_TIMEOUT
        for volume in seen.recorded_volumes
        if volume.metadata.deletion_timestamp and seen.record.phase == "Archived"
    }
