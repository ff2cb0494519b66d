"""Hibernation's decisions, as tables. Times are seconds from NOW, and suspendAfter is a minute."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from api import IdleRules, PersistentVolumeClaim, Pod, Sandbox, SandboxActivity, unpack
from api.model import to_json
from api.sandboxes import names
from api.sandboxes.activity import ProbeResult
from api.sandboxes.hibernation import Archive, Failure, Job, Record
from controller.hibernation import plan, records
from controller.hibernation.idle_schedule import describe_use, latest_use
from controller.hibernation.observed import Observed
from controller.hibernation.plan import Wait, next_action
from controller.hibernation.records import Outcome
from controller.hibernation.status import message_changes_at, status_of
from tests.support import pod_template, sandbox, volume

NOW = datetime(2030, 1, 1, tzinfo=UTC)
ARCHIVE = Archive(id="box-0/1", snapshot="5")
COPIED = {"data": "pvc"}
IN_THE_WAY = 'PVC "data-box" was there before, and may hold other files; delete it'


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def made(kind, **fields):
    return kind.decode(msgspec.json.encode(fields))


def ready_since(seconds, status="True"):
    return {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": at(seconds)}]}


def box(*, ready=-900, requested=False, deleting=False, claim=None, **spec):
    template = volume().replace(spec=unpack(volume().spec) | (claim or {}))
    metadata = {
        "name": "box",
        "uid": "box",
        "annotations": {names.ARCHIVE_REQUESTED: "1"} if requested else {},
        "deletionTimestamp": NOW if deleting else None,
    }
    spec = to_json(sandbox(volume_claim_templates=(template,)).spec) | spec
    status = ready_since(ready) if ready else ready_since(-900, "False")
    return made(Sandbox, metadata=metadata, spec=spec, status=status)


def activity(state="Running", *, used=-900, wake=False, asked=None, response=None):
    metadata = {"name": "box", "generation": 1 + wake}
    if response is not None:
        metadata |= ProbeResult(requested_at=at(asked), **response).patch()["metadata"]
    status = {"state": state, "suspendAfterSeconds": 60, "sleptAtGeneration": 1}
    status["probeRequestedAt"] = asked and at(asked)
    return made(SandboxActivity, metadata=metadata, spec={"activeUntil": at(used)}, status=status)


def pvc(uid="pvc", *, deleted=None, restores=False):
    metadata = {
        "name": "data-box",
        "uid": uid,
        "labels": {names.NAME_HASH: names.name_hash("box")},
        "annotations": {names.RESTORES: ARCHIVE.mark_for(box())} if restores else {},
        "deletionTimestamp": deleted and at(deleted),
    }
    return made(PersistentVolumeClaim, metadata=metadata, spec=volume().spec)


def archiver(name="box-0-save-2", *, phase="Pending", gated=False, created=-1, ended=None):
    status = {"phase": phase}
    if ended:
        terminated = {"exitCode": ended[0], "message": ended[1]}
        status["containerStatuses"] = [{"name": "archiver", "state": {"terminated": terminated}}]
    spec = {"schedulingGates": [{"name": names.ARCHIVER}] * gated}
    metadata = {"name": name, "creationTimestamp": at(created)}
    return made(Pod, metadata=metadata, spec=spec, status=status)


def rules(**changes):
    return IdleRules(suspend_after="1m", **changes)


def failure(verb, reason="StorageUnavailable", message="", when=-1, count=1):
    return Failure(verb=verb, reason=reason, message=message, at=at(when), count=count)


def given(base, record=None, **changes):
    """`record` holds changes to the base's record."""
    return replace(base, record=base.record.replace(**record or {}), **changes)


def writes(seen, ends_request=False, **changes):
    return plan.WriteRecord(seen.record.replace(**changes), ends_request)


def starts(seen, verb, requested=False, **changes):
    job = Job(verb=verb, number=seen.record.last_job + 1, requested=requested)
    return plan.StartJob(seen.record.replace(job=job, last_job=job.number, **changes))


