"""Carries connections from the host's loopback to the API server inside the namespaces."""

import asyncio
import contextlib
import socket
import ssl

_CHUNK_BYTES = 256 * 1024


async def forward(listener: socket.socket, port: int, tls: ssl.SSLContext | None = None) -> None:
    """A socket stays in the namespace that made it, so this needs no link between the two."""

    async def relay(outer_in: asyncio.StreamReader, outer_out: asyncio.StreamWriter) -> None:
        with contextlib.closing(outer_out), contextlib.suppress(OSError):
            inner_in, inner_out = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy_stream(outer_in, inner_out), copy_stream(inner_in, outer_out))

    server = await asyncio.start_server(relay, sock=listener, ssl=tls)
    await server.serve_forever()


async def copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while (chunk := await source.read(_CHUNK_BYTES)) and not sink.is_closing():
            sink.write(chunk)
            await sink.drain()
