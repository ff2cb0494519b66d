"""A pool never stands between a claim and a sandbox that works."""

import pytest

from api import Pod, Sandbox, SandboxTemplate, UpdateStrategy
from api.sandboxes.claim import EnvVar
from controller import Settings
from envtest import faults
from tests.support import (
    claim,
    in_seconds,
    members,
    pod_of,
    pool,
    ready,
    ready_policy,
    ready_pool,
    said,
    sandbox,
    sandbox_of,
    template,
    under,
    until_message,
    volume,
    write_to,
)
from tests.support.hibernation import (
    archived,
    finish,
    idle_policy,
    request_wake,
    suspend_after,
    until_none,
    until_state,
)
from tests.support.quotas import limited, set_quota


async def staying(env):
    """A member that gave way is listed until the garbage collector has finished with it."""
    return {each.uid for each in await env.list(Sandbox) if not each.deleting}


async def edit_template(env):
    patch = {"spec": {"podTemplate": {"spec": {"hostname": "mended"}}}}
    await env.patch(await env.find(SandboxTemplate, "tpl"), patch)


async def refill_into_the_place_of(env, warm, stopping):
    await stopping
    for member in await members(env, warm, lambda ms: len(ms) == 2):

        async def nudged(member=member):  # its own retries back off to a minute
            return await env.patch(
                member, {"metadata": {"annotations": {"at": str(in_seconds(0))}}}
            )

        await env.eventually(nudged, lambda m: m.ready)
    await env.until(warm, lambda p: p.status.ready_replicas == 2)


async def test_a_spare_gives_its_quota_to_a_claim_that_resumes(sandboxes):
    env = sandboxes
    await set_quota(env, "{pods: 2}")
    warm = await ready_pool(env, 2)
    box = await sandbox_of(env, await ready(env, claim()))
    await refill_into_the_place_of(
        env, warm, env.patch(box, {"spec": {"operatingMode": "Suspended"}})
    )
    spares = {member.uid for member in await env.owned_by(warm, Sandbox)}

    await env.patch(box, {"spec": {"operatingMode": "Running"}})
    await env.until(box, lambda b: b.ready)
    assert box.name in (await env.until_event(warm, "WarmPoolPreempted")).note
    again = await members(env, warm, lambda ms: len(ms) == 2 and not any(m.deleting for m in ms))
    assert len(spares & {member.uid for member in again}) == 1


async def test_a_spare_gives_its_quota_to_an_idle_claim_that_is_called(sandboxes):
    env = sandboxes
    await set_quota(env, "{pods: 2}")
    await ready_policy(env, idle_policy("1h"))
    warm = await ready_pool(env, 2, template(meta=under(), volume_claim_templates=(volume(),)))
    box = await sandbox_of(env, await ready(env, claim()))
    await refill_into_the_place_of(env, warm, suspend_after(env, "1s"))
    await until_state(env, box, "Suspended")
    await request_wake(env, box)
    await env.until(box, lambda b: b.ready)


async def test_a_spare_gives_its_quota_to_a_restore_and_no_other_follows_it(sandboxes):
    env = sandboxes
    box = await archived(env)
    await until_none(env, Pod)
    await set_quota(env, "{pods: 2}")
    warm = await ready_pool(env, 2)
    spares = {member.uid for member in await env.owned_by(warm, Sandbox)}
    await request_wake(env, box)
    await finish(env, "restore")
    await env.until(box, lambda b: b.ready)
    assert len(spares & await staying(env)) == 1


@pytest.mark.parametrize("counted", ["pods", "count/services"])
async def test_of_two_pools_only_one_gives_way_to_a_cold_claim(sandboxes, counted):
    env = sandboxes
    await set_quota(env, f"{{{counted}: 2}}")
    await ready_pool(env, 1, template(service=True, env_vars_injection_policy="Allowed"))
    await ready_pool(env, 1, template("other", service=True), name="other")
    spares = {member.uid for member in await env.list(Sandbox)}
    await ready(env, claim(env=(EnvVar(name="A", value="b"),)))
    assert len(spares & await staying(env)) == 1


async def test_a_spare_gives_way_to_a_claim_whose_sandbox_is_refused(sandboxes):
    env = sandboxes
    await set_quota(env, "{count/sandboxes.agents.x-k8s.io: 1}")
    await ready_pool(env, 1, template(env_vars_injection_policy="Allowed"))
    await ready(env, claim(env=(EnvVar(name="A", value="b"),)))


