"""Pools: size, pacing, rollouts and stuck members."""

import math

from api import Pod, Sandbox, SandboxTemplate, UpdateStrategy, unpack
from api.sandboxes import names
from api.sandboxes.mesh import NO_MESH_LABELS
from controller import Settings
from envtest import faults
from tests.support import (
    claim,
    members,
    pod_of,
    pod_template,
    pool,
    ready,
    ready_pool,
    sandbox,
    sandbox_of,
    template,
    write_to,
    writes,
)

RECREATE = UpdateStrategy(type="Recreate")
CREATE = write_to(Sandbox, "POST")


async def edit_template(env, patch):
    await env.patch(await env.find(SandboxTemplate, "tpl"), {"spec": {"podTemplate": patch}})


def is_edited(member):
    return unpack(member.spec.pod_template.spec).get("hostname") == "new"


def cpu(amount):
    return {"resources": {"limits": {"cpu": amount}}}


def uids(sandboxes):
    return {box.uid for box in sandboxes}


async def test_a_pool_fills_with_labelled_members(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 3, template("test-template"), name="test-warmpool")
    assert (warm.status.replicas, warm.status.observed_generation) == (3, 1)
    assert warm.status.selector == f"{names.POOL_HASH}=abdcc27b"
    member = (await env.owned_by(warm, Sandbox))[0]
    shared = {names.POOL_HASH: "abdcc27b", names.TEMPLATE_HASH: "69155462"}
    hashes = {names.TEMPLATE_CONTENT_HASH, names.POD_TEMPLATE_HASH}
    assert member.metadata.generate_name == "test-warmpool-"
    assert member.name.startswith("test-warmpool-")
    assert (
        member.labels.items()
        >= (shared | {names.LAUNCH_TYPE: "warm", names.CREATED_BY: "controller"}).items()
    )
    assert member.spec.pod_template.metadata.labels.keys() == {*shared, *hashes}
    pod = await pod_of(env, member)
    own = {names.CREATED_BY, names.NAME_HASH, names.SANDBOX_UID}
    assert pod.labels.keys() == {*shared, *own, *NO_MESH_LABELS}
    assert await env.events(member) == []

    await env.patch(member, {"metadata": {"labels": {names.LAUNCH_TYPE: "cold"}}})
    await env.until(member, lambda m: m.launch_type == "warm")


async def test_kubectl_scales_a_pool_and_unready_members_go_first(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 3)
    unready, *sound = await env.owned_by(warm, Sandbox)
    await env.node.make_unready(await pod_of(env, unready))
    await env.until(warm, lambda p: p.status.ready_replicas == 2)
    await env.cluster.kubectl("scale", "swp/pool", "--replicas=2", "-n", env.namespace)
    await members(env, warm, lambda ms: uids(ms) == uids(sound))


async def test_a_lagging_cache_causes_no_overshoot(sandboxes):
    env = sandboxes
    await env.create(template())
    async with env.proxy.hold_events(Sandbox):
        env.proxy.inject(CREATE, faults.lose_reply, times=2)
        warm = await env.create(pool(replicas=7))
        await env.until(warm, lambda p: p.status.ready_replicas == 7)
    await env.settled()
    assert writes(env).count("POST sandboxes") == 7


async def test_a_create_that_lands_late_does_not_land_twice(sandboxes):
    env = sandboxes
    late = faults.Delayed()
    env.proxy.inject(CREATE, late)
    await ready_pool(env, 2)
    assert await late.deliver() == [409]


async def test_deleting_a_pool_spares_claimed_sandboxes(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 2)
    bound = await ready(env, claim())
    unclaimed = await members(env, warm, lambda ms: len(ms) == 2)
    await env.delete(warm)
    for member in unclaimed:
        await env.until_gone(member)
    await env.settled()
    assert (await env.get(bound)).ready
    assert not (await sandbox_of(env, bound)).deleting


async def test_a_labelled_stranger_is_neither_adopted_nor_deleted(sandboxes):
    env = sandboxes
    labels = {names.POOL_HASH: names.name_hash("pool"), names.TEMPLATE_HASH: names.name_hash("tpl")}
    stranger = await ready(env, sandbox(meta={"labels": labels}))
    await ready_pool(env, 0)
    assert (await ready(env, claim())).status.sandbox.name == "claim"
    assert (await env.get(stranger)).controller_ref is None


