"""The part of the REST API that the router calls for itself: freezes, copies and the record."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import msgspec
from aiohttp import web

from api.sandboxd import CopyOutcome, FreezeRules
from dataplane.ports import TUNNEL_OPENED
from dataplane.sandboxd.core import Core
from dataplane.sandboxd.errors import CallError, Code, concerning
from dataplane.sandboxd.loopback import take_connection
from dataplane.sandboxd.transfers import flag, json_body, json_response

# A router whose node has died is noticed within 10 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 3}


@dataclass(frozen=True)
class RouterApi:
    core: Core

    async def freeze(self, request: web.BaseRequest) -> web.StreamResponse:
        """A line of JSON for each state, until the caller hangs up."""
        rules = await json_body(request, self.core.transfers, FreezeRules)
        _close_if_peer_dies(request)
        response = web.StreamResponse()
        async with contextlib.aclosing(self.core.idle.follow(rules)) as states:
            with contextlib.suppress(ConnectionError):
                async for state in states:
                    await response.prepare(request)
                    await response.write(msgspec.json.encode(state) + b"\n")
        return response

    async def pause(self, request: web.BaseRequest) -> web.StreamResponse:
        """Responds once all is frozen. Nothing thaws it until the caller hangs up."""
        _close_if_peer_dies(request)
        async with self.core.processes.freezer.held():
            await web.StreamResponse().prepare(request)
            return await asyncio.Future[web.StreamResponse]()

    async def record(self, request: web.BaseRequest) -> web.StreamResponse:
        """Lines of JSON, until the caller hangs up. It says where it had got to."""
        if (supervisor := self.core.supervisor) is None:
            raise CallError(Code.FAILED_PRECONDITION, "sandboxd was started without --supervise")
        run, after = await json_body(request, self.core.transfers, tuple[str, int])
        _close_if_peer_dies(request)
        response = web.StreamResponse()
        async with contextlib.aclosing(supervisor.record.follow(run, after)) as batches:
            with contextlib.suppress(ConnectionError):
                async for lines in batches:
                    await response.prepare(request)
                    await response.write(lines)
        return response

    def end_detections_freeze(self, request: web.BaseRequest) -> web.Response:
        if _is_from_the_pod(request):  # or code could send it just before it is frozen
            raise CallError(Code.PERMISSION_DENIED, "this can be asked only through the router")
        if not (self.core.supervisor and self.core.supervisor.record.state.frozen_by):
            raise CallError(Code.CONFLICT, "no detection rule has frozen it")
        self.core.supervisor.thaw()
        return web.Response(status=204)

    async def copy(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is what follows /v1/copies/."""
        copies, (name, _, action) = self.core.copies, path.partition("/")
        match request.method, action:
            case "POST", "send" if staged := request.query.get("staged"):
                self._stream(request, name, functools.partial(copies.send_staged, staged))
            case "POST", "send":
                packed = flag(request, "packed")
                self._stream(request, name, copies.send_packed if packed else copies.send_workspace)
            case "POST", "hold":
                self._stream(request, name, copies.hold)
            case "POST", "receive":
                receive = functools.partial(copies.receive, name, flag(request, "packed"))
                self._stream(request, name, receive)
            case "GET", "":
                return json_response(CopyOutcome(paused_seconds=await copies.outcome(name)))
            case "POST", "commit":
                await copies.commit(name, flag(request, "seal"))
            case "DELETE", "":
                await copies.discard(name)
            case _:
                raise CallError(Code.NOT_FOUND, f"there is no {request.method} {request.path}")
        return web.Response(status=204)

    def _stream(
        self, request: web.BaseRequest, name: str, work: Callable[[socket.socket], Awaitable[float]]
    ) -> NoReturn:
        async def as_a_request(stream: socket.socket) -> float:
            with self.core.usage.request():
                with concerning("the router"):
                    stream.sendall(TUNNEL_OPENED)
                return await work(stream)

        _close_if_peer_dies(request)
        take_connection(request, lambda stream: self.core.copies.open(name, stream, as_a_request))


def _close_if_peer_dies(request: web.BaseRequest) -> None:
    """Nothing is sent during a freeze, so only the kernel can find out."""
    assert request.transport
    connection = request.transport.get_extra_info("socket")
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _is_from_the_pod(request: web.BaseRequest) -> bool:
    """Only an address of our own can be bound."""
    peer = ipaddress.ip_address((request.remote or "::1").partition("%")[0])
    peer = getattr(peer, "ipv4_mapped", None) or peer
    with socket.socket(socket.AF_INET if peer.version == 4 else socket.AF_INET6) as probe:
        try:
            probe.bind((str(peer), 0))
        except OSError as error:
            return error.errno != errno.EADDRNOTAVAIL
    return True
