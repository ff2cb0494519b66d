"""One connection from a sandbox: its CONNECT or its requests, from login to hang-up."""

import asyncio
import contextlib
import functools
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import h11

from api.supervision import Attestation
from controller.process.keyring import Keyring
from dataplane.activity import ActivityReporter
from dataplane.egress.authenticator import Authenticator, Caller, Login, login_of
from dataplane.egress.authorizer import Authorizer, ProxyRequest
from dataplane.egress.credentials import Unavailable
from dataplane.egress.decisions import Decision, DecisionLog
from dataplane.egress.errors import error_response, mismatch
from dataplane.egress.exchange import Exchange, until_first_ends
from dataplane.egress.http1 import HttpConnection, value_of
from dataplane.egress.masking import Mask
from dataplane.egress.origins import Origin, OriginResolver, Route, dial
from dataplane.egress.programs import read_attestation
from dataplane.egress.settings import Settings
from dataplane.egress.streams import Stream, TlsStream, copy_stream, name_in_hello
from dataplane.egress.targets import Target, split_url, target_of
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.proxy.pod_check import NEW_CONNECTION_SECONDS, NEXT_REQUEST_SECONDS

_LINGER_SECONDS = 1
_PAUSE_SECONDS = 0.05
_MAX_DISCARDED_BYTES = 2**20


@dataclass(frozen=True)
class Services:
    """What all sessions share."""

    settings: Settings
    authenticator: Authenticator
    authorizer: Authorizer
    decisions: DecisionLog
    keyring: Keyring
    resolver: OriginResolver
    activities: ActivityReporter