POD = made(Pod, metadata={"name": "box"}, status=ready_since(-900))
HELD = box(operatingMode="Suspended")
RECORD = Record(version=1, uid="box", family="box-0")
IDLE = Observed(box(), RECORD, activity(), rules(), pods=[POD], volumes={"data": pvc()})
COUNTED = given(IDLE, countdown_started=at(-5))
UNUSED = given(IDLE, activity=activity(asked=-1, response={"seconds_since": {"request": 60}}))
ANNOUNCED = given(IDLE, activity=activity("Suspended"))
WOKEN = given(IDLE, activity=activity("Suspended", wake=True))
REQUESTED = given(IDLE, sandbox=box(requested=True))
SUSPENDED = given(ANNOUNCED, {"phase": "Suspended", "slept_at": at(-500)}, pods=[])
DUE = given(SUSPENDED, rules=rules(archive_after="2m", delete_after="3m"))
SAVE = {"phase": "Archiving", "volumes": COPIED, "capacities": {"data": "1Gi"}}
SAVING = given(DUE, SAVE | {"job": Job(verb="save", number=2), "last_job": 2})
STORED = {"archive": ARCHIVE, "volumes": COPIED, "last_job": 1, "last_written": 1}
COPY_RECORDED = given(SUSPENDED, STORED | {"phase": "Archived"}, activity=activity("Archived"))
ARCHIVED = given(COPY_RECORDED, volumes={})
NEW_PVC = {"data": pvc("new", restores=True)}
RESTORING = given(ARCHIVED, {"phase": "Restoring", "volumes": {}}, volumes=NEW_PVC)
RESTORED = given(IDLE, STORED, activity=activity("Waking", used=0))
GARBAGE = given(IDLE, {"last_job": 1, "last_written": 1}, rules=None)
TERMINATING = given(GARBAGE, sandbox=box(deleting=True), pods=[])
WAKE = activity("Suspended", wake=True)
UNASKED = rules(wait_for_jobs=False)
NO_LUCK = {"failure": "no response"}
GATED, STRAY = archiver(gated=True), archiver("box-0-save-1", phase="Running")
ABANDONED = writes(SAVING, phase="Suspended", job=None, last_written=2)
DECLINED = failure("save", "NotArchivable", 'volume "data" is a block device', when=0)

