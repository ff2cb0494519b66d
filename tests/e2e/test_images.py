"""The Dockerfile's two images, under the shipped manifests. `make test-images` runs this."""

import json
import tarfile

import pytest

from api import SandboxStorage
from api.client.apply import apply
from api.sandboxes.images import CONTROL_IMAGE
from envtest import Cluster, Env, commands
from envtest.storage import start_storage_pod
from sandboxctl.install.manifests import NAME, NAMESPACE, Install
from tests.support import BIN, ready, run, said, short_form
from tests.support.kind import CONTEXT, as_kind

pytestmark = pytest.mark.images

BASE = "python:3.12-slim-trixie"
MOST_ADDED_MB = 190
LACKING_BYTECODE = """
import asyncio, importlib.util, json, os, ssl
sources = (module.__file__ for module in (asyncio, json, ssl))
print([s for s in sources if not os.path.exists(importlib.util.cache_from_source(s))])
"""


async def megabytes_of(image, folder):
    (folder / "saved.tar").unlink(missing_ok=True)
    await commands.run("docker", "save", "-o", folder / "saved.tar", image)
    with tarfile.open(folder / "saved.tar") as saved:
        [described] = json.load(saved.extractfile("manifest.json"))
        size = 0
        for name in described["Layers"]:
            with tarfile.open(fileobj=saved.extractfile(name)) as layer:
                size += sum(member.size for member in layer)
    return size / 10**6


async def test_both_images_serve_the_demo_the_gateway_and_an_archive(tmp_path):
    async with Cluster("real", crds=()) as cluster, Env(cluster) as env:
        ran = await run(
            BIN / "sandboxctl", "demo", "--context", CONTEXT, env=as_kind(cluster, tmp_path)
        )
        print(ran.out)
        assert ran.code == 0, ran.err

        for manifest in Install(egress_flags=(), flags=("--enable-tracing",)).without_crds():
            await apply(env.client, manifest)
        await cluster.kubectl("rollout", "status", "deployments", "-n", NAMESPACE, "--timeout=200s")
        await env.create((await start_storage_pod(cluster)).secret())
        await ready(env, short_form(storage=SandboxStorage(size="1Gi"), policy={"filesystem": {}}))
        await said(env, "exec", "agent", "--", "sh", "-c", "echo kept > note")
        await said(env, "restore", (await said(env, "archive", "agent")).strip(), "--name=copy")
        assert await said(env, "exec", "copy", "--", "cat", "note") == "kept\n"
        await said(env, "doctor")

        python = ("python", "-c", LACKING_BYTECODE)
        assert await env.exec("copy", *python) == "[]\n"
        assert (
            await cluster.kubectl("exec", "-n", NAMESPACE, f"deployment/{NAME}", "--", *python)
            == "[]\n"
        )

    await commands.run("docker", "pull", BASE)  # BuildKit keeps no tag of it
    added = await megabytes_of(CONTROL_IMAGE, tmp_path) - await megabytes_of(BASE, tmp_path)
    print(f"The control image adds {added:.0f} MB to its base")
    assert added <= MOST_ADDED_MB
