"""Decide what hibernation does next to one Sandbox. No I/O.

    Running -> Suspended -> Archiving -> Archived -> Restoring -> Running

A wake from Suspended or Archiving goes back the way that it came. The SandboxActivity settles races
with the proxies, so it shows a suspension before the record does, and a wake after the record does.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

from api import PersistentVolumeClaim, Pod
from api.clock import later
from api.sandboxes import names
from api.sandboxes.hibernation import LASTING_FAILURES, Failure, Record, Verb, has_expired
from controller.hibernation import idle_schedule, records
from controller.hibernation.desired import outcome_of, why_waiting
from controller.hibernation.idle_schedule import due, why_idleness_cannot_archive, why_unarchivable
from controller.hibernation.observed import Observed, uids_of

_LONGEST_COUNTDOWN_SECONDS = 5
_COUNTDOWN_VALID_FOR = timedelta(minutes=1)
_JOB_SLOT_POLL = timedelta(seconds=3)
_POD_START_TIMEOUT = timedelta(minutes=10)
_LONGEST_RETRY_SECONDS = {"awaited": 30, "other": 600}


class Action(msgspec.Struct):
    """Each but Wait changes what is observed, so that the next decision is another one."""


class Wait(Action):
    until: datetime | None = None
    """None waits for an object to change."""


class StartCountdown(Action):
    """Check that the API server responds, and note when it did."""


class RequestProbe(Action):
    """Have a router ask the sandbox whether it is in use."""


class RecordUse(Action):
    """Count the use that a probe found as activity."""

    at: datetime


class Suspend(Action):
    """Announce the suspension in the SandboxActivity, where a proxy's report can defeat it."""

    discards_files: bool = False


class StopPod(Action):
    """Put the announced suspension in the record. The Sandbox reconciler then deletes the pod."""


class CancelSuspension(Action):
    """Move the Sandbox's version, because an earlier StopPod may still be on its way."""


class WriteRecord(Action):
    record: Record
    ends_request: bool = False
    """The same write tells a user who asked for an archive that the result is in the record."""


class StartJob(Action):
    """Write a record with a new job: to check storage, or save, amend, restore or remove."""

    record: Record


class CreateArchiverPod(Action):
    """Create the pod for the record's job, behind a scheduling gate."""


class UngateArchiverPod(Action):
    pod: Pod


class EndJob(Action):
    outcome: records.Outcome


class DeleteVolumes(Action):
    """Delete the PVCs that the recorded archive was copied from."""

    volumes: Sequence[PersistentVolumeClaim]
    check_mounts: bool
    """An earlier reconcile recorded the archive but deleted nothing, so the PVCs can still stay."""


class RestoreAgain(Action):
    """Go back to Restoring, because a restored PVC has gone."""


class ReleaseArchive(Action):
    """The pod is Ready on the restored volumes, so the record drops the archive."""


class MarkForDeletion(Action):
    """Announce the deletion in the SandboxActivity, where a wake request can defeat it."""


class Delete(Action):
    """Delete the Sandbox, or the claim or short form that it belongs to."""


class DeletePods(Action):
    pods: Sequence[Pod]


def next_action(seen: Observed, now: datetime) -> Action:
    if seen.sandbox.deleting:
        return _while_terminating(seen, now)
    if seen.activity.status.state == "Deleting":
        return Delete()
    if seen.lost_restored_volumes:
        return RestoreAgain()
    for_phase = {
        "Running": _while_running,
        "Suspended": _while_suspended,
        "Archiving": _while_archiving,
        "Archived": _while_archived,
        "Restoring": _while_restoring,
    }[seen.record.phase]
    return _first_of(for_phase(seen, now), _follow_job(seen, now), _remove_garbage(seen, now))


def _while_running(seen: Observed, now: datetime) -> Action:
    record = seen.record
    if seen.activity.status.state == "Suspended":
        if not seen.should_wake(now):
            return StopPod()
        if not seen.sandbox_written:
            return CancelSuspension()
    if record.archive and seen.ready:
        return ReleaseArchive()
    if seen.archive_requested and (why := why_unarchivable(seen.sandbox)):
        return _decline_request(seen, why, now)
    if not seen.activity.awake:
        return Wait()
    if seen.archive_requested:
        return Suspend() if record.checked or seen.held(now) else _start(seen, "check", record, now)
    if record.checked:  # The request was withdrawn, and the next one needs a check of its own.
        return WriteRecord(record.replace(checked=False))
    return _stop_if_idle(seen, now)


