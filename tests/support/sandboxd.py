"""A real `sandboxd` on loopback, and clients for it. Its gRPC client is the official SDK's."""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import aiohttp
import grpc
from k8s_agent_sandbox.commands._process_stubs import process_pb2
from yarl import URL

from envtest.control_plane import free_ports
from tests.support import BIN

# As in a container, and as a user who has no capabilities.
AS_PROCESS_ONE = (
    *("unshare", "--map-user=1000", "--map-group=1000"),
    *("--pid", "--fork", "--kill-child", "--mount-proc"),
)


class Daemon(NamedTuple):
    process: subprocess.Popen
    root: Path
    http: int
    rest: int
    grpc: int


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@contextlib.contextmanager
def running_sandboxd(root, *flags, wrapper=(), env=None, ports=None):
    ports = ports or free_ports(3)
    where = [
        f"--{api}-port={port}" for api, port in zip(("http", "rest", "grpc"), ports, strict=True)
    ]
    command = [
        *wrapper,
        BIN / "sandboxd",
        f"--root-dir={root}",
        "--listen-host=127.0.0.1",
        *where,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | (env or {})) as process:
        try:
            assert b"serving" in (said := process.stderr.readline()), said
            yield Daemon(process, root, *ports)
            if not wrapper:
                process.terminate()
                assert process.communicate(timeout=10)[1].decode() == ""
        finally:
            process.kill()


async def call(port, method, path, *, scheme="http", host="127.0.0.1", **options):
    url = URL.build(scheme=scheme, host=host, port=port, path=path, encoded=True)
    async with (
        aiohttp.ClientSession(auto_decompress=False) as session,
        session.request(method, url, allow_redirects=False, **options) as response,
    ):
        return Answer(response.status, response.headers, await response.read())


async def execute(daemon, command, **more):
    return (await call(daemon.http, "POST", "/execute", json={"command": command, **more})).json


@contextlib.asynccontextmanager
async def raw(port, request=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        yield reader, writer
    finally:
        writer.transport.abort()


def channel_to(port):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)


def shell(script, **config):
    return process_pb2.ProcessConfig(command=["/bin/sh", "-c", script], **config)


async def until(holds, seconds=15):
    async with asyncio.timeout(seconds):
        while not (value := holds()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def pids_in(path, count=1):
    await until(lambda: path.exists() and path.read_text().count("\n") == count)
    return [int(line) for line in path.read_text().split()]


def files_open_in_root(daemon):
    """An upload's file has no name until it is whole."""
    found = []
    for descriptor in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(descriptor.readlink())
    return [path for path in found if path.parent == daemon.root]
