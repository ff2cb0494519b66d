"""Pools under load: who gets the next member, how large they are, and how long claims live."""

import asyncio
from datetime import timedelta

import pytest

from api import Lifecycle, SandboxClaim
from api.sandboxes import names
from controller import Settings
from controller.snapshot.source import source_of
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    in_seconds,
    members,
    pod_of,
    pool,
    ready,
    ready_pool,
    said,
    sandbox_of,
    template,
    until_message,
    until_reason,
)


async def annotated_pool(env, annotations, replicas=1):
    warm = await env.patch(
        await ready_pool(env, replicas), {"metadata": {"annotations": annotations}}
    )
    await env.settled()
    return warm


async def test_members_go_to_waiting_claims_in_order_and_the_rest_start_cold(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=60))
    async with env.node.hold():
        await env.create(template())
        starting = await members(env, await env.create(pool(replicas=3)), lambda ms: len(ms) == 3)
        pods = [await pod_of(env, member) for member in starting]
        waiting = []
        for name in ("z", "m", "a", "late"):
            await env.settled()
            waiting.append(await env.create(claim(name)))
        assert (await env.until(waiting.pop(), lambda c: c.sandbox_key)).sandbox_key.name == "late"
        for each, pod in zip(waiting, pods, strict=True):
            await env.node.make_ready(pod)
            assert (await env.until(each, lambda c: c.ready)).sandbox_key.name == pod.name


async def test_a_claim_that_was_deleted_keeps_no_place(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=60))
    async with env.node.hold():
        await env.create(template())
        [member] = await members(env, await env.create(pool()), len)
        await env.settled()
        pod, gone = await pod_of(env, member), await env.create(claim("gone"))
        await env.settled()
        await env.delete(gone)
        await env.node.make_ready(pod)
        await env.settled()
        assert (await ready(env, claim())).sandbox_key == member.key


async def test_a_pool_grows_with_a_burst_and_shrinks_after_it(sandboxes):
    env = sandboxes
    warm = await annotated_pool(env, {names.MIN_REPLICAS: "2", names.MAX_REPLICAS: "6"})
    await env.until(warm, lambda p: p.status.ready_replicas == 2)
    assert "size 2 to 6" in (await ctl(env, "status")).out
    await asyncio.gather(*(ready(env, claim(f"c{number}")) for number in range(8)))
    await env.until(warm, lambda p: p.status.ready_replicas == p.spec.replicas == 6)
    await env.settled()
    env.clock.advance(500)
    await env.settled()
    assert (await env.get(warm)).spec.replicas == 6
    env.clock.advance(110)
    await env.until(warm, lambda p: p.status.replicas == p.spec.replicas == 2)
    assert all(each.ready for each in await env.list(SandboxClaim))


async def test_a_pool_with_a_bad_bound_keeps_its_size_and_says_why(sandboxes):
    env = sandboxes
    warm = await annotated_pool(env, {names.MAX_REPLICAS: "lots"}, 2)
    assert "max-replicas is 'lots'" in (await env.until_event(warm, "InvalidAnnotation")).note
    assert "max-replicas is 'lots'" in (await ctl(env, "explain", "pool/pool")).out
    assert "invalid" in (await ctl(env, "status")).out
    assert (await env.get(warm)).spec.replicas == 2


@pytest.mark.parametrize("replicas", [1, 0], ids=["warm", "cold"])
async def test_a_claim_with_no_deadline_gets_its_pools(sandboxes, replicas):
    env = sandboxes
    warm = await annotated_pool(env, {names.DEFAULT_TTL: "1h"}, replicas)
    own = await ready(env, claim("own", lifecycle=Lifecycle(shutdown_time=in_seconds(9000))))
    kept = await ready(env, claim("kept", lifecycle=Lifecycle(shutdown_policy="Retain")))
    of_e2b = await ready(env, claim("e2b", meta={"labels": {names.API_KEY: "key"}}))
    left = await env.until(await ready(env, claim()), lambda c: c.spec.lifecycle.shutdown_time)
    assert abs(left.spec.lifecycle.shutdown_time - in_seconds(3600)) < timedelta(seconds=30)
    await env.delete(warm)
    await env.settled()
    env.clock.advance(3601)
    await env.until_gone(left)
    await until_reason(env, kept, "ClaimExpired")
    assert [(await env.get(each)).ready for each in (own, of_e2b, kept)] == [True, True, False]


