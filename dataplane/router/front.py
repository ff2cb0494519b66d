"""Clients' connections: which protocol each speaks, how long it may wait, and how it ends."""

import asyncio
import math
import time
from typing import cast

import structlog
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from h2.errors import ErrorCodes

from dataplane.request_handler import RequestHandler
from dataplane.router.auth import Peer
from dataplane.router.grpc_proxy import GrpcProxy
from dataplane.router.http2 import Link, Stream
from dataplane.router.http_client import BUFFER_BYTES, LONGEST_LINE_BYTES, MOST_HEADERS
from dataplane.router.http_proxy import HttpProxy, refusal_response
from dataplane.router.metrics import RouterMetrics
from dataplane.router.refusal import Refusal, bad_request
from dataplane.router.settings import Settings

_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_SWEEP_SECONDS = 0.25
_TURNING_AWAY_SECONDS = 1
_FIRST_REQUEST_SECONDS = 1
_FULL = Refusal(503, "TooManyConnections", "The router has too many connections.")


class Front:
    def __init__(
        self, settings: Settings, http: HttpProxy, grpc: GrpcProxy, metrics: RouterMetrics
    ) -> None:
        self.settings, self.http, self.grpc, self.metrics = settings, http, grpc, metrics
        self.connections: set[_Connection] = set()
        self.http_server = web.Server(self._serve_http, handler_cancellation=True)
        metrics.connections.set_function(lambda: len(self.connections))

    def new_connection(self) -> asyncio.Protocol:
        return _Connection(self)

    async def sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self.connections if each.deadline < now]:
                connection.dismiss()

    async def drain(self, seconds: float) -> None:
        """New callers are still served: one refused connection ends a whole port-forward."""
        deadline = time.monotonic() + seconds
        self.http.draining.set()
        while self.connections and (now := time.monotonic()) < deadline:
            for connection in list(self.connections):
                if now > connection.opened_at + _FIRST_REQUEST_SECONDS:
                    connection.dismiss()
            await asyncio.sleep(_SWEEP_SECONDS)

    def abort(self) -> None:
        for connection in list(self.connections):
            connection.transport.abort()

    async def _serve_http(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_HttpProtocol, request.protocol).connection
        connection.begin_request()
        try:
            return await self.http.handle(request, connection.peer)
        finally:
            connection.end_request()


class _Connection(asyncio.Protocol):
    """Looks at the first bytes, and then stands in front of the protocol that they call for."""

    def __init__(self, front: Front) -> None:
        self._front, self._settings = front, front.settings
        self._inner: asyncio.Protocol | None = None
        self._first_bytes = b""
        self._requests = 0
        self._between_requests = self._dismissed = False
        self._calls: set[asyncio.Task[None]] = set()
        self.deadline = math.inf

    def begin_request(self) -> None:
        self._requests += 1
        self._between_requests, self.deadline = False, math.inf

    def end_request(self) -> None:
        self._requests -= 1
        if not self._requests:
            self._rest()

    def dismiss(self) -> None:
        """Close it now, or after the requests that it has begun."""
        if isinstance(self._inner, Link) and not self._dismissed:
            self._inner.take_no_more()
        self._dismissed = True
        if not self._requests:
            self._close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer, self.opened_at = Peer.of(transport), time.monotonic()
        self._surplus = len(self._front.connections) >= self._settings.max_connections
        if self._surplus:
            self._front.metrics.refusals.labels(_FULL.reason).inc()
            asyncio.get_running_loop().call_later(_TURNING_AWAY_SECONDS, transport.close)
        else:
            self._front.connections.add(self)
            self._allow(self._settings.header_timeout)

    def data_received(self, data: bytes) -> None:
        if self._inner:
            if self._between_requests and not isinstance(self._inner, Link):
                self._between_requests = False
                self._allow(self._settings.header_timeout)
            self._inner.data_received(data)
        elif self._surplus:
            self.transport.write(_as_http(_FULL))
            self.transport.close()
        else:
            self._choose_protocol(self._first_bytes + data)

    def connection_lost(self, error: Exception | None) -> None:
        self._front.connections.discard(self)
        if self._inner:
            self._inner.connection_lost(error)
            self._inner = None

    def pause_writing(self) -> None:
        if self._inner:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        if self._inner:
            self._inner.resume_writing()

    def _choose_protocol(self, first_bytes: bytes) -> None:
        if first_bytes.startswith(_HTTP2_PREFACE):
            self._inner = Link(self._accept_call)
            self._rest()
        elif _HTTP2_PREFACE.startswith(first_bytes):
            self._first_bytes = first_bytes
            return
        else:
            self._inner = _HttpProtocol(self._front, self)
        self._inner.connection_made(self.transport)
        self._inner.data_received(first_bytes)

    def _accept_call(self, stream: Stream) -> None:
        if self._dismissed:
            stream.close(ErrorCodes.REFUSED_STREAM)
            return

        def ended(call: asyncio.Task[None]) -> None:
            self._calls.discard(call)
            failed = not call.cancelled() and call.exception()
            if failed:
                structlog.get_logger().error("a call failed", exc_info=failed)
            stream.close(ErrorCodes.INTERNAL_ERROR if failed else ErrorCodes.NO_ERROR)
            self.end_request()

        self.begin_request()
        scheme = "https" if self._settings.tls_cert_file else "http"
        call = asyncio.create_task(self._front.grpc.handle(stream, self.peer, scheme))
        self._calls.add(call)
        call.add_done_callback(ended)
        stream.on_reset = call.cancel

    def _rest(self) -> None:
        self._between_requests = True
        self._allow(self._settings.idle_timeout)
        if self._dismissed:
            self._close()

    def _allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def _close(self) -> None:
        self.deadline = math.inf
        (self._inner if isinstance(self._inner, Link) else self.transport).close()


class _HttpProtocol(RequestHandler):
    def __init__(self, front: Front, connection: _Connection) -> None:
        super().__init__(
            front.http_server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=2 * front.settings.idle_timeout + front.settings.header_timeout,
            read_bufsize=BUFFER_BYTES,
            max_line_size=LONGEST_LINE_BYTES,
            max_field_size=LONGEST_LINE_BYTES,
            max_headers=MOST_HEADERS,
        )
        self._metrics = front.metrics
        self.connection = connection

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """What the parser refuses gets an answer like any other, and no traceback in the log."""
        if isinstance(exc, ConnectionError):
            raise exc  # the client has gone, which aiohttp takes calmly
        if status != 400:
            return super().handle_error(request, status, exc, message)
        refusal = bad_request("This is not a valid HTTP request.")
        if isinstance(exc, LineTooLong) or "Too many headers" in str(message):
            limits = f"{MOST_HEADERS} headers, and lines of {LONGEST_LINE_BYTES} bytes"
            refusal = Refusal(431, "HeadersTooLarge", f"A request may have {limits} at most.")
        self._metrics.refusals.labels(refusal.reason).inc()
        response = refusal_response(refusal)
        response.force_close()
        return response


def _as_http(refusal: Refusal) -> bytes:
    headers = {**refusal.headers, "Content-Length": len(refusal.body), "Connection": "close"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {refusal.status} {refusal.reason}\r\n{lines}\r\n".encode() + refusal.body
