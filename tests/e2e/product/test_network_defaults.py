"""What a sandbox cannot reach unless its author says so, with real packets."""

import asyncio
import contextlib

import pytest

from api import ConfigMap, Key, Peer, Pod
from api import SandboxPolicySpec as Rules
from envtest import Env
from envtest.node.plan import NODE_ADDRESS, NODE_NAME
from sandboxctl.install.manifests import NAME, NAMESPACE
from tests.e2e.product.test_isolation import comes_to_reach, host, reached_from, serving
from tests.support import ctl, ready, says, until_reason

RECORD = Key(NAMESPACE, "agent-sandbox-network-check")
RESOLVE = """
import socket, sys
try:
    print(socket.gethostbyname(sys.argv[1]))
except OSError:
    print("unresolved")
"""


@pytest.fixture
async def env(product):
    async with Env(product) as fresh:
        yield fresh


async def resolved(env, pod, name):
    return (await env.exec(pod, "python", "-c", RESOLVE, name)).strip()


async def test_a_peer_runs_no_commands_and_a_private_range_holds_no_pod(env):
    async with Env(env.cluster) as other:
        out = (Peer(sandbox="database"), Peer(cidr="10.0.0.0/8"))
        stranger, database, agent = await asyncio.gather(
            host(other, "stranger"),
            ready(env, serving("database", policy=Rules(allow_from=(Peer(sandbox="agent"),)))),
            ready(env, serving("agent", policy=Rules(allow_to=out))),
        )
        [address] = database.status.pod_ips
        sandboxd = [f"{address}:{port}" for port in (8080, 8888, 9090)]
        cluster = [f"{stranger}:8000", f"{NODE_ADDRESS}:10250", "10.96.0.1:443"]
        await comes_to_reach(other, "stranger", cluster, [])
        await env.eventually(lambda: reached_from(env, "agent", f"{address}:8000"))
        assert await reached_from(env, "agent", *sandboxd, *cluster) == set()

        listed = [{"sandbox": "agent", "ports": [8888]}]
        await env.patch(database, {"spec": {"policy": {"allowFrom": listed}}})
        narrow = [{"sandbox": "database"}, {"cidr": f"{stranger}/32"}]
        await env.patch(agent, {"spec": {"policy": {"allowTo": narrow}}})
        await comes_to_reach(env, "agent", [f"{address}:8888"], [f"{address}:9090", *cluster])


async def test_a_peers_name_resolves_without_the_clusters_dns(env):
    database, agent = await asyncio.gather(
        ready(env, serving("database", policy=Rules(allow_from=(Peer(sandbox="agent"),)))),
        ready(env, serving("agent")),
    )
    await env.patch(agent, {"spec": {"policy": {"allowTo": [{"sandbox": "database"}]}}})
    by_name = ["database:8000", f"{database.status.service_fqdn}:8000"]
    await env.eventually(lambda: reached_from(env, "agent", *by_name), set(by_name).__eq__)
    assert await reached_from(env, "agent", f"{NODE_ADDRESS}:53") == set()
    assert await resolved(env, "agent", "kubernetes.default") == "unresolved"

    await env.client.delete(first := await env.find(Pod, "database"), grace_seconds=1)
    await env.until_gone(first)
    await env.until(database, lambda d: d.ready and d.status.pod_ips != database.status.pod_ips)
    await comes_to_reach(env, "agent", by_name, [])

    await env.patch(agent, {"spec": {"policy": {"dns": True}}})
    await env.eventually(lambda: resolved(env, "agent", "kubernetes.default"), "10.96.0.1".__eq__)


@contextlib.asynccontextmanager
async def unenforced(env):
    annotation = "sandbox.k8s.io/enforce-network-policy"

    async def annotate_and_check_again(change):
        await env.cluster.kubectl("annotate", "node", NODE_NAME, annotation + change)
        await env.client.patch(ConfigMap, RECORD, {"data": {"nextCheck": None}})

    await annotate_and_check_again("=false")
    try:
        yield
    finally:
        await annotate_and_check_again("-")


@pytest.mark.slow
async def test_no_pod_starts_once_the_cluster_is_proved_not_to_enforce(env):
    env.timeout = 150
    running = await ready(env, serving("running"))
    record = await env.eventually(lambda: env.client.find(ConfigMap, RECORD))
    assert record.data["lastResult"].startswith("enforced")
    async with unenforced(env):
        doctor = asyncio.create_task(ctl(env, "doctor"))
        await env.until(record, lambda r: r.data["unenforced"])
        assert "!! NetworkPolicy        ingress and egress rules are not" in (await doctor).out
        controller = ("--namespace", NAMESPACE, f"deployment/{NAME}")
        await env.cluster.kubectl("rollout", "restart", *controller)
        await env.cluster.kubectl("rollout", "status", *controller)
        late = await env.create(serving("late"))
        late = await until_reason(env, late, "NetworkPolicyNotEnforced")
        assert "--allow-unenforced-network-policy" in says(late)[2]
        assert await env.find(Pod, "late") is None
        assert (await env.get(running)).ready
    await env.until(late, lambda s: s.ready)
