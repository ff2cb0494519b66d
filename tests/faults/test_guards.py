"""The harness can fail: each race below is harmless, until the guard against it is removed."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import signal

import pytest

from api import Pod, Sandbox, SandboxClaim
from envtest import Trial, Workload, faults
from envtest.campaign.trial import writes_without_the_lease
from tests.faults.suite import CAMPAIGN, controller_command
from tests.faults.workloads import full, lose_sandbox, scale, stocked
from tests.support import claim, ready, write_to

TAKE = write_to(Sandbox, "PATCH")
COMMIT = write_to(SandboxClaim, "PATCH", "status")
DELETE = write_to(Sandbox, "DELETE")


def without(guard, campaign):
    command = functools.partial(controller_command, program=("tests.faults.without_guard", guard))
    return dataclasses.replace(campaign, command=command)


def delayed(env, matches, times=1):
    late = faults.Delayed()
    return late, env.controllers[0].proxy.inject(matches, late, times)


async def a_take_lands_after_another_claims(env):
    late, _ = delayed(env, TAKE)
    for name in ("first", "second"):
        await ready(env, claim(name))
    await late.deliver()


async def a_commit_lands_after_a_rebinding(env):
    late, _ = delayed(env, COMMIT)
    await lose_sandbox(env, await ready(env, claim()))
    await late.deliver()


async def a_member_is_claimed_while_its_pool_deletes_it(env):
    claimed = asyncio.Event()

    async def claim_both():
        for name in ("first", "second"):
            await ready(env, claim(name))
        claimed.set()

    env.controllers[0].proxy.inject(DELETE, faults.before(claim_both))
    await scale(env, 1)
    await env.wait_for(claimed.is_set, "both claims")


async def a_stale_manager_sees_the_new_sandbox_before_the_rebinding(env):
    [stale] = env.controllers
    bound = await ready(env, claim())
    await full(env)
    await env.settled()
    async with contextlib.AsyncExitStack() as lagging:
        for kind in (Sandbox, SandboxClaim, Pod):
            await lagging.enter_async_context(stale.proxy.hold_events(kind))
        await env.start_controller()
        name = (await lose_sandbox(env, bound)).status.sandbox.name
        await scale(env, 0)  # its delete of that member conflicts, so it reads the member
        await env.wait_for(
            lambda: any(DELETE(c) and c.name == name for c in stale.proxy.calls), "that delete"
        )
        await env.until_quiet(1)


async def a_surplus_delete_lands_after_the_surplus_was_committed(env):
    late_take, _ = delayed(env, TAKE)
    late_deletes, holding = delayed(env, DELETE, math.inf)
    bound = await ready(env, claim())
    await late_take.deliver()
    [surplus] = [s for s in await env.owned_by(bound, Sandbox) if s.key != bound.sandbox_key]

    def is_doomed(latest):
        settled = latest.status.condition("Ready").observed_generation == latest.metadata.generation
        deletes = filter(DELETE, env.controllers[0].proxy.calls)
        versions = {call.json()["preconditions"]["resourceVersion"] for call in deletes}
        return settled and latest.metadata.resource_version in versions

    await env.until(surplus, is_doomed)
    await lose_sandbox(env, bound)
    holding.cancel()
    await late_deletes.deliver()


@pytest.mark.parametrize(
    ("guard", "race", "violation"),
    [
        ("conditional_take", a_take_lands_after_another_claims, ("moved off", "was deleted")),
        ("conditional_commit", a_commit_lands_after_a_rebinding, ("moved off",)),
        (
            "conditional_pool_delete",
            a_member_is_claimed_while_its_pool_deletes_it,
            ("was deleted",),
        ),
        (
            "live_read_before_surplus_delete",
            a_stale_manager_sees_the_new_sandbox_before_the_rebinding,
            ("was deleted",),
        ),
        (
            "touch_before_second_commit",
            a_surplus_delete_lands_after_the_surplus_was_committed,
            ("was deleted",),
        ),
    ],
)
async def test_a_race_is_reported_only_without_its_guard(cluster, guard, race, violation):
    whole = dataclasses.replace(CAMPAIGN, workloads=[Workload("race", race, stocked(2))])
    maimed = without(guard, whole)

    guarded, unguarded = await asyncio.gather(*(c.run(cluster, "race") for c in (whole, maimed)))

    assert guarded.violations == [], guarded.evidence
    assert unguarded.violations
    assert any(words in unguarded.violations[0] for words in violation), unguarded.violations


@pytest.mark.slow
async def test_a_paused_leader_that_does_not_check_its_lease_is_reported(cluster):
    async def pause_the_leader_in_mid_claim(env):
        leader, standby = env.controllers

        async def pause(forward):
            reply = await forward()
            leader.send_signal(signal.SIGSTOP)
            return reply

        leader.proxy.inject(TAKE, pause)
        await ready(env, claim())
        assert standby.leases
        earlier = len(leader.proxy.calls)
        leader.send_signal(signal.SIGCONT)
        await env.wait_for(lambda: any(map(COMMIT, leader.proxy.calls[earlier:])), "its commit")

    maimed = without("leadership_check", CAMPAIGN)
    async with Trial(cluster, maimed.command, maimed.kinds, elect=True) as env:
        env.timeout = 40
        for _ in range(2):
            await env.start_controller()
        await stocked(2)(env)
        await pause_the_leader_in_mid_claim(env)
        assert "controller-1 sent PATCH sandboxclaims/status without holding the Lease" in set(
            writes_without_the_lease(env.controllers)
        )
