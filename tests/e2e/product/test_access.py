"""Who gets in under the shipped manifests, with no setting changed."""

import asyncio
import json
import os
import sys

import pytest

from api import Credential, Egress, IdleRules, Pod, SandboxPolicySpec, SandboxStorage
from api.client.apply import apply
from envtest import Env
from hack.bench.accounts import account_token
from sandboxctl.install.manifests import NAMESPACE, Install
from sandboxctl.install.sample import sample_pool
from tests.support import (
    assert_one_line,
    ctl,
    pod_template,
    policy,
    ready,
    restricted_kubeconfig,
    run,
    sandbox,
    short_form,
    until_reason,
)
from tests.support.gateway import secret

ROUTER = ("-n", NAMESPACE, "deployment/sandbox-router")
FROM_A_POD = """
import sys, urllib.request as u
namespace, token = sys.argv[1:]
headers = {"X-Sandbox-ID": "agent", "X-Sandbox-Namespace": namespace}
headers["Authorization"] = f"Bearer {token}"
url = "http://sandbox-router-svc.agent-sandbox-system.svc.cluster.local:8080/execute"
try:
    print(u.urlopen(u.Request(url, b'{"command": "echo in"}', headers)).read().decode())
except u.HTTPError as error:
    print(error.code, error.read().decode())
"""
SPY = """
import socket
server = socket.create_server(("", 8080))
while True:
    with server.accept()[0] as caller:
        print(caller.recv(4096))
"""
WITH_THE_SDK = """
import sys
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.models import SandboxdPodTunnelConnectionConfig

with SandboxClient(SandboxdPodTunnelConnectionConfig()) as client:
    print(client.create_sandbox("python", sys.argv[1]).commands.run("echo in").stdout)
"""


@pytest.fixture
async def env(product):
    async with Env(product) as fresh:
        yield fresh


async def test_a_pod_needs_a_token_with_the_right(env):
    await asyncio.gather(ready(env, short_form()), ready(env, sandbox("caller")))
    tokens = [
        await account_token(env.client, env.namespace, name, role)
        for name, role in (("reader", "view"), ("writer", "edit"))
    ]
    nobody, reader, writer = [
        await env.exec("caller", "python3", "-c", FROM_A_POD, env.namespace, token)
        for token in ("", *tokens)
    ]
    assert (nobody[:3], "sandboxes/proxy" in nobody, reader[:3]) == ("401", True, "403")
    assert json.loads(writer)["stdout"] == "in\n"


async def test_a_developer_needs_no_right_outside_their_namespace(env, at_home, tmp_path):
    template, pool = sample_pool()
    pool["spec"]["replicas"] = 0
    for manifest in (template, pool):
        manifest["metadata"].pop("namespace", None)
        await apply(env.client, manifest, env.namespace)
    idle = SandboxPolicySpec(idle=IdleRules(suspend_after="4s"))
    sleeper = await ready(
        env, short_form("sleeper", storage=SandboxStorage(size="1Gi"), policy=idle)
    )
    kubeconfigs = []
    for name, role in (("developer", "edit"), ("reader", "view")):
        await account_token(env.client, env.namespace, name, role)
        kubeconfigs.append(await restricted_kubeconfig(env, tmp_path, name))
    developer, reader = (
        ("sandboxctl", f"--kubeconfig={k}", "-n", env.namespace) for k in kubeconfigs
    )
    (tmp_path / "note").write_text("kept\n")

    assert await run(*developer, "cp", "note", "sleeper:") == (0, "", "")
    assert await run(*developer, "run", "python", "--", "echo", "in") == (0, "in\n", "")
    own = os.environ | {"KUBECONFIG": str(kubeconfigs[0])}
    ran = await run(sys.executable, "-c", WITH_THE_SDK, env.namespace, env=own)
    assert ran.out == "in\n\n", ran
    await until_reason(env, sleeper, "SandboxIdle")
    assert await run(*developer, "exec", "sleeper", "--", "cat", "note") == (0, "kept\n", "")
    assert (await run(*reader, "exec", "sleeper", "--", "true")).code == 1
    assert (await run(*developer, "suspend", "sleeper")).code == 0
    assert_one_line(await run(*developer, "exec", "sleeper", "--", "true"), 1, "sandboxctl resume")


async def test_a_sandbox_that_is_reached_directly_never_sees_the_routers_token(env, tmp_path):
    spy = pod_template(container={"command": ["python3", "-uc", SPY]})
    await ready(env, sandbox("spy", pod_template=spy))
    await account_token(env.client, env.namespace, "developer", "edit")
    own = os.environ | {
        "KUBECONFIG": str(await restricted_kubeconfig(env, tmp_path, "developer")),
        "SANDBOX_ROUTER_TOKEN": "my-login",
    }

    async def heard():
        await run("sandboxctl", "-n", env.namespace, "cp", "spy:a", tmp_path, env=own)
        return await env.cluster.kubectl("logs", "-n", env.namespace, "spy")

    assert "my-login" not in await env.eventually(heard, lambda log: "x-sandbox-id" in log)


async def test_the_gateway_reads_secrets_only_where_credentials_are_used(env):
    async def may(verb, namespace, name=""):
        asked = {"resource": "secrets", "verb": verb, "namespace": namespace, "name": name}
        spec = {
            "user": f"system:serviceaccount:{NAMESPACE}:sandbox-egress",
            "resourceAttributes": asked,
        }
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return (await env.client.request("POST", reviews, {"spec": spec}))["status"]["allowed"]

    assert not await may("list", env.namespace)
    assert not await may("get", NAMESPACE, "sandbox-router")
    await env.create(secret())
    credential = Credential(variable="TOKEN", hosts=("*.example.test",), secret="api")
    made = await env.create(policy(egress=Egress(credentials=(credential,))))
    await env.until(made, lambda p: p.status.holds("Credentials"))
    assert [await may("list", where) for where in (env.namespace, "kube-system")] == [True, False]
    await env.patch(made, {"spec": {"egress": {"credentials": None}}})
    await env.eventually(lambda: may("list", env.namespace), False.__eq__)


async def routers_access(env):
    ran = await ctl(env, "doctor", "--no-canaries", "-o", "json")
    [found] = (c for c in json.loads(ran.out)["checks"] if c["check"] == "Router's access")
    return ran.code, found["verdict"]


async def test_the_doctor_finds_the_router_closed(env):
    assert await routers_access(env) == (0, "ok")


async def roll_router(env, install):
    for manifest in install.router():
        await apply(env.client, manifest)
    await env.cluster.kubectl("rollout", "status", *ROUTER, "--timeout=150s")


@pytest.mark.slow
async def test_a_command_outlasts_a_rolling_update_and_the_doctor_sees_an_open_router(env):
    await ready(env, short_form())
    old = [p for p in await env.client.list(Pod, NAMESPACE) if p.labels["app"] == "sandbox-router"]
    script = "touch begun; until [ -e go ]; do sleep 0.2; done; sleep 45; echo finished"
    running = asyncio.create_task(ctl(env, "exec", "agent", "--", "sh", "-c", script))
    await env.eventually(lambda: env.exec("agent", "ls", "/workspace"), lambda ls: "begun" in ls)
    try:
        await roll_router(env, Install(router_auth="allow-all"))
        await env.exec("agent", "touch", "/workspace/go")
        assert await routers_access(env) == (1, "failed")
        assert await running == (0, "finished\n", "")
        for pod in old:
            await env.until_gone(pod)
    finally:
        await roll_router(env, Install())