class Session:
    """One connection from a sandbox, with at most one connection to an origin.

    Every request on it is authenticated, authorized and logged. Whatever is in flight can be
    authorized again with `is_still_allowed`.
    """

    def __init__(self, services: Services, stream: Stream, peer: str) -> None:
        self._services, self._settings = services, services.settings
        self._authorizer, self._decisions = services.authorizer, services.decisions
        self._stream, self.peer = stream, peer
        self._sandbox = HttpConnection(h11.SERVER, stream)
        self._connected_to: Target | None = None
        self._origin: Origin | None = None
        self._reauthorize: Callable[[Caller], object] | None = None
        self._head_due: float | None = time.monotonic() + self._settings.header_timeout
        self._decision = Decision(peer)
        self._is_last = False
        self._attestation: Attestation | None = None
        self.login: Login | None = None

    async def run(self) -> None:
        try:
            with contextlib.suppress(OSError):
                self._attestation = await read_attestation(self._stream)
                while await self._serve_one():
                    self._head_due = None
                await self._close_gracefully()
        finally:
            self._stream.abort()
            self._drop_origin()

    @property
    def deadline(self) -> float:
        timeout = (
            self._settings.stream_idle_timeout if self._reauthorize else self._settings.idle_timeout
        )
        return self._head_due or self._stream.last_active + timeout

    @property
    def is_stalled(self) -> bool:
        return self._stream.is_stalled or bool(self._origin and self._origin.socket.is_stalled)

    def wind_down(self) -> None:
        """Have its next response be the last. If it has been idle for a moment, close it."""
        self._is_last = True
        idle = not (self._reauthorize or self._head_due)
        if idle and time.monotonic() - self._stream.last_active > _LINGER_SECONDS:
            self._stream.writer.close()

    def is_still_allowed(self) -> bool:
        """Call it after an edit. A connection between requests is checked at its next request."""
        if not (self._reauthorize and self.login):
            return True
        try:
            self._reauthorize(self._services.authenticator.cached(self.login))
        except ProxyError as error:
            self._decisions.record(replace(self._decision, is_recorded=False), 0, error)
            return False
        return True

    async def _serve_one(self) -> bool:
        """Whether another request may follow."""
        decision, request = Decision(self.peer, target=self._connected_to), None
        try:
            with self._decisions.deciding(decision):
                if (request := await self._next_request()) is None:
                    return False
                decision.method = request.method.decode()
                caller = decision.caller = await self._identify(request)
                self._authorizer.check_rate(caller)
                with self._services.activities.using(caller.sandbox.key):
                    if request.method == b"CONNECT" and not self._connected_to:
                        return await self._connect(request, caller, decision)
                    self._end_if_supervised()
                    await self._forward(request, caller, decision)
        except ProxyError as error:
            self._end_if_supervised()
            await self._refuse(error, request)
            if not decision.rule:  # it was not counted toward any rate
                await asyncio.sleep(_PAUSE_SECONDS)
        except h11.RemoteProtocolError:  # in the middle of a body
            return False
        return self._sandbox.start_over()

    def _end_if_supervised(self) -> None:
        """sandboxd judges only the host of a connection's first request, so no other may follow."""
        self._is_last |= bool(self._attestation and not self._connected_to)

    async def _next_request(self) -> h11.Request | None:
        if await self._sandbox.has_gone():
            return None
        self._head_due = self._head_due or time.monotonic() + self._settings.header_timeout
        request = await self._sandbox.next_request()
        self._head_due = time.monotonic() + self._settings.idle_timeout  # ours, while we decide
        return request

    async def _identify(self, request: h11.Request) -> Caller:
        login = self.login
        if login is None or not self._connected_to:
            login = login_of(value_of(request, b"proxy-authorization"), self.peer)
            login = login._replace(attestation=self._attestation)
        is_known = login == self.login
        caller = await self._services.authenticator.identify(
            login, NEXT_REQUEST_SECONDS if is_known else NEW_CONNECTION_SECONDS
        )
        if not is_known:
            self._drop_origin()
            self.login = login
        return caller

    async def _connect(self, request: h11.Request, caller: Caller, decision: Decision) -> bool:
        target = decision.target = target_of(request.target.decode("latin-1"), None)
        if not isinstance(await self._sandbox.next(), h11.EndOfMessage):
            raise bad_request("a CONNECT has no body")
        inspecting = self._authorizer.authorize_connection(caller, target, decision)
        # Dialled now, while a failure can still be explained.
        self._drop_origin()
        origin = None if inspecting else await self._origin_for(Route(target))
        await self._sandbox.send([h11.Response(status_code=200, reason="Connected", headers=[])])
        self._stream.put_back(self._sandbox.state.trailing_data[0])
        self._head_due = time.monotonic() + self._settings.header_timeout
        if (name := await name_in_hello(self._stream)) is not None:
            if not target.is_called(name):
                raise mismatch("the TLS handshake", name[:80], str(target))
            if origin:
                await self._tunnel(origin.socket, target, decision)
                return False
        self._drop_origin()
        inner = self._stream if name is None else await self._open_tls(target)
        self._sandbox, self._connected_to = HttpConnection(h11.SERVER, inner), target
        decision.is_recorded = True  # each request inside is
        return True

    async def _open_tls(self, target: Target) -> TlsStream:
        tls = TlsStream(self._stream, self._services.keyring.context_for(target.host))
        try:
            await tls.handshake()
        except (ssl.SSLError, ConnectionResetError):
            raise ProxyError(
                400, "HandshakeFailed", "the sandbox may not trust $SSL_CERT_FILE"
            ) from None
        return tls

    async def _tunnel(self, origin: Stream, target: Target, decision: Decision) -> None:
        def reauthorize(caller: Caller) -> None:
            if self._authorizer.authorize_connection(caller, target, replace(decision)):
                raise ProxyError(403, "Denied", "this host is now inspected")

        async def outward() -> None:
            await copy_stream(self._stream, origin)
            timeout = self._settings.header_timeout  # it may still be listening
            while (left := self._stream.last_active + timeout - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(left)

        decision.inspected = False
        with self._in_flight(decision, reauthorize):
            self._decisions.record(decision, 200)
            await until_first_ends(copy_stream(origin, self._stream), outward())

    async def _forward(self, request: h11.Request, caller: Caller, decision: Decision) -> None:
        text = request.target.decode("latin-1")
        if self._connected_to:
            secure = isinstance(self._sandbox.stream, TlsStream)
            asked = ProxyRequest(secure, self._connected_to, text, request)
        else:
            asked = ProxyRequest(*split_url(text), request)
        decision.target, decision.path, decision.method = asked.target, asked.path, asked.method
        outgoing, mask = await self._authorize(caller, asked, decision)
        origin = await self._origin_for(Route(asked.target, asked.secure, caller.egress.ca_bundle))
        record = functools.partial(self._decisions.record, decision)
        exchange = Exchange(self._sandbox, origin, mask, record, lambda: self._is_last)

        def reauthorize(caller: Caller) -> None:
            self._authorizer.authorize_request(caller, asked, Decision(self.peer))

        try:
            with self._in_flight(decision, reauthorize):
                await exchange.run(outgoing)
        finally:
            if not origin.keep():
                self._drop_origin()

    async def _authorize(
        self, caller: Caller, asked: ProxyRequest, decision: Decision
    ) -> tuple[h11.Request, Mask]:
        try:
            return self._authorizer.authorize_request(caller, asked, decision)
        except Unavailable:
            if caller.claim or self.login is None:
                raise
        # Its claim may be too new for the cache.
        decision.caller = await self._services.authenticator.identify(self.login, 0)
        return self._authorizer.authorize_request(decision.caller, asked, decision)

    async def _origin_for(self, route: Route) -> Origin:
        if not (self._origin and self._origin.route == route and await self._origin.reuse()):
            self._drop_origin()
            self._origin = await dial(route, self._services.resolver, self._settings.upstream)
        return self._origin

    def _drop_origin(self) -> None:
        if self._origin:
            self._origin.socket.abort()
            self._origin = None

    @contextlib.contextmanager
    def _in_flight(
        self, decision: Decision, reauthorize: Callable[[Caller], object]
    ) -> Iterator[None]:
        assert self.login
        if (caller := self._services.authenticator.cached(self.login)) != decision.caller:
            reauthorize(caller)  # something changed while we dialled
        self._reauthorize, self._decision, self._head_due = reauthorize, decision, None
        try:
            yield
        finally:
            self._reauthorize = None

    async def _refuse(self, error: ProxyError, request: h11.Request | None) -> None:
        state = self._sandbox.state
        if state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError  # too late to say why, and it must not look complete
        if request and not state.they_are_waiting_for_100_continue:
            await self._discard_body()
        closing = (
            self._is_last or request is None or state.their_state in (h11.SEND_BODY, h11.ERROR)
        )
        with_body = request is None or request.method != b"HEAD"
        await self._sandbox.send(error_response(error, closing=closing, with_body=with_body))

    async def _discard_body(self) -> None:
        """Many clients read no response before they have sent it all."""
        size = 0
        with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (
                    self._sandbox.state.their_state is h11.SEND_BODY and size < _MAX_DISCARDED_BYTES
                ):
                    size += len(getattr(await self._sandbox.next(), "data", b""))

    async def _close_gracefully(self) -> None:
        self._head_due = None
        await self._sandbox.stream.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._stream.hang_up()
        self._stream.writer.close()
        await self._stream.writer.wait_closed()
