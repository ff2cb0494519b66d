"""The SandboxActivity kind, where the proxies and the controller agree on who is awake.

Every write to it is conditional. So either a proxy's report of activity lands first and the
suspension fails, or the suspension does and the proxy learns of it before it delivers.
"""

from datetime import datetime, timedelta
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.clock import micro_time, utc_now
from api.model import Json, Model
from api.resource import Column, Resource
from api.sandboxes.names import OUR_GROUP

State: TypeAlias = Literal[
    "Running", "Suspended", "Archiving", "Archived", "Restoring", "Waking", "Deleting"
]

_LONGEST_REPORT_SECONDS = 60


class ActivitySpec(Model):
    active_until: datetime
    """It counts as in use until then. Any change to this wakes it."""


class ActivityStatus(Model):
    state: State | None = None
    """Where it is on the ladder."""
    message: str = ""
    """Why it is not getting further, if it should be."""
    archive: str = ""
    """The ID of the archive that holds its files."""
    record: str = ""
    """A spare of the Sandbox's hibernation annotation, which `kubectl replace` would drop."""
    suspend_after_seconds: int = 0
    """From its policy, for the proxies; 0 if it is never suspended."""
    wait_for_jobs: bool = False
    """From its policy, for the router."""
    held: bool = False
    """A person suspended it, or it expired or finished, so no request wakes it."""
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
    short_names=("sbxa",),
    columns=(
        Column("State", ".status.state"),
        Column("Active until", ".spec.activeUntil"),
        Column("Archive", ".status.archive"),
        Column("Message", ".status.message", wide=True),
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
        return self.status.state in (None, "Running", "Waking")

    @property
    def wake_requested(self) -> bool:
        return not self.awake and self.metadata.generation > self.status.slept_at_generation

    def saved_seconds(self, now: datetime) -> float:
        since = self.status.asleep_since
        return self.status.saved_seconds + (max(0, (now - since).total_seconds()) if since else 0)

    def report(self, seconds: float | None = None) -> Json:
        """The patch that says "in use", for so long. It always changes the spec."""
        if seconds is None:  # one report covers this long, which bounds the rate of writes
            seconds = min(self.status.suspend_after_seconds / 4, _LONGEST_REPORT_SECONDS)
        until = max(
            utc_now() + timedelta(seconds=seconds),
            self.spec.active_until + timedelta(microseconds=1),
        )
        return {"spec": {"activeUntil": micro_time(until)}}
