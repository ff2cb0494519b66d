"""Lets callers reach a server that listens only on the sandbox's loopback, as dev servers do."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from typing import NoReturn

from aiohttp import WSMsgType, web

from api.sandboxd import PASSIVE_HEADER
from dataplane.ports import TUNNEL_OPENED
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.usage import Usage

Ends = tuple[asyncio.StreamReader, asyncio.StreamWriter]
IsStarting = Callable[[int], bool]  # whether a service is about to listen on that port

_CHUNK_BYTES = 64 * 1024
_LARGEST_MESSAGE_BYTES = 2**20
_POLL_SECONDS = 0.02
_tasks: set[asyncio.Task[None]] = set()


async def tunnel(
    request: web.BaseRequest, usage: Usage, is_starting: IsStarting
) -> web.StreamResponse:
    """For `CONNECT localhost:PORT`. The connection then carries any bytes."""
    host, _, text = request.raw_path.partition(":")
    if host != "localhost":
        raise invalid("a CONNECT is for localhost:PORT")
    starting = is_starting(port := _port(text))
    if (server := await _connect(port)) is None:
        raise CallError(Code.UNAVAILABLE, "it is starting") if starting else _closed(port)
    held = contextlib.ExitStack()
    held.callback(server[1].close)
    if passive := PASSIVE_HEADER in request.headers:
        held.enter_context(usage.ignoring(server[1].get_extra_info("sockname")[1]))

    async def relay(taken: socket.socket) -> None:
        with held, contextlib.suppress(CallError):
            caller = await asyncio.open_connection(sock=taken)
            with contextlib.closing(caller[1]), usage.request(passive=passive):
                caller[1].write(TUNNEL_OPENED)
                await splice(caller, server)

    def start(taken: socket.socket) -> None:
        _tasks.add(task := asyncio.create_task(relay(taken)))
        task.add_done_callback(_tasks.discard)

    take_connection(request, start)


def take_connection(request: web.BaseRequest, use: Callable[[socket.socket], None]) -> NoReturn:
    """The connection leaves aiohttp, and is for `use` to respond on and to close."""
    assert request.transport
    use(request.transport.get_extra_info("socket").dup())
    request.transport.abort()
    raise asyncio.CancelledError  # aiohttp then sends nothing


async def is_listening(port: int) -> bool:
    if server := await _connect(port):
        server[1].close()
    return server is not None


async def over_websocket(
    request: web.BaseRequest, text: str, is_starting: IsStarting
) -> web.StreamResponse:
    """The same for a caller behind the router. An empty message ends its direction."""
    caller = web.WebSocketResponse(compress=False, max_msg_size=_LARGEST_MESSAGE_BYTES)
    if not caller.can_prepare(request):
        raise invalid("a port is forwarded over a WebSocket")
    while is_starting(port := _port(text)):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    if (server := await _connect(port)) is None:
        raise _closed(port)
    reader, writer = server

    async def outward() -> None:
        while chunk := await reader.read(_CHUNK_BYTES):
            await caller.send_bytes(chunk)
        await caller.send_bytes(b"")

    async def inward() -> None:
        async for message in caller:
            if message.type is not WSMsgType.BINARY:
                break
            await _pass_on(message.data, writer)
        raise ConnectionResetError

    with contextlib.closing(writer):
        await caller.prepare(request)
        await _both(outward(), inward())
    return caller


async def splice(one: Ends, other: Ends) -> None:
    """Copy both ways, until both have ended or one has broken."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while chunk := await reader.read(_CHUNK_BYTES):
            await _pass_on(chunk, writer)
        await _pass_on(b"", writer)

    await _both(copy(one[0], other[1]), copy(other[0], one[1]))


async def _pass_on(chunk: bytes, writer: asyncio.StreamWriter) -> None:
    if chunk:
        writer.write(chunk)
        await writer.drain()
    else:
        writer.write_eof()


async def _both(*directions: Coroutine[object, object, None]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for direction in directions:
                tasks.create_task(direction)
    except* (OSError, RuntimeError):  # the second is a write after the end
        pass


def _port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 6 and 0 < int(text) < 65536):
        raise invalid(f"{text[:20]!r} is not a port")
    return int(text)


async def _connect(port: int) -> Ends | None:
    for address in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):
            return await asyncio.open_connection(address, port)
    return None


def _closed(port: int) -> CallError:
    return CallError(Code.NOT_FOUND, f"nothing in the sandbox listens on port {port}")
