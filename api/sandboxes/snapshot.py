"""The kinds by which users ask for a snapshot, a fork and a rollback."""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.conditions import Condition, Status
from api.crd.markers import immutable, limits, validation
from api.model import Model
from api.resource import Column, Key, Resource
from api.sandboxes.idle import Span
from api.sandboxes.names import AWAITING_FILES, OUR_GROUP, SNAPSHOT
from api.sandboxes.policy import marked_with
from api.sandboxes.sandbox import AGE_COLUMN, MESSAGE_COLUMN, REASON_COLUMN

GUARD = "sandbox-snapshot-guard"  # the admission policy that checks who may copy what
GUARD_PROBE = "is-the-guard-installed"  # it refuses a dry run of this name
USE_VERB = "use"  # what RBAC must grant on a snapshot, to fork it or to roll back to it
MOST_FORKS = 100
LONGEST_NAME = 50  # of a snapshot or a fork, which leaves room for a suffix
ARCHIVED = "Archived"  # a snapshot's condition

# The reason of Ready for a Sandbox that awaits files, and how its annotation may start.
AWAITING = "AwaitingFiles"
FORKING, SEEDING = "fork/", "snapshot/"

Phase: TypeAlias = Literal["Pending", "Succeeded", "Failed"]
Method: TypeAlias = Literal["CSI", "Copy"]