DECISIONS = {
    # Running
    "no rules": (given(IDLE, rules=None), Wait()),
    "not Ready": (given(COUNTED, sandbox=box(ready=None)), Wait()),
    "Ready of an earlier pod": (given(COUNTED, pods=[]), Wait()),
    "in use": (given(IDLE, activity=activity(used=0)), Wait(at(55))),
    "starting is not idleness": (given(IDLE, sandbox=box(ready=-10)), Wait(at(45))),
    "idle": (IDLE, plan.StartCountdown()),
    "counting down": (given(IDLE, countdown_started=at(-2)), Wait(at(3))),
    "never early": (given(COUNTED, activity=activity(used=-58)), Wait(at(2))),
    "an old countdown": (given(IDLE, countdown_started=at(-60)), plan.StartCountdown()),
    "counted down": (COUNTED, plan.RequestProbe()),
    "held needs no probe": (given(COUNTED, sandbox=HELD), plan.Suspend()),
    "no response": (given(COUNTED, activity=activity(asked=-800)), Wait()),
    "a probe from before the silence": (
        given(COUNTED, activity=activity(used=-60, asked=-1, response={})),
        plan.RequestProbe(),
    ),
    "a failed probe": (given(COUNTED, activity=activity(asked=-1, response=NO_LUCK)), Wait(at(59))),
    "a failed probe is repeated": (
        given(COUNTED, activity=activity(asked=-60, response=NO_LUCK)),
        plan.RequestProbe(),
    ),
    "an old response": (
        given(COUNTED, activity=activity(asked=-16, response={})),
        plan.RequestProbe(),
    ),
    "unasked, early": (given(COUNTED, rules=UNASKED, activity=activity(asked=-4)), Wait(at(2))),
    "unasked": (given(COUNTED, rules=UNASKED, activity=activity(asked=-6)), plan.Suspend()),
    "the probe found use": (
        given(IDLE, activity=activity(asked=-1, response={"seconds_since": {"job": 59}})),
        plan.RecordUse(at(-59)),
    ),
    "the probe found none": (UNUSED, plan.Suspend()),
    "discarding files": (given(UNUSED, rules=rules(discard_files=True)), plan.Suspend(True)),
    "would lose files": (given(UNUSED, would_lose_files=True), Wait()),
    "would lose files, but is to be deleted": (
        given(UNUSED, would_lose_files=True, rules=rules(delete_after="1m")),
        plan.MarkForDeletion(),
    ),
    "would lose files that are to be kept": (
        given(UNUSED, would_lose_files=True, rules=rules(delete_after="1m", keep_archive=True)),
        Wait(),
    ),
    "announced": (ANNOUNCED, plan.StopPod()),
    "woken before it stopped": (WOKEN, plan.CancelSuspension()),
    "woken, and fenced": (given(WOKEN, sandbox_written=True), Wait()),
    "nothing wakes what is held": (given(WOKEN, sandbox=HELD), plan.StopPod()),
    "a request checks storage": (REQUESTED, starts(IDLE, "check", True)),
    "a checked request": (given(REQUESTED, {"checked": True}), plan.Suspend()),
    "a withdrawn request": (given(IDLE, {"checked": True}), writes(IDLE)),
    "an impossible request": (
        given(IDLE, sandbox=box(requested=True, claim={"volumeMode": "Block"})),
        writes(IDLE, True, failure=DECLINED),
    ),
    # Suspended
    "a wake": (given(SUSPENDED, activity=WAKE), writes(SUSPENDED, phase="Running")),
    "a wake waits for the old pod": (given(SUSPENDED, activity=WAKE, pods=[POD]), Wait()),
    "no later phase": (SUSPENDED, Wait()),
    "a late suspension delays the save": (given(DUE, {"slept_at": at(-10)}), Wait(at(50))),
    "the save comes before deleteAfter": (DUE, starts(DUE, "save", **SAVE)),
    "no slot": (given(DUE, has_job_slot=False), Wait(at(3))),
    "a request needs no slot, and no delay": (
        given(DUE, {"failure": failure("save")}, sandbox=box(requested=True), has_job_slot=False),
        starts(DUE, "save", True, failure=failure("save"), **SAVE),
    ),
    "a failed save": (given(DUE, {"failure": failure("save", count=99)}), Wait(at(599))),
    "a terminating PVC": (given(DUE, volumes={"data": pvc(deleted=-1)}), Wait()),
    "deleteAfter": (given(DUE, rules=rules(delete_after="3m")), plan.MarkForDeletion()),
    "before deleteAfter": (given(DUE, rules=rules(delete_after="10m")), Wait(at(40))),
    "marked": (given(DUE, activity=activity("Deleting", wake=True)), plan.Delete()),
    # Archiving
    "no archiver pod": (SAVING, plan.CreateArchiverPod()),
    "one archiver at a time": (given(SAVING, archiver_pods=[STRAY]), Wait()),
    "gated": (given(SAVING, archiver_pods=[GATED]), plan.UngateArchiverPod(GATED)),
    "pending": (given(SAVING, archiver_pods=[archiver()]), Wait(at(599))),
    "never started": (
        given(SAVING, archiver_pods=[archiver(created=-600)]),
        plan.EndJob(records.pod_failed("the archiver pod did not start: see its events")),
    ),
    "a long save": (given(SAVING, archiver_pods=[archiver(phase="Running", created=-600)]), Wait()),
    "saved": (
        given(SAVING, archiver_pods=[archiver(ended=(0, '{"snapshot": "5"}'))]),
        plan.EndJob(Outcome(snapshot="5")),
    ),
    "a wake ends the save": (given(SAVING, activity=WAKE), ABANDONED),
    "but not one that was requested": (
        given(SAVING, activity=WAKE, sandbox=box(requested=True)),
        plan.CreateArchiverPod(),
    ),
    "a pod beside the save": (given(SAVING, pods=[POD]), ABANDONED),
    "another PVC under the save": (given(SAVING, volumes={"data": pvc("other")}), ABANDONED),
    # Archived
    "just recorded": (
        given(COPY_RECORDED, sandbox_written=True),
        plan.DeleteVolumes([pvc()], check_mounts=False),
    ),
    "recorded earlier, and woken since": (
        given(COPY_RECORDED, activity=WAKE),
        plan.DeleteVolumes([pvc()], check_mounts=True),
    ),
    "a wake waits for the PVCs": (
        given(COPY_RECORDED, activity=WAKE, volumes={"data": pvc(deleted=-1)}),
        Wait(),
    ),
    "a PVC that was not copied stays": (given(ARCHIVED, volumes={"data": pvc("other")}), Wait()),
    "woken": (given(ARCHIVED, activity=WAKE), writes(ARCHIVED, phase="Restoring", volumes={})),
    "amend": (given(ARCHIVED, sandbox=box(requested=True)), starts(ARCHIVED, "amend", True)),
    "archived, deleteAfter": (given(ARCHIVED, rules=DUE.rules), plan.MarkForDeletion()),
    # Restoring
    "no PVC yet": (given(RESTORING, volumes={}), Wait()),
    "restore": (RESTORING, starts(RESTORING, "restore", volumes={"data": "new"})),
    "never beside a pod": (given(RESTORING, pods=[POD]), Wait()),
    "never onto another PVC": (
        given(RESTORING, volumes={"data": pvc("other")}),
        writes(RESTORING, failure=failure("restore", "VolumeInTheWay", IN_THE_WAY, when=0)),
    ),
    "a failed restore": (given(RESTORING, {"failure": failure("restore", count=9)}), Wait(at(29))),
    "a lasting failure": (
        given(RESTORING, {"failure": failure("restore", "ArchiveDamaged", count=99)}),
        Wait(at(599)),
    ),
    "expired": (
        given(RESTORING, sandbox=box(shutdownTime=NOW)),
        writes(RESTORING, phase="Archived"),
    ),
    "restored, not Ready": (given(RESTORED, pods=[]), Wait()),
    "restored, and the PVC went": (given(RESTORED, volumes={}), plan.RestoreAgain()),
    "restored and Ready": (RESTORED, plan.ReleaseArchive()),
    "garbage": (GARBAGE, starts(GARBAGE, "remove")),
    "garbage waits for Ready": (given(GARBAGE, pods=[]), Wait()),
    # Terminating
    "its pod goes first": (given(TERMINATING, pods=[POD]), plan.DeletePods([POD])),
    "its archive becomes garbage": (given(TERMINATING, STORED), writes(TERMINATING)),
    "unless a copy needs it": (
        given(TERMINATING, STORED, archive_is_shared=True),
        writes(TERMINATING, swept=1),
    ),
    "its old archiver goes": (given(TERMINATING, archiver_pods=[STRAY]), plan.DeletePods([STRAY])),
    "its garbage is removed": (TERMINATING, starts(TERMINATING, "remove")),
    "nothing is left": (given(TERMINATING, {"swept": 1}), Wait()),
}


