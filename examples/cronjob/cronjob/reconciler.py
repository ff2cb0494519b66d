"""Makes the cluster match one CronJob."""

from datetime import datetime

from api import Condition
from api.kinds.batch_v1 import Job
from controller import Context, Controller, TerminalError, child_of, report_not_ready, reported_as
from cronjob.kinds import CronJob
from cronjob.schedule import overdue, schedule_fault, upcoming


async def reconcile(cron: CronJob, ctx: Context) -> None:
    if fault := schedule_fault(cron.spec.schedule):
        raise TerminalError("InvalidSchedule", fault)
    if moment := upcoming(cron, ctx.now):
        ctx.wake_at(moment)

    status = cron.status
    if (due := overdue(cron, ctx.now)) and await start(cron, due, ctx):
        status = status.replace(last_schedule_time=due)

    jobs = [job for job in ctx.cache.owned_by(cron, Job) if not job.deleting]
    ended = sorted(filter(has_ended, jobs), key=lambda job: job.name, reverse=True)
    await ctx.set_status(cron, status.replace(active=len(jobs) - len(ended)))
    await ctx.set_condition(cron, Condition.true("Ready", "Scheduled"))

    # Last: until the status has a Job's time, only the Job shows that it has run.
    for job in ended[cron.spec.history_limit :]:
        await ctx.delete(job)


async def start(cron: CronJob, due: datetime, ctx: Context) -> bool:
    """Create the Job for this time, if it may run. Return whether that Job exists."""
    # One time has one name, so no retry, crash or second replica can run it twice.
    name = f"{cron.name}-{int(due.timestamp()) // 60}"
    jobs = ctx.cache.owned_by(cron, Job)
    if any(job.name == name for job in jobs):
        return True
    must_wait = cron.spec.concurrency_policy == "Forbid" and not all(map(has_ended, jobs))
    if cron.spec.suspend or must_wait:
        return False
    with reported_as("JobRefused"):
        await ctx.create(Job(metadata=child_of(cron, name), spec=cron.spec.job))
    ctx.event(cron, "Started", f"Created Job {name}")
    return True


def has_ended(job: Job) -> bool:
    return job.status.is_true("Complete") or job.status.is_true("Failed")


controller = Controller(CronJob, reconcile, owns=[Job], on_error=report_not_ready)
