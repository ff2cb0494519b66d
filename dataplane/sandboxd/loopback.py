"""Lets callers reach a server that listens only on the sandbox's loopback, as dev servers do."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine

from aiohttp import WSMsgType, web

from dataplane.ports import TUNNEL_OPENED
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.usage import Usage

Ends = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CHUNK_BYTES = 64 * 1024
_LARGEST_MESSAGE_BYTES = 2**20
_tasks: set[asyncio.Task[None]] = set()


async def tunnel(request: web.BaseRequest, usage: Usage) -> web.StreamResponse:
    """For `CONNECT localhost:PORT`. The connection then leaves aiohttp, and carries any bytes."""
    host, _, port = request.raw_path.partition(":")
    if host != "localhost":
        raise invalid("a CONNECT is for localhost:PORT")
    server = await _dial(port)
    assert request.transport
    taken: socket.socket = request.transport.get_extra_info("socket").dup()
    request.transport.abort()

    async def relay() -> None:
        with contextlib.closing(server[1]), contextlib.suppress(CallError):
            caller = await asyncio.open_connection(sock=taken)
            with contextlib.closing(caller[1]), usage.request():
                caller[1].write(TUNNEL_OPENED)
                await splice(caller, server)

    _tasks.add(task := asyncio.create_task(relay()))
    task.add_done_callback(_tasks.discard)
    raise asyncio.CancelledError  # aiohttp then sends nothing


async def over_websocket(request: web.BaseRequest, port: str) -> web.StreamResponse:
    """The same for a caller behind the router. An empty message ends its direction."""
    caller = web.WebSocketResponse(compress=False, max_msg_size=_LARGEST_MESSAGE_BYTES)
    if not caller.can_prepare(request):
        raise invalid("a port is forwarded over a WebSocket")
    reader, writer = await _dial(port)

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


async def _dial(port: str) -> Ends:
    if not (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise invalid(f"{port[:20]!r} is not a port")
    for address in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):
            return await asyncio.open_connection(address, int(port))
    raise CallError(Code.NOT_FOUND, f"nothing in the sandbox listens on port {port}")
