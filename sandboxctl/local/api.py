"""The E2B API of the local cluster: its pools, a key, and a way to it from the host's loopback."""

import contextlib
import secrets
import shlex
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

import aiohttp

from api import Client, Key, SandboxWarmPool, Service
from envtest import Cluster
from sandboxctl.commands.keys import create_key
from sandboxctl.install.api import API, API_PORT
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import E2B_POOLS
from sandboxctl.wait import wait_for

KEY = Key("default", "local")

_FULL_SECONDS = 180


def loopback_listener() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=1024)


def domain_of(listener: socket.socket) -> str:
    """Browsers and curl take every name under localhost for loopback."""
    return f"localhost:{listener.getsockname()[1]}"


@contextlib.asynccontextmanager
async def forwarded(cluster: Cluster, listener: socket.socket) -> AsyncIterator[dict[str, str]]:
    """Yields the SDKs' variables, once the pools are full."""
    daemons = cluster.new_daemons(f"api-{secrets.token_hex(4)}")
    async with Client(cluster.kubeconfig) as client:
        address = (await client.get(Service, Key(NAMESPACE, API))).spec.cluster_ip
        where = (str(listener.fileno()), address, str(API_PORT))
        command = cluster.on_node(sys.executable, "-m", "envtest.node.forwarder", *where)
        daemons.start("forwarder", command, pass_fds=[listener.fileno()])
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            secret = await create_key(client, KEY)
            for name in E2B_POOLS:
                pool = await client.get(SandboxWarmPool, Key(KEY.namespace, name))
                await wait_for(client, pool, _is_full, _FULL_SECONDS, "full")
            await daemons.wait_for("the API", lambda: _responds(url))
            yield {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": secret}
        finally:
            daemons.stop_all()


def _is_full(pool: SandboxWarmPool) -> bool:
    return pool.status.ready_replicas == pool.spec.replicas


async def _responds(url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(1)) as response:
            return response.ok
    return False


@contextlib.contextmanager
def env_file(path: Path, variables: Mapping[str, str]) -> Iterator[None]:
    """For `source`. It holds the key, so only its owner may read it."""
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    try:
        path.write_text(
            "".join(f"export {name}={shlex.quote(text)}\n" for name, text in variables.items())
        )
        yield
    finally:
        path.unlink(missing_ok=True)
