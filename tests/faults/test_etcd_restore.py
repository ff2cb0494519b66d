"""etcd goes back to a backup under a running controller."""

import asyncio
import math

import pytest

from api import ConfigMap, ObjectMeta, Sandbox
from controller import add_sandbox_controllers
from envtest import Cluster, Env, faults
from envtest.control_plane import free_ports
from tests.support import claim, http_get, ready, ready_pool


async def raise_revision(env, beyond):
    """With writes that no informer of ours watches."""
    counter = await env.create(ConfigMap(metadata=ObjectMeta(generate_name="counter-")))
    for count in range(beyond + 1 - int(counter.metadata.resource_version)):
        counter = await env.patch(counter, {"data": {"count": str(count)}})
    return int(counter.metadata.resource_version)


@pytest.mark.slow
@pytest.mark.parametrize("revision", ["behind", "caught up"])
async def test_after_a_restore_the_controller_serves_the_restored_cluster(
    tmp_path, monkeypatch, revision
):
    monkeypatch.setattr("informers.reflector._LONGEST_BACKOFF_SECONDS", 2.0)
    async with Cluster() as cluster, Env(cluster) as env:
        env.timeout = 30
        probes = f"127.0.0.1:{free_ports(1)[0]}"
        add_sandbox_controllers(manager := env.manager(probe_address=probes))
        await env.run(manager)
        pool = await ready_pool(env, 3)
        backed_up = {member.uid for member in await env.owned_by(pool, Sandbox)}
        await cluster.back_up_etcd(tmp_path / "backup")
        for name in ("lost-1", "lost-2", "lost-3"):
            await ready(env, claim(name))
        await env.settled()
        last = await raise_revision(env, int((await env.get(pool)).metadata.resource_version) + 150)
        await ready(env, claim("lost-4"))
        await env.settled()
        last = await raise_revision(env, last)

        outage = env.proxy.inject(lambda call: True, faults.drop, math.inf)
        await cluster.restore_etcd(tmp_path / "backup")
        unready, _ = await http_get(f"http://{probes}/readyz")
        if revision == "caught up":
            await raise_revision(env, last)
        outage.cancel()

        await ready(env, claim("new"))
        await env.settled()  # which compares each cache with the cluster
        members = await env.owned_by(pool, Sandbox)
        assert len(members) == (await env.get(pool)).status.ready_replicas == 3
        assert len(await env.list(Sandbox)) == 4
        assert backed_up <= {sandbox.uid for sandbox in await env.list(Sandbox)}
        assert (unready, (await http_get(f"http://{probes}/readyz"))[0]) == (503, 200)


@pytest.mark.slow
async def test_a_restore_that_an_informer_slept_through_is_noticed_when_it_resumes(tmp_path):
    async with Cluster(crds=()) as cluster, Env(cluster) as env:
        kept = await env.create(ConfigMap(metadata=ObjectMeta(name="kept")))
        await cluster.back_up_etcd(tmp_path / "backup")
        await env.patch(kept, {"data": {"edit": "lost"}})
        await raise_revision(env, int(kept.metadata.resource_version) + 300)
        manager, restored = env.manager(), asyncio.Event()
        informer = manager.cache.track(ConfigMap)
        await env.run(manager)
        await env.eventually(lambda: asyncio.sleep(0, "configmaps" in env.proxy.watched))

        async def after_restore(forward):
            await restored.wait()
            return await forward()

        env.proxy.inject(lambda call: not call.is_watch, after_restore)
        await cluster.restore_etcd(tmp_path / "backup")
        restored.set()
        await env.settled()
        assert informer.get(kept.key) == kept
