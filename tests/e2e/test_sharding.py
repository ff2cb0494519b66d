"""The shipped install with sharding turned on, by the commands of docs/operating.md."""

import pytest

from api import Key, Lease, Pod, SandboxClaim
from controller.cmd.flags import FLAGS
from controller.runtime.sharding import SHARDS, table_in
from envtest import Cluster, Env
from envtest.plugin import running
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.local.product import deploy
from tests.support import ROOT, said

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NAME = "agent-sandbox-controller"
SHARDS_LEASE = Key(NAMESPACE, f"{FLAGS['leader-election-id'].default}-shards")


@pytest.fixture
def product():
    with running(Cluster("real"), deploy) as cluster:
        yield cluster


async def until_shared(env, replicas):
    async def counts():
        lease = await env.client.find(Lease, SHARDS_LEASE)
        return [len(shards) for shards in table_in(lease.annotations).values()] if lease else []

    await env.eventually(counts, lambda found: found == [SHARDS // replicas] * replicas)


async def use_a_batch(env, name):
    await said(env, "claim", "python", "--count=4", f"--name={name}")
    assert await said(env, "exec", f"{name}-4", "--", "echo", "served") == "served\n"
    claims = await env.list(SandboxClaim)
    assert len({claim.sandbox_key for claim in claims}) == 4
    await said(env, "release", "-l", f"sandbox.k8s.io/batch={name}")


async def test_replicas_share_the_work_as_they_come_and_go(product):
    async def kubectl(*arguments):
        await product.kubectl(*arguments, "-n", NAMESPACE)

    await kubectl("create", "configmap", "agent-sandbox-config", "--from-literal=sharding=true")
    await kubectl("rollout", "restart", f"deployment/{NAME}")
    await kubectl("scale", f"deployment/{NAME}", "--replicas=3")
    await kubectl("rollout", "status", f"deployment/{NAME}", "--timeout=200s")
    async with Env(product) as env:
        env.timeout = 120
        await env.apply((ROOT / "config/samples/python-pool.yaml").read_text())
        await until_shared(env, 3)
        await use_a_batch(env, "among-three")

        await kubectl("scale", f"deployment/{NAME}", "--replicas=2")
        await until_shared(env, 2)
        await use_a_batch(env, "among-two")
        replicas = [p for p in await env.list(Pod, NAMESPACE) if p.labels.get("app") == NAME]
        assert not any(p.status.container_statuses[0].restarted for p in replicas)
