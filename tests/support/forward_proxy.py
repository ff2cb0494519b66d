"""A company's proxy, on loopback. It speaks HTTP CONNECT and SOCKS5, and leads only to loopback."""

import asyncio
import base64
import contextlib
import ipaddress
from dataclasses import dataclass, field

from envtest.node.forwarder import copy_stream


@dataclass
class ForwardProxy:
    routes: dict
    """From each "host:port" that it allows, in lower case, to a port of loopback."""
    address: str = ""
    asked: list = field(default_factory=list)
    logins: list = field(default_factory=list)

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            first = await reader.readexactly(1)
            read = self._read_socks if first == b"\x05" else self._read_connect
            target, refusal, acceptance = await read(reader, writer)
            self.asked.append(target)
            if target.lower() not in self.routes:
                writer.write(refusal)
                return
            far_in, far_out = await asyncio.open_connection(
                "127.0.0.1", self.routes[target.lower()]
            )
            writer.write(acceptance)
            await asyncio.gather(copy_stream(reader, far_out), copy_stream(far_in, writer))

    async def _read_connect(self, reader, writer):
        request, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        logins = (h.split()[-1] for h in headers if h.lower().startswith("proxy-authorization"))
        self.logins += [base64.b64decode(login).decode() for login in logins]
        refusal = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n"
        return request.split()[1], refusal, b"HTTP/1.1 200 OK\r\n\r\n"

    async def _read_socks(self, reader, writer):
        await reader.readexactly((await reader.readexactly(1))[0])
        writer.write(b"\x05\x00")
        if (await reader.readexactly(4))[3] == 1:
            host = ipaddress.ip_address(await reader.readexactly(4))
        else:
            host = (await reader.readexactly((await reader.readexactly(1))[0])).decode()
        port = int.from_bytes(await reader.readexactly(2))
        return f"{host}:{port}", b"\x05\x02\x00\x01" + bytes(6), b"\x05\x00\x00\x01" + bytes(6)


@contextlib.asynccontextmanager
async def forward_proxy(routes):
    proxy = ForwardProxy(routes)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with contextlib.closing(server):
        yield proxy
