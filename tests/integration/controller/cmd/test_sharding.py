"""The sandbox controllers on sharded replicas."""

import asyncio

from api import EnvVar, Lease, NetworkPolicy, Pod, Sandbox, SandboxClaim, SandboxTemplate
from controller import Election, add_sandbox_controllers
from controller.runtime.sharding import table_in
from tests.support import claim, ready, ready_pool, template, until_message, write_to
from tests.support.quotas import set_quota


async def two_replicas(env):
    """The second is behind the proxy, and does not lead."""
    managers, lease = [], Election("test", env.namespace, retry_seconds=0.2)
    for kubeconfig in (env.cluster.kubeconfig, env.proxy.kubeconfig):
        managers.append(env.manager(kubeconfig=kubeconfig, lease=lease, sharding=True))
        add_sandbox_controllers(managers[-1])
        await env.run(managers[-1])
        await managers[0].working.wait()
    await env.until(
        await env.find(Lease, "test-shards"),
        lambda found: [*map(len, table_in(found.annotations).values())] == [60, 60],
    )
    await env.eventually(lambda: asyncio.sleep(0, name_on(env, managers[1])))
    return managers


def name_on(env, manager):
    names = (f"claim-{number}" for number in range(100))
    return next((n for n in names if manager.reconciles(SandboxClaim, env.key(n))), None)


async def test_replicas_serve_one_pool_and_no_sandbox_twice(env):
    await two_replicas(env)
    warm = await ready_pool(env, 20)
    members = {each.name for each in await env.owned_by(warm, Sandbox)}
    bound = await asyncio.gather(*(ready(env, claim(f"c{number}")) for number in range(20)))
    names = {each.status.sandbox.name for each in bound}
    assert len(names) == 20
    assert len(names & members) > 10
    await env.eventually(lambda: env.list(Sandbox), lambda boxes: len(boxes) == 40)
    commits = {c.name for c in env.proxy.calls if write_to(SandboxClaim, "PATCH", "status")(c)}
    assert 0 < len(commits) < 20


async def test_a_replica_whose_cache_lags_starts_no_pod_without_its_network_policy(env):
    _, lagging = await two_replicas(env)
    await ready_pool(env, 0)
    [rules] = await env.list(NetworkPolicy)
    async with env.proxy.hold_events(NetworkPolicy), env.proxy.hold_events(SandboxTemplate):
        await env.delete(await env.find(SandboxTemplate, "tpl"))
        await env.until_gone(rules)
        made = await env.create(claim(name_on(env, lagging)))
        await until_message(env, made, "waiting for NetworkPolicy")
        assert await env.list(Pod) == []


async def test_a_spare_gives_its_quota_to_a_claim_on_another_replica(env):
    _, other = await two_replicas(env)
    await set_quota(env, "{pods: 2}")
    await ready_pool(env, 2, template(env_vars_injection_policy="Allowed"))
    waiting = await ready(env, claim(name_on(env, other), env=(EnvVar(name="A", value="b"),)))
    assert waiting.status.sandbox.name == waiting.name