_Name: TypeAlias = Annotated[
    str, limits(maxLength=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
]
_FIXED = "cannot be changed; create another"
_PHASE_COLUMN = Column("Phase", ".status.phase")
_HOST_NAME = {
    "rule": f"self.metadata.name.matches('^[a-z]([-a-z0-9]{{0,{LONGEST_NAME - 2}}}[a-z0-9])?$')",
    "message": f"metadata.name names sandboxes: up to {LONGEST_NAME} lower-case letters, digits"
    " and '-', starting with a letter",
}


class RequestStatus(Status, omit_empty=True):
    phase: Phase | None = None
    """Succeeded and Failed are final. The condition Ready says why."""
    paused_ms: Annotated[int, Meta(ge=0)] = 0
    """For how long the source's processes stood still."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class SandboxSnapshotSpec(Model):
    sandbox: Annotated[_Name, immutable(_FIXED)]
    """The name of the Sandbox whose workspace is copied. For a claim, see its status."""
    ttl: Span = "7d"
    """It is deleted this long after its creation, unless a template or a request still needs it."""
    direct: Annotated[bool, immutable(_FIXED)] = False
    """Copy the files even where a CSI driver could take a snapshot of the volume."""
    archive: bool = False
    """Also put it in the namespace's object storage, where it stays until it is deleted there."""


class SandboxSnapshotStatus(RequestStatus, omit_empty=True):
    method: Method | None = None
    """CSI: a VolumeSnapshot holds the files. Copy: a volume of its own does."""
    source: str = ""
    """As JSON, what a fork needs to know of the sandbox, which may have gone by then."""
    volume_snapshot: str = ""
    """The name of its VolumeSnapshot."""
    size_bytes: Annotated[int, Meta(ge=0)] = 0
    """Of a Copy."""
    expires_at: datetime | None = None
    """When its ttl is over."""
    archive: str = ""
    """The ID of its archive, for `sandboxctl restore`."""


class SandboxSnapshot(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxs",),
    columns=(
        Column("Sandbox", ".spec.sandbox"),
        _PHASE_COLUMN,
        Column("Method", ".status.method"),
        Column("Expires", ".status.expiresAt"),
        AGE_COLUMN,
        Column("Archive", ".status.archive", wide=True),
        MESSAGE_COLUMN,
    ),
    rules=(_HOST_NAME,),
):
    """A sandbox's workspace at one moment: files, and not memory. It outlives the sandbox."""

    spec: SandboxSnapshotSpec
    """The desired state."""
    status: SandboxSnapshotStatus = SandboxSnapshotStatus()
    """The observed state. Conditions: Ready and, with spec.archive, Archived."""


class SandboxForkSpec(Model):
    sandbox: _Name | None = None
    """The name of the Sandbox to fork. Give this or snapshot."""
    snapshot: _Name | None = None
    """The name of the SandboxSnapshot to fork."""
    count: Annotated[int, Meta(ge=1, le=MOST_FORKS)] = 1
    """One fork has this object's name. More have that name and -1, -2 and so on."""
    direct: bool = False
    """Copy the files even where a CSI driver could clone the volume. Warm members then serve."""
    shutdown_time: datetime | None = None
    """When the forks are deleted, and this object. By default they have their source's deadline."""


class MadeFork(Model):
    kind: Literal["SandboxClaim", "Sandbox"]
    """A claim's fork is a claim, and a short form's is a short form."""
    name: str
    """Its name."""
    uid: str
    """No other object of that name is given the files."""


class SandboxForkStatus(RequestStatus, omit_empty=True):
    forks: tuple[MadeFork, ...] = ()
    """What it has created. Once it has succeeded, they stay when this object is deleted."""
    filled: bool = False
    """They all have their files."""


_ONE_SOURCE = validation(
    "has(self.sandbox) != has(self.snapshot)", "give exactly one of sandbox and snapshot"
)
_UNCHANGED = validation("self == oldSelf", _FIXED)


class SandboxFork(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxf",),
    columns=(
        Column("Count", ".spec.count", "integer"),
        _PHASE_COLUMN,
        REASON_COLUMN,
        AGE_COLUMN,
        MESSAGE_COLUMN,
    ),
    rules=(_HOST_NAME,),
):
    """A request for new sandboxes with the files of a sandbox or a snapshot. It runs once."""

    spec: Annotated[SandboxForkSpec, _ONE_SOURCE, _UNCHANGED]
    """What to fork. It cannot be changed."""
    status: SandboxForkStatus = SandboxForkStatus()
    """The observed state. Conditions: Ready."""

    @property
    def fork_names(self) -> list[str]:
        numbered = [f"{self.name}-{number}" for number in range(1, self.spec.count + 1)]
        return numbered if self.spec.count > 1 else [self.name]


class SandboxRollbackSpec(Model):
    sandbox: _Name
    """The name of the Sandbox whose workspace is replaced."""
    snapshot: _Name
    """The name of the SandboxSnapshot whose files it gets."""


class SandboxRollback(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxr",),
    columns=(
        Column("Sandbox", ".spec.sandbox"),
        Column("Snapshot", ".spec.snapshot"),
        _PHASE_COLUMN,
        AGE_COLUMN,
        MESSAGE_COLUMN,
    ),
):
    """A request to end a sandbox's processes, and give it a snapshot's files. It runs once."""

    spec: Annotated[SandboxRollbackSpec, _UNCHANGED]
    """What to roll back. It cannot be changed."""
    status: RequestStatus = RequestStatus()
    """The observed state. Conditions: Ready."""


def fork_mark_of(obj: Resource) -> dict[str, str]:
    """The annotation that a claim or short form passes to its Sandbox.

    Its author may have written it. That can only close the Sandbox: it never names what to copy.
    """
    mark = obj.annotations.get(AWAITING_FILES, "")
    return {AWAITING_FILES: mark} if mark.startswith(FORKING) else {}


def awaiting_condition(sandbox: Resource) -> Condition | None:
    if (mark := sandbox.annotations.get(AWAITING_FILES)) is None:
        return None
    source = " ".join(mark.split("/")[:2])
    return Condition.false("Ready", AWAITING, f"Sandbox is waiting for the files of {source}")


def snapshot_named_by(template: Resource) -> Key | None:
    """The snapshot whose files a template's sandboxes start with."""
    name = (marked_with(template, SNAPSHOT) or "").strip()
    return Key(template.namespace, name) if name else None
