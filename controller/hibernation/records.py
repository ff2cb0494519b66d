"""How the hibernation record changes, and the patch that stores it. No I/O."""

import secrets
from datetime import datetime

from api import Model, Sandbox, SandboxClaim, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import Archive, Failure, Job, Record, Verb
from controller.hibernation.observed import Volumes


class Outcome(Model):
    """How a job ended, as the archiver writes it in its termination message."""

    reason: str = ""
    """Empty if it succeeded."""
    message: str = ""
    untouched: bool = False
    """It failed before it stored anything."""
    snapshot: str = ""
    size: int = 0
    user: int = 0
    """With `groups`, who could do the job that this archiver could not."""
    groups: tuple[int, ...] = ()


def pod_failed(message: str, *, untouched: bool = False) -> Outcome:
    return Outcome(reason="HelperFailed", message=message, untouched=untouched)


def patch_for(sandbox: Sandbox, record: Record, ends_request: bool) -> Json:
    """One write holds the record, its finalizer, and the end of a user's request."""
    patch, current = record.patch(), sandbox.metadata.finalizers
    if (needed := _needs_finalizer(record)) != (names.ARCHIVE_FINALIZER in current):
        others = [name for name in current if name != names.ARCHIVE_FINALIZER]
        patch["metadata"]["finalizers"] = [*others, names.ARCHIVE_FINALIZER] if needed else others
    if ends_request:
        patch["metadata"]["annotations"][names.ARCHIVE_REQUESTED] = None
    return patch


def must_be_written(record: Record, stored: Record, sandbox: Sandbox) -> bool:
    """A Sandbox that has never hibernated needs none. One that was replaced whole gets it back."""
    if names.HIBERNATION not in sandbox.annotations:
        return record.archive is not None
    has_finalizer = names.ARCHIVE_FINALIZER in sandbox.metadata.finalizers
    return record != stored or has_finalizer != _needs_finalizer(record)


def refreshed(record: Record, sandbox: Sandbox, keep: bool | None) -> Record:
    """`keep` is the policy's keepArchive, if a policy is left to say."""
    own = record if record.uid == sandbox.uid else _adopted(record, sandbox)
    return own if keep is None else own.replace(keep=keep)


def _adopted(record: Record, sandbox: Sandbox) -> Record:
    """A record of this Sandbox's own, in place of none or of one that came with a copy."""
    name = (sandbox.controller_key(SandboxClaim) or sandbox.key).name
    family = f"{name[:36].rstrip('-.')}-{secrets.token_hex(4)}"
    own = Record(version=1, uid=sandbox.uid, family=family)
    if record.archive is None:
        return own
    return own.replace(
        phase="Archived" if record.phase == "Archived" else "Restoring",
        archive=record.archive.replace(kept=True, borrowed=True),
        capacities=record.capacities,
    )


def capacities_of(volumes: Volumes) -> dict[str, str]:
    requests = {name: unpack(v.spec)["resources"]["requests"] for name, v in volumes.items()}
    return {name: str(request["storage"]) for name, request in requests.items()}


def has_garbage(record: Record) -> bool:
    in_use = record.archive and not record.archive.kept
    return record.last_written > record.swept and not in_use


def is_unfinished(record: Record) -> bool:
    return bool(record.hibernating or record.archive or record.job or has_garbage(record))


def _needs_finalizer(record: Record) -> bool:
    return record.last_written > record.swept or bool(record.job and record.job.verb == "save")


def begun(record: Record, verb: Verb, requested: bool) -> Record:
    number = record.last_job + 1
    return record.replace(job=Job(verb=verb, number=number, requested=requested), last_job=number)


def suspended(record: Record, now: datetime) -> Record:
    """A request that was declined while it ran is over."""
    failure = None if record.failure and record.failure.verb == "save" else record.failure
    return record.replace(phase="Suspended", slept_at=now, checked=False, failure=failure)


def abandoned(record: Record) -> Record:
    """Whatever a save has stored so far is now garbage."""
    if record.job and record.job.verb == "save":
        return record.replace(job=None, phase="Suspended", last_written=record.job.number)
    return record.replace(job=None)


def ended(record: Record, outcome: Outcome, now: datetime) -> Record:
    assert record.job
    job, over = record.job, record.replace(job=None, failure=None)
    # Nothing was ever sealed, and there is no storage to look in.
    nothing_there = outcome.reason == "StorageNotConfigured" and record.last_sealed <= record.swept
    if job.verb == "remove" and (nothing_there or not outcome.reason):
        return over.replace(swept=record.last_written)
    if outcome.user and not job.user:
        number = record.last_job + 1
        again = job.replace(number=number, user=outcome.user, groups=outcome.groups)
        return record.replace(job=again, last_job=number)
    if outcome.reason:
        return _failed(record, job, outcome, now)
    if job.verb == "check":
        return over.replace(checked=not record.hibernating)
    if job.verb == "restore":
        return over.replace(phase="Running")
    if job.verb == "save":
        archive = Archive(
            id=f"{record.family}/{job.number}",
            snapshot=outcome.snapshot,
            size=outcome.size,
        )
        over = over.replace(
            phase="Archived",
            archive=archive,
            last_written=job.number,
            last_sealed=job.number,
        )
    return _kept(over) if job.requested else over


def _kept(record: Record) -> Record:
    assert record.archive
    return record.replace(
        archive=record.archive.replace(kept=True),
        swept=record.last_written,
        last_kept=record.archive.id,
    )


def _failed(record: Record, job: Job, outcome: Outcome, now: datetime) -> Record:
    verb = "save" if job.verb == "check" else job.verb
    earlier = record.failure.count if record.failure and record.failure.verb == verb else 0
    failure = Failure(
        verb=verb, reason=outcome.reason, message=outcome.message, at=now, count=earlier + 1
    )
    after = abandoned(record).replace(failure=failure)
    return after.replace(last_written=record.last_written) if outcome.untouched else after
