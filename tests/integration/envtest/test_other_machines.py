"""A Mac's way to the simulated node. A server on loopback stands in for the releases' host."""

import hashlib
import os
import shutil
import sys
import tarfile

import pytest
from aiohttp import web

from api import SetupError
from envtest import Cluster, Env, commands
from envtest.programs import kubernetes
from tests.support import ROOT, claim, ready, ready_pool, serving


@pytest.fixture
async def mac(monkeypatch, tmp_path):
    archive = tmp_path / "envtest.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=0) as packed:
        for name in ("etcd", "kube-apiserver", "kubectl"):
            (script := tmp_path / name).write_text(
                f'#!/bin/sh\nexec "{await kubernetes.kubernetes_program(name)}" "$@"\n'
            )
            script.chmod(0o755)
            packed.add(script, f"controller-tools/envtest/{name}")

    async def releases(request):
        assert request.path == "/envtest-v1.34.1/envtest-v1.34.1-darwin-arm64.tar.gz"
        return web.Response(body=archive.read_bytes())

    monkeypatch.setenv("AGENT_SANDBOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setattr(kubernetes, "machine", lambda: "darwin-arm64")
    async with serving(releases) as port:
        monkeypatch.setattr(kubernetes, "_ARCHIVES", f"http://127.0.0.1:{port}")
        yield hashlib.sha512(archive.read_bytes()).hexdigest()


async def test_the_simulated_node_starts_from_the_envtest_archive(mac, monkeypatch, capsys):
    monkeypatch.setitem(kubernetes._SHA512, "darwin-arm64", mac)
    async with Cluster("auto") as cluster, Env(cluster) as env:
        assert (cluster.real, cluster.collects_garbage) == (False, False)
        await env.start_sandbox_controllers()
        await ready_pool(env)
        await ready(env, claim())
        assert "claim" in await cluster.kubectl("get", "sandboxclaims", "-n", env.namespace)
    assert "What a deleted object owns will stay" in capsys.readouterr().err


async def test_an_archive_with_another_hash_is_not_used(mac, tmp_path):
    with pytest.raises(SetupError, match="does not have the expected hash"):
        await kubernetes.kubernetes_program("etcd")
    assert not [*(tmp_path / "cache").rglob("etcd")]


async def test_sandboxctl_and_the_plugin_import_nothing_that_only_linux_has():
    script = "import sys, sandboxctl.main, envtest.plugin; print(*sys.modules)"
    loaded = set((await commands.run(sys.executable, "-c", script)).split())
    assert "envtest.cluster" in loaded
    assert not loaded & {"asyncinotify", "dataplane.sandboxd.landlock", "envtest.node.isolation"}


async def test_make_names_the_package_that_a_python_without_venv_lacks(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\ncase "$*" in *pip*) exit 1;; esac\n')
    (tmp_path / "python").chmod(0o755)
    shutil.copy(ROOT / "Makefile", tmp_path)
    make = ("make", "-C", tmp_path, f"PYTHON={tmp_path}/python", ".venv/bin/pip")
    with pytest.raises(commands.CommandFailed) as failed:
        await commands.run(*make, env={"PATH": os.defpath})
    assert "apt install python3-venv" in failed.value.stderr
    assert not (tmp_path / ".venv").exists()
