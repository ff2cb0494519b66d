"""Takes programs that ignore HTTPS_PROXY to the egress gateway.

It is the pod's name server. It gives each name an address of its own on loopback, and turns a
connection to port 443 there into a CONNECT for that name. The gateway decides as for any other,
so this grants nothing, and no question ever leaves the pod.
"""

import asyncio
import base64
import contextlib
import functools
import ipaddress
import re
import socket
import struct
import sys
from collections.abc import AsyncIterator
from typing import Any, cast
from urllib.parse import urlsplit

from api.sandboxd import LOCAL_NAME_SERVER
from dataplane.sandboxd.loopback import Ends, splice

_DNS_PORT, _HTTPS_PORT = 53, 443
_ADDRESSES = ipaddress.IPv4Network("127.128.0.0/9")
_MOST_NAMES = 256  # each holds a descriptor
_TTL_SECONDS = 5
_TYPE_A = b"\0\x01"
_NO_SUCH_NAME = 3
_RESPONSE = 0x8580  # authoritative, and recursion is available
_HOST = re.compile(rb"([-\w]{1,63}\.)+[-\w]{1,63}")


BROKEN = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)


class Gateway:
    """The egress gateway, and the addresses on loopback that stand for hosts behind it."""

    def __init__(self, proxy_url: str, https_port: int = _HTTPS_PORT) -> None:
        self._proxy, self.https_port = urlsplit(proxy_url), https_port
        self._login = base64.b64encode(self._proxy.netloc.rpartition("@")[0].encode())
        self.hosts: dict[str, str] = {}
        """By address."""

    def host_behind(self, address: str, port: int) -> str | None:
        """Empty for the gateway's own address, and None for one that does not lead to it."""
        if (address, port) == (self._proxy.hostname, self._proxy.port):
            return ""
        return self.hosts.get(address) if port == self.https_port else None

    async def connect(self, until: contextlib.ExitStack) -> Ends:
        ends = await asyncio.open_connection(self._proxy.hostname, self._proxy.port)
        until.callback(ends[1].close)
        return ends

    async def tunnel(self, accepted: socket.socket, host: str, attestation: bytes = b"") -> None:
        with contextlib.suppress(*BROKEN), contextlib.ExitStack() as connections:
            program = await asyncio.open_connection(sock=accepted)
            connections.callback(program[1].close)
            gateway, target = await self.connect(connections), f"{host}:{_HTTPS_PORT}".encode()
            request = b"CONNECT %s HTTP/1.1\r\nHost: %s\r\nProxy-Authorization: Basic %s\r\n\r\n"
            gateway[1].write(attestation + request % (target, target, self._login))
            if (await gateway[0].readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200 "):
                await splice(program, gateway)


class _NameServer(asyncio.DatagramProtocol):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._addresses = _ADDRESSES.hosts()  # never reused, since a program may remember one
        self._listeners: dict[bytes, socket.socket] = {}  # the last asked for comes last
        self._tasks: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        while self._listeners:
            self._drop_oldest()

    def datagram_received(self, query: bytes, asker: tuple[Any, ...]) -> None:
        labels, at = [], 12
        while at < len(query) and query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]])
            at += 1 + query[at]
        if len(question := query[12 : at + 5]) != at - 7:
            return
        host, records = b".".join(labels).lower(), []
        code = 0 if _HOST.fullmatch(host) else _NO_SUCH_NAME
        if not code and question[-4:-2] == _TYPE_A:
            with contextlib.suppress(OSError, StopIteration):
                # For the question's name, at offset 12: its type and class, a lifetime, an address.
                fixed = struct.pack(">H4sIH", 0xC00C, question[-4:], _TTL_SECONDS, 4)
                records.append(fixed + self._address_of(host))
        head = query[:2] + struct.pack(">5H", _RESPONSE | code, 1, len(records), 0, 0)
        self._transport.sendto(b"".join([head, question, *records]), asker)

    def _address_of(self, host: bytes) -> bytes:
        if (listener := self._listeners.pop(host, None)) is None:
            if len(self._listeners) >= _MOST_NAMES:
                self._drop_oldest()
            address = str(next(self._addresses))
            listener = socket.create_server((address, self._gateway.https_port))
            self._gateway.hosts[address] = host.decode()
            listener.setblocking(False)
            accept = functools.partial(self._accept, listener, host)
            asyncio.get_running_loop().add_reader(listener, accept)
        self._listeners[host] = listener
        return socket.inet_aton(listener.getsockname()[0])

    def _drop_oldest(self) -> None:
        with self._listeners.pop(next(iter(self._listeners))) as listener:
            asyncio.get_running_loop().remove_reader(listener)
            del self._gateway.hosts[listener.getsockname()[0]]

    def _accept(self, listener: socket.socket, host: bytes) -> None:
        with contextlib.suppress(OSError):
            relay = self._gateway.tunnel(listener.accept()[0], host.decode())
            self._tasks.add(task := asyncio.create_task(relay))
            task.add_done_callback(self._tasks.discard)


@contextlib.asynccontextmanager
async def transparent_proxy(gateway: Gateway, dns_port: int = _DNS_PORT) -> AsyncIterator[None]:
    """Where the low ports are closed to us, programs that heed HTTPS_PROXY still work."""
    with contextlib.ExitStack() as serving:
        try:
            transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: _NameServer(gateway), (LOCAL_NAME_SERVER, dns_port)
            )
            serving.callback(transport.close)
        except OSError as error:
            print(f"sandboxd: cannot serve names: {error.strerror}", file=sys.stderr)
        yield
