"""What the controller makes of the canaries' last result. tests/e2e runs them for real."""

import asyncio
import contextlib

from api import ConfigMap, Key, ObjectMeta, Pod
from api.core import WholePod
from controller import Settings, add_sandbox_controllers
from controller.enforcement.canaries import LABELS
from controller.enforcement.monitor import RECORD, EnforcementMonitor
from tests.support import (
    claim,
    members,
    plain_pod,
    policy,
    ready,
    ready_pool,
    sandbox,
    says,
    template,
    under,
    until_reason,
)

NOT_ENFORCED = "NetworkPolicyNotEnforced"


@contextlib.asynccontextmanager
async def controller_with_canaries(env):
    own = await env.client.get(WholePod, (await plain_pod(env, "controller")).key)
    monitor = EnforcementMonitor(manager := env.manager(), own)
    add_sandbox_controllers(manager, Settings(policies=True, why_unenforced=monitor.why_unenforced))
    checking = asyncio.create_task(monitor.run())
    try:
        await env.run(manager)
        yield
    finally:
        checking.cancel()
        await asyncio.wait([checking])


async def test_a_test_that_proves_nothing_blocks_nothing_and_leaves_nothing(env):
    await plain_pod(env, "network-check-left-over", labels=LABELS)
    async with controller_with_canaries(env):
        record = await env.until_exists(ConfigMap, RECORD)
        assert "could not be checked" in record.data["lastResult"]
        await env.eventually(lambda: env.list(Pod), lambda pods: len(pods) == 1)
        await env.create(policy())
        await ready(env, sandbox(meta=under()))


async def test_a_proof_stops_new_pods_that_need_isolation_until_it_is_lifted(env):
    async with controller_with_canaries(env):
        await env.create(policy())
        running = await ready(env, sandbox("running", meta=under()))
        warm = await ready_pool(env, 1, template())
        record = await env.until_exists(ConfigMap, RECORD)
        await env.patch(record, {"data": {"unenforced": "it is not"}})
        await members(env, warm, lambda found: says(found[0])[1] == NOT_ENFORCED)

        waiting = [await env.create(each) for each in (sandbox(meta=under()), claim())]
        for each in waiting:
            message = says(await until_reason(env, each, NOT_ENFORCED))[2]
            assert "--allow-unenforced-network-policy" in message
            assert await env.find(Pod, each.name) is None
        await ready(env, sandbox("plain"))
        assert (await env.get(running)).ready

        await env.patch(record, {"data": {"unenforced": ""}})
        for each in waiting:
            await env.until(each, lambda o: o.ready)
        await members(env, warm, lambda found: found[0].ready)


async def test_a_proof_outlasts_a_restart_and_a_test_that_proves_nothing(env):
    await env.create(policy())
    box = await env.create(sandbox(meta=under()))
    metadata = ObjectMeta(name=RECORD, labels=LABELS)
    data = {"unenforced": "it is not", "nextCheck": "not a time"}
    record = await env.create(ConfigMap(metadata=metadata, data=data))
    async with controller_with_canaries(env):
        record = await env.until(record, lambda r: "lastResult" in r.data)
        assert record.data["unenforced"] == "it is not"
        await until_reason(env, box, NOT_ENFORCED)
        assert await env.client.find(Pod, Key(env.namespace, "box")) is None


async def test_a_controller_outside_a_pod_starts_no_canaries(env, launch):
    started = await launch()

    async def logged():
        return "does not run in a pod of this cluster" in started.log.read_text()

    await env.eventually(logged)
    assert await env.list(Pod) == []
