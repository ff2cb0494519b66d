"""The SandboxActivity kind, where the proxies and the controller settle their races.

Every write to it is conditional. So either a proxy's report of activity lands first and the
suspension fails, or the suspension does and the proxy learns of it before it delivers.
"""

import contextlib
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from api.clock import LATEST, later, micro_time, time_span
from api.frozen import EMPTY
from api.model import Json, Model
from api.resource import Column, Resource
from api.sandboxes.idle import IgnoredRequest
from api.sandboxes.names import OUR_GROUP

State: TypeAlias = Literal[
    "Running", "Frozen", "Suspended", "Archiving", "Archived", "Restoring", "Waking", "Deleting"
]

SecondsSince: TypeAlias = Mapping[str, Annotated[float, Meta(ge=0)]]

_LONGEST_REPORT_SECONDS = 60
_PROBE_RESULT = f"{OUR_GROUP}/probe-result"
_FREEZE_RESULT = f"{OUR_GROUP}/freeze-result"


class ProbeResult(Model):
    """What the sandbox told the router. It is an annotation, since a change to the spec wakes."""

    requested_at: datetime
    seconds_since: SecondsSince = EMPTY
    """For each kind of use that sandboxd has seen."""
    failure: str = ""

    def patch(self) -> Json:
        return {"metadata": {"annotations": {_PROBE_RESULT: msgspec.json.encode(self).decode()}}}


class Freezing(Model):
    after_seconds: int
    """Its policy's freezeAfter."""
    with_jobs: bool = False
    """Its policy's freezeJobs."""


class FreezeResult(Model):
    """What became of the router's request that the sandbox freeze. It too is an annotation."""

    generation: int
    rules: Freezing
    pod_uid: str = ""
    frozen: bool = False
    jobs: bool = False
    """Background jobs are among what is frozen."""
    use: str = ""
    """The kind of use that keeps it from freezing."""
    failure: str = ""

    def patch(self) -> Json:
        return {"metadata": {"annotations": {_FREEZE_RESULT: msgspec.json.encode(self).decode()}}}


class ActivitySpec(Model):
    active_until: datetime
    """It counts as in use until then. Any change to this wakes it."""


class ActivityStatus(Model, omit_empty=True):
    state: State | None = None
    """Its phase of hibernation."""
    message: str = ""
    """What keeps it up, or why it is not getting further."""
    archive: str = ""
    """The ID of the archive that holds its files."""
    record: str = ""
    """A spare of the Sandbox's hibernation annotation, which `kubectl replace` would drop."""
    suspend_after_seconds: int = 0
    """From its policy, for the proxies; 0 if it is never suspended."""
    freezing: Freezing | None = None
    """When the router is to freeze it; unset if never."""
    ignored_requests: tuple[IgnoredRequest, ...] = ()
    """From its policy, for the router."""
    probe_requested_at: datetime | None = None
    """When the controller last asked the router to find out whether it is in use."""
    held: bool = False
    """A user suspended it, or it expired or finished, so no request wakes it."""
    slept_at_generation: int = 0
    """A later metadata.generation asks for a wake."""
    asleep_since: datetime | None = None
    """Since when idleness has been saving a pod."""
    saved_seconds: int = 0
    """For how long it had done so before."""
    woken_at: datetime | None = None
    """When the wake that is under way was asked for."""
    last_wake_ms: Annotated[int, Meta(ge=0)] = 0
    """From the last request for a wake until it was Ready."""


class SandboxActivity(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxa",),
    columns=(
        Column("State", ".status.state"),
        Column("Active until", ".spec.activeUntil"),
        Column("Archive", ".status.archive"),
        Column("Message", ".status.message"),
    ),
):
    """When the Sandbox of the same name was last used. The controller creates and deletes it."""

    spec: ActivitySpec
    """Written by the router, the egress gateway, and whoever keeps it awake."""
    status: ActivityStatus = ActivityStatus()
    """The observed state."""

    @property
    def awake(self) -> bool:
        """Whether its pod, once Ready, may be given requests."""
        return self.status.state in (None, "Running", "Frozen", "Waking")

    @property
    def has_started(self) -> bool:
        """Whether it is awake, and no wake is under way."""
        return self.status.state in ("Running", "Frozen")

    @property
    def first_step_seconds(self) -> int:
        """After how much idleness something happens to it; 0 if nothing does."""
        freezing = self.status.freezing
        return freezing.after_seconds if freezing else self.status.suspend_after_seconds

    @property
    def freeze_result(self) -> FreezeResult | None:
        with contextlib.suppress(KeyError, msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(self.annotations[_FREEZE_RESULT], type=FreezeResult)
        return None

    @property
    def wake_requested(self) -> bool:
        return not self.awake and self.metadata.generation > self.status.slept_at_generation

    @property
    def probe_result(self) -> ProbeResult | None:
        """The last, which may be for an earlier request."""
        with contextlib.suppress(KeyError, msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(self.annotations[_PROBE_RESULT], type=ProbeResult)
        return None

    @property
    def probe_response(self) -> ProbeResult | None:
        result = self.probe_result
        return result if result and result.requested_at == self.status.probe_requested_at else None

    def saved_seconds(self, now: datetime) -> float:
        since = self.status.asleep_since
        return self.status.saved_seconds + (max(0, (now - since).total_seconds()) if since else 0)

    def report(self, now: datetime, seconds: float | None = None) -> Json:
        """The patch that says "in use", for so long. It always changes the spec."""
        if seconds is None:  # one report covers this long, which bounds the rate of writes
            seconds = min(self.first_step_seconds / 4, _LONGEST_REPORT_SECONDS)
        current, step = self.spec.active_until, timedelta(microseconds=1)
        if current >= LATEST:  # "for ever", which can only move back
            until = LATEST - step
        else:
            until = max(later(now, time_span(seconds)), current + step)
        return {"spec": {"activeUntil": micro_time(until)}}
