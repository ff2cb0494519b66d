"""Opens a connection to a port of a pod: at its address, or through sandboxd to its loopback."""

import asyncio
import socket

from dataplane import ports
from dataplane.router.errors import NotDelivered, NotListening
from dataplane.router.timeouts import DIAL_SECONDS


async def dial(
    protocol: asyncio.Protocol, address: str, port: int, *, on_loopback: bool = False
) -> None:
    """Raises NotDelivered."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(DIAL_SECONDS):
            if on_loopback:
                await loop.create_connection(lambda: protocol, sock=await _tunnel(address, port))
            else:
                await loop.create_connection(lambda: protocol, address, port)
    except ConnectionRefusedError:
        raise NotListening from None
    except OSError:
        raise NotDelivered from None


async def _tunnel(address: str, port: int) -> socket.socket:
    loop, family = asyncio.get_running_loop(), socket.AF_INET6 if ":" in address else socket.AF_INET
    tunnel = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        tunnel.setblocking(False)
        await loop.sock_connect(tunnel, (address, ports.SANDBOXD_HTTP))
        target = f"localhost:{port}"
        await loop.sock_sendall(
            tunnel, f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode()
        )
        expected = ports.TUNNEL_OPENED
        while expected:
            received = await loop.sock_recv(tunnel, len(expected))
            if not (received and expected.startswith(received)):
                raise ConnectionRefusedError
            expected = expected.removeprefix(received)
    except BaseException:
        tunnel.close()
        raise
    return tunnel
