"""Try every fault at every write: python faults.py"""

from cronjob.main import operator
from cronjob.samples import YEARLY

from api.kinds.batch_v1 import Job
from envtest import Campaign, Trial, Workload, run_campaign


async def run_once(env: Trial) -> None:
    cron = await env.create(YEARLY)
    await env.until(cron, lambda found: found.status.holds("Ready"))
    assert len(await env.owned_by(cron, Job)) == 1


campaign = Campaign.of(operator, Workload("run-once", run_once))

if __name__ == "__main__":
    raise SystemExit(run_campaign(campaign))
