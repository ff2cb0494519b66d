"""Carry a local connection to a port in the sandbox, over a WebSocket to `sandboxd`."""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp

from dataplane import ports
from dataplane.router.errors import REASON_HEADER
from sandboxctl.output import printable
from sandboxctl.remote.client import SandboxdClient

_CHUNK_BYTES = 64 * 1024


async def forward(
    sandboxd: SandboxdClient,
    port: int,
    warn: Callable[[str], None],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    with contextlib.closing(writer):
        try:
            socket = await sandboxd.http.ws_connect(
                sandboxd.url(f"/v1/ports/{port}"), headers=sandboxd.headers(ports.SANDBOXD_REST)
            )
        except aiohttp.WSServerHandshakeError as error:
            said = error.headers and error.headers.get(REASON_HEADER)
            cause = "nothing listens there" if error.status == 404 else f"HTTP {error.status}"
            warn(f"cannot reach port {port}: {printable(said or cause)}")
            return
        except aiohttp.ClientError as error:
            warn(f"cannot reach port {port}: {error}")
            return
        sending = asyncio.create_task(_send(reader, socket))
        try:
            with contextlib.suppress(OSError):
                await _receive(socket, writer)
                if not socket.closed:
                    await sending
        finally:
            sending.cancel()
            await socket.close()


async def _send(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse) -> None:
    with contextlib.suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            await socket.send_bytes(chunk)
        await socket.send_bytes(b"")
        return
    await socket.close()


async def _receive(socket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    """Until the server has sent its last byte, which an empty message says."""
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            break
        writer.write(message.data)
        await writer.drain()
    if not writer.is_closing():
        writer.write_eof()
