"""Install the last release from git, use it, and upgrade in place as CHANGELOG.md says."""

import asyncio
import json
import os
import sys

import pytest

from api import Pod, SandboxClaim, SandboxPolicy, SandboxWarmPool, ShortSandbox
from api.sandboxes import names
from api.sandboxes.images import RUNTIME_IMAGE
from envtest import Cluster, CommandFailed, Env, commands
from envtest.plugin import running
from envtest.programs.conda import restic_program
from envtest.programs.debian import system_programs
from envtest.storage import start_storage_pod
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.local.product import load_control_image, load_runtime_image
from tests.support import ROOT, ctl, said
from tests.support.gateway import secret

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RELEASE = "bed30a9"
OLD_CONTROL, OLD_RUNTIME = "localhost/released:1", "localhost/released-runtime:1"
BUILD_IMAGES = f"""
import sys
from pathlib import Path
from sandboxctl.local import image
image.IMAGE, image.RUNTIME_IMAGE = "{OLD_CONTROL}", "{OLD_RUNTIME}"
image.build_control_image(Path("control.tar"), Path(sys.argv[1]))
image.build_runtime_image(Path("runtime.tar"), Path(sys.argv[2]))
"""
STORED = """
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata: {name: claimed}
spec:
  warmPoolRef: {name: python}
  additionalPodMetadata: {annotations: {example.com/note: allowed then}}
---
apiVersion: sandbox.k8s.io/v1alpha1
kind: SandboxPolicy
metadata: {name: with-token}
spec:
  egress:
    credentials: [{variable: TOKEN, secret: api, hosts: ["*.example.test"]}]
---
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata: {name: caller}
spec:
  resources: {cpu: 200m, memory: 256Mi}
  policy: {allowTo: [{sandbox: server, ports: [8000]}]}
---
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata: {name: server}
spec:
  resources: {cpu: 200m, memory: 256Mi}
  command: [python, -m, http.server, "8000"]
  policy: {allowFrom: [{sandbox: caller}]}
---
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata: {name: archived}
spec: {storage: {size: 1Gi}, resources: {cpu: 200m, memory: 256Mi}}
---
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata: {name: suspended}
spec: {storage: {size: 1Gi}, resources: {cpu: 200m, memory: 256Mi}}
"""
CALL_THE_PEER = "import urllib.request as u; print(u.urlopen('http://server:8000', None, 5).status)"
FILL = "head -c 1000000 /dev/urandom > noise; sha256sum noise"


@pytest.fixture
def source(tmp_path):
    async def unpack():
        await commands.run("git", "-C", ROOT, "archive", RELEASE, "-o", tmp_path / "release.tar")
        await commands.run("tar", "-xf", tmp_path / "release.tar", "-C", tmp_path)

    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(unpack())
    except CommandFailed:
        pytest.skip(f"this checkout lacks the commit {RELEASE}: fetch the whole history")
    return tmp_path


@pytest.fixture
def empty_cluster(source):
    with running(Cluster("real", crds=())) as cluster:
        yield cluster


async def install(cluster, manifests):
    await cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=manifests)
    await cluster.kubectl("rollout", "status", "deployments", "-n", NAMESPACE, "--timeout=300s")


async def pods_of(env):
    """Each sandbox's pod, and how often its container has started again."""
    listed = await env.client.request("GET", f"/api/v1/namespaces/{env.namespace}/pods")
    return {
        (pod["metadata"]["name"], pod["metadata"]["uid"], container["restartCount"])
        for pod in listed["items"]
        for container in pod["status"].get("containerStatuses", ())
        if names.ARCHIVER not in pod["metadata"]["labels"]
    }


async def test_an_upgrade_in_place_keeps_every_pod_object_and_archive(source, empty_cluster):
    cluster = empty_cluster

    async def released(*arguments):
        where = os.environ | {"PYTHONPATH": str(source)}
        return await commands.run("env", "-C", source, sys.executable, *arguments, env=where)

    restic, busybox = await restic_program(), (await system_programs())["busybox"]
    await released("-c", BUILD_IMAGES, restic, busybox)
    for archive in ("control.tar", "runtime.tar"):
        await cluster.load_image(source / archive)
    images = (f"--image={OLD_CONTROL}", f"--runtime-image={OLD_RUNTIME}")
    await install(
        cluster, await released("-m", "sandboxctl.main", "manifests", "--egress", *images)
    )
    await load_runtime_image(cluster)
    storage = await start_storage_pod(cluster)

    async with Env(cluster) as env:
        env.timeout = 120

        async def old_ctl(*arguments):
            where = (f"--kubeconfig={cluster.kubeconfig}", "-n", env.namespace)
            return await released("-m", "sandboxctl.main", *where, *arguments)

        await env.create(storage.secret(env.namespace))
        await env.create(secret())
        sample = (source / "config/samples/python-pool.yaml").read_text()
        await env.apply(sample.replace(RUNTIME_IMAGE, OLD_RUNTIME))
        await env.apply(STORED)
        for kind in (SandboxClaim, ShortSandbox):
            await env.eventually(
                lambda k=kind: env.list(k), lambda found: all(o.ready for o in found)
            )
        sums = {
            name: await old_ctl("exec", name, "--", "sh", "-c", FILL)
            for name in ("claimed", "archived", "suspended")
        }
        await old_ctl(
            "exec", "claimed", "--", "sh", "-c", "sleep 3600 >/dev/null 2>&1 & echo $! >job"
        )
        await old_ctl("suspend", "suspended")
        archive = (await old_ctl("archive", "archived")).strip()
        with_token = await env.find(SandboxPolicy, "with-token")
        await env.until(with_token, lambda p: p.status.holds("Credentials"))
        pool = await env.find(SandboxWarmPool, "python")
        await env.until(pool, lambda p: p.status.ready_replicas == p.spec.replicas)
        before = await pods_of(env)
        assert "admits a call with no token" in (await ctl(env, "doctor", "--no-canaries")).out

        async with env.history(SandboxClaim) as claims, env.history(SandboxPolicy) as policies:
            old_programs = await env.client.list(Pod, NAMESPACE)
            await load_control_image(cluster, restic)
            await install(cluster, await said(env, "manifests", "--egress", "-n", NAMESPACE))
            for pod in old_programs:
                await env.until_gone(pod)
            fresh = json.loads(await said(env, "claim", "python", "--name=fresh", "-o", "json"))

        assert before <= await pods_of(env)
        await said(env, "doctor", "--no-canaries")
        member = await env.find(Pod, fresh["status"]["sandbox"]["name"])
        assert (member.name, member.uid, 0) in before
        assert all(each.ready for each in claims if each.name == "claimed")
        assert all(p.status.holds("Credentials") for p in policies if p.name == "with-token")
        assert await said(env, "exec", "claimed", "--", "sh", "-c", "kill -0 $(cat job)") == ""
        assert await said(env, "exec", "caller", "--", "python", "-c", CALL_THE_PEER) == "200\n"

        await said(env, "restore", archive, "--name=twin")
        await said(env, "resume", "suspended")
        for name, expected in (sums | {"twin": sums["archived"]}).items():
            assert await said(env, "exec", name, "--", "sha256sum", "noise") == expected
