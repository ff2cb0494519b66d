"""Connections to one sandbox's `sandboxd`, by way of the router."""

import asyncio
import contextlib
import os
import re
import ssl
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from grpclib import GRPCError
from grpclib.client import Channel
from grpclib.exceptions import StreamTerminatedError
from yarl import URL

from api import Client, Key, SetupError
from dataplane import ports
from sandboxctl.output import printable
from sandboxctl.remote.tunnel import Tunnel, ready_router

_ROUTER_TOKEN = "SANDBOX_ROUTER_TOKEN"
_RUNTIME_TOKEN = "SANDBOXD_TOKEN"
_CERTIFICATE = "SANDBOX_ROUTER_CLIENT_CERT"
_CONNECT_SECONDS = 10


class Refused(Exception):
    """The router or the sandbox answered with an error."""

    def __init__(self, message: str, about_access: bool) -> None:
        super().__init__(message)
        self.about_access = about_access


@dataclass(frozen=True)
class Route:
    """How to get to the router: at `url`, or else through the API server."""

    url: URL | None
    namespace: str


@dataclass(frozen=True)
class Door:
    sandbox: Key
    http: aiohttp.ClientSession
    grpc: Channel
    base: URL

    def headers(self, port: int) -> dict[str, str]:
        router_token, runtime_token = _token(_ROUTER_TOKEN), _token(_RUNTIME_TOKEN)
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
        tunnel = None
        connector: aiohttp.BaseConnector
        if url := route.url:
            secure = url.scheme == "https"
            connector = aiohttp.TCPConnector(ssl=_tls("http/1.1") if secure else False)
            channel = Channel(url.host, url.port, ssl=_tls("h2") if secure else None)
        else:
            tunnel = Tunnel(client, await ready_router(client, route.namespace), ports.ROUTER)
            # In a private folder: a port on loopback would be open to every user of this machine.
            path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/router"
            server = await asyncio.start_unix_server(tunnel.carry, path)
            await stack.enter_async_context(tunnel.behind(server))
            connector, channel = aiohttp.UnixConnector(path), Channel(path=path)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False)
        )
        stack.callback(channel.close)
        try:
            yield Door(sandbox, http, channel, url or URL("http://sandbox-router"))
        except (Refused, GRPCError) as error:
            raise _explained(error, sandbox) from None
        except (aiohttp.ClientError, StreamTerminatedError, OSError) as error:
            cause = (tunnel and tunnel.failure) or f"the connection to the router failed: {error}"
            remedy = "Check the router's address and your access to it, and try again."
            raise SetupError(printable(cause), remedy) from None


def _explained(error: Refused | GRPCError, sandbox: Key) -> SetupError:
    if isinstance(error, GRPCError):
        about_access = error.status.name == "UNAUTHENTICATED" or error.message == "forbidden"
        error = Refused(error.message or error.status.name, about_access)
    if error.about_access:
        remedy = (
            f"Put the router's token in ${_ROUTER_TOKEN}, and the sandbox's in ${_RUNTIME_TOKEN}."
        )
    else:
        command = f"sandboxctl explain -n {sandbox.namespace} sandbox/{sandbox.name}"
        remedy = f"For the sandbox's state, see `{command}`."
    return SetupError(printable(str(error)), remedy)


def _token(variable: str) -> str:
    if not re.fullmatch("[!-~]*", token := os.environ.get(variable, "").strip()):
        raise SetupError(
            f"${variable} is not one word of printable ASCII", "Set it to the token alone."
        )
    return token


def _tls(protocol: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols([protocol])
    if path := os.environ.get(_CERTIFICATE):
        try:
            context.load_cert_chain(path, password="")
        except OSError as error:
            raise SetupError(
                f"cannot load ${_CERTIFICATE}, {path}: {error.strerror}",
                "It must be one PEM file with the certificate and its key.",
            ) from None
    return context
