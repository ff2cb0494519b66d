"""Forwards one HTTP/2 stream, as a rule a gRPC call, to its sandbox. Messages pass undecoded."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass
from urllib.parse import quote

from h2.errors import ErrorCodes

from dataplane.proxy.http import ProxyError
from dataplane.router.auth import Credentials, Peer
from dataplane.router.dispatcher import Dispatcher, RequestState
from dataplane.router.errors import (
    REASON_HEADER,
    error_body,
    error_headers,
    interrupted,
    timed_out,
)
from dataplane.router.headers import Headers, for_client, for_sandbox
from dataplane.router.http2 import Fields, Http2Connection, Stream, StreamBroke
from dataplane.router.resolver import Backend, BackendResolver
from dataplane.router.settings import Settings
from dataplane.router.targets import Target, target_of
from dataplane.router.timeouts import KEEPALIVE_SECONDS, IdleTimeout, grpc_timeout

_UNAVAILABLE = 14
_GRPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 409: 9, 410: 9, 429: 8, 504: 4}
# How long before a deadline our error must leave, and the most delay that a call may be charged.
_MARGIN_SECONDS = 0.5


class Http2Pool:
    """HTTP/2 connections to pods, by pod UID. Each carries one call at a time, and is then kept."""

    def __init__(self, resolver: BackendResolver) -> None:
        self._resolver = resolver
        self._idle: dict[tuple[str, int], dict[Http2Connection, asyncio.TimerHandle]] = {}

    async def take(self, pod_uid: str, port: int, on_loopback: bool = False) -> Http2Connection:
        while idle := self._idle.get((pod_uid, port)):
            connection = self._remove((pod_uid, port), next(reversed(idle)))
            if connection.takes_calls:
                return connection
            connection.close()
        address = await self._resolver.address_to_dial(pod_uid)
        seconds = self._resolver.dial_seconds(pod_uid)
        return await Http2Connection.dial(address, port, seconds, on_loopback)

    def release(self, pod_uid: str, port: int, connection: Http2Connection) -> None:
        key = (pod_uid, port)
        self._idle.setdefault(key, {})[connection] = asyncio.get_running_loop().call_later(
            KEEPALIVE_SECONDS, lambda: self._remove(key, connection).close()
        )

    def close(self) -> None:
        for key, idle in list(self._idle.items()):
            for connection in list(idle):
                self._remove(key, connection).close()

    def _remove(self, key: tuple[str, int], connection: Http2Connection) -> Http2Connection:
        self._idle[key].pop(connection).cancel()
        if not self._idle[key]:
            del self._idle[key]
        return connection


@dataclass
class GrpcProxy:
    """Handles every HTTP/2 stream. The router's own errors go back as gRPC statuses."""

    settings: Settings
    dispatcher: Dispatcher
    pool: Http2Pool

    async def handle(self, client: Stream, peer: Peer, scheme: str) -> None:
        received = _as_text(await client.read_head())
        fields = dict(reversed(received))  # of two with one name, the first counts
        with self.dispatcher.track("grpc", fields[":method"], peer) as state:
            call = _Call(self, client, state, grpc_timeout(fields))
            try:
                target = target_of(fields, fields.get(":path", ""), self.settings)
                plain = [(name, value) for name, value in received if not name.startswith(":")]
                host = fields.get(":authority", "")
                headers = for_sandbox(plain, peer.address, host, scheme, target.mount)
                await call.run(target, Credentials.of(fields), headers)
            except ProxyError as error:
                state.fail(error)
                with contextlib.suppress(StreamBroke):
                    await call.refuse(error, fields.get("content-type", ""))


