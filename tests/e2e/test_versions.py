"""Every Kubernetes that we support. The rest of the suite runs on the newest."""

import asyncio
import contextlib
import json
import socket
import threading
from pathlib import Path

import pytest

from api import Sandbox, SandboxClaim
from api.client.apply import apply
from api.version import KUBERNETES_MINORS
from envtest import Cluster, Env
from envtest.node import syscalls
from envtest.node.forwarder import forward
from envtest.node.host import NodeUnavailable
from envtest.node.plan import NODE_ADDRESS, PID_FILE
from envtest.plugin import skip_unless_in_ci
from envtest.programs.conda import restic_program
from envtest.storage import BUCKET
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.proxies import ROUTER
from sandboxctl.install.sample import sample_pool
from sandboxctl.local.product import load_control_image, load_runtime_image
from tests.e2e.product.test_hibernation import MAKE, SURVEY
from tests.support import (
    CHART,
    ROOT,
    ctl,
    helm,
    policy,
    ready,
    ready_policy,
    said,
    short_form,
    under,
)
from tests.support.minio import minio, session_of

pytestmark = pytest.mark.slow

VERSIONS = [f"1.{minor}" for minor in KUBERNETES_MINORS]


@pytest.mark.parametrize("version", VERSIONS[:-1])
async def test_the_api_server_takes_every_manifest(version):
    async with Cluster(crds=(), kubernetes=version) as cluster, Env(cluster) as env:
        for folder in ("config", "config/egress", "config/admission"):
            await cluster.kubectl("apply", "--server-side", "-k", ROOT / folder)
        await cluster.kubectl("apply", "-f", ROOT / "config/flowcontrol/flowcontrol.yaml")
        await cluster.kubectl("wait", "crds", "--all", "--for=condition=Established")
        await env.start_sandbox_controllers()
        peers = [{"cidr": "203.0.113.0/24"}, {"namespace": "data"}]
        await ready_policy(env, policy(allow_to=peers))
        await ready(env, short_form(policy_ref={"name": "tight"}))
        assert (
            f"ok Kubernetes           v{version}."
            in (await ctl(env, "doctor", "--no-canaries")).out
        )


def listening_on_the_node(cluster):
    """A socket stays in the namespace that made it, and only this thread enters that."""
    made = []

    def listen():
        with Path(f"/proc/{(cluster.scratch / PID_FILE).read_text()}/ns/net").open() as network:
            syscalls.join(network.fileno())
        made.append(socket.create_server((NODE_ADDRESS, 0)))

    (thread := threading.Thread(target=listen)).start()
    thread.join()
    return made[0]


async def installed(stack, version):
    """A real node with the chart, and a namespace."""
    try:
        cluster = await stack.enter_async_context(Cluster("real", crds=(), kubernetes=version))
    except NodeUnavailable as error:
        skip_unless_in_ci(error.cause)
    await load_control_image(cluster, await restic_program())
    await load_runtime_image(cluster)
    await cluster.kubectl("apply", "-f", ROOT / "config/manager/namespace.yaml")
    fewer = "replicas=1,router.replicas=1,dns.replicas=1,egress.replicas=1,egress.enabled=true"
    await helm(cluster, "install", "sandboxes", CHART, "-n", NAMESPACE, "--set", fewer)
    for name in (NAME, ROUTER):
        await cluster.kubectl(
            "rollout", "status", "-n", NAMESPACE, f"deployment/{name}", "--timeout=200s"
        )
    env = await stack.enter_async_context(Env(cluster))
    env.timeout = 120
    return env


@pytest.mark.timeout(600)
async def test_a_claim_lives_on_the_oldest_and_moves_to_the_newest_through_minio():
    async with contextlib.AsyncExitStack() as stack:
        old, new = [await installed(stack, version) for version in (VERSIONS[0], VERSIONS[-1])]
        keys = await stack.enter_async_context(minio(old.cluster))
        issued = await session_of(keys)
        for env in (old, new):
            listener = listening_on_the_node(env.cluster)
            port = int(keys.endpoint.rpartition(":")[2])
            stack.callback(asyncio.create_task(forward(listener, port)).cancel)
            secret = keys.secret(
                url=f"http://{NODE_ADDRESS}:{listener.getsockname()[1]}/{BUCKET}",
                tenant="shared",
                accessKeyId=issued["AccessKeyId"],
                secretAccessKey=issued["SecretAccessKey"],
                sessionToken=issued["SessionToken"],
            )
            await env.create(secret)

        await ready_policy(old, policy())
        template, pool = sample_pool()
        template["metadata"] |= under()
        for manifest in (template, pool):
            await apply(old.client, manifest, old.namespace)
        await said(old, "claim", "python", "--name=agent")
        before = await said(
            old, "exec", "agent", "--", "sh", "-c", f"echo hi > noise; {MAKE}; {SURVEY}"
        )
        await said(old, "suspend", "agent")
        await said(old, "resume", "agent")
        assert await said(old, "exec", "agent", "--", "sh", "-c", SURVEY) == before
        checks = json.loads(await said(old, "doctor", "-o", "json"))["checks"]
        assert {"NetworkPolicy", "Cluster DNS"} <= {
            c["check"] for c in checks if c["verdict"] == "ok"
        }

        archive = (await said(old, "archive", "agent")).strip()
        await said(new, "restore", archive)
        assert await said(new, "exec", "agent", "--", "sh", "-c", SURVEY) == before

        for env in (old, new):
            await said(env, "release", "agent")
            for box in await env.list(Sandbox):
                if box.controller_key(SandboxClaim):
                    await env.until_gone(box)