def _stop_if_idle(seen: Observed, now: datetime) -> Action:
    """A sandbox that is not Ready stays up: it may be starting, and someone may be waiting."""
    rules, activity = seen.rules, seen.activity
    if not (rules and activity.has_started and (seen.ready or seen.held(now))):
        return Wait()
    span = idle_schedule.span_until_stop(rules, seen.would_lose_files)
    length, idle_at = idle_schedule.length_of(span), due(span, seen)
    if not (length and idle_at):
        return Wait()
    stop = _delete_if_due(seen, now) if seen.would_lose_files else Suspend(rules.discard_files)
    if seen.held(now):  # Nothing runs that could be probed.
        return _after_countdown(seen, idle_at, stop, now)

    probe = _after_countdown(seen, idle_at, RequestProbe(), now)
    asked, response = activity.status.probe_requested_at, activity.probe_response
    if asked is None or asked < idle_at:
        return probe
    if response is None or response.failure:
        if not rules.wait_for_jobs:
            return _after_countdown(seen, asked + idle_schedule.probe_timeout(activity), stop, now)
        retry = asked + idle_schedule.probe_retry_delay(activity)
        return _at(retry, probe, now) if response else Wait()
    use = idle_schedule.latest_use(response, seen.sandbox, rules)
    use = use if use and use.seconds_ago < length.total_seconds() else None
    if use and use.kind == "job" and rules.freeze_jobs:  # To record it would thaw the job.
        return _at(asked + idle_schedule.probe_retry_delay(activity), probe, now)
    if now > asked + idle_schedule.PROBE_VALID_FOR:
        return probe
    return RecordUse(now - timedelta(seconds=use.seconds_ago)) if use else stop


def _after_countdown(seen: Observed, moment: datetime, action: Action, now: datetime) -> Action:
    """A guard: silence may only mean that the API server was away, and nobody could report.

    So the action waits until the proxies have had some seconds since it was seen to respond.
    """
    seconds = min(seen.activity.status.suspend_after_seconds / 2, _LONGEST_COUNTDOWN_SECONDS)
    length, started = timedelta(seconds=seconds), seen.countdown_started
    if now < moment - length:
        return Wait(moment - length)
    if started is None or now >= started + _COUNTDOWN_VALID_FOR:
        return StartCountdown()
    return _at(max(moment, started + length), action, now)


def _while_suspended(seen: Observed, now: datetime) -> Action:
    rules, volumes = seen.rules, seen.usable_volumes
    if seen.pods:  # Even a wake waits, or a request could reach the pod that is about to go.
        return Wait()
    if seen.archive_requested:
        why = why_unarchivable(seen.sandbox)
        if why or volumes is None:
            return _decline_request(seen, why or "one of its PVCs is missing", now)
        return _save(seen, now)
    if seen.should_wake(now):
        return WriteRecord(seen.record.replace(phase="Running", failure=None))
    if not (rules and rules.archive_after and seen.volumes):
        return _delete_if_due(seen, now)
    if why_idleness_cannot_archive(seen.sandbox):
        return Wait() if rules.keep_archive else _delete_if_due(seen, now)
    return _at(due(rules.archive_after, seen), _save(seen, now), now) if volumes else Wait()


def _save(seen: Observed, now: datetime) -> Action:
    record = seen.record_without_archive().replace(
        phase="Archiving",
        volumes=uids_of(seen.volumes),
        capacities=records.capacities_of(seen.volumes),
    )
    return _start(seen, "save", record, now)


def _decline_request(seen: Observed, why: str, now: datetime) -> Action:
    failure = Failure(verb="save", reason="NotArchivable", message=why, at=now)
    return WriteRecord(seen.record.replace(failure=failure), ends_request=True)


def _while_archiving(seen: Observed, now: datetime) -> Action:
    unwanted = seen.should_wake(now) or why_idleness_cannot_archive(seen.sandbox)
    if seen.record.job and (seen.archive_requested or not unwanted):
        return Wait()
    return WriteRecord(records.abandoned(seen.record).replace(phase="Suspended"))


def _while_archived(seen: Observed, now: datetime) -> Action:
    record = seen.record
    # The copied PVCs go even after a wake request, because a delete may be on its way.
    if copied := seen.recorded_volumes:
        left = [volume for volume in copied if not volume.deleting]
        intact = len(left) == len(record.volumes)
        return DeleteVolumes(left, intact and not seen.sandbox_written) if left else Wait()
    if seen.archive_requested and record.archive and not record.archive.borrowed:
        return _start(seen, "amend", record, now)
    if record.job:
        return Wait()
    if seen.archive_requested and has_expired(seen.sandbox, now):
        return _decline_request(seen, "it has expired, and its archive is another sandbox's", now)
    if seen.archive_requested or seen.should_wake(now):
        return WriteRecord(record.replace(phase="Restoring", volumes={}, failure=None))
    return _delete_if_due(seen, now)


