"""HTTP/1.1 on the h11 library: one end of a connection, and which headers cross the gateway."""

import asyncio
from collections.abc import Iterable
from typing import TypeAlias

import h11

from dataplane.egress.errors import ERROR_HEADER, RULE_HEADER
from dataplane.egress.streams import Stream, TlsStream
from dataplane.proxy.http import MAX_HEADERS, ProxyError, bad_request, hop_by_hop

MAX_HEAD_BYTES = 64 * 1024
EVENTS_IN_A_TURN = 32  # reading what has arrived never gives way to other connections

Headers: TypeAlias = list[tuple[bytes, bytes]]

_OURS = {name.lower() for name in (ERROR_HEADER, RULE_HEADER)}
# Frameworks and load balancers obey these in place of the request line or Host.
OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host x-forwarded-prefix x-host x-original-host forwarded".split()
)
UPGRADING: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Head: TypeAlias = h11.Request | h11.Response | h11.InformationalResponse


class HttpConnection:
    """Reads and writes h11 events. Each message is written anew, so no framing passes through."""

    def __init__(
        self, we_are: type[h11.CLIENT] | type[h11.SERVER], stream: Stream | TlsStream
    ) -> None:
        self.stream = stream
        self.state = h11.Connection(we_are, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._events_this_turn = 0

    def poll(self) -> h11.Event | None:
        """What has arrived already, unless it is time to give way."""
        if self._events_this_turn >= EVENTS_IN_A_TURN:
            return None
        if not isinstance(event := self.state.next_event(), h11.Event):
            return None
        self._events_this_turn += 1
        return event

    async def next(self) -> h11.Event:
        if self._events_this_turn >= EVENTS_IN_A_TURN:
            self._events_this_turn = 0
            await asyncio.sleep(0)
        while (event := self.poll()) is None:
            self.state.receive_data(await self.stream.read())
        return event

    async def next_request(self) -> h11.Request | None:
        """Raises ProxyError for one that is malformed or too large."""
        try:
            request = await self.next()
        except h11.RemoteProtocolError as error:
            too_large = error.error_status_hint == 431
            raise (_too_large() if too_large else bad_request("this is not HTTP/1.1")) from None
        if not isinstance(request, h11.Request):
            return None
        size = len(request.target) + sum(len(name) + len(value) for name, value in request.headers)
        if size > MAX_HEAD_BYTES or len(request.headers) > MAX_HEADERS:
            raise _too_large()
        return request

    async def send(self, events: Iterable[h11.Event]) -> None:
        """In one packet, if they fit."""
        if data := b"".join([self.state.send(event) or b"" for event in events]):
            await self.stream.write(data)

    async def has_gone(self) -> bool:
        """Waits until it hangs up, or sends what must wait for its turn."""
        data, ended = self.state.trailing_data
        if not (data or ended):
            self.state.receive_data(data := await self.stream.read())
        return not data

    def start_over(self) -> bool:
        """False if the connection cannot carry another request."""
        if not (self.state.our_state is self.state.their_state is h11.DONE):
            return False
        self.state.start_next_cycle()
        return True


def _too_large() -> ProxyError:
    detail = f"a request may have {MAX_HEADERS} headers, and {MAX_HEAD_BYTES} bytes of them"
    return ProxyError(431, "HeadersTooLarge", detail)


def value_of(head: Head, name: bytes) -> bytes:
    return b",".join(value for key, value in head.headers if key == name)


def end_to_end(head: Head, *also_dropped: str) -> Headers:
    """The headers that are for the far end, spelled as they came."""
    hop = hop_by_hop(value_of(head, b"connection").decode("latin-1"))
    dropped = {*(hop - {"host", "content-length"}), *_OURS, *also_dropped}
    if value_of(head, b"transfer-encoding"):
        dropped.add("content-length")
    return [each for each in head.headers.raw_items() if each[0].decode().lower() not in dropped]
