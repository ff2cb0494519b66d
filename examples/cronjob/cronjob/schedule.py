"""When a CronJob is due. No I/O, so its tests need no cluster."""

from datetime import datetime, timedelta

from cronsim import CronSim, CronSimError

from cronjob.kinds import CronJob


def schedule_fault(schedule: str) -> str | None:
    """Say why it is not a schedule, or None if it is one."""
    if len(schedule.split()) != 5:
        return f"{schedule!r} does not have five fields"
    try:
        CronSim(schedule, datetime.min)
    except CronSimError as error:
        return f"{schedule!r} is not valid: {error}"
    return None


def overdue(cron: CronJob, now: datetime) -> datetime | None:
    """The latest time that is due and has had no Job. Earlier missed times are skipped."""
    latest = next(CronSim(cron.spec.schedule, now + timedelta(microseconds=1), reverse=True), None)
    since = cron.status.last_schedule_time or cron.spec.start_at or cron.created
    return latest if latest and latest > since else None


def upcoming(cron: CronJob, now: datetime) -> datetime | None:
    return next(CronSim(cron.spec.schedule, now), None)
