"""The record of a Sandbox's hibernation: JSON in an annotation of the Sandbox itself.

It is there so that nothing else need exist, or be readable, for a controller to know that the
volumes are in an archive. docs/hibernation.md describes the format.
"""

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from api.frozen import EMPTY
from api.model import Json, Model
from api.resource import Resource
from api.sandboxes.activity import SandboxActivity
from api.sandboxes.names import HIBERNATION
from api.sandboxes.sandbox import Sandbox

ARCHIVE_SECRET = "sandbox-archive"
ARCHIVER_ACCOUNT = "sandbox-archiver"  # archiver pods use it where it exists, for workload identity
ARCHIVE_ID = r"[a-z0-9][-a-z0-9.]{0,62}/[1-9][0-9]{0,8}"

# The reasons of Ready.
IDLE = "SandboxIdle"
ARCHIVED = "SandboxArchived"
RESTORING = "SandboxRestoring"
# Failures that last until a user acts.
LASTING_FAILURES = (
    "ArchiveMissing",
    "ArchiveDamaged",
    "WrongPassword",
    "UnknownFormat",
    "VolumeInTheWay",
    "OwnersNotRestorable",
)

Phase: TypeAlias = Literal["Running", "Suspended", "Archiving", "Archived", "Restoring"]
Verb: TypeAlias = Literal["check", "save", "amend", "restore", "remove"]


class Archive(Model):
    id: str
    snapshot: str
    """restic's hash of the content, so that no other archive can pass for this one."""
    size: int = 0
    kept: bool = False
    """It is not this Sandbox's to remove."""
    borrowed: bool = False
    """Another Sandbox made it."""

    def mark_for(self, sandbox: Resource) -> str:
        """A restore wipes only PVCs that bear this."""
        return f"{self.id} for {sandbox.uid}"


class Job(Model):
    """An archiver pod's work. No two of one Sandbox have the same number."""

    verb: Verb
    number: int
    requested: bool = False
    """A user asked for it."""
    user: int = 0
    """If not 0, it runs as this user, because the job before found that the files are theirs."""
    groups: tuple[int, ...] = ()

    @property
    def mounts_volumes(self) -> bool:
        return self.verb in ("save", "restore")


class Failure(Model):
    verb: Verb
    reason: str
    message: str
    at: datetime
    count: int = 1

    def __str__(self) -> str:
        doing = {"restore": "restore it", "remove": "remove its archive"}.get(self.verb)
        return f"cannot {doing or 'archive it'} ({self.reason}): {self.message}"


class Record(Model):
    """What the Sandbox reconciler obeys. Only the hibernation reconciler changes its phase."""

    version: Literal[1]
    uid: str = ""
    """Of the Sandbox that it was written for. On a copy, only the archive counts."""
    family: str = ""
    """What the IDs of its archives start with."""
    phase: Phase = "Running"
    slept_at: datetime | None = None
    archive: Archive | None = None
    volumes: Mapping[str, str] = EMPTY
    """The UIDs of the PVCs that are being copied, or that the archive came from or went into."""
    capacities: Mapping[str, str] = EMPTY
    """The sizes of the archived PVCs, which may have been enlarged."""
    job: Job | None = None
    failure: Failure | None = None
    checked: bool = False
    """A check has found storage usable, so the pod may stop for a user's request."""
    last_job: int = 0
    last_written: int = 0
    """The highest number under which something may have been stored."""
    last_sealed: int = 0
    swept: int = 0
    """What was stored under numbers up to this one has been removed, or is kept."""
    keep: bool = False
    """The policy's keepArchive. The policy may be deleted before the Sandbox is."""
    last_kept: str = ""
    """The ID of the archive that a user last asked for."""

    @property
    def hibernating(self) -> bool:
        return self.phase != "Running"

    @property
    def pod_name(self) -> str:
        """The archiver pod of its job, if it has one."""
        return f"{self.family}-{self.job.verb}-{self.job.number}" if self.job else ""

    def patch(self) -> Json:
        return {"metadata": {"annotations": {HIBERNATION: msgspec.json.encode(self).decode()}}}


class UnreadableRecord(Exception):
    pass


NO_RECORD = Record(version=1)


def record_of(sandbox: Resource, activity: SandboxActivity | None = None) -> Record:
    """Raises UnreadableRecord, which must never be taken for "no archive"."""
    spare = activity.status.record if activity else ""
    text = sandbox.annotations.get(HIBERNATION, spare or None)
    return NO_RECORD if text is None else _decode(text)


@functools.lru_cache(maxsize=1024)
def _decode(text: str) -> Record:
    try:
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnreadableRecord(f"the annotation {HIBERNATION} cannot be read: {error}") from None


def readable_record_of(sandbox: Resource) -> Record:
    """For those who only report. An unreadable one reads as none."""
    try:
        return record_of(sandbox)
    except UnreadableRecord:
        return NO_RECORD


def is_held(sandbox: Sandbox, now: datetime) -> bool:
    """Whether no request may wake it: a user suspended it, or it has expired or finished."""
    reason = sandbox.status.reason("Ready")
    failed = reason == "PodFailed" and sandbox.spec.failed_pod_policy != "Recreate"
    ended = reason in ("SandboxExpired", "PodSucceeded")
    return sandbox.suspended or failed or ended or has_expired(sandbox, now)


def has_expired(sandbox: Sandbox, now: datetime) -> bool:
    return sandbox.spec.shutdown_time is not None and sandbox.spec.shutdown_time <= now