class _Call:
    """One call, from its headers to its trailers."""

    def __init__(
        self, proxy: GrpcProxy, client: Stream, state: RequestState, timeout: float
    ) -> None:
        self._proxy, self._client, self._state = proxy, client, state
        self._idle_timeout = IdleTimeout(
            proxy.settings.stream_idle_timeout, proxy.settings.stream_max_age
        )
        self._response_began = False
        self._timeout = timeout - min(timeout / 10, _MARGIN_SECONDS)
        self._arrived_at = time.monotonic()
        self._delay: float | None = None  # until the sandbox got it

    async def run(self, target: Target, credentials: Credentials, headers: Headers) -> None:
        """The SDKs report a passed deadline as "the command ran that long", with exit code 124.

        So if we have used up part of it, as a wake does, the call ends in an error just before.
        """
        try:
            async with asyncio.timeout(
                self._timeout if self._timeout < math.inf else None
            ) as timer:
                await self._proxy.dispatcher.admit(self._state, target, credentials)
                self._proxy.dispatcher.audit(self._state)
                await self._proxy.dispatcher.wake(self._state, self._timeout)
                await self._deliver(target, headers, timer)
        except TimeoutError:
            if self._delay is None:
                detail = f"The deadline came before the call was delivered: {target.key.name}"
                raise ProxyError(503, "NotDelivered", detail) from None
            detail = (
                f"The call was cut short, since reaching the sandbox took {self._delay:.1f} s of"
                f" its deadline: {target.key.name}"
            )
            raise ProxyError(502, "Interrupted", detail) from None

    async def _deliver(self, target: Target, headers: Headers, timer: asyncio.Timeout) -> None:
        async def send(backend: Backend) -> None:
            control = {
                ":method": self._state.method,
                ":scheme": "http",
                ":authority": backend.authority(target.port),
                ":path": target.path,
                "te": "trailers",
            }
            head = _as_bytes([*control.items(), *headers, *self._state.added_headers()])
            connection = await self._proxy.pool.take(
                backend.pod_uid, target.port, backend.on_loopback
            )
            self._delay = time.monotonic() - self._arrived_at
            if self._delay < _MARGIN_SECONDS and not timer.expired():
                timer.reschedule(None)
            with contextlib.ExitStack() as unless_complete:
                unless_complete.callback(connection.close)
                await self._exchange(connection.open_stream(head, end=self._client.is_only_head))
                unless_complete.pop_all()
            self._proxy.pool.release(backend.pod_uid, target.port, connection)

        try:
            async with self._idle_timeout:
                await self._proxy.dispatcher.deliver(self._state, send)
        except TimeoutError:
            raise timed_out(target.key.name) from None
        except StreamBroke as broken:
            if broken.stream is not self._client:
                raise interrupted(target.key.name) from None

    async def refuse(self, error: ProxyError, content_type: str) -> None:
        client = self._client
        if content_type.startswith("application/grpc"):
            head = (
                [] if self._response_began else [(":status", "200"), ("content-type", content_type)]
            )
            status = [
                ("grpc-status", str(_GRPC_CODES.get(error.status, _UNAVAILABLE))),
                ("grpc-message", quote(error.detail, safe=" :'")),
                (REASON_HEADER, error.reason),
            ]
            client.send_head(_as_bytes(head + status), end=True)
        elif self._response_began:
            client.close(ErrorCodes.INTERNAL_ERROR)
        else:
            client.send_head(
                _as_bytes([(":status", str(error.status)), *error_headers(error).items()])
            )
            async with self._idle_timeout:
                await client.write(error_body(error))
            client.end(None)

    async def _exchange(self, sandbox: Stream) -> None:
        sending = asyncio.create_task(self._copy_request(sandbox))
        try:
            head = for_client(_as_text(await sandbox.read_head()))
            status = dict(head)[":status"]
            self._state.status = int(status) if len(status) == 3 and status.isdecimal() else 502
            self._client.send_head(_as_bytes(head), end=sandbox.is_only_head)
            self._response_began = True
            await self._copy(sandbox, self._client)
        finally:
            sending.cancel()
            sandbox.close()

    async def _copy_request(self, sandbox: Stream) -> None:
        with contextlib.suppress(StreamBroke):  # a server may respond before it has read it all
            await self._copy(self._client, sandbox)

    async def _copy(self, source: Stream, sink: Stream) -> None:
        if not source.is_only_head:
            while data := await source.read():
                self._idle_timeout.reset()
                if self._state.audit and source is self._client:
                    self._state.audit.note_message(data)
                await sink.write(data)
            sink.end(_as_bytes(for_client(_as_text(source.trailers or []))))


def _as_text(fields: Fields) -> Headers:
    """Latin-1, so that every byte comes back."""
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in fields]


def _as_bytes(headers: Headers) -> Fields:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