def _while_restoring(seen: Observed, now: datetime) -> Action:
    record, failure = seen.record, seen.record.failure
    if seen.pods or record.job:
        return Wait()
    if seen.archive_requested and failure and failure.reason in LASTING_FAILURES:
        return WriteRecord(record, ends_request=True)
    if has_expired(seen.sandbox, now):  # It gets no more PVCs.
        return WriteRecord(record.replace(phase="Archived"))
    if why := _guard_against_wiping_other_volumes(seen):
        if failure and failure.message == why:
            return Wait()
        refusal = Failure(verb="restore", reason="VolumeInTheWay", message=why, at=now)
        return WriteRecord(record.replace(failure=refusal, volumes={}))
    if failure and failure.reason == "VolumeInTheWay":
        return WriteRecord(record.replace(failure=None))
    if seen.usable_volumes is None:
        return Wait()
    record = record.replace(volumes=uids_of(seen.volumes))
    if seen.volumes and record.archive:
        return _start(seen, "restore", record, now)
    return WriteRecord(record.replace(phase="Running"))


def _guard_against_wiping_other_volumes(seen: Observed) -> str:
    """A restore wipes its PVCs, so each must have been made for it. Says why not."""
    mark = seen.record.archive.mark_for(seen.sandbox) if seen.record.archive else None
    for volume in seen.volumes.values():
        if volume.annotations.get(names.RESTORES) != mark and not volume.deleting:
            return f'PVC "{volume.name}" was there before, and may hold other files; delete it'
    return ""


def _delete_if_due(seen: Observed, now: datetime) -> Action:
    return _at(due(seen.rules.delete_after, seen), MarkForDeletion(), now) if seen.rules else Wait()


def _while_terminating(seen: Observed, now: datetime) -> Action:
    """Remove its archive. The caller has established that the archive is not to be kept."""
    record = seen.record
    # Without this, storage that is down would keep the sandbox running.
    if pods := [pod for pod in seen.pods if not pod.deleting]:
        return DeletePods(pods)
    if record.archive or (record.job and record.job.verb != "remove"):
        return WriteRecord(records.abandoned(seen.record_without_archive()))
    if not records.has_garbage(record):
        return Wait()
    if strays := [p for p in seen.archiver_pods if p.name != record.pod_name and not p.deleting]:
        return DeletePods(strays)
    return _first_of(_follow_job(seen, now), _start(seen, "remove", record, now))


def _remove_garbage(seen: Observed, now: datetime) -> Action:
    """While it hibernates, the next save removes what a failed one left."""
    settled = not seen.record.hibernating and (seen.ready or seen.held(now))
    wanted = settled and records.has_garbage(seen.record)
    return _start(seen, "remove", seen.record, now) if wanted else Wait()


def _start(seen: Observed, verb: Verb, record: Record, now: datetime) -> Action:
    """A job waits for the one before it, for the delay after a failure, and for a slot."""
    requested = seen.archive_requested and verb in ("check", "save", "amend")
    failure, awaited = record.failure, requested or verb == "restore"
    if record.job:
        return Wait()
    if failure and failure.verb == verb and not requested:
        retry = _retry_time(failure, awaited or seen.sandbox.deleting)
        if now < retry:
            return Wait(retry)
    if not (awaited or seen.has_job_slot):
        return Wait(now + _JOB_SLOT_POLL)
    return StartJob(records.begun(record, verb, requested))


def _retry_time(failure: Failure, awaited: bool) -> datetime:
    soon = awaited and failure.reason not in LASTING_FAILURES
    longest = _LONGEST_RETRY_SECONDS["awaited" if soon else "other"]
    return later(failure.at, timedelta(seconds=min(2 ** min(failure.count - 1, 10), longest)))


def _follow_job(seen: Observed, now: datetime) -> Action:
    job, pod = seen.record.job, seen.job_pod
    if job is None:
        return Wait()
    if job.mounts_volumes and (seen.pods or not seen.volumes_match_record):
        return WriteRecord(records.abandoned(seen.record))  # Its result could not be trusted.
    if pod is None:
        return CreateArchiverPod() if all(other.ended for other in seen.archiver_pods) else Wait()
    if any(gate.name == names.ARCHIVER for gate in pod.spec.scheduling_gates) and not pod.deleting:
        return UngateArchiverPod(pod)
    if outcome := outcome_of(pod):
        return EndJob(outcome)
    if pod.status.phase == "Running":
        return Wait()
    why = f"the archiver pod did not start: {why_waiting(pod) or 'see its events'}"
    return _at(pod.created + _POD_START_TIMEOUT, EndJob(records.pod_failed(why)), now)


def _at(moment: datetime | None, action: Action, now: datetime) -> Action:
    """None means never."""
    return action if moment and moment <= now else Wait(moment)


def _first_of(*actions: Action) -> Action:
    """The first that does something, or else the shortest wait."""
    moments = []
    for action in actions:
        if not isinstance(action, Wait):
            return action
        moments.append(action.until)
    return Wait(min(filter(None, moments), default=None))
