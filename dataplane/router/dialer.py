"""Opens a connection to a port of a pod: at its address, or through sandboxd to its loopback."""

import asyncio
import socket

from api.sandboxd import PASSIVE_HEADER
from dataplane import ports
from dataplane.router.errors import Declined, NotDelivered, NotListening, ServiceStarting

_STATUS = slice(len("HTTP/1.1 "), len("HTTP/1.1 200"))


async def dial(
    protocol: asyncio.Protocol,
    address: str,
    port: int,
    seconds: float,
    *,
    on_loopback: bool = False,
    passive: bool = False,
) -> None:
    """Raises NotDelivered. With `passive`, sandboxd does not take its tunnel for use."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(seconds):
            if on_loopback:
                target, mark = f"localhost:{port}", f"{PASSIVE_HEADER}: true\r\n" * passive
                head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{mark}\r\n"
                tunnel = await open_stream(address, ports.SANDBOXD_HTTP, head)
                await loop.create_connection(lambda: protocol, sock=tunnel)
            else:
                await loop.create_connection(lambda: protocol, address, port)
    except Declined as declined:
        raise (ServiceStarting if declined.status == 503 else NotListening) from None
    except ConnectionRefusedError:
        raise NotListening from None
    except OSError:
        raise NotDelivered from None


async def open_stream(address: str, port: int, head: str) -> socket.socket:
    """Send sandboxd a request that turns the connection into a bare stream."""
    loop, family = asyncio.get_running_loop(), socket.AF_INET6 if ":" in address else socket.AF_INET
    stream = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        stream.setblocking(False)
        await loop.sock_connect(stream, (address, port))
        await loop.sock_sendall(stream, head.encode())
        received = b""
        while missing := len(ports.TUNNEL_OPENED) - len(received):
            received += (more := await loop.sock_recv(stream, missing))
            if not ports.TUNNEL_OPENED.startswith(received) and received[_STATUS].isdigit():
                raise Declined(int(received[_STATUS]))
            if not (more and ports.TUNNEL_OPENED.startswith(received)):
                raise ConnectionRefusedError
    except BaseException:
        stream.close()
        raise
    return stream
