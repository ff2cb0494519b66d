"""Forwards one allowed request to its origin, and the response back."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import h11
from wsproto import ConnectionType
from wsproto.connection import Connection
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage

from dataplane.decompression import ENCODINGS, BadCompression, Inflater
from dataplane.egress.errors import bad_origin
from dataplane.egress.http1 import (
    EVENTS_IN_A_TURN,
    UPGRADING,
    Headers,
    HttpConnection,
    end_to_end,
    value_of,
)
from dataplane.egress.masking import Mask
from dataplane.egress.origins import Origin
from dataplane.egress.streams import Stream, TlsStream, copy_stream
from dataplane.proxy.http import MAX_INTERIM_RESPONSES, ProxyError

_PAUSE_SECONDS = 0.005


@dataclass
class Exchange:
    """One request and its response. Both are streamed, and all that comes back is masked."""

    _sandbox: HttpConnection
    _origin: Origin
    _mask: Mask
    _on_response: Callable[[int], None]
    _is_last: Callable[[], bool]

    async def run(self, request: h11.Request) -> None:
        try:
            head = await until_first_ends(
                self._relay_response(request.method), self._send_request(request)
            )
            if isinstance(head, h11.InformationalResponse):
                await self._relay_websocket()
        except h11.LocalProtocolError:  # its text may quote the origin
            raise bad_origin("the origin's response cannot be passed on") from None
        except BadCompression as fault:
            raise bad_origin(f"the origin's compressed response {fault}") from None

    async def _send_request(self, request: h11.Request) -> None:
        """Ends only if the sandbox goes."""
        events: list[h11.Event] = [request]
        with contextlib.suppress(_OriginStoppedReading):
            while not isinstance(events[-1] if events else None, h11.EndOfMessage):
                if (event := self._sandbox.poll()) is None:
                    await self._send_to_origin(events)
                    events, event = [], await self._sandbox.next()
                events.append(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            await self._send_to_origin(events)
            # BusyBox's wget half-closes after its one plain request, and then listens.
            plain = isinstance(self._sandbox.stream, Stream)
            may_half_close = plain and self._sandbox.state.their_state is h11.MUST_CLOSE
            if await self._sandbox.has_gone() and not may_half_close:
                raise ConnectionResetError
        await asyncio.Event().wait()

    async def _send_to_origin(self, events: list[h11.Event]) -> None:
        try:
            await self._origin.send(events)
        except OSError:
            raise _OriginStoppedReading from None

    async def _relay_response(self, method: bytes) -> h11.Response | h11.InformationalResponse:
        for _ in range(MAX_INTERIM_RESPONSES):
            head = await self._next()
            if isinstance(head, h11.Response):
                has_body = method != b"HEAD" and head.status_code not in (204, 304)
                await self._send_response(head, has_body)
                return head
            if not isinstance(head, h11.InformationalResponse):
                break
            upgraded = head.status_code == 101
            if upgraded and (
                value_of(head, b"upgrade").lower() != b"websocket"
                or (self._mask and value_of(head, b"sec-websocket-extensions"))
            ):
                break
            headers = [*self._masked(end_to_end(head)), *(UPGRADING if upgraded else ())]
            if self._sandbox.state.their_http_version == b"1.1":
                await self._sandbox.send(
                    [h11.InformationalResponse(status_code=head.status_code, headers=headers)]
                )
            if upgraded:
                self._on_response(head.status_code)
                return head
        raise bad_origin("the origin gave no proper response")

    async def _send_response(self, head: h11.Response, has_body: bool) -> None:
        encoding = value_of(head, b"content-encoding").lower().strip().decode("latin-1")
        inflater = None
        if has_body and self._mask and encoding not in ("", "identity"):
            if encoding not in ENCODINGS:
                detail = "the origin compressed its response in a way that cannot be searched"
                raise ProxyError(502, "Unmaskable", f"{detail} for secrets")
            inflater = Inflater(encoding)
        headers = end_to_end(head, *(("content-encoding", "content-length") if inflater else ()))
        if self._is_last() or self._sandbox.state.their_state is h11.SEND_BODY:
            headers.append((b"Connection", b"close"))
        reason = self._mask.whole(head.reason)
        events: list[h11.Event] = [
            h11.Response(status_code=head.status_code, reason=reason, headers=self._masked(headers))
        ]
        self._on_response(head.status_code)
        is_stream = not value_of(head, b"content-length")
        while True:
            if (event := self._poll()) is None:
                await self._sandbox.send(events)
                events, event = [], await (self._next_of_stream() if is_stream else self._next())
            if not isinstance(event, h11.Data):
                break
            if inflater is None:
                events += _data(self._mask.feed(bytes(event.data)))
                continue
            for piece in inflater.feed(bytes(event.data)):
                await self._sandbox.send([*events, *_data(self._mask.feed(piece))])
                events = []
                await asyncio.sleep(0)  # a few bytes can inflate to very many
        if inflater:
            inflater.finish()
        await self._sandbox.send([*events, *_data(self._mask.finish()), h11.EndOfMessage()])

    async def _next_of_stream(self) -> h11.Event:
        """If the origin pauses, a frame has ended, and its reader must not wait for the next."""
        if not self._mask.is_holding:
            return await self._next()
        coming = asyncio.ensure_future(self._next())
        try:
            if not (await asyncio.wait([coming], timeout=_PAUSE_SECONDS))[0]:
                await self._sandbox.send(_data(self._mask.release()))
            return await coming
        finally:
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)

    async def _relay_websocket(self) -> None:
        sandbox, origin = self._sandbox.stream, self._origin.stream
        early = self._origin.state.trailing_data[0]

        async def outward() -> None:
            await origin.write(self._sandbox.state.trailing_data[0])
            await copy_stream(sandbox, origin)

        async def inward() -> None:
            if self._mask:
                await _copy_masked(origin, early, sandbox, self._mask)
            else:
                await sandbox.write(early)
                await copy_stream(origin, sandbox)

        await until_first_ends(inward(), outward())

    def _masked(self, headers: Headers) -> Headers:
        whole = self._mask.whole
        return [(whole(name), whole(value)) for name, value in headers] if self._mask else headers

    def _poll(self) -> h11.Event | None:
        try:
            return self._origin.poll()
        except h11.RemoteProtocolError:
            raise bad_origin("the origin's response is malformed") from None

    async def _next(self) -> h11.Event:
        state = self._origin.state
        no_response_yet = self._origin.is_reused and state.their_state is h11.SEND_RESPONSE
        try:
            return await self._origin.next()
        except (h11.RemoteProtocolError, OSError):
            if no_response_yet and not state.trailing_data[0]:
                # It closed a kept connection just then. Clients know what to do if we do the same.
                raise ConnectionResetError from None
            raise bad_origin("the origin's response broke off, or is malformed") from None


class _OriginStoppedReading(Exception):
    """The origin may still have responded."""


async def until_first_ends(main: Coroutine[Any, Any, Any], other: Coroutine[Any, Any, None]) -> Any:
    """The outcome of `main`, unless `other` ends first. Neither is left running."""
    tasks = [asyncio.create_task(other), asyncio.create_task(main)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return (tasks[1] if tasks[1] in done else tasks[0]).result()


def _data(data: bytes) -> list[h11.Event]:
    """An empty chunk would end the body."""
    return [h11.Data(data=data)] if data else []


async def _copy_masked(
    origin: Stream | TlsStream, first: bytes, sandbox: Stream | TlsStream, mask: Mask
) -> None:
    """Copy an origin's WebSocket messages to the sandbox, masked, as their parts arrive."""
    reading, writing = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)
    data = first or await origin.read()
    while data:
        reading.receive_data(data)
        for count, event in enumerate(reading.events(), 1):
            if count % EVENTS_IN_A_TURN == 0:
                await asyncio.sleep(0)
            await sandbox.write(writing.send(_masked_event(event, mask)))
            if isinstance(event, CloseConnection):
                return
        data = await origin.read()


def _masked_event(event: Event, mask: Mask) -> Event:
    match event:
        case TextMessage():
            text = _part(event.data.encode(), event.message_finished, mask).decode()
            return TextMessage(text, message_finished=event.message_finished)
        case BytesMessage():
            data = _part(bytes(event.data), event.message_finished, mask)
            return BytesMessage(data, message_finished=event.message_finished)
        case Ping() | Pong():
            return type(event)(mask.whole(bytes(event.payload)))
        case CloseConnection(code=code, reason=reason):
            return CloseConnection(code, reason and mask.whole(reason.encode()).decode())
    return event


def _part(data: bytes, is_last: bool, mask: Mask) -> bytes:
    return mask.feed(data) + (mask.finish() if is_last else b"")