async def test_a_pool_says_that_its_template_is_missing_and_fills_when_it_appears(sandboxes):
    env = sandboxes
    warm = await env.create(pool())
    assert (
        await env.until_event(warm, "SandboxTemplateError")
    ).note == 'SandboxTemplate "tpl" not found'
    await env.create(template())
    await env.until(warm, lambda p: p.status.ready_replicas == 1)


async def test_a_refused_create_costs_one_request_a_round_and_status_is_still_written(sandboxes):
    env = sandboxes
    env.proxy.inject(CREATE, faults.refuse(403, "exceeded quota"), times=math.inf)
    await env.create(template())
    warm = await env.create(pool(replicas=200))
    assert (await env.until_event(warm, "FailedCreate")).note == "exceeded quota"
    await env.until(warm, lambda p: p.status.observed_generation == 1)
    assert writes(env).count("POST sandboxes") < 20


async def test_an_operator_can_cap_pools(env):
    await env.start_sandbox_controllers(
        Settings(pool_max_replicas=2, pool_batch_size=1, pool_eviction=False)
    )
    await env.create(template())
    warm = await env.create(pool(replicas=1000))
    await env.until_event(warm, "WarmPoolCapped")
    await env.until(warm, lambda p: p.status.ready_replicas == 2)
    await env.settled()
    assert [names.SAFE_TO_EVICT in pod.annotations for pod in await env.list(Pod)] == [False, False]


async def test_the_refill_rate_paces_creates(env):
    await env.start_sandbox_controllers(Settings(pool_refill_rate=4))
    await ready_pool(env, 8)
    times = [call.received for call in env.proxy.calls if CREATE(call)]
    assert times[-1] - times[0] > 0.7


async def test_the_replenish_delay_postpones_a_refill_but_not_a_first_fill(env):
    await env.start_sandbox_controllers(Settings(pool_replenish_delay_seconds=1))
    warm = await ready_pool(env, 1)
    await ready(env, claim())
    await members(env, warm, len)
    taken = next(call for call in env.proxy.calls if write_to(Sandbox, "PATCH")(call))
    refill = [call for call in env.proxy.calls if CREATE(call)][-1]
    assert refill.received - taken.received >= 1


async def test_on_replenish_keeps_stale_members_and_refills_from_the_new_template(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    [old] = await env.owned_by(warm, Sandbox)
    await edit_template(env, {"spec": {"hostname": "new"}})
    await env.settled()
    assert (await ready(env, claim())).status.sandbox.name == old.name
    [new] = await members(env, warm, len)
    assert is_edited(new)


async def test_recreate_rolls_without_emptying_the_pool_or_touching_claims(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 4, update_strategy=RECREATE)
    claimed = await sandbox_of(env, await ready(env, claim()))
    await members(env, warm, lambda ms: sum(m.ready for m in ms) == 4)
    await env.settled()
    sizes = []

    def count(change):
        present = [m for m in watcher.cache.owned_by(warm, Sandbox) if not m.deleting]
        sizes.append((sum(m.ready for m in present), len(present)))

    watcher = env.manager()
    watcher.cache.track(Sandbox).subscribe(count)
    await env.run(watcher)
    sizes.clear()
    await edit_template(env, {"spec": {"hostname": "new"}})
    await members(env, warm, lambda ms: sum(m.ready and is_edited(m) for m in ms) == 4)
    await env.settled()
    assert min(ready for ready, _ in sizes) == 3
    assert max(present for _, present in sizes) == 4
    assert not is_edited(await env.get(claimed))


async def test_a_roll_to_a_bad_template_stalls_and_serves_no_stale_member(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=0))
    warm = await ready_pool(env, 1, update_strategy=RECREATE)
    [old] = await env.owned_by(warm, Sandbox)
    async with env.node.hold():
        await edit_template(env, {"spec": {"hostname": "new"}})
        await members(env, warm, lambda ms: len(ms) == 2)
        bound = await env.until(await env.create(claim()), lambda c: c.sandbox_key)
        assert bound.status.sandbox.name == "claim"
        assert (await env.get(old)).ready
    await env.until_gone(old)


