"""An operator for a resource outside the cluster: each Monitor is a check at an uptime service."""

import os

import uptime
from prometheus_client import Counter

from api import Condition, Model, Resource, Status
from controller import (
    Context,
    Controller,
    Finalizer,
    Operator,
    RequeueAfter,
    RetryError,
    report_not_ready,
)

REPAIRS = Counter("monitor_repairs_total", "Checks whose URL was put right")


class MonitorSpec(Model):
    url: str


class MonitorStatus(Status):
    check_id: str = ""


class Monitor(Resource, group="uptime.example.com", version="v1"):
    spec: MonitorSpec
    status: MonitorStatus = MonitorStatus()


async def reconcile(monitor: Monitor, ctx: Context) -> None:
    # By the UID, and not the status: a crash may come between the create and the status's write.
    try:
        check = await ctx.run_blocking(uptime.find_check, monitor.uid)
        if check is None:
            check = await ctx.run_blocking(uptime.create_check, monitor.uid, monitor.spec.url)
        if check["url"] != monitor.spec.url:
            await ctx.run_blocking(uptime.update_check, check["id"], monitor.spec.url)
            REPAIRS.inc()
    except OSError as error:
        raise RetryError("ServiceUnavailable", f"the uptime service failed: {error}") from None
    await ctx.set_status(monitor, MonitorStatus(check_id=check["id"]))
    await ctx.set_condition(monitor, Condition.true("Ready", "Checking"))


async def remove_check(monitor: Monitor, ctx: Context) -> RequeueAfter | None:
    if (check := await ctx.run_blocking(uptime.find_check, monitor.uid)) is None:
        return None
    await ctx.run_blocking(uptime.delete_check, check["id"])
    return RequeueAfter(1)  # the finalizer stays until the check has gone


monitors = Controller(
    Monitor,
    reconcile,
    finalizer=Finalizer("uptime.example.com/check", remove_check),
    on_error=report_not_ready,
    resync_seconds=300,  # no watch shows an edit that is made at the service
    timeout_seconds=60,
)
operator = Operator(
    "monitor",
    crds=[Monitor],
    controllers=[monitors],
    metrics=[REPAIRS],
    checks={"configured": lambda: "UPTIME_URL" in os.environ},
)

if __name__ == "__main__":
    operator.main()
