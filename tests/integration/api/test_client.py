"""The REST client and its credentials."""

import asyncio
import contextlib
import json
import math
import sys

import pytest
import yaml

from api import (
    AlreadyExists,
    Client,
    ConfigMap,
    Conflict,
    Invalid,
    NotFound,
    ObjectMeta,
    SetupError,
    TooManyRequests,
    Unavailable,
)
from api.client import kubeconfig as loading
from api.client.transport import Hooks
from envtest import faults
from tests.support import in_seconds, write_to

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def config_map(name="a", **data):
    return ConfigMap(metadata=ObjectMeta(name=name), data=data)


async def who(client):
    return (await client.request("POST", WHO_AM_I, {}))["status"]["userInfo"]["username"].split(
        ":"
    )[-1]


async def token_of(env, account):
    await env.cluster.kubectl("create", "serviceaccount", account, "-n", env.namespace)
    return await env.cluster.kubectl("create", "token", account, "-n", env.namespace)


def kubeconfig_with(env, folder, user):
    config = yaml.safe_load(env.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (folder / "config").write_text(yaml.safe_dump(config))
    return folder / "config"


def plugin(code):
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", code],
        }
    }


def issue(folder, **status):
    credential = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": status,
    }
    (folder / "credential").write_text(json.dumps(credential))


async def test_errors_are_typed_and_preconditions_hold(env):
    first = await env.create(config_map())
    with pytest.raises(AlreadyExists):
        await env.create(config_map())
    with pytest.raises(Invalid):
        await env.create(config_map("Not A Name"))
    await env.patch(first, {"data": {"k": "v"}})
    with pytest.raises(Conflict):
        await env.client.patch(ConfigMap, first.key, {}, if_version=first.metadata.resource_version)
    with pytest.raises(Conflict):
        await env.client.delete(first, if_unchanged=True)
    assert await env.client.delete(first) is None
    with pytest.raises(NotFound):
        await env.get(first)
    await env.create(config_map())
    with pytest.raises(Conflict):
        await env.client.delete(first)


async def test_retry_after_is_obeyed_ten_times(env):
    async with Client(env.proxy.kubeconfig) as client:
        env.proxy.inject(lambda _: True, faults.refuse(429, retry_after=0), times=10)
        assert await client.find(ConfigMap, env.key("a")) is None
        env.proxy.inject(lambda _: True, faults.refuse(429, retry_after=0), times=math.inf)
        with pytest.raises(TooManyRequests):
            await client.find(ConfigMap, env.key("a"))
    assert len(env.proxy.calls) == 22


async def test_a_write_is_never_replayed_after_a_broken_connection(env):
    stored = await env.create(config_map())
    async with Client(env.proxy.kubeconfig) as client:
        await client.get(ConfigMap, stored.key)
        env.proxy.inject(write_to(ConfigMap, "DELETE"), faults.lose_reply)
        with pytest.raises(Unavailable):
            await client.delete(stored)
    assert len(env.proxy.writes) == 1


async def test_a_refused_token_is_reloaded(env):
    async with Client(env.proxy.kubeconfig) as client:
        for _ in range(3):
            assert await who(client) == "admin"
            env.proxy.rotate_token()


async def test_a_token_file_is_reread(env, tmp_path, monkeypatch):
    monkeypatch.setattr("api.client.credentials._REREAD_SECONDS", 0)
    (tmp_path / "token").write_text(await token_of(env, "first") + "\n")
    async with Client(kubeconfig_with(env, tmp_path, {"tokenFile": "token"})) as client:
        assert await who(client) == "first"
        (tmp_path / "token").write_text(await token_of(env, "second"))
        await env.eventually(lambda: who(client), lambda name: name == "second")


async def test_an_exec_plugin_runs_again_at_expiry_and_may_switch_to_a_certificate(env, tmp_path):
    issue(
        tmp_path,
        token=(await token_of(env, "first")).strip(),
        expirationTimestamp=in_seconds(1).isoformat(),
    )
    async with Client(
        kubeconfig_with(env, tmp_path, plugin(f"print(open('{tmp_path}/credential').read())"))
    ) as client:
        assert await who(client) == "first"
        pki = env.cluster.scratch / "pki"
        issue(
            tmp_path,
            clientCertificateData=(pki / "admin.crt").read_text(),
            clientKeyData=(pki / "admin.key").read_text(),
        )
        await env.eventually(lambda: who(client), lambda name: name == "admin")


async def test_a_failing_exec_plugin_is_quoted(env, tmp_path):
    async with Client(kubeconfig_with(env, tmp_path, plugin("exit('please log in')"))) as client:
        with pytest.raises(SetupError, match="please log in"):
            await who(client)


async def test_in_a_pod_the_service_account_is_used(env, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(await token_of(env, "pod"))
    (tmp_path / "namespace").write_text("home")
    (tmp_path / "ca.crt").symlink_to(env.cluster.scratch / "pki/ca.crt")
    monkeypatch.setattr(loading, "_SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv(
        "KUBERNETES_SERVICE_PORT", (await env.client.credentials.current()).server.split(":")[-1]
    )
    async with Client() as client:
        assert await who(client) == "pod"
        assert (await client.credentials.current()).namespace == "home"
    with pytest.raises(SetupError, match="no such file"):
        loading.load_login(None, "another-cluster")
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(env.cluster.kubeconfig.read_text())
    async with Client() as client:
        assert await who(client) == "admin"


async def test_a_write_whose_check_lapses_while_it_connects_is_not_sent(env):
    verdicts = [None, PermissionError("lapsed")]

    def check():
        if refusal := verdicts.pop(0):
            raise refusal

    async with Client(env.proxy.kubeconfig, hooks=Hooks(before_write=check)) as client:
        with pytest.raises(Unavailable):
            await client.create(ConfigMap(metadata=ObjectMeta(name="a", namespace=env.namespace)))
    assert env.proxy.writes == []


@contextlib.asynccontextmanager
async def server_that_reads_no_body(tmp_path, response):
    """A client of it, and a queue of the readers of its connections, which stay open."""
    readers, writers = asyncio.Queue(), []

    async def serve(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response)
        readers.put_nowait(reader)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        try:
            async with Client(tmp_path / "config") as client, asyncio.timeout(30):
                yield client, readers
        finally:
            for writer in writers:
                writer.close()


async def test_a_write_that_is_refused_before_its_end_says_why(tmp_path):
    """As a load balancer may refuse it."""
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 9\r\n\r\ntoo large"
    async with server_that_reads_no_body(tmp_path, refusal) as (client, _):
        for _ in range(2):  # the second must not queue behind the rest of the first
            with pytest.raises(Invalid, match="too large"):
                await client.request("POST", "/api", {"text": "x" * 2**25})


async def test_the_rest_of_a_cancelled_write_is_never_sent(tmp_path):
    async with server_that_reads_no_body(tmp_path, b"") as (client, readers):
        write = asyncio.create_task(client.request("POST", "/api", {"text": "x" * 2**25}))
        reader = await readers.get()
        write.cancel()
        await asyncio.wait([write])
        assert len(await reader.read()) < 2**25