@pytest.mark.parametrize("case", DECISIONS)
def test_next_action(case):
    seen, expected = DECISIONS[case]
    assert next_action(seen, NOW) == expected


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (box(claim={"volumeMode": "Block"}), "block device"),
        (box(claim={"accessModes": ["ReadWriteMany"]}), "other pods"),
        (box(claim={"volumeName": "mine"}), "existing PersistentVolume"),
        (box(persistentVolumeClaimRetentionPolicy={"whenDeleted": "Retain"}), "retained"),
    ],
)
def test_volumes_that_could_not_come_back_stay(odd, why):
    seen = given(SUSPENDED, sandbox=odd, rules=rules(archive_after="1m"))
    assert next_action(seen, NOW) == Wait()
    assert why in status_of(seen, "Suspended", NOW).message


@pytest.mark.parametrize(
    ("seen", "state", "seconds", "text"),
    [
        (given(IDLE, activity=activity(asked=-1)), "Running", 5, "no router has asked"),
        (given(COPY_RECORDED, volumes={"data": pvc(deleted=-1)}), "Archived", 9, 'PVC "data-box"'),
    ],
)
def test_a_wait_is_named_once_it_is_overdue(seen, state, seconds, text):
    assert status_of(seen, state, NOW).message == ""
    assert message_changes_at(seen, NOW) == at(seconds)
    assert text in status_of(seen, state, at(seconds)).message


@pytest.mark.parametrize(
    ("ages", "container", "waits", "what"),
    [
        ({"job": 0, "request": 9}, {}, True, "a background job"),
        ({"job": 0, "request": 9}, {}, False, "a request"),
        ({"job": 0, "connection": 0}, {}, False, "a connection or a forwarded port"),
        ({"briefExec": 1}, {}, True, "kubectl exec"),
        ({"briefExec": 1}, {"livenessProbe": {"exec": {}}}, True, None),
        ({"briefExec": 1}, {"startupProbe": {"exec": {}}}, True, "kubectl exec"),
        ({"exec": 1}, {"livenessProbe": {"exec": {}}}, True, "kubectl exec"),
        ({"briefConnection": 1}, {"readinessProbe": {"tcpSocket": {"port": 1}}}, True, None),
    ],
)
def test_what_counts_as_use(ages, container, waits, what):
    result = ProbeResult(requested_at=NOW, seconds_since=ages)
    probed = sandbox(pod_template=pod_template(container=container))
    use = latest_use(result, probed, rules(wait_for_jobs=waits))
    assert (use and describe_use(use.kind)) == what
