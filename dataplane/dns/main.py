"""`sandbox-dns`: serves DNS over UDP and TCP to pods under a SandboxPolicy, and to nobody else."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import dns.asyncquery
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver
from dns.exception import DNSException

from api import Pod, Selector
from api.sandboxes import names
from api.sandboxes.policy import SANDBOX_DNS, SANDBOX_DNS_PORT
from controller import Manager, Permission
from controller.process.flags import FlagTable
from controller.process.healthz import listen
from controller.process.metrics import MetricSet
from controller.process.program import run_program
from dataplane.dns.resolver import CACHED, pod_at, resolve
from dataplane.proxy.connections import ConnectionLimit, RateLimit, parse_address
from dataplane.proxy.server import Server, ServerSettings, server_flags

PERMISSIONS = [Permission(kind, "list", "watch") for kind in CACHED]
FLAGS = FlagTable(SANDBOX_DNS, {"Process": server_flags(SANDBOX_DNS_PORT)})

# One sandbox must not use up what the others need.
_QUERIES_PER_SECOND = 200
_OPEN_PER_POD = 64
_OPEN_IN_ALL = 4096
_MAX_QUERY = 1232
_UPSTREAM_SECONDS = 4
_CONNECTION_SECONDS = 10
_BAD_INPUT = (DNSException, EOFError, OSError, ValueError)


class DnsServer(Server[ServerSettings], asyncio.DatagramProtocol):
    """The name server's process. It limits each pod's rate, connections and forwarded queries."""

    def __init__(self, settings: ServerSettings, upstream: Sequence[tuple[str, int]] = ()) -> None:
        """`upstream` is the cluster's DNS: by default, what this pod itself uses."""
        super().__init__(settings, MetricSet())
        self._upstream = upstream
        self._manager = Manager(
            settings.kubeconfig or None,
            namespace=settings.namespace or None,
            selectors={Pod: Selector.parse(names.POLICY)},
        )
        for kind in CACHED:
            self._manager.cache.track(kind)
        self._rate_limit = RateLimit(burst_seconds=5)
        self._connections = ConnectionLimit[str](_OPEN_PER_POD, _OPEN_IN_ALL)
        self._forwards = ConnectionLimit[str](_OPEN_PER_POD, _OPEN_IN_ALL)
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        informers = self._manager.informers
        async with self._manager.client, asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(informers.run())
            if await self.unless_stopped(informers.wait_until_synced()):
                await self._serve_sandboxes()
            watching.cancel()

    async def _serve_sandboxes(self) -> None:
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
            await self.accept_until_stopped()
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
                    with _counted(self._connections, pod):
                        data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                        # Looked up again: its policy may have changed while we waited.
                        if (pod := self._admit(source)) is None:
                            return
                        wire = await self._respond(data, pod, tcp=True)
                        writer.write(len(wire).to_bytes(2) + wire)
                        await writer.drain()

    def _admit(self, source: str) -> Pod | None:
        """Others get no response. A pod that is too new to be known asks again."""
        try:
            pod = pod_at(str(parse_address(source)), self._manager.cache)
        except ValueError:
            return None
        return pod if pod and self._rate_limit.allows(pod.uid, _QUERIES_PER_SECOND) else None

    async def _respond(self, data: bytes, pod: Pod, *, tcp: bool) -> bytes:
        query = dns.message.from_wire(data[:_MAX_QUERY])
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            raise ValueError("expected one question")
        response = resolve(query, pod, self._manager.cache) or await self._forward(query, pod, tcp)
        most = 65535 if tcp else max(512, query.payload)
        return response.to_wire(max_size=most, prefer_truncation=True)

    async def _forward(
        self, query: dns.message.Message, pod: Pod, tcp: bool
    ) -> dns.message.Message:
        try:
            if not self._upstream:
                self._upstream = [(str(each), 53) for each in dns.resolver.Resolver().nameservers]
            host, port = secrets.choice(self._upstream)
            ask = dns.asyncquery.tcp if tcp else dns.asyncquery.udp
            with _counted(self._forwards, pod):
                return await ask(query, host, _UPSTREAM_SECONDS, port)
        except (DNSException, OSError, EOFError):
            failure = dns.message.make_response(query)
            failure.set_rcode(dns.rcode.SERVFAIL)
            return failure


@contextlib.contextmanager
def _counted(limit: ConnectionLimit[str], pod: Pod) -> Iterator[None]:
    if limit.is_full or limit.is_full_for(pod.uid):
        raise ConnectionRefusedError("too many are open")
    limit.add(pod.uid)
    try:
        yield
    finally:
        limit.remove(pod.uid)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(
        FLAGS, lambda line: DnsServer(ServerSettings.of(FLAGS.read(line.given))), arguments
    )
