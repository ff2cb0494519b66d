"""Install the controller each way, under its own RBAC, and operate it."""

import asyncio
import json
import re

import pytest

from api import Lease, NetworkPolicy, Pod, Sandbox, SandboxClaim, SandboxTemplate
from api.sandboxes import names
from envtest import Env
from hack.bench.accounts import account_token
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.proxies import ROUTER
from sandboxctl.remote.portforward import ready_router
from tests.support import CHART, ROOT, claim, helm, pool, ready, run, sandbox, template, volume

DEPLOYMENT = ("-n", NAMESPACE, f"deployment/{NAME}")


@pytest.fixture
async def env(real_cluster):
    """With nothing left of an earlier install, not even the CRDs."""
    async with Env(real_cluster) as fresh:
        await uninstall_everything(fresh)
        await real_cluster.kubectl("delete", "namespace", NAMESPACE, "--ignore-not-found")
        yield fresh


async def ctl(env, *arguments):
    ran = await run("sandboxctl", f"--kubeconfig={env.cluster.kubeconfig}", *arguments)
    assert ran.code == 0, ran.err
    return ran.out


async def uninstall_everything(env):
    await ctl(env, "uninstall", "--delete-sandboxes", "--yes")
    await env.eventually(lambda: env.cluster.kubectl("get", "crds", "-o", "name"), "".__eq__)


async def with_sandboxctl(env):
    await env.cluster.kubectl(
        "apply", "--server-side", "-f", "-", stdin=await ctl(env, "manifests", "--no-router")
    )


async def with_kustomize(env):
    await env.cluster.kubectl("apply", "-k", ROOT / "config")


async def with_helm(env):
    await env.cluster.kubectl("apply", "-f", ROOT / "config/manager/namespace.yaml")
    await helm(env.cluster, "install", "sandboxes", CHART, "-n", NAMESPACE)


async def rolled_out(env):
    await env.cluster.kubectl("rollout", "status", *DEPLOYMENT, "--timeout=150s")


async def through_the_router(env, name):
    router = await ready_router(env.client, NAMESPACE)
    headers = {"ID": name, "Namespace": env.namespace, "Port": 8000}
    flags = [f"--header=X-Sandbox-{header}: {value}" for header, value in headers.items()]
    token = await account_token(env.client, env.namespace, "caller")
    flags.append(f"--header=Authorization: Bearer {token}")
    address = (await env.client.get(Pod, router)).status.pod_ips[0].ip
    await ready(env, sandbox("caller"))  # a template's own pods may not call the router
    return await env.exec("caller", "wget", "-qO-", *flags, f"http://{address}:8080/page")


async def serve_a_claim(env):
    await rolled_out(env)
    await env.create(template(service=True, volume_claim_templates=(volume(),)))
    await env.until(await env.create(pool()), lambda p: p.status.ready_replicas)
    name = (await ready(env, claim())).status.sandbox.name
    await env.exec(name, "sh", "-c", "echo served > /tmp/page; httpd -p 8000 -h /tmp")
    await env.cluster.kubectl(
        "rollout", "status", "-n", NAMESPACE, f"deployment/{ROUTER}", "--timeout=150s"
    )
    assert await through_the_router(env, name) == "served\n"
    return name


async def assert_no_errors_logged(env):
    logs = await env.cluster.kubectl("logs", "-n", NAMESPACE, "-l", f"app={NAME}", "--tail=-1")
    assert '"msg": "started"' in logs
    assert '"level": "error"' not in logs


async def test_kustomize_installs_it_and_uninstall_leaves_sandboxes_running(env):
    await with_kustomize(env)
    name = await serve_a_claim(env)
    original = await env.find(NetworkPolicy, "tpl-network-policy")
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until_exists(NetworkPolicy, f"{original.name}-kept-{names.name_hash(original.uid)}")
    await assert_no_errors_logged(env)
    checks = json.loads(await ctl(env, "doctor", "--no-canaries", "-o", "json"))["checks"]
    assert [check["verdict"] != "ok" for check in checks if check["check"] == "Gateway"] == [True]

    await ctl(env, "uninstall")
    assert await env.client.list(Pod, NAMESPACE) == []
    left = await env.cluster.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name")
    assert re.findall(r"[^/]*sandbox.*", left) == [  # for the kinds, which stay too
        f"agent-sandbox-{level}" for level in ("admin", "edit", "view")
    ]
    assert [policy.metadata.finalizers for policy in await env.list(NetworkPolicy)] == [()]
    assert await env.exec(name, "echo", "still here") == "still here\n"

    await uninstall_everything(env)
    assert await env.list(Pod) == []


@pytest.mark.slow
async def test_helm_installs_it(env):
    await with_helm(env)
    await serve_a_claim(env)
    await assert_no_errors_logged(env)


@pytest.mark.slow
async def test_a_roll_during_a_stream_of_claims_loses_none(env):
    await with_sandboxctl(env)
    await rolled_out(env)
    await env.create(template())
    await env.until(await env.create(pool(replicas=3)), lambda p: p.status.ready_replicas == 3)
    old_pods = {p.uid for p in await env.client.list(Pod, NAMESPACE) if p.labels["app"] == NAME}
    served = []

    async def roll():
        await env.cluster.kubectl("rollout", "restart", *DEPLOYMENT)
        await rolled_out(env)
        await env.eventually(
            lambda: env.client.list(Pod, NAMESPACE),
            lambda pods: not old_pods & {p.uid for p in pods},
        )

    async with env.history(SandboxClaim) as versions, asyncio.TaskGroup() as tasks:
        rolling = tasks.create_task(roll())
        while len(served) < 60 and not (rolling.done() and len(served) >= 10):
            served.append(await ready(env, claim(f"c{len(served)}")))
        assert rolling.done()

    [lease] = await env.client.list(Lease, NAMESPACE)
    assert lease.spec.lease_transitions >= 1
    bindings = {(c.name, c.status.sandbox.name) for c in versions if c.sandbox_key}
    assert len(bindings) == len({name for _, name in bindings}) == len(served)
    claimed = [box for box in await env.list(Sandbox) if box.controller_key(SandboxClaim)]
    assert {box.name for box in claimed if box.ready} == {name for _, name in bindings}
    assert len(claimed) == len(served)
