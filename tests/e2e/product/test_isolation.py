"""Policies on the real node, with the shipped install: real packets, files and memory."""

import asyncio
import json

import pytest
import wasmtime

from api import (
    FilesystemRules,
    Key,
    Namespace,
    NetworkPolicy,
    Peer,
    Pod,
    PolicyReference,
    SandboxClaim,
    SandboxPolicy,
    SandboxResources,
    SandboxStorage,
    SandboxWarmPool,
    ShortSandbox,
)
from api import SandboxPolicySpec as Rules
from api.client.apply import apply
from envtest import PYTHON_IMAGE, Env, commands
from envtest.node.plan import NODE_ADDRESS
from envtest.programs.debian import system_programs
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import sample_pool
from tests.support import (
    ROOT,
    claim,
    ctl,
    pod_template,
    policy,
    ready,
    sandbox,
    says,
    short_form,
    under,
    until_reason,
)
from tests.support import wasm as modules
from tests.support.hibernation import until_none

# Set aside for documentation. Here it is on the node's loopback, in the node's own network.
PUBLIC = "203.0.113.9"
SMALL = SandboxResources(cpu="1", memory="128Mi")
SERVING = """
import socket, time
both = {"family": socket.AF_INET6, "dualstack_ipv6": True}
listeners = [socket.create_server(("", port), backlog=999, **both) for port in (8000, 8001)]
time.sleep(3600)
"""
PROBE = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor

def reaches(target):
    host, _, port = target.rpartition(":")
    try:
        socket.create_connection((host, port), timeout=1.5).close()
        return target
    except OSError:
        return ""

