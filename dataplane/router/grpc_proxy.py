"""Carries one HTTP/2 stream, as a rule a gRPC call, to its sandbox. Messages pass undecoded."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass
from urllib.parse import quote

from h2.errors import ErrorCodes

from dataplane.router.addressing import Target, grpc_timeout, target_of
from dataplane.router.auth import Peer, bearer_token
from dataplane.router.gate import Gate, Visit
from dataplane.router.grpc_client import LinkPool
from dataplane.router.headers import Headers, Origin, for_client, for_sandbox
from dataplane.router.http2 import Fields, Stream, StreamBroke
from dataplane.router.refusal import REASON_HEADER, Refusal, interrupted, timed_out
from dataplane.router.routes import Backend
from dataplane.router.settings import Settings
from dataplane.router.watchdog import Watchdog

_UNAVAILABLE = 14
_GRPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 409: 9, 410: 9, 429: 8, 504: 4}
# How long before a deadline our error must leave, and the most delay that a call may be charged.
_MARGIN_SECONDS = 0.5


@dataclass
class GrpcProxy:
    settings: Settings
    gate: Gate
    links: LinkPool

    async def handle(self, client: Stream, peer: Peer, scheme: str) -> None:
        received = _as_text(await client.read_head())
        fields = dict(reversed(received))  # of two with one name, the first counts
        origin = Origin(peer.address, fields.get(":authority", ""), scheme)
        with self.gate.visit("grpc", fields[":method"], peer) as visit:
            call = _Call(self, client, visit, grpc_timeout(fields))
            try:
                target = target_of(fields, fields.get(":path", ""), self.settings)
                token = bearer_token(fields.get("authorization", ""))
                plain = [(name, value) for name, value in received if not name.startswith(":")]
                await call.run(target, token, for_sandbox(plain, origin, target.mount))
            except Refusal as refusal:
                visit.refused(refusal)
                with contextlib.suppress(StreamBroke):
                    await call.refuse(refusal, fields.get("content-type", ""))


class _Call:
    def __init__(self, proxy: GrpcProxy, client: Stream, visit: Visit, timeout: float) -> None:
        self._proxy, self._client, self._visit = proxy, client, visit
        self._watchdog = Watchdog(proxy.settings.stream_idle_timeout, proxy.settings.stream_max_age)
        self._answer_began = False
        self._timeout = timeout - min(timeout / 10, _MARGIN_SECONDS)
        self._arrived_at = time.monotonic()
        self._delay: float | None = None  # until the sandbox got it

    async def run(self, target: Target, token: str, headers: Headers) -> None:
        """The SDKs report a passed deadline as "the command ran that long", with exit code 124.

        So if we have used up part of it, as a wake does, the call ends in an error just before.
        """
        try:
            async with asyncio.timeout(
                self._timeout if self._timeout < math.inf else None
            ) as timer:
                await self._proxy.gate.admit(self._visit, target, token)
                await self._proxy.gate.awaken(self._visit, self._timeout)
                await self._deliver(target, headers, timer)
        except TimeoutError:
            if self._delay is None:
                detail = f"The deadline came before the call was delivered: {target.key.name}"
                raise Refusal(503, "NotDelivered", detail) from None
            detail = (
                f"The call was cut short, since reaching the sandbox took {self._delay:.1f} s of"
                f" its deadline: {target.key.name}"
            )
            raise Refusal(502, "Interrupted", detail) from None

    async def _deliver(self, target: Target, headers: Headers, timer: asyncio.Timeout) -> None:
        async def send(backend: Backend) -> None:
            control = {
                ":method": self._visit.method,
                ":scheme": "http",
                ":authority": backend.authority(target.port),
                ":path": target.path,
                "te": "trailers",
            }
            head = _as_bytes([*control.items(), *headers])
            link = await self._proxy.links.take(backend.pod_uid, target.port)
            self._delay = time.monotonic() - self._arrived_at
            if self._delay < _MARGIN_SECONDS and not timer.expired():
                timer.reschedule(None)
            with contextlib.ExitStack() as unless_complete:
                unless_complete.callback(link.close)
                await self._exchange(link.open_stream(head, end=self._client.is_only_head))
                unless_complete.pop_all()
            self._proxy.links.give_back(backend.pod_uid, target.port, link)

        try:
            async with self._watchdog:
                await self._proxy.gate.deliver(self._visit, send)
        except TimeoutError:
            raise timed_out(target.key.name) from None
        except StreamBroke as broken:
            if broken.stream is not self._client:
                raise interrupted(target.key.name) from None

    async def refuse(self, refusal: Refusal, content_type: str) -> None:
        client = self._client
        if content_type.startswith("application/grpc"):
            head = (
                [] if self._answer_began else [(":status", "200"), ("content-type", content_type)]
            )
            status = [
                ("grpc-status", str(_GRPC_CODES.get(refusal.status, _UNAVAILABLE))),
                ("grpc-message", quote(refusal.detail, safe=" :'")),
                (REASON_HEADER, refusal.reason),
            ]
            client.send_head(_as_bytes(head + status), end=True)
        elif self._answer_began:
            client.close(ErrorCodes.INTERNAL_ERROR)
        else:
            client.send_head(
                _as_bytes([(":status", str(refusal.status)), *refusal.headers.items()])
            )
            async with self._watchdog:
                await client.write(refusal.body)
            client.end(None)

    async def _exchange(self, sandbox: Stream) -> None:
        asking = asyncio.create_task(self._carry_request(sandbox))
        try:
            head = for_client(_as_text(await sandbox.read_head()))
            status = dict(head)[":status"]
            self._visit.status = int(status) if len(status) == 3 and status.isdecimal() else 502
            self._client.send_head(_as_bytes(head), end=sandbox.is_only_head)
            self._answer_began = True
            await self._carry(sandbox, self._client)
        finally:
            asking.cancel()
            sandbox.close()

    async def _carry_request(self, sandbox: Stream) -> None:
        with contextlib.suppress(StreamBroke):  # a server may answer without hearing it out
            await self._carry(self._client, sandbox)

    async def _carry(self, source: Stream, sink: Stream) -> None:
        if not source.is_only_head:
            while data := await source.read():
                self._watchdog.feed()
                await sink.write(data)
            sink.end(_as_bytes(for_client(_as_text(source.trailers or []))))


def _as_text(fields: Fields) -> Headers:
    """Latin-1, so that every byte comes back."""
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in fields]


def _as_bytes(headers: Headers) -> Fields:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
