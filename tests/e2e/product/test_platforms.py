"""Real packets and real pods, while the node behaves as other platforms' nodes do."""

import asyncio
import json
from pathlib import Path

import pytest

from api import Key, Namespace, Peer, Pod, unpack
from api.client.apply import apply
from api.core import WholePod
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVER_ACCOUNT
from envtest import Env, commands
from envtest.node.enforcer import DNS_ANNOTATION, PLUGIN_ANNOTATION
from envtest.node.plan import PID_FILE
from envtest.programs.debian import system_programs
from sandboxctl.install.sample import sample_pool
from tests.e2e.product.test_hibernation import MAKE, SURVEY, tenant
from tests.e2e.product.test_isolation import comes_to_reach, host, serving
from tests.support import claim, ctl, policy, ready, ready_policy, said
from tests.support.platforms import node_annotated


@pytest.fixture
async def env(product):
    async with Env(product) as fresh:
        yield fresh


async def doctor(env):
    report = json.loads((await ctl(env, "doctor", "-o", "json")).out)
    return {each["check"]: each for each in report["checks"]}


async def test_under_cilium_a_policy_reaches_a_database_by_namespace_and_labels(env):
    async with Env(env.cluster) as data, node_annotated(env.cluster, {PLUGIN_ANNOTATION: "cilium"}):
        database, other = await asyncio.gather(host(data, "database"), host(data, "other"))
        await data.patch(await data.find(Pod, "database"), {"metadata": {"labels": {"app": "db"}}})
        peer = Peer(namespace=data.namespace, labels={"app": "db"}, ports=(8000,))
        await ready_policy(env, policy(allow_to=(peer, Peer(cidr="10.0.0.0/8"))))
        await ready(env, serving("agent", policy_ref={"name": "tight"}))
        await comes_to_reach(
            env, "agent", [f"{database}:8000"], [f"{database}:8001", f"{other}:8000"]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "dns_pods", "verdict"),
    [
        ("cilium", "node-local-dns", "ok"),
        ("plain", "unheard-of", "ok"),
        ("cilium", "unheard-of", "failed"),
    ],
    ids=["by label", "by address", "by neither"],
)
async def test_the_doctor_resolves_a_name_under_a_real_policy(env, plugin, dns_pods, verdict):
    async with node_annotated(env.cluster, {PLUGIN_ANNOTATION: plugin, DNS_ANNOTATION: dns_pods}):
        found = (await doctor(env))["Cluster DNS"]
    assert found["verdict"] == verdict
    assert ("--cluster-dns-cidrs=10.244.0.1/32" in found["remedy"]) == (verdict == "failed")


@pytest.mark.slow
async def test_the_doctor_finds_an_interface_that_no_policy_covers(env):
    checking = asyncio.create_task(doctor(env))

    def running_caller(pods):
        return next((pod for pod in pods if "caller" in pod.name and pod.ready), None)

    caller = running_caller(await env.eventually(lambda: env.list(Pod), running_caller))
    node_proc = Path(f"/proc/{(env.cluster.scratch / PID_FILE).read_text()}/root/proc")
    [process] = [p.parent for p in node_proc.glob("[0-9]*/environ") if has_variable(p, caller.name)]
    add_link = (
        (await system_programs())["busybox"],
        "ip",
        "link",
        "add",
        "v4if0",
        "type",
        "bridge",
    )
    await commands.run("nsenter", f"--net={process}/ns/net", *add_link)
    found = (await checking)["NetworkPolicy"]
    assert (found["verdict"], "ENABLE_V4_EGRESS=false" in found["detail"]) == ("failed", True)


def has_variable(environ, host_name):
    try:
        return f"HOSTNAME={host_name}\0".encode() in environ.read_bytes()
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.usefixtures("at_home")
async def test_a_template_that_leaves_its_user_to_the_image_is_archived_without_root(product):
    async with tenant(product) as env:
        restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
        await env.client.patch(Namespace, Key("", env.namespace), restricted)
        account = {
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": ARCHIVER_ACCOUNT},
            "imagePullSecrets": [{"name": "registry"}],
        }
        template, pool = sample_pool()
        del template["spec"]["podTemplate"]["spec"]["securityContext"]["runAsUser"]
        pool["spec"]["replicas"] = 0
        for manifest in (account, template, pool):
            await apply(env.client, manifest, env.namespace)
        await ready(env, claim(pool="python"))
        before = await env.exec("claim", "sh", "-c", f"echo hi > noise; {MAKE}; {SURVEY}")

        async with env.history(WholePod) as pods:
            archive = (await said(env, "archive", "claim")).strip()
            await said(env, "restore", archive, "--name=copy")
        assert await env.exec("copy", "sh", "-c", SURVEY) == before
        archivers = {pod.name: unpack(pod.spec) for pod in pods if names.ARCHIVER in pod.labels}
        assert any(name.startswith("sandbox-archiver-") for name in archivers), "sandboxctl's own"
        for spec in archivers.values():
            assert spec["serviceAccountName"] == ARCHIVER_ACCOUNT
            assert spec["imagePullSecrets"] == account["imagePullSecrets"]