print(*ThreadPoolExecutor(20).map(reaches, sys.argv[1:]))
"""
QUICK_DNS = "RES_OPTIONS=timeout:1 attempts:1"


async def set_up(cluster):
    busybox = (await system_programs())["busybox"]
    await commands.run(*cluster.on_node(busybox, "ip", "addr", "add", f"{PUBLIC}/32", "dev", "lo"))
    async with Env(cluster) as env:
        server = pod_template(hostNetwork=True, container={"command": ["python", "-c", SERVING]})
        on_the_node = sandbox("node", meta={"namespace": "default"}, pod_template=server)
        await ready(env, on_the_node)


@pytest.fixture(scope="module")
def with_public_address(product):
    with asyncio.Runner() as runner:
        runner.run(set_up(product))
    return product


@pytest.fixture
async def env(with_public_address):
    async with Env(with_public_address) as fresh:
        yield fresh


async def reached_from(env, pod, *targets):
    return set((await env.exec(pod, "env", QUICK_DNS, "python", "-c", PROBE, *targets)).split())


async def comes_to_reach(env, pod, allowed, denied):
    """The enforcer follows the API by a moment, so the first try may still see the old rules."""
    await env.eventually(lambda: reached_from(env, pod, *allowed, *denied), set(allowed).__eq__)


async def host(env, name):
    """An ordinary pod, which no policy protects."""
    server = pod_template(
        container={"command": ["python", "-c", SERVING]}, terminationGracePeriodSeconds=0
    )
    return (await ready(env, sandbox(name, pod_template=server))).status.pod_ips[0]


def serving(name, **spec):
    return short_form(name, command=("python", "-c", SERVING), resources=SMALL, **spec)


async def test_the_sample_runs_modules_and_nothing_else(env, tmp_path):
    await env.cluster.kubectl(
        "apply", "-n", env.namespace, "-f", ROOT / "config/samples/short-form.yaml"
    )
    await env.until(await env.find(ShortSandbox, "agent"), lambda s: s.ready)
    assert await ctl(env, "exec", "agent", "--", "echo", "hello") == (0, "hello\n", "")
    (tmp_path / "bin").mkdir()
    sources = {
        "peek": modules.reading("../etc/passwd"),
        "some": modules.growing(300),
        "more": modules.growing(400),
    }
    for name, source in sources.items():
        (tmp_path / f"bin/{name}.wasm").write_bytes(wasmtime.wat2wasm(source))
    assert (await ctl(env, "cp", tmp_path / "bin", "agent:")).code == 0
    ran = await asyncio.gather(
        *(ctl(env, "exec", "agent", "--", name) for name in (*sources, "python"))
    )
    assert [each.code for each in ran] == [modules.NOT_PERMITTED, 0, 1, 127]


async def test_a_restricted_sandbox_reaches_only_what_is_listed(env):
    plain, unlisted = await asyncio.gather(host(env, "plain"), host(env, "unlisted"))
    out = (Peer(cidr=f"{PUBLIC}/32", ports=(8000,)), Peer(sandbox="friend", ports=(8000,)))
    agent, friend, neighbour, _ = await asyncio.gather(
        ready(env, serving("agent", policy=Rules(allow_to=out))),
        ready(env, serving("friend", policy=Rules(allow_from=(Peer(sandbox="agent"),)))),
        ready(env, serving("neighbour")),
        ready(env, serving("mute", policy=Rules(network="none"))),
    )
    [router, *_] = [
        p for p in await env.client.list(Pod, NAMESPACE) if p.labels["app"] == "sandbox-router"
    ]
    open_to_others = [
        *(f"{PUBLIC}:8001", f"{unlisted}:8000", f"{NODE_ADDRESS}:10250"),
        *("10.96.0.1:443", f"{router.status.pod_ips[0].ip}:8080"),
    ]
    sandboxes = [f"{each.status.pod_ips[0]}:8000" for each in (agent, friend, neighbour)]
    await comes_to_reach(env, "plain", open_to_others, sandboxes)
    allowed = [f"{PUBLIC}:8000", "friend:8000", f"{friend.status.service_fqdn}:8000"]
    await comes_to_reach(env, "agent", allowed, [*open_to_others, "friend:8001", "neighbour:8000"])
    assert (
        await reached_from(env, "neighbour", *sandboxes[:2], f"{plain}:8000", f"{PUBLIC}:8000")
        == set()
    )

    # A pod's link-local address is one that no policy names.
    own = (await env.exec("unlisted", "sh", "-c", "ip -6 -o addr show eth0")).split()[3]
    link_local = f"{own.partition('/')[0]}%eth0:8000"
    await comes_to_reach(env, "unlisted", [link_local], [])
    assert await reached_from(env, "agent", link_local) == set()

    through_the_router = await asyncio.gather(
        *(ctl(env, "exec", name, "--", "true") for name in ("agent", "mute"))
    )
    assert [ran.code for ran in through_the_router] == [0, 1]
    assert "network: none" in through_the_router[1].err


async def test_a_claim_picks_the_internet_for_a_warm_pod_and_deleting_that_loosens_nothing(env):
    await env.create(policy("tight"))
    internet = await env.create(policy("internet", network="internet"))
    template, pool = sample_pool()
    template["metadata"] |= under("tight", "internet")
    for manifest in (template, pool):
        await apply(env.client, manifest, env.namespace)
    private = f"{await host(env, 'private')}:8000"
    await env.until(
        await env.find(SandboxWarmPool, "python"), lambda p: p.status.ready_replicas == 2
    )
    warm = {pod.name: pod.uid for pod in await env.list(Pod)}

    assert (await ctl(env, "claim", "python", "--name=out", "--policy=internet")).code == 0
    out = (await env.find(SandboxClaim, "out")).status.sandbox.name
    kept_in = (await ready(env, claim("in", "python"))).status.sandbox.name
    public, closed = f"{PUBLIC}:8000", [private, f"{NODE_ADDRESS}:8000"]
    await comes_to_reach(env, out, [public], closed)
    assert await reached_from(env, kept_in, public, *closed) == set()
    pod = await env.find(Pod, out)
    assert pod.uid == warm[out]
    refused = await ctl(env, "claim", "python", "--policy=other")
    assert (refused.code, "allows only tight, internet" in refused.err) == (1, True)

    await env.delete(internet)
    await env.delete(carrier := await env.find(NetworkPolicy, "internet-sandbox-policy"))
    await env.until_gone(carrier)
    assert await reached_from(env, out, public, *closed) == {public}


async def test_processes_files_and_memory_are_confined(env, tmp_path):
    rules = Rules(filesystem=FilesystemRules(writable=("/workspace/out",)))
    await asyncio.gather(
        ready(env, short_form(resources=SMALL, policy=rules)),
        ready(env, short_form("plain", resources=SMALL)),
    )
    script = """
        grep -E '^(Uid|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2
        for path in /usr/x /tmp/x /workspace/x /workspace/out/x; do touch $path && echo $path; done
        test -e /var/run/secrets || echo no token"""
    mkdir = "mkdir -p out;"
    confined, plain = await asyncio.gather(
        *(ctl(env, "exec", name, "--", "sh", "-c", mkdir + script) for name in ("agent", "plain"))
    )
    process = ["1000", "0000000000000000", "1", "2"]
    assert confined.out.splitlines() == [*process, "/workspace/out/x", "no token"]
    assert plain.out.splitlines() == [
        *process,
        "/tmp/x",
        "/workspace/x",
        "/workspace/out/x",
        "no token",
    ]
    (tmp_path / "note").write_text("hi")
    denied, allowed = await asyncio.gather(
        *(ctl(env, "cp", tmp_path / "note", to) for to in ("agent:", "agent:out/"))
    )
    assert ("Permission denied" in denied.err, allowed.code) == (True, 0)

    hungry = "import sys; data = b'x' * int(sys.argv[1]) * 2**20; print('held')"
    assert (await ctl(env, "exec", "plain", "--", "python", "-c", hungry, "30")).out == "held\n"
    over = await ctl(env, "exec", "plain", "--", "python", "-c", hungry, "200")
    assert (over.code != 0, over.out) == (True, "")


async def test_gvisor_and_what_cannot_be_enforced(env):
    strict, lenient = (
        Rules(filesystem=FilesystemRules()),
        Rules(filesystem=FilesystemRules(best_effort=True)),
    )
    no_landlock = await env.create(short_form("strict", runtime="gvisor", policy=strict))
    no_sandboxd = await env.create(
        short_form("bare", image=PYTHON_IMAGE, policy=strict, resources=SMALL)
    )
    no_class = await env.create(short_form("kata", runtime="kata"))
    await asyncio.gather(
        ready(env, short_form("lenient", runtime="gvisor", policy=lenient)),
        ready(env, short_form("bare-lenient", image=PYTHON_IMAGE, policy=lenient, resources=SMALL)),
    )
    assert "gVisor" in (await ctl(env, "exec", "lenient", "--", "dmesg")).out
    assert "without the filesystem rules" in await env.cluster.kubectl(
        "logs", "-n", env.namespace, "lenient"
    )
    assert await reached_from(env, "lenient", f"{PUBLIC}:8000") == set()
    await env.patch(
        await env.find(ShortSandbox, "lenient"),
        {"spec": {"policy": {"allowTo": [{"cidr": f"{PUBLIC}/32"}]}}},
    )
    await comes_to_reach(env, "lenient", [f"{PUBLIC}:8000"], [])

    assert "has no Landlock" in says(await until_reason(env, no_landlock, "LandlockUnavailable"))[2]
    await until_reason(env, no_sandboxd, "SandboxdMissing")
    await until_reason(env, no_class, "RuntimeClassNotFound")
    assert await env.find(Pod, "kata") is None


@pytest.mark.slow
async def test_a_sandbox_in_a_dedicated_namespace_is_reached_by_its_own_name(env):
    await env.create(policy("shared"))
    spec = {"storage": SandboxStorage(size="1Gi"), "policy_ref": PolicyReference(name="shared")}
    short = await ready(env, short_form(dedicated_namespace=True, resources=SMALL, **spec))
    assert (await ctl(env, "exec", "agent", "--", "sh", "-c", "echo kept > note")).code == 0
    await env.patch(short, {"spec": {"operatingMode": "Suspended"}})
    await env.until(short, lambda s: s.status.holds("Suspended"))
    assert (await ctl(env, "resume", "agent")).code == 0
    assert (await ctl(env, "exec", "agent", "--", "cat", "note")).out == "kept\n"
    await env.delete(short)
    await env.until_gone(short)
    assert await env.client.find(Namespace, Key("", short.status.namespace)) is None


@pytest.mark.slow
async def test_the_doctor_finds_that_the_cluster_enforces_network_policy(env):
    ran = await ctl(env, "doctor", "-o", "json")
    verdicts = {check["check"]: check["verdict"] for check in json.loads(ran.out)["checks"]}
    assert ran.code == 0
    assert {name for name, verdict in verdicts.items() if verdict != "ok"} == {
        "Runtime kata",
        "Runtime firecracker",
    }
    assert {"NetworkPolicy", "Controller's RBAC", "Gateway", "Runtime gvisor"} <= verdicts.keys()
    assert verdicts["Cluster DNS"] == verdicts["Landlock"] == verdicts["Kubernetes"] == "ok"
    assert await env.list(SandboxPolicy) == []
    for kind in (Pod, NetworkPolicy):
        await until_none(env, kind)

    # To the canaries this looks like a cluster that ignores egress rules, and proves nothing.
    await env.apply(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: all},"
        " spec: {podSelector: {}, policyTypes: [Egress], egress: [{}]}}"
    )
    ran = await ctl(env, "doctor")
    assert (ran.code, '?? NetworkPolicy        NetworkPolicy "all" opens' in ran.out) == (
        1,
        True,
    )
