"""Clients' connections: which protocol each speaks, how long it may wait, and how it ends."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias, cast

import structlog
from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from h2.errors import ErrorCodes

from dataplane.aiohttp_patches import RequestHandler
from dataplane.proxy.connections import SWEEP_SECONDS
from dataplane.proxy.http import MAX_HEADERS, ProxyError, bad_request
from dataplane.router.auth import Peer
from dataplane.router.errors import error_body, error_headers
from dataplane.router.grpc_proxy import GrpcProxy
from dataplane.router.http2 import Http2Connection, Stream
from dataplane.router.http_client import BUFFER_BYTES, MAX_LINE_BYTES, ResponseWriter
from dataplane.router.http_proxy import error_response
from dataplane.router.metrics import RouterMetrics
from dataplane.router.settings import Settings

HttpHandler: TypeAlias = Callable[[web.BaseRequest, Peer], Awaitable[web.StreamResponse]]

_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_REJECT_SECONDS = 1
_FIRST_REQUEST_SECONDS = 1
_FULL = ProxyError(503, "TooManyConnections", "The router has too many connections.")


class Listener:
    """Holds every client connection, limits their number, and closes those that time out."""

    def __init__(self, settings: Settings, metrics: RouterMetrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.connections: set[Connection] = set()
        self.http_server = web.Server(
            self._serve_http, request_factory=_new_request, handler_cancellation=True
        )
        metrics.connections.set_function(lambda: len(self.connections))

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self.connections if each.deadline < now]:
                connection.dismiss()

    def abort(self) -> None:
        for connection in list(self.connections):
            connection.transport.abort()

    async def _serve_http(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_HttpProtocol, request.protocol).connection
        connection.begin_request()
        try:
            return await connection.http(request, connection.peer)
        finally:
            connection.end_request()


class Connection(asyncio.Protocol):
    """Looks at the first bytes, and then stands in front of the protocol that they call for."""

    def __init__(self, listener: Listener, http: HttpHandler, grpc: GrpcProxy | None) -> None:
        """Without `grpc`, it speaks only HTTP/1.1."""
        self._listener, self._settings = listener, listener.settings
        self.http, self._grpc = http, grpc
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
            self._become_idle()

    def wind_down(self) -> None:
        """A new client is still served, since one refused connection ends a whole port-forward."""
        if time.monotonic() > self._opened_at + _FIRST_REQUEST_SECONDS:
            self.dismiss()

    def dismiss(self) -> None:
        """Close it now, or after the requests that it has begun."""
        if isinstance(self._inner, Http2Connection) and not self._dismissed:
            self._inner.send_goaway()
        self._dismissed = True
        if not self._requests:
            self._close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer, self._opened_at = Peer.of(transport), time.monotonic()
        self._over_limit = len(self._listener.connections) >= self._settings.max_connections
        if self._over_limit:
            self._listener.metrics.refusals.labels(_FULL.reason).inc()
            asyncio.get_running_loop().call_later(_REJECT_SECONDS, transport.close)
        else:
            self._listener.connections.add(self)
            self.deadline = time.monotonic() + self._settings.header_timeout

    def data_received(self, data: bytes) -> None:
        if self._inner:
            if self._between_requests and not isinstance(self._inner, Http2Connection):
                self._between_requests = False
                self.deadline = time.monotonic() + self._settings.header_timeout
            self._inner.data_received(data)
        elif self._over_limit:
            self.transport.write(_as_http(_FULL))
            self.transport.close()
        else:
            self._choose_protocol(self._first_bytes + data)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connections.discard(self)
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
        if self._grpc and first_bytes.startswith(_HTTP2_PREFACE):
            self._inner = Http2Connection(self._accept_call)
            self._become_idle()
        elif _HTTP2_PREFACE.startswith(first_bytes):
            self._first_bytes = first_bytes
            return
        else:
            self._inner = _HttpProtocol(self._listener, self)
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
        assert self._grpc
        call = asyncio.create_task(self._grpc.handle(stream, self.peer, scheme))
        self._calls.add(call)
        call.add_done_callback(ended)
        stream.on_reset = call.cancel

    def _become_idle(self) -> None:
        self._between_requests = True
        self.deadline = time.monotonic() + self._settings.idle_timeout
        if self._dismissed:
            self._close()

    def _close(self) -> None:
        self.deadline = math.inf
        (self._inner if isinstance(self._inner, Http2Connection) else self.transport).close()


class _HttpProtocol(RequestHandler):
    def __init__(self, listener: Listener, connection: Connection) -> None:
        super().__init__(
            listener.http_server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=2 * listener.settings.idle_timeout + listener.settings.header_timeout,
            read_bufsize=BUFFER_BYTES,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            max_headers=MAX_HEADERS,
        )
        self._metrics = listener.metrics
        self.connection = connection

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """What the parser refuses gets a response like any other, and no traceback in the log."""
        if isinstance(exc, ConnectionError):
            raise exc  # the client has gone, which aiohttp takes calmly
        if status != 400:
            return super().handle_error(request, status, exc, message)
        error = bad_request("This is not a valid HTTP request.")
        if isinstance(exc, LineTooLong) or "Too many headers" in str(message):
            limits = f"{MAX_HEADERS} headers, and lines of {MAX_LINE_BYTES} bytes"
            error = ProxyError(431, "HeadersTooLarge", f"A request may have {limits} at most.")
        self._metrics.refusals.labels(error.reason).inc()
        response = error_response(error)
        response.force_close()
        return response


def _new_request(
    message: RawRequestMessage,
    body: StreamReader,
    protocol: web.RequestHandler,
    _: AbstractStreamWriter,
    task: asyncio.Task[None],
) -> web.BaseRequest:
    loop = task.get_loop()
    return web.BaseRequest(message, body, protocol, ResponseWriter(protocol, loop), task, loop)


def _as_http(error: ProxyError) -> bytes:
    body = error_body(error)
    headers = {**error_headers(error), "Content-Length": len(body), "Connection": "close"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {error.status} {error.reason}\r\n{lines}\r\n".encode() + body
