from datetime import timedelta

import pytest
from cronjob.main import operator
from cronjob.samples import YEARLY

from api import Forbidden, Invalid, Pod
from api.kinds.batch_v1 import Job
from envtest import Env

A_YEAR = timedelta(days=366)


async def test_each_run_waits_for_the_one_before(env: Env) -> None:
    await env.start(operator)
    cron = await env.create(YEARLY.replace(spec=YEARLY.spec.replace(history_limit=0)))
    await env.until(cron, lambda found: found.status.active == 1)
    [first] = await env.owned_by(cron, Job)

    env.clock.advance(A_YEAR)
    await env.settled()
    assert [job.name for job in await env.owned_by(cron, Job)] == [first.name]

    [pod] = await env.eventually(lambda: env.owned_by(first, Pod))
    await env.node.succeed(pod)
    await env.until_gone(first)
    [second] = await env.owned_by(cron, Job)
    assert second.name > first.name


async def test_a_bad_schedule_is_refused(env: Env) -> None:
    await env.start(operator)
    with pytest.raises(Forbidden, match="Bad minute"):
        await env.create(YEARLY.replace(spec=YEARLY.spec.replace(schedule="61 * * * *")))


async def test_its_start_cannot_be_moved(env: Env) -> None:
    await env.start(operator)
    cron = await env.create(YEARLY)
    with pytest.raises(Invalid, match="cannot be changed"):
        await env.patch(cron, {"spec": {"startAt": None}})


async def test_a_suspended_one_starts_its_job_when_it_is_resumed(env: Env) -> None:
    await env.start(operator)
    cron = await env.create(YEARLY.replace(spec=YEARLY.spec.replace(suspend=True)))
    await env.until(cron, lambda found: found.status.holds("Ready"))
    assert await env.owned_by(cron, Job) == []
    await env.patch(cron, {"spec": {"suspend": False}})
    await env.until(cron, lambda found: found.status.holds("Ready"))
    assert len(await env.owned_by(cron, Job)) == 1
