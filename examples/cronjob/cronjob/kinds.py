"""The kinds that this operator defines. Its CRDs are made from them."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from api import Column, Model, Resource, Status, immutable
from api.kinds.batch_v1 import JobSpec


class CronJobSpec(Model):
    schedule: str
    """When to run, in UTC and in cron's syntax, such as `*/5 * * * *`."""
    job: JobSpec
    """What to run."""
    start_at: Annotated[datetime | None, immutable()] = None
    """Nothing is due before this. By default, the CronJob's creation."""
    concurrency_policy: Literal["Allow", "Forbid"] = "Forbid"
    """With Forbid, a run waits until the one before it has ended."""
    suspend: bool = False
    """Start no more Jobs."""
    history_limit: Annotated[int, Meta(ge=0)] = 3
    """How many ended Jobs to keep."""


class CronJobStatus(Status):
    active: int = 0
    """How many of its Jobs have not ended."""
    last_schedule_time: datetime | None = None
    """When its latest Job was due."""


class CronJob(
    Resource,
    group="tutorial.example.com",
    version="v1alpha1",
    short_names=("tcj",),
    columns=(
        Column("Schedule", ".spec.schedule"),
        Column("Active", ".status.active", "integer"),
        Column("Last", ".status.lastScheduleTime", "date"),
    ),
):
    """Runs a Job on a schedule."""

    spec: CronJobSpec
    status: CronJobStatus = CronJobStatus()
