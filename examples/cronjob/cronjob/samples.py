"""A CronJob for the tests and the fault campaign."""

from datetime import UTC, datetime

from api import ObjectMeta
from api.kinds.batch_v1 import JobSpec
from api.kinds.core_v1 import Container, PodSpec, PodTemplateSpec
from cronjob.kinds import CronJob, CronJobSpec

POD = PodSpec(containers=[Container(name="main", image="busybox")], restart_policy="Never")
JOB = JobSpec(template=PodTemplateSpec(spec=POD))
# It has missed a run, so it starts one Job at once and the next on New Year's Day.
YEARLY = CronJob(
    metadata=ObjectMeta(name="yearly"),
    spec=CronJobSpec(schedule="0 0 1 1 *", job=JOB, start_at=datetime(2020, 1, 1, tzinfo=UTC)),
)
