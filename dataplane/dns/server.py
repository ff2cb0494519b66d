"""Serves DNS over UDP and TCP to pods under a SandboxPolicy, and to nobody else."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import dns.asyncquery
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver
import structlog
from cachetools import LRUCache
from dns.exception import DNSException

from api import Pod, Selector
from api.sandboxes import names
from controller import Manager, Permission
from controller.process.healthz import listen
from controller.runtime.manager import first_cause
from controller.runtime.metrics import Series
from dataplane.activity import count_down
from dataplane.dns.answers import CACHED, answer, pod_at
from dataplane.program import ProcessSettings, Server
from workqueue import TokenBucket

PERMISSIONS = [Permission(kind, "list", "watch") for kind in CACHED]

# One sandbox must not use up what the others need.
_QUERIES_PER_SECOND = 200
_BURST = 1000
_OPEN_PER_POD = 64
_OPEN_IN_ALL = 4096
_LONGEST_QUERY = 1232
_UPSTREAM_SECONDS = 4
_CONNECTION_SECONDS = 10
_BAD_INPUT = (DNSException, EOFError, OSError, ValueError)


class _Slots:
    """Bounds how many of something each pod, and all together, have open."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @contextlib.contextmanager
    def taken_by(self, pod: Pod) -> Iterator[None]:
        if self._open[pod.uid] >= _OPEN_PER_POD or self._open.total() >= _OPEN_IN_ALL:
            raise ConnectionRefusedError("too many are open")
        self._open[pod.uid] += 1
        try:
            yield
        finally:
            count_down(self._open, pod.uid)


class DnsServer(Server, asyncio.DatagramProtocol):
    def __init__(self, settings: ProcessSettings, upstream: Sequence[tuple[str, int]] = ()) -> None:
        """`upstream` is the cluster's DNS: by default, what this pod itself uses."""
        super().__init__()
        self._settings, self._upstream = settings, upstream
        self._manager = Manager(
            settings.kubeconfig or None,
            namespace=settings.namespace or None,
            selectors={Pod: Selector.parse(names.POLICY)},
        )
        for kind in CACHED:
            self._manager.cache.track(kind)
        self._buckets = LRUCache[str, TokenBucket](maxsize=10_000)
        self._connections, self._forwards = _Slots(), _Slots()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        informers = self._manager.informers
        try:
            async with contextlib.AsyncExitStack() as stack:
                await self.serve_endpoints(stack, self._settings, Series())
                await stack.enter_async_context(self._manager.client)
                async with asyncio.TaskGroup() as tasks:
                    watching = tasks.create_task(informers.run())
                    if await self.unless_stopped(informers.wait_until_synced()):
                        await self._serve()
                    watching.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None

    async def _serve(self) -> None:
        tcp = listen("sandboxes", self._settings.bind_address)
        udp = socket.socket(tcp.family, socket.SOCK_DGRAM)
        if tcp.family == socket.AF_INET6:
            option = (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
            udp.setsockopt(*option, tcp.getsockopt(*option))
        udp.bind(tcp.getsockname())
        loop = asyncio.get_running_loop()
        self._udp, _ = await loop.create_datagram_endpoint(lambda: self, sock=udp)
        listener = await asyncio.start_server(self._serve_stream, sock=tcp)
        with contextlib.closing(self._udp), contextlib.closing(listener):
            self.accepting.set()
            structlog.get_logger().info("started", address=self._settings.bind_address)
            await self.stopping.wait()
            await asyncio.sleep(self._settings.shutdown_delay)
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=self._settings.drain_timeout)

    def datagram_received(self, data: bytes, address: tuple[Any, ...]) -> None:
        if pod := self._admit(address[0]):
            task = asyncio.create_task(self._serve_datagram(data, pod, address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve_datagram(self, data: bytes, pod: Pod, address: tuple[Any, ...]) -> None:
        with contextlib.suppress(*_BAD_INPUT):
            self._udp.sendto(await self._respond(data, pod, tcp=False), address)

    async def _serve_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(*_BAD_INPUT):
            source = (writer.get_extra_info("peername") or [""])[0]
            async with asyncio.timeout(_CONNECTION_SECONDS):
                while pod := self._admit(source):
                    with self._connections.taken_by(pod):
                        data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                        # Looked up again: its policy may have changed while we waited.
                        if (pod := self._admit(source)) is None:
                            return
                        wire = await self._respond(data, pod, tcp=True)
                        writer.write(len(wire).to_bytes(2) + wire)
                        await writer.drain()

    def _admit(self, source: str) -> Pod | None:
        """Others get no reply. A pod that is too new to be known asks again."""
        try:
            address = ipaddress.ip_address(source)
        except ValueError:
            return None
        pod = pod_at(str(getattr(address, "ipv4_mapped", None) or address), self._manager.cache)
        if pod is None:
            return None
        if pod.uid not in self._buckets:
            self._buckets[pod.uid] = TokenBucket(_QUERIES_PER_SECOND, _BURST)
        return pod if self._buckets[pod.uid].take(1) else None

    async def _respond(self, data: bytes, pod: Pod, *, tcp: bool) -> bytes:
        query = dns.message.from_wire(data[:_LONGEST_QUERY])
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            raise ValueError("expected one question")
        response = answer(query, pod, self._manager.cache) or await self._forward(query, pod, tcp)
        most = 65535 if tcp else max(512, query.payload)
        return response.to_wire(max_size=most, prefer_truncation=True)

    async def _forward(
        self, query: dns.message.Message, pod: Pod, tcp: bool
    ) -> dns.message.Message:
        failure = dns.message.make_response(query)
        failure.set_rcode(dns.rcode.SERVFAIL)
        try:
            if not self._upstream:
                self._upstream = [(str(each), 53) for each in dns.resolver.Resolver().nameservers]
            host, port = secrets.choice(self._upstream)
            ask = dns.asyncquery.tcp if tcp else dns.asyncquery.udp
            with self._forwards.taken_by(pod):
                return await ask(query, host, _UPSTREAM_SECONDS, port)
        except (DNSException, OSError, EOFError):
            return failure
