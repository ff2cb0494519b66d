"""Carries connections from the host's loopback to a server inside the node's namespaces.

`python -m envtest.node.forwarder DESCRIPTOR ADDRESS PORT` does so for a listener that it inherits.
"""

import asyncio
import contextlib
import socket
import ssl
import sys

import uvloop

_CHUNK_BYTES = 256 * 1024


async def forward(
    listener: socket.socket,
    port: int,
    tls: ssl.SSLContext | None = None,
    address: str = "127.0.0.1",
) -> None:
    """A socket stays in the namespace that made it, so this needs no link between the two."""

    async def relay(outer_in: asyncio.StreamReader, outer_out: asyncio.StreamWriter) -> None:
        with contextlib.closing(outer_out), contextlib.suppress(OSError):
            inner_in, inner_out = await asyncio.open_connection(address, port)
            await asyncio.gather(copy_stream(outer_in, inner_out), copy_stream(inner_in, outer_out))

    server = await asyncio.start_server(relay, sock=listener, ssl=tls)
    await server.serve_forever()


async def copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while (chunk := await source.read(_CHUNK_BYTES)) and not sink.is_closing():
            sink.write(chunk)
            await sink.drain()


if __name__ == "__main__":
    uvloop.run(forward(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[3]), None, sys.argv[2]))
