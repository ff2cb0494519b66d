"""All that the program runs."""

from controller import Admission, Denied, Operator, Validator
from cronjob.kinds import CronJob
from cronjob.reconciler import controller
from cronjob.schedule import schedule_fault


async def validate(cron: CronJob, admission: Admission[CronJob]) -> None:
    if fault := schedule_fault(cron.spec.schedule):
        raise Denied(f"spec.schedule: {fault}")
    if len(cron.name) > 52:
        raise Denied("the name may have 52 characters, so that its Jobs' names fit in a label")


operator = Operator(
    "cronjob", crds=[CronJob], controllers=[controller], webhooks=[Validator(CronJob, validate)]
)
