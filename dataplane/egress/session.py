"""One connection from a sandbox: its CONNECT or its requests, from login to hang-up."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import h11

from dataplane.activity import ActivityReporter
from dataplane.egress.addresses import Addresses
from dataplane.egress.channels import Channel, TlsChannel, name_in_hello, pour
from dataplane.egress.credentials import Unavailable
from dataplane.egress.decisions import Decision, Journal
from dataplane.egress.exchange import Exchange, until_first_ends
from dataplane.egress.headers import value_of
from dataplane.egress.identity import (
    NEW_CONNECTION_SECONDS,
    NEXT_REQUEST_SECONDS,
    Caller,
    Identities,
    Login,
    login_of,
)
from dataplane.egress.judge import Asked, Judge
from dataplane.egress.keyring import Keyring
from dataplane.egress.masking import Mask
from dataplane.egress.origins import Origin, Route, dial
from dataplane.egress.parties import Party
from dataplane.egress.refusal import Refusal, bad_request, mismatch
from dataplane.egress.settings import Settings
from dataplane.egress.targets import Target, split_url, target_of

_PARTING_SECONDS = 1
_PAUSE_SECONDS = 0.05
_MOST_DISCARDED_BYTES = 2**20


@dataclass(frozen=True)
class Services:
    settings: Settings
    identities: Identities
    judge: Judge
    journal: Journal
    keyring: Keyring
    addresses: Addresses
    activities: ActivityReporter


class Session:
    def __init__(self, services: Services, channel: Channel, peer: str) -> None:
        self._services, self._settings = services, services.settings
        self._channel, self.peer = channel, peer
        self._sandbox = Party(h11.SERVER, channel)
        self._connected_to: Target | None = None
        self._origin: Origin | None = None
        self._judge_again: Callable[[Caller], object] | None = None
        self._head_due: float | None = time.monotonic() + self._settings.header_timeout
        self._decision = Decision(peer)
        self._is_last = False
        self.login: Login | None = None

    async def run(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while await self._serve_one():
                    self._head_due = None
                await self._part()
        finally:
            self._channel.abort()
            self._drop_origin()

    @property
    def deadline(self) -> float:
        patience = (
            self._settings.stream_idle_timeout if self._judge_again else self._settings.idle_timeout
        )
        return self._head_due or self._channel.last_active + patience

    @property
    def is_stalled(self) -> bool:
        return self._channel.is_stalled or bool(self._origin and self._origin.socket.is_stalled)

    def wind_down(self) -> None:
        """Have its next answer be the last. If it has been idle for a moment, close it."""
        self._is_last = True
        idle = not (self._judge_again or self._head_due)
        if idle and time.monotonic() - self._channel.last_active > _PARTING_SECONDS:
            self._channel.close()

    def is_still_allowed(self) -> bool:
        """After an edit. What is between requests will be judged at its next."""
        if not (self._judge_again and self.login):
            return True
        try:
            self._judge_again(self._services.identities.cached(self.login))
        except Refusal as refusal:
            self._services.journal.record(replace(self._decision, is_recorded=False), 0, refusal)
            return False
        return True

    async def _serve_one(self) -> bool:
        """Whether another request may follow."""
        decision, request = Decision(self.peer, target=self._connected_to), None
        try:
            with self._services.journal.deciding(decision):
                if (request := await self._next_request()) is None:
                    return False
                decision.method = request.method.decode()
                caller = decision.caller = await self._identify(request)
                self._services.judge.count(caller)
                with self._services.activities.using(caller.sandbox.key):
                    if request.method == b"CONNECT" and not self._connected_to:
                        return await self._connect(request, caller, decision)
                    await self._forward(request, caller, decision)
        except Refusal as refusal:
            await self._refuse(refusal, request)
            if not decision.rule:  # it was not counted toward any rate
                await asyncio.sleep(_PAUSE_SECONDS)
        except h11.RemoteProtocolError:  # in the middle of a body
            return False
        return self._sandbox.start_over()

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
        is_known = login == self.login
        caller = await self._services.identities.identify(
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
        inspecting = self._services.judge.connection(caller, target, decision)
        # Dialled now, while a failure can still be explained.
        origin = None if inspecting else await self._origin_for(Route(target), afresh=True)
        await self._sandbox.send([h11.Response(status_code=200, reason="Connected", headers=[])])
        self._channel.put_back(self._sandbox.state.trailing_data[0])
        self._head_due = time.monotonic() + self._settings.header_timeout
        if (name := await name_in_hello(self._channel)) is not None:
            if not target.is_called(name):
                raise mismatch("the TLS handshake", name[:80], str(target))
            if origin:
                await self._tunnel(origin.socket, target, decision)
                return False
        self._drop_origin()
        inner = self._channel if name is None else await self._open_tls(target)
        self._sandbox, self._connected_to = Party(h11.SERVER, inner), target
        decision.is_recorded = True  # each request inside is
        return True

    async def _open_tls(self, target: Target) -> TlsChannel:
        tls = TlsChannel(self._channel, self._services.keyring.context_for(target))
        try:
            await tls.shake_hands()
        except (ssl.SSLError, ConnectionResetError):
            raise Refusal(
                400, "HandshakeFailed", "the sandbox may not trust $SSL_CERT_FILE"
            ) from None
        return tls

    async def _tunnel(self, origin: Channel, target: Target, decision: Decision) -> None:
        def judge_again(caller: Caller) -> None:
            if self._services.judge.connection(caller, target, replace(decision)):
                raise Refusal(403, "Denied", "this host is now inspected")

        async def outward() -> None:
            await pour(self._channel, origin)
            patience = self._settings.header_timeout  # it may still be listening
            while (left := self._channel.last_active + patience - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(left)

        decision.inspected = False
        with self._carrying(decision, judge_again):
            self._services.journal.record(decision, 200)
            await until_first_ends(pour(origin, self._channel), outward())

    async def _forward(self, request: h11.Request, caller: Caller, decision: Decision) -> None:
        text = request.target.decode("latin-1")
        if self._connected_to:
            asked = Asked(
                self._connected_to, isinstance(self._sandbox.channel, TlsChannel), text, request
            )
        else:
            secure, target, path = split_url(text)
            asked = Asked(target, secure, path, request)
        decision.target, decision.path, decision.method = asked.target, asked.path, asked.method
        outgoing, mask = await self._judged(caller, asked, decision)
        origin = await self._origin_for(Route(asked.target, asked.secure, caller.egress.ca_bundle))
        exchange = Exchange(
            self._sandbox,
            origin,
            mask,
            lambda status: self._services.journal.record(decision, status),
            lambda: self._is_last,
        )
        try:
            with self._carrying(
                decision, lambda now: self._services.judge.request(now, asked, Decision(self.peer))
            ):
                await exchange.run(outgoing)
        finally:
            if not origin.rest():
                self._drop_origin()

    async def _judged(
        self, caller: Caller, asked: Asked, decision: Decision
    ) -> tuple[h11.Request, Mask]:
        try:
            return self._services.judge.request(caller, asked, decision)
        except Unavailable:
            if caller.claim or self.login is None:
                raise
        # Its claim may be too new for the cache.
        decision.caller = await self._services.identities.identify(self.login, 0)
        return self._services.judge.request(decision.caller, asked, decision)

    async def _origin_for(self, route: Route, afresh: bool = False) -> Origin:
        if afresh or not (
            self._origin and self._origin.route == route and await self._origin.wake()
        ):
            self._drop_origin()
            self._origin = await dial(route, self._services.addresses)
        return self._origin

    def _drop_origin(self) -> None:
        if self._origin:
            self._origin.socket.abort()
            self._origin = None

    @contextlib.contextmanager
    def _carrying(
        self, decision: Decision, judge_again: Callable[[Caller], object]
    ) -> Iterator[None]:
        assert self.login
        if (caller := self._services.identities.cached(self.login)) != decision.caller:
            judge_again(caller)  # something changed while we dialled
        self._judge_again, self._decision, self._head_due = judge_again, decision, None
        try:
            yield
        finally:
            self._judge_again = None

    async def _refuse(self, refusal: Refusal, request: h11.Request | None) -> None:
        state = self._sandbox.state
        if state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError  # too late to say why, and it must not look complete
        if request and not state.they_are_waiting_for_100_continue:
            await self._discard_body()
        closing = (
            self._is_last or request is None or state.their_state in (h11.SEND_BODY, h11.ERROR)
        )
        with_body = request is None or request.method != b"HEAD"
        await self._sandbox.send(refusal.as_events(closing=closing, with_body=with_body))

    async def _discard_body(self) -> None:
        """Many clients read no answer before they have sent it all."""
        size = 0
        with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
            async with asyncio.timeout(_PARTING_SECONDS):
                while (
                    self._sandbox.state.their_state is h11.SEND_BODY
                    and size < _MOST_DISCARDED_BYTES
                ):
                    size += len(getattr(await self._sandbox.next(), "data", b""))

    async def _part(self) -> None:
        """Closing with input unread would reset the connection, and could lose our last answer."""
        self._head_due = None
        await self._sandbox.channel.finish()
        await self._channel.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                while await self._channel.read():
                    pass
        self._channel.close()
        await self._channel.wait_closed()
