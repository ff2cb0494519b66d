"""`agent-sandbox-controller`, as a process."""

import asyncio
import json
import signal
import socket
import ssl

import pytest
import yaml

from api import Lease, Sandbox
from api.yaml import to_yaml
from envtest import Cluster, Env, faults
from envtest.control_plane import free_ports
from sandboxctl.install.manifests import NAME, Install
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    http_get,
    pod_template,
    pool,
    ready,
    restricted_kubeconfig,
    run,
    sandbox,
    template,
    volume,
)
from tests.support.malformed import create_malformed_sandbox

QUIET = ("--leader-elect=false", "--metrics-bind-address=0", "--health-probe-bind-address=0")
LEASE = "a3317529.agent-sandbox.x-k8s.io"


async def attempt(kubeconfig, *flags):
    return await run("agent-sandbox-controller", f"--kubeconfig={kubeconfig}", *QUIET, *flags)


async def test_it_leads_serves_logs_json_and_releases_the_lease_on_sigterm(env, launch):
    running = await launch(
        "--leader-elect",
        f"--leader-election-namespace={env.namespace}",
        "--enable-webhook",
        "--api-connections=4",
        "--kube-api-qps=200",
    )
    await env.create(template())
    await env.create(pool())
    await ready(env, claim())
    lease = await env.find(Lease, LEASE)
    assert lease.spec.holder_identity.startswith(f"{socket.gethostname()}_")
    assert lease.spec.lease_duration_seconds == 15

    running.process.send_signal(signal.SIGTERM)
    assert await running.process.wait() == 0
    assert (await env.get(lease)).spec.holder_identity == ""
    lines = [json.loads(line) for line in running.log.read_text().splitlines()]
    assert lines[0]["flags"] == ["api-connections", "enable-webhook"]
    assert {line["level"] for line in lines} == {"info"}


async def test_it_exits_1_when_another_takes_the_lease(env, launch):
    running = await launch("--leader-elect", f"--leader-election-namespace={env.namespace}")
    await env.patch(await env.until_exists(Lease, LEASE), {"spec": {"holderIdentity": "usurper"}})
    assert await running.process.wait() == 1
    assert "lost the Lease" in running.log.read_text().splitlines()[-1]


async def test_readyz_waits_for_the_caches(env, launch):
    listing = asyncio.Event()
    held = env.proxy.inject(lambda call: call.is_for(Sandbox), faults.before(listing.wait))
    running = await launch(wait=False)
    await held.fired.wait()
    assert await http_get(f"{running.probes}/healthz") == (200, "ok")
    assert (await http_get(f"{running.probes}/readyz"))[0] == 503
    listing.set()
    await env.eventually(lambda: http_get(f"{running.probes}/readyz"), (200, "ok").__eq__)


async def test_metrics_can_be_served_over_tls(env, launch, tmp_path):
    pki = env.cluster.scratch / "pki"
    for suffix in ("crt", "key"):
        (tmp_path / f"tls.{suffix}").symlink_to(pki / f"server.{suffix}")
    running = await launch(
        "--metrics-secure-serving",
        f"--metrics-cert-dir={tmp_path}",
        "--enable-rest-client-metrics=false",
    )
    trust = ssl.create_default_context(cafile=pki / "ca.crt")
    _, text = await http_get(running.metrics.replace("http:", "https:"), ssl=trust)
    assert "agent_sandbox_build_info" in text
    assert "rest_client_requests_total" not in text


async def test_managers_with_roles_alone_share_a_cluster(env, launch, tmp_path):
    async with Env(env.cluster) as other, Env(env.cluster) as unserved:
        ignored = await unserved.create(sandbox())
        for each in (env, other):
            await each.apply(to_yaml(Install(each.namespace, namespaced=True).rbac()))
            kubeconfig = await restricted_kubeconfig(each, tmp_path, NAME)
            scope = [
                f"--{flag}={each.namespace}" for flag in ("namespace", "leader-election-namespace")
            ]
            await launch(
                f"--kubeconfig={kubeconfig}", "--leader-elect", "--cache-label-selectors", *scope
            )
            await each.create(template(service=True, volume_claim_templates=(volume(),)))
            await each.until(await each.create(pool()), lambda p: p.status.ready_replicas)
            await each.until_event(await ready(each, claim()), "SandboxAdopted")
        assert (await env.find(Lease, LEASE)).spec != (await other.find(Lease, LEASE)).spec
        assert (await unserved.get(ignored)).status.conditions == ()


async def test_one_malformed_or_huge_object_stops_no_other(env, launch):
    malformed = await create_malformed_sandbox(env, "malformed")
    running = await launch()
    huge = pod_template(container={"args": ["x" * 1_000_000]})
    await ready(env, sandbox("huge", pod_template=huge))
    await env.create(template())
    await env.create(pool())
    await ready(env, claim())
    assert "skipping a malformed object" in running.log.read_text()
    assert_one_line(await ctl(env, "status"), 0, "Skipping malformed")
    assert_one_line(await ctl(env, "status", "-o", "yaml"), 0, "Cutting malformed off")
    await env.delete(malformed)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "no current-context"),
        (b"a: [", "while parsing"),
        (b"just words", "layout of a kubeconfig"),
        (b"\xff\xfe\x00", "incomplete UTF-16 character"),
        (b"{contexts: [], clusters: [], users: []}", "no current-context"),
        (b"{current-context: gone}", "gone"),
    ],
)
async def test_a_bad_kubeconfig_is_one_line(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config").write_bytes(content)
    assert_one_line(await attempt(tmp_path / "config"), 1, cause, "Pass a working one")


async def test_an_unreachable_cluster_is_one_line(cluster, tmp_path):
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = server = f"https://127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    assert_one_line(await attempt(tmp_path / "config"), 1, f"cannot reach the cluster at {server}")


async def test_a_missing_crd_is_one_line_whose_remedy_works():
    async with Cluster(crds=[Sandbox]) as cluster:
        ran = await attempt(cluster.kubeconfig, "--extensions")
        assert_one_line(ran, 1, "no CRD for sandboxclaims", "sandboxctl manifests --crds")
        printed = await run("sandboxctl", "manifests", "--crds")
        applied = await cluster.kubectl("apply", "--server-side", "-f", "-", stdin=printed.out)
        assert applied.count("serverside-applied") == 12


async def test_a_missing_permission_is_one_line(env, tmp_path):
    await env.cluster.kubectl("create", "serviceaccount", "nobody", "-n", env.namespace)
    ran = await attempt(await restricted_kubeconfig(env, tmp_path, "nobody"))
    assert_one_line(ran, 1, "missing permission in all namespaces to create, delete", "ClusterRole")


@pytest.mark.parametrize("flag", ["metrics-bind-address", "health-probe-bind-address"])
async def test_a_port_in_use_is_one_line(cluster, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = await attempt(cluster.kubeconfig, f"--{flag}=127.0.0.1:{taken.getsockname()[1]}")
    assert_one_line(ran, 1, "address already in use", "Choose another")


async def test_a_lease_with_nowhere_to_live_is_one_line(cluster):
    assert_one_line(
        await attempt(cluster.kubeconfig, "--leader-elect"), 1, "--leader-election-namespace"
    )
    ran = await attempt(cluster.kubeconfig, "--leader-elect", "--leader-election-namespace=absent")
    assert_one_line(ran, 1, "'absent' for the leader's Lease does not exist")