async def test_edits_that_change_no_pod_spec_roll_nothing(sandboxes):
    env = sandboxes
    warm = await ready_pool(
        env, 2, template(pod_template=pod_template(container=cpu("500m"))), update_strategy=RECREATE
    )
    before = await env.owned_by(warm, Sandbox)
    await edit_template(
        env, pod_template({"new": "label"}, container=cpu("0.5"), hostNetwork=False)
    )
    await env.settled()
    assert await env.owned_by(warm, Sandbox) == before


async def test_a_failed_member_is_replaced_at_once_and_then_with_backoff(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    [first] = await env.owned_by(warm, Sandbox)
    async with env.node.hold():
        await env.node.fail(await pod_of(env, first))
        [second] = await members(env, warm, lambda ms: ms and ms[0].uid != first.uid)
        assert "Pod failed" in (await env.until_event(warm, "WarmPoolMemberReplaced")).note
        await env.node.fail(await pod_of(env, second))
        await env.until(second, lambda m: m.status.holds("Finished"))
        await env.settled()
        assert uids(await env.owned_by(warm, Sandbox)) == {second.uid}

        await edit_template(env, {"spec": {"hostname": "new"}})
        await env.until_gone(second)


async def test_a_stuck_member_is_replaced_and_an_unschedulable_one_is_held(env):
    await env.start_sandbox_controllers(Settings(pool_readiness_grace_seconds=1))
    async with env.node.hold():
        await env.create(template())
        warm = await env.create(pool(replicas=2))
        stuck, waiting = await members(env, warm, lambda ms: len(ms) == 2)
        await env.node.stall(await pod_of(env, stuck), "ErrImagePull")
        pod = await env.node.refuse(await pod_of(env, waiting))
        await env.until_gone(stuck)
        assert (await env.until_event(warm, "WarmPoolNotProgressing")).note == (
            "1/2 sandboxes are unschedulable past the 1s readiness grace period; holding them"
            " instead of replacing (replacements would be equally unschedulable)"
        )
        await env.node.make_ready(pod)
        await env.until_event(warm, "WarmPoolProgressing")
        assert (await env.until(waiting, lambda m: m.ready)).uid == waiting.uid


async def test_a_pools_own_grace_period_beats_the_flag(env):
    await env.start_sandbox_controllers(Settings(pool_readiness_grace_seconds=0.1))
    async with env.node.hold():
        await env.create(template())
        patient = await env.create(pool("patient", readiness_grace_period_seconds=600))
        kept = await members(env, patient, len)
        [replaced] = await members(env, await env.create(pool("hasty")), len)
        await env.until_gone(replaced)
        await env.settled()
        assert uids(await env.owned_by(patient, Sandbox)) == uids(kept)


async def test_a_member_behind_a_scheduling_gate_is_held(env):
    await env.start_sandbox_controllers(Settings(pool_readiness_grace_seconds=0.1))
    await env.create(template(pod_template=pod_template(schedulingGates=[{"name": "a.io/gate"}])))
    warm = await env.create(pool())
    gated = await members(env, warm, len)
    await env.until_event(warm, "WarmPoolNotProgressing")
    assert uids(await env.owned_by(warm, Sandbox)) == uids(gated)


async def test_members_that_end_soon_after_turning_ready_back_off_too(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    [first] = await env.owned_by(warm, Sandbox)
    await env.node.succeed(await pod_of(env, first))
    [second] = await members(env, warm, lambda ms: ms and ms[0].uid != first.uid and ms[0].ready)
    await env.settled()
    await env.node.succeed(await pod_of(env, second))
    await env.settled()
    assert uids(await env.owned_by(warm, Sandbox)) == {second.uid}


async def test_a_member_that_cannot_be_deleted_does_not_stop_the_refill(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    env.proxy.inject(write_to(Sandbox, "DELETE"), faults.refuse(403), times=math.inf)
    await env.node.fail(await pod_of(env, (await env.owned_by(warm, Sandbox))[0]))
    await env.until(warm, lambda p: not p.status.ready_replicas)
    await env.patch(warm, {"spec": {"replicas": 2}})
    await env.until(warm, lambda p: p.status.ready_replicas == 1)


async def test_fixing_the_template_replaces_a_stuck_member_at_once(sandboxes):
    env = sandboxes
    async with env.node.hold():
        await env.create(template())
        [stuck] = await members(env, await env.create(pool()), len)
        await env.node.stall(await pod_of(env, stuck), "ErrImagePull")
        await edit_template(env, {"spec": {"hostname": "new"}})
        await env.until_gone(stuck)
