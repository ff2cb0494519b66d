"""Connections to one sandbox's `sandboxd`, by way of the router or else of its own pod."""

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
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import grpc
import msgspec
from yarl import URL

from api import Client, Forbidden, Key, Pod, Sandbox, SetupError, ShortSandbox
from api.sandboxd import COMMAND_ENV_HEADER, RESTART_HEADER, command_env_header
from api.sandboxes.names import COMMAND_ENV
from api.sandboxes.restarts import last_restart
from dataplane import ports
from dataplane.router.errors import REASON_HEADER
from sandboxctl.output import printable
from sandboxctl.remote.errors import (
    NEEDS_RUNTIME_TOKEN,
    ROUTER_TOKEN,
    RUNTIME_TOKEN,
    Refused,
    refused_in,
)
from sandboxctl.remote.portforward import Tunnel, may_forward, ready_router, serving_pod

T = TypeVar("T")

_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
_LARGEST_RESPONSE_BYTES = 64 * 2**20
_CERTIFICATE = "SANDBOX_ROUTER_CLIENT_CERT"
_AUTHORITIES = "SSL_CERT_FILE"
_CONNECT_SECONDS = 10
_PORTS = (ports.SANDBOXD_REST, ports.SANDBOXD_GRPC)  # a tunnel for each
_NO_PROXY = [("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class Route:
    """Where the router is: at `url`, or else behind the API server, in `namespace`."""

    url: URL | None
    namespace: str


@dataclass(frozen=True)
class SandboxdClient:
    """Open HTTP and gRPC connections to one sandbox's `sandboxd`. `connect_to` makes one."""

    sandbox: Key
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel
    base: URL
    through_router: bool
    restart: str = ""
    """What the router would tell `sandboxd` of its last restart."""
    command_env: str = ""
    """And of its claim's variables."""

    def headers(self, port: int) -> dict[str, str]:
        # The router drops its token on the way. A sandbox must never see it.
        router_token = _token(ROUTER_TOKEN) if self.through_router else ""
        headers = {
            "x-sandbox-id": self.sandbox.name,
            "x-sandbox-namespace": self.sandbox.namespace,
            "x-sandbox-port": str(port),
            "authorization": router_token and f"Bearer {router_token}",
            "x-sandboxd-token": _token(RUNTIME_TOKEN),
            RESTART_HEADER: quote(self.restart),
            COMMAND_ENV_HEADER: command_env_header(self.command_env),
        }
        return {name: value for name, value in headers.items() if value}

    def url(self, path: str) -> URL:
        """`path` is encoded already."""
        return URL(f"{self.base.origin()}{path}", encoded=True)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """To the REST API. Raises Refused, or RefusedBySandboxd."""
        options["headers"] = self.headers(ports.SANDBOXD_REST) | options.get("headers", {})
        async with self.http.request(
            method, self.url(path), allow_redirects=False, **options
        ) as response:
            if response.status >= 300:
                raise await _error_from(response)
            yield response

    async def json(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        async with self.request(method, path, **options) as response:
            try:
                return msgspec.json.decode(await _bounded(response), type=shape)
            except _UNREADABLE as error:
                raise Refused(f"the sandbox gave a bad listing: {error}") from None


class RefusedBySandboxd(SetupError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"in the sandbox, {printable(message)}", "Nothing was changed by that.")
        self.status = status


async def _bounded(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _LARGEST_RESPONSE_BYTES:
            raise Refused("the sandbox's response is over 64 MiB")
    return bytes(body)


async def _error_from(response: aiohttp.ClientResponse) -> Exception:
    message = f"HTTP {response.status}"
    with contextlib.suppress(*_UNREADABLE):
        told = msgspec.json.decode(await _bounded(response), type=dict[str, str])
        message = told.get("detail") or told.get("message") or message
    if REASON_HEADER in response.headers or response.status == 401:
        return Refused(message, response.headers.get(REASON_HEADER, NEEDS_RUNTIME_TOKEN))
    return RefusedBySandboxd(response.status, message)


@contextlib.asynccontextmanager
async def connect_to(
    named: Sandbox | ShortSandbox, client: Client, route: Route
) -> AsyncIterator[SandboxdClient]:
    sandbox, tunnels, restart = named.key, [], ""
    through_router = bool(route.url) or await may_forward(client, route.namespace)
    if not through_router:
        pod = await serving_pod(client, named)
        with contextlib.suppress(Forbidden):
            restart = last_restart(await client.get(Pod, pod))
        tunnels = [Tunnel(client, lambda: asyncio.sleep(0, pod), port) for port in _PORTS]
    elif not route.url:
        router = functools.partial(ready_router, client, route.namespace)
        tunnels = [Tunnel(client, router, ports.ROUTER) for _ in _PORTS]
    async with contextlib.AsyncExitStack() as stack:
        connector, channel = _towards(route.url) if route.url else await _through(tunnels, stack)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        http = aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False)
        async with http, channel:
            try:
                base = route.url or URL("http://sandbox-router")
                variables = "" if through_router else named.annotations.get(COMMAND_ENV, "")
                yield SandboxdClient(
                    sandbox, http, channel, base, through_router, restart, variables
                )
            except Refused as refused:
                raise refused.explained(sandbox) from None
            except (grpc.aio.AioRpcError, aiohttp.ClientError) as error:
                if refused_call := refused_in(error):
                    raise refused_call.explained(sandbox) from None
                failures = (tunnel.failure for tunnel in tunnels if tunnel.failure)
                raise next(failures, _lost(error)) from None


def _lost(error: Exception) -> SetupError:
    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
    return SetupError(
        printable(f"the connection to the router or the sandbox failed: {cause}"),
        "Check that both are running. Name a router that serves TLS with --router https://HOST.",
    )


async def _through(
    tunnels: list[Tunnel], stack: contextlib.AsyncExitStack
) -> tuple[aiohttp.BaseConnector, grpc.aio.Channel]:
    # In a private folder: a port on loopback would be open to every user of this machine.
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    rest, rpc = paths = [f"{folder}/{port}" for port in _PORTS]
    for tunnel, path in zip(tunnels, paths, strict=True):
        await stack.enter_async_context(tunnel.listening(path))
    named = [("grpc.default_authority", "sandbox-router")]
    return aiohttp.UnixConnector(rest, limit=0), grpc.aio.insecure_channel(
        f"unix:{rpc}", _NO_PROXY + named
    )


def _towards(url: URL) -> tuple[aiohttp.BaseConnector, grpc.aio.Channel]:
    address = f"{url.host_subcomponent}:{url.port}"
    if url.scheme == "http":
        return aiohttp.TCPConnector(limit=0), grpc.aio.insecure_channel(address, _NO_PROXY)
    trusted = os.environ.get(_AUTHORITIES) or ssl.get_default_verify_paths().cafile
    own = os.environ.get(_CERTIFICATE)
    try:
        tls = ssl.create_default_context(cafile=trusted)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # that may be an intermediate
        if own:
            tls.load_cert_chain(own, password="")
        files = [Path(path).read_bytes() if path else None for path in (trusted, own, own)]
    except OSError as error:
        raise SetupError(
            f"cannot load {' and '.join(filter(None, [trusted, own]))}: {error.strerror}",
            f"${_AUTHORITIES} is a CA in PEM, and ${_CERTIFICATE} a certificate with its key.",
        ) from None
    credentials = grpc.ssl_channel_credentials(*files)
    return aiohttp.TCPConnector(ssl=tls, limit=0), grpc.aio.secure_channel(
        address, credentials, _NO_PROXY
    )


def _token(variable: str) -> str:
    if not re.fullmatch("[!-~]*", token := os.environ.get(variable, "").strip()):
        raise SetupError(
            f"${variable} is not one word of printable ASCII", "Set it to the token alone."
        )
    return token
