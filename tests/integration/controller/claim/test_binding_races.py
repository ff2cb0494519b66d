"""One Sandbox for each claim, whatever is lost, late or stale."""

import asyncio

from api import Lifecycle, Sandbox, SandboxClaim
from envtest import faults
from tests.support import claim, in_seconds, members, ready, ready_pool, write_to

TAKE = write_to(Sandbox, "PATCH")
COMMIT = write_to(SandboxClaim, "PATCH", "status")


async def only_sandbox_of(env, bound):
    await env.settled()
    [owned] = await env.eventually(lambda: env.owned_by(bound, Sandbox), lambda s: len(s) == 1)
    assert owned.key == (await env.get(bound)).sandbox_key
    return owned


async def test_scale_down_spares_a_just_claimed_sandbox(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    [member] = await env.owned_by(warm, Sandbox)
    bound = []

    async def claim_it():
        bound.append(await ready(env, claim()))

    deletion = env.proxy.inject(write_to(Sandbox, "DELETE"), faults.before(claim_it))
    await env.patch(warm, {"spec": {"replicas": 0}})
    await deletion.fired.wait()
    await env.until(warm, lambda p: p.status.replicas == 0 and bound)
    assert (await only_sandbox_of(env, bound[0])).uid == member.uid


async def test_a_take_whose_reply_is_lost_is_finished_not_repeated(sandboxes):
    env = sandboxes
    await ready_pool(env, 2)
    async with env.proxy.hold_events(Sandbox):
        env.proxy.inject(TAKE, faults.lose_reply)
        bound = await ready(env, claim())
        assert len(await env.owned_by(bound, Sandbox)) == 1
    await only_sandbox_of(env, bound)


async def test_a_take_that_lands_late_is_deleted_as_surplus(env):
    manager = await env.start_sandbox_controllers()
    warm = await ready_pool(env, 2)
    first, second = await env.owned_by(warm, Sandbox)
    late = faults.Delayed()
    env.proxy.inject(TAKE, late)
    bound = await ready(env, claim())
    await env.stop(manager)
    assert await late.deliver() == [200]
    assert len(await env.owned_by(bound, Sandbox)) == 2

    await env.start_sandbox_controllers()
    kept = await only_sandbox_of(env, bound)
    assert kept.key == bound.sandbox_key
    assert not {first.uid, second.uid} & {m.uid for m in await env.owned_by(warm, Sandbox)}


async def test_a_crash_between_take_and_commit_is_finished_by_the_next_controller(env):
    crashing = await env.start_sandbox_controllers()
    await ready_pool(env, 2)
    broken = env.proxy.inject(COMMIT, faults.refuse(500), times=1000)
    pending = await env.create(claim())
    await broken.fired.wait()
    await env.stop(crashing)
    broken.cancel()
    [taken] = await env.owned_by(pending, Sandbox)

    await env.start_sandbox_controllers()
    await env.until(pending, lambda c: c.ready)
    assert (await only_sandbox_of(env, pending)).uid == taken.uid


async def test_expiry_finds_a_sandbox_that_was_taken_but_never_committed(sandboxes):
    env = sandboxes
    await ready_pool(env)
    env.proxy.inject(
        lambda c: COMMIT(c) and b"DependenciesReady" in c.body, faults.refuse(500), 1000
    )
    pending = await env.create(claim(lifecycle=Lifecycle(shutdown_time=in_seconds(1.5))))
    [taken] = await members(env, pending, len)
    await env.until_gone(taken)
    assert (await env.get(pending)).status.reason("Ready") == "ClaimExpired"


async def test_a_lagging_sandbox_cache_does_not_unbind_a_claim(env):
    await env.start_sandbox_controllers()
    await ready_pool(env, 0)
    await env.start_sandbox_controllers()
    async with env.proxy.hold_events(Sandbox), env.history(SandboxClaim) as versions:
        pending = await env.create(claim())
        await env.until(pending, lambda c: c.sandbox_key)
        await env.settled()
    assert "SandboxMissing" not in {c.status.reason("Ready") for c in versions}


async def test_two_controllers_without_an_election_never_share_a_sandbox(env):
    await env.start_sandbox_controllers()
    await ready_pool(env, 8)
    await env.start_sandbox_controllers()
    async with env.history(SandboxClaim) as versions:
        bound = await asyncio.gather(*(ready(env, claim(f"c{n}")) for n in range(12)))
        await env.settled()
    bindings = {(c.name, c.status.sandbox.name) for c in versions if c.sandbox_key}
    assert len(bindings) == len({sandbox for _, sandbox in bindings}) == 12
    for each in bound:
        await only_sandbox_of(env, each)


async def test_a_commit_that_keeps_failing_backs_off(sandboxes):
    env = sandboxes
    await ready_pool(env)
    env.proxy.inject(COMMIT, faults.refuse(500), times=12)
    await env.create(claim())

    def attempts():
        return [call.received for call in env.proxy.calls if COMMIT(call)]

    times = await env.eventually(lambda: asyncio.sleep(0, attempts()), lambda seen: len(seen) >= 10)
    assert times[9] - times[8] > 0.5


async def test_a_refused_take_falls_back_to_a_cold_start(sandboxes):
    env = sandboxes
    await ready_pool(env)
    env.proxy.inject(TAKE, faults.refuse(403, "denied"))
    bound = await ready(env, claim())
    assert bound.status.sandbox.name == "claim"
    assert "denied" in (await env.until_event(bound, "AdoptionRefused")).note
