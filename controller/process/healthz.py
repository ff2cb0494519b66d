"""Serves /healthz, /readyz and /metrics."""

import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from aiohttp import web

from api.errors import SetupError
from controller.process.metrics import Registry


def metrics_routes(registry: Registry) -> list[web.RouteDef]:
    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=registry.exposition(), headers=headers)

    return [web.get("/metrics", metrics)]


def probe_routes(
    why_unready: Callable[[], Awaitable[str]], why_unhealthy: Callable[[], str] = str
) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        if cause := why_unhealthy():
            return web.Response(status=503, text=cause)
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        if cause := await why_unready():
            return web.Response(status=503, text=cause)
        return web.Response(text="ok")

    return [web.get("/healthz", healthz), web.get("/readyz", readyz)]


@contextlib.asynccontextmanager
async def serving(
    purpose: str,
    address: str,
    routes: list[web.RouteDef],
    tls: ssl.SSLContext | None = None,
    largest_body: int = 1024,
) -> AsyncIterator[None]:
    """Serve on `[host]:port`; no host means every interface."""
    app = web.Application(client_max_size=largest_body)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    with listen(purpose, address) as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls).start()
            yield
        finally:
            await runner.cleanup()


def tls_from(folder: Path, flag: str) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        tls.load_cert_chain(folder / "tls.crt", folder / "tls.key", password="")
    except OSError as error:
        raise SetupError(
            f"cannot load tls.crt and tls.key from {folder.resolve()}: {error.strerror}",
            f"Point {flag} at a folder that has them.",
        ) from None
    return tls


def listen(purpose: str, address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    remedy = f"Choose another {purpose} address, or 0 to serve none."
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise SetupError(f"the {purpose} address {address!r} is not [host]:port", remedy)
    host = host.strip("[]")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, int(port)), family=family, dualstack_ipv6=both)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise SetupError(f"cannot serve {purpose} on {address}: {cause.lower()}", remedy) from None