async def test_no_edit_takes_a_claim_past_its_pools_longest_time(sandboxes):
    env = sandboxes
    earlier_pool = await ready_pool(env)
    earlier = await ready(env, claim("earlier"))
    await env.patch(earlier_pool, {"metadata": {"annotations": {names.MAX_TTL: "2h"}}})
    await env.settled()
    made = await ready(env, claim(lifecycle=Lifecycle(shutdown_time=in_seconds(86400))))
    limit = made.created + timedelta(hours=2)
    await env.until(made, lambda c: c.spec.lifecycle.shutdown_time == limit)
    await env.until_event(made, "LifetimeLimited")
    assert_one_line(await ctl(env, "extend", "claim", "1m"), 1, "max-ttl of its pool ends")
    assert "max-ttl 2h" in (await ctl(env, "status")).out
    assert "ends each claim after 2h" in (await ctl(env, "claim", "pool", "--ttl=3h")).err
    await env.patch(made, {"spec": {"lifecycle": None, "warmPoolRef": {"name": "other"}}})
    await env.until(made, lambda c: c.spec.lifecycle.shutdown_time == limit)
    await env.settled()
    env.clock.advance(7201)
    await env.until_gone(made)
    assert (await env.get(earlier)).ready


async def test_a_bad_time_to_live_stops_claims_until_it_is_mended(sandboxes):
    env = sandboxes
    warm = await annotated_pool(env, {names.MAX_TTL: "2 hours"})
    made = await env.create(claim())
    assert not (await until_message(env, made, "max-ttl is '2 hours'")).sandbox_key
    assert "annotation of the pool that is named" in (await ctl(env, "explain", "claim")).out
    await env.patch(warm, {"metadata": {"annotations": {names.MAX_TTL: "2h"}}})
    await env.until(made, lambda c: c.ready and c.spec.lifecycle.shutdown_time)


@pytest.mark.parametrize("seconds", [None, 600, 86400], ids=["default", "own", "set back"])
async def test_a_fork_has_the_deadline_that_its_sources_author_gave(env, seconds):
    manager = await env.start_sandbox_controllers()
    await annotated_pool(env, {names.DEFAULT_TTL: "1h", names.MAX_TTL: "2h"})
    own = seconds and in_seconds(seconds).replace(microsecond=0)
    made = await ready(env, claim(lifecycle=Lifecycle(shutdown_time=own)))
    await env.settled()
    assert (await env.get(made)).spec.lifecycle.shutdown_time < in_seconds(7201)
    if not own:
        await said(env, "extend", "claim", "1m")
        await env.settled()
    source = source_of(await sandbox_of(env, made), manager.cache)
    assert source.claim.lifecycle.shutdown_time == own


@pytest.mark.parametrize(("first", "then"), [(None, 5400), (86400, 600)])
async def test_a_fork_has_a_deadline_that_was_written_over_the_pools(env, first, then):
    manager = await env.start_sandbox_controllers()
    await annotated_pool(env, {names.DEFAULT_TTL: "1h", names.MAX_TTL: "2h"})
    made = await ready(env, claim(lifecycle=Lifecycle(shutdown_time=first and in_seconds(first))))
    await env.until(made, lambda c: names.POOL_DEADLINE in c.annotations)
    own = in_seconds(then).replace(microsecond=0)
    await env.patch(made, {"spec": {"lifecycle": {"shutdownTime": own}}})
    await env.settled()
    source = source_of(await sandbox_of(env, made), manager.cache)
    assert source.claim.lifecycle.shutdown_time == own


async def test_an_extension_stops_at_the_longest_time_and_a_fork_has_all_of_it(env):
    manager = await env.start_sandbox_controllers()
    await annotated_pool(env, {names.MAX_TTL: "2h"})
    made = await ready(env, claim(lifecycle=Lifecycle(shutdown_time=in_seconds(600))))
    assert_one_line(await ctl(env, "extend", "claim", "3h"), 1, "extended only until then")
    assert (await env.get(made)).spec.lifecycle.shutdown_time == made.created + timedelta(hours=2)
    await env.settled()
    asked = made.spec.lifecycle.shutdown_time.replace(microsecond=0) + timedelta(hours=3)
    source = source_of(await sandbox_of(env, made), manager.cache)
    assert source.claim.lifecycle.shutdown_time == asked


async def test_a_claim_that_its_pool_has_ended_is_not_revived(sandboxes):
    env = sandboxes
    await annotated_pool(env, {names.MAX_TTL: "1s"})
    made = await env.create(claim(lifecycle=Lifecycle(shutdown_policy="Retain")))
    await until_reason(env, made, "ClaimExpired")
    made = await env.until(made, lambda c: not c.sandbox_key)
    assert_one_line(await ctl(env, "extend", "claim", "1h"), 1, "which has passed")
    assert (await env.get(made)).spec == made.spec


async def test_a_misspelt_limit_is_named_beside_a_claim_that_works(sandboxes):
    env = sandboxes
    warm = await annotated_pool(env, {"max-ttl": "1h"})
    await env.until_event(warm, "InvalidAnnotation")
    await ready(env, claim())
    assert "Correct the annotation" in (await said(env, "explain", "claim")).splitlines()[-1]