async def test_spares_stay_when_their_quota_would_not_help(sandboxes):
    env = sandboxes
    await set_quota(env, "{limits.cpu: 3, requests.example.com/gpu: 1}")
    await ready_pool(env, 1, template(pod_template=limited(cpu=1)))
    [spare] = await env.list(Sandbox)
    gpu = limited(cpu=1, **{"example.com/gpu": 1})
    await ready(env, sandbox("has-gpu", pod_template=gpu))
    for waiting in (
        sandbox("wants-gpu", pod_template=gpu),
        sandbox("too-big", pod_template=limited(cpu=4)),
    ):
        await until_message(env, await env.create(waiting), "exceeded quota")
    await env.settled()
    assert not (await env.get(spare)).deleting


async def test_a_mended_template_replaces_members_that_fail_their_probe(sandboxes):
    env = sandboxes
    async with env.node.hold():
        await env.create(template())
        [broken] = await members(env, await env.create(pool()), len)
        await env.node.make_unready(await pod_of(env, broken))
        await env.until(broken, lambda m: m.status.pod_ips)
    await edit_template(env)
    await env.until_gone(broken)


async def test_a_claim_takes_no_unready_member_of_an_earlier_template(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=0))
    env.proxy.inject(write_to(Sandbox, "DELETE"), faults.refuse(403), times=float("inf"))
    async with env.node.hold():
        await env.create(template())
        [broken] = await members(env, await env.create(pool()), len)
        await env.node.make_unready(await pod_of(env, broken))
        await env.until(broken, lambda m: m.status.pod_ips)
    await edit_template(env)
    await env.settled()
    assert (await ready(env, claim())).status.sandbox.name == "claim"


async def test_a_claim_takes_no_member_that_has_stopped_being_ready(sandboxes):
    env = sandboxes
    [hung] = await env.owned_by(await ready_pool(env), Sandbox)
    next_second = in_seconds(1)  # conditions have whole seconds
    await env.until(hung, lambda _: in_seconds(0) > next_second)
    await env.node.make_unready(await pod_of(env, hung))
    await env.until(hung, lambda m: not m.ready)
    assert (await ready(env, claim())).status.sandbox.name == "claim"


async def test_a_template_that_gains_limits_replaces_members_that_the_quota_refused(sandboxes):
    env = sandboxes
    await set_quota(env, "{limits.cpu: 4}")
    tpl = await env.create(template())
    warm = await env.create(pool())
    [refused] = await members(env, warm, len)
    await until_message(env, refused, "must specify limits.cpu")
    await env.patch(tpl, {"spec": {"podTemplate": limited(cpu=1)}})
    await env.until(warm, lambda p: p.status.ready_replicas == 1)


async def test_a_stalled_roll_counts_no_member_that_claims_cannot_have(env):
    manager = await env.start_sandbox_controllers()
    warm = await ready_pool(env, 2, update_strategy=UpdateStrategy(type="Recreate"))
    old = {pod.uid for pod in await env.list(Pod)}
    async with env.node.hold():
        await edit_template(env)
        pods = await env.eventually(lambda: env.list(Pod), lambda ps: {p.uid for p in ps} - old)
        await env.node.stall(next(pod for pod in pods if pod.uid not in old), "ErrImagePull")
        await env.settled()
        assert (await env.get(warm)).status.ready_replicas == 0
        labels = {"namespace": env.namespace, "warmpool_name": "pool", "sandbox_template": "tpl"}
        sizes = [
            manager.metrics.registry.get_sample_value(
                "agent_sandbox_warmpool_size", labels | {"sandbox_status": state}
            )
            for state in ("ready", "outdated")
        ]
        assert sizes == [0, 1]  # the first is what SandboxPoolIsEmpty fires on
        assert "Correct the image's name" in await said(env, "explain", "pool/pool")


@pytest.mark.parametrize(
    "name", ["python3.12", "3d", "n" * 64, "n." * 126 + "n"], ids=lambda n: n[:10]
)
async def test_any_name_of_a_pool_or_claim_gives_a_sandbox_with_a_service(sandboxes, name):
    env = sandboxes
    tpl = template(service=True, volume_claim_templates=(volume(),))
    await ready_pool(env, 1, tpl, name=name)
    await env.create(pool("empty", replicas=0))
    for made in (claim("warm", name), claim(name, "empty")):
        assert (await ready(env, made)).status.sandbox.service_fqdn
