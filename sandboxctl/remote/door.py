"""Connections to one sandbox's `sandboxd`, by way of the router."""

import asyncio
import contextlib
import functools
import os
import re
import ssl
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
from yarl import URL

from api import Client, Key, SetupError
from dataplane import ports
from sandboxctl.output import printable
from sandboxctl.remote.failures import ROUTER_TOKEN, RUNTIME_TOKEN, Refused, refusal_in
from sandboxctl.remote.tunnel import Tunnel, ready_router

_CERTIFICATE = "SANDBOX_ROUTER_CLIENT_CERT"
_AUTHORITIES = "SSL_CERT_FILE"
_CONNECT_SECONDS = 10
_NO_PROXY = [("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class Route:
    """How to get to the router: at `url`, or else through the API server."""

    url: URL | None
    namespace: str


@dataclass(frozen=True)
class Door:
    sandbox: Key
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel
    base: URL

    def headers(self, port: int) -> dict[str, str]:
        router_token, runtime_token = _token(ROUTER_TOKEN), _token(RUNTIME_TOKEN)
        headers = {
            "x-sandbox-id": self.sandbox.name,
            "x-sandbox-namespace": self.sandbox.namespace,
            "x-sandbox-port": str(port),
            "authorization": router_token and f"Bearer {router_token}",
            "x-sandboxd-token": runtime_token,
        }
        return {name: value for name, value in headers.items() if value}


@contextlib.asynccontextmanager
async def door_to(sandbox: Key, client: Client, route: Route) -> AsyncIterator[Door]:
    async with contextlib.AsyncExitStack() as stack:
        tunnel = Tunnel(
            client, functools.partial(ready_router, client, route.namespace), ports.ROUTER
        )
        connector, channel = _towards(route.url) if route.url else await _through(tunnel, stack)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        http = aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False)
        async with http, channel:
            try:
                yield Door(sandbox, http, channel, route.url or URL("http://sandbox-router"))
            except Refused as refused:
                raise refused.explained(sandbox) from None
            except (grpc.aio.AioRpcError, aiohttp.ClientError) as error:
                if answer := refusal_in(error):
                    raise answer.explained(sandbox) from None
                raise tunnel.failure or _lost(error) from None


def _lost(error: Exception) -> SetupError:
    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
    return SetupError(
        printable(f"the connection to the router failed: {cause}"),
        "Check that it is running. If it serves TLS, name it with --router https://HOST:PORT.",
    )


async def _through(
    tunnel: Tunnel, stack: contextlib.AsyncExitStack
) -> tuple[aiohttp.BaseConnector, grpc.aio.Channel]:
    # In a private folder: a port on loopback would be open to every user of this machine.
    path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/router"
    await stack.enter_async_context(
        tunnel.behind(await asyncio.start_unix_server(tunnel.carry, path))
    )
    named = [("grpc.default_authority", "sandbox-router")]
    return aiohttp.UnixConnector(path), grpc.aio.insecure_channel(f"unix:{path}", _NO_PROXY + named)


def _towards(url: URL) -> tuple[aiohttp.BaseConnector, grpc.aio.Channel]:
    address = f"{url.host_subcomponent}:{url.port}"
    if url.scheme == "http":
        return aiohttp.TCPConnector(), grpc.aio.insecure_channel(address, _NO_PROXY)
    trusted = os.environ.get(_AUTHORITIES) or ssl.get_default_verify_paths().cafile
    own = os.environ.get(_CERTIFICATE)
    try:
        tls = ssl.create_default_context(cafile=trusted)
        if own:
            tls.load_cert_chain(own, password="")
        files = [Path(path).read_bytes() if path else None for path in (trusted, own, own)]
    except OSError as error:
        raise SetupError(
            f"cannot load {' and '.join(filter(None, [trusted, own]))}: {error.strerror}",
            f"${_AUTHORITIES} is a CA in PEM, and ${_CERTIFICATE} a certificate with its key.",
        ) from None
    credentials = grpc.ssl_channel_credentials(*files)
    return aiohttp.TCPConnector(ssl=tls), grpc.aio.secure_channel(address, credentials, _NO_PROXY)


def _token(variable: str) -> str:
    if not re.fullmatch("[!-~]*", token := os.environ.get(variable, "").strip()):
        raise SetupError(
            f"${variable} is not one word of printable ASCII", "Set it to the token alone."
        )
    return token
