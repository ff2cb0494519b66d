"""Sandboxes on real pods, and the node that runs them."""

import asyncio
import ipaddress

import pytest

from api import ObjectMeta, PersistentVolumeClaim, Pod
from envtest import PYTHON_IMAGE, CommandFailed
from envtest.node.images import shared_libraries, write_image
from envtest.node.provisioner import PersistentVolume
from envtest.programs.debian import system_programs
from tests.support import (
    ROOT,
    assert_one_line,
    claim,
    pod_template,
    ready,
    ready_pool,
    run,
    sandbox,
    sandbox_of,
    template,
    until_message,
    until_reason,
    volume,
)


@pytest.fixture
async def env(real_env):
    await real_env.start_sandbox_controllers()
    return real_env


async def test_a_claimed_sandbox_runs_code_and_keeps_its_volume_across_a_suspension(env):
    mounted = pod_template(container={"volumeMounts": [{"name": "data", "mountPath": "/data"}]})
    await ready_pool(env, 1, template(pod_template=mounted, volume_claim_templates=(volume(),)))
    bound = await ready(env, claim())
    box = await sandbox_of(env, bound)
    assert box.launch_type == "warm"
    assert await env.exec(box.name, "python", "-c", "import sqlite3, ssl; print(6 * 7)") == "42\n"
    await env.exec(box.name, "sh", "-c", "echo kept > /data/note; echo lost > /tmp/note")

    await env.patch(box, {"spec": {"operatingMode": "Suspended"}})
    assert not (await env.until(box, lambda b: b.status.holds("Suspended"))).status.holds(
        "Finished"
    )
    await env.patch(box, {"spec": {"operatingMode": "Running"}})
    await env.until(box, lambda b: b.ready)
    assert await env.exec(box.name, "sh", "-c", "cat /data/note; ls /tmp") == "kept\n"

    [pvc] = await env.owned_by(box, PersistentVolumeClaim)
    [stored] = [v for v in await env.list(PersistentVolume) if v.name == f"pvc-{pvc.uid}"]
    folder = env.cluster.scratch / "volumes" / stored.name
    assert (folder / "note").exists()
    await env.delete(bound)
    await env.until_gone(stored)
    await env.eventually(lambda: asyncio.sleep(0, not folder.exists()))


async def succeeds(env, pod, *command):
    async def attempt():
        try:
            return await env.exec(pod, *command)
        except CommandFailed:
            return None

    return await env.eventually(attempt)


async def test_sandboxes_find_each_other_by_dns_and_through_a_cluster_ip(env):
    serving = {"command": ["sh", "-c", "echo hi > /tmp/index.html; exec httpd -f -p 80 -h /tmp"]}
    web = pod_template({"app": "web"}, container=serving, terminationGracePeriodSeconds=0)
    server = await ready(env, sandbox("server", service=True, pod_template=web))
    await ready(env, sandbox("client"))
    await env.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: web},"
        " spec: {selector: {app: web}, ports: [{port: 80}]}}"
    )
    for host in (server.status.service_fqdn, "web"):
        assert await succeeds(env, "client", "wget", "-qO-", f"http://{host}/") == "hi\n"


async def test_the_node_has_no_route_out(env):
    host_network = pod_template(hostNetwork=True)
    await ready(env, sandbox(pod_template=host_network))
    routes = await env.exec("box", "ip", "route")
    reached = [ipaddress.ip_network(line.split()[0]) for line in routes.splitlines()]
    assert sorted(map(str, ipaddress.collapse_addresses(reached))) == [
        "10.244.0.0/24",
        "10.96.0.0/16",
    ]


async def test_real_failures_are_explained(env):
    missing = {"image": "localhost/absent:1", "imagePullPolicy": "Never"}
    hungry = {
        "command": ["python", "-c", "b'x' * 10**9"],
        "resources": {"limits": {"memory": "64Mi"}},
    }
    no_image = await env.create(sandbox("no-image", pod_template=pod_template(container=missing)))
    crashing = await env.create(
        sandbox("crashing", pod_template=pod_template(container={"command": ["false"]}))
    )
    killed = await env.create(
        sandbox("killed", pod_template=pod_template(container=hungry, restartPolicy="Never"))
    )
    await until_message(env, no_image, "ErrImageNeverPull")
    assert 'container "main"' in (await env.until_event(crashing, "SandboxPodStuck")).note
    await until_reason(env, killed, "PodFailed")
    assert "exited with 137" in (await env.until_event(killed, "PodFailed")).note


async def test_load_imports_an_image_that_pods_can_run(real_env, tmp_path):
    files = {"busybox": (await system_programs())["busybox"], "note": b"loaded"}
    files |= shared_libraries([files["busybox"]])
    write_image(
        tmp_path / "image.tar", "localhost/mine:1", [files], {"Cmd": ["/busybox", "sleep", "600"]}
    )
    load = ("sandboxctl", "load", "--dir", real_env.cluster.kubeconfig.parent)
    assert (await run(*load, tmp_path / "image.tar")).out == "Loaded localhost/mine:1\n"
    spec = {
        "containers": [{"name": "main", "image": "localhost/mine:1"}],
        "terminationGracePeriodSeconds": 0,
    }
    await real_env.until(
        await real_env.create(Pod(metadata=ObjectMeta(name="mine")), {"spec": spec}),
        lambda p: p.ready,
    )
    assert await real_env.exec("mine", "/busybox", "cat", "/note") == "loaded"

    assert_one_line(await run(*load, ROOT / "README.md"), 1, "cannot import", "docker save")
    assert_one_line(await run(*load, tmp_path / "absent.tar"), 1, "there is no file")
    assert_one_line(
        await run("sandboxctl", "load", "--dir", tmp_path, ROOT / "README.md"),
        1,
        "no cluster is running",
    )


async def test_a_timeout_says_why_a_pod_is_not_ready(real_env):
    spec = {"nodeSelector": {"no": "such"}, "containers": [{"name": "c", "image": PYTHON_IMAGE}]}
    pod = await real_env.client.create(
        Pod(metadata=ObjectMeta(name="lost", namespace=real_env.namespace)), extra={"spec": spec}
    )
    await real_env.until_event(pod, "FailedScheduling")
    real_env.timeout = 0
    with pytest.raises(AssertionError, match=r"pod lost is Pending.*\n  FailedScheduling: 0/1"):
        await real_env.until(pod, lambda p: p.ready)
