"""A quick sample of `make faults`, and the failover times."""

import asyncio
import signal

import pytest

from controller import Election
from tests.faults.failover import seconds_to_next_claim
from tests.faults.suite import CAMPAIGN

SAMPLES = {
    "binding": [
        "warm-claim/kill@patch-sandboxes.1",
        "warm-claim/late@patch-sandboxes.1",
        "warm-claim/lost-reply@patch-sandboxclaims-status.1",
        "warm-claim/rival@patch-sandboxclaims-status.1",
        "warm-claim/429@patch-sandboxes.1+hold@watch-sandboxes.1+rotate-token@post-pods.1",
    ],
    "pools": [
        "fill/late@post-sandboxes.2",
        "fill/kill@post-networkpolicies.1",
        "fill/409@post-pods.1+500@post-sandboxes.1",
        "fill/cut@watch-pods.1+gone-event@watch-sandboxes.1+huge@watch-sandboxwarmpools.1",
        "fill/expired-token@watch-pods.2+gone-status@watch-sandboxes.2",
    ],
    "leaders": [
        "warm-claim/pause-leader@patch-sandboxes.1",
        "warm-claim/block-leader@patch-sandboxes.1",
        "warm-claim/delete-namespace@patch-sandboxes.1",
    ],
}


@pytest.mark.parametrize(
    "sample", ["binding", *(pytest.param(s, marks=pytest.mark.slow) for s in ("pools", "leaders"))]
)
async def test_schedules(cluster, sample):
    seeds = SAMPLES[sample]
    await CAMPAIGN.baseline(cluster, seeds[0].partition("/")[0])
    for outcome in await asyncio.gather(*(CAMPAIGN.run(cluster, seed) for seed in seeds)):
        assert outcome.violations == [], f"seed {outcome.seed}\n{outcome.evidence}"
        assert outcome.struck, outcome.seed


@pytest.mark.slow
async def test_the_next_claim_is_served_soon_after_the_leader_goes(cluster):
    assert await seconds_to_next_claim(cluster, signal.SIGTERM) < 3
    assert await seconds_to_next_claim(cluster, signal.SIGKILL) < Election.lease_seconds + 3
