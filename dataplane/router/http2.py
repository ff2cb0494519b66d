"""HTTP/2 connections and streams for asyncio, on the h2 library. Both ends of a call use them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Self, TypeAlias, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.exceptions import HyperframeError, InvalidFrameError
from hyperframe.frame import FRAME_MAX_LEN, Frame, GoAwayFrame, HeadersFrame

from dataplane.proxy.http import MAX_INTERIM_RESPONSES
from dataplane.router.dialer import dial

Fields: TypeAlias = list[tuple[bytes, bytes]]

MAX_STREAMS = 100

_PREFACE_BYTES = 24
_HEADER_BYTES = 9
_TURN_SECONDS = 0.002
_STREAM_WINDOW_BYTES = 256 * 1024
# Far more than all its streams' windows together, so that a stalled one holds up no other.
_CONNECTION_WINDOW_BYTES = 2**30
_MAX_HEADERS_BYTES = 64 * 1024
# Data waits for room, so only a peer that pings and never reads can get this far.
_MAX_UNSENT_BYTES = 8 * 2**20


class StreamBroke(Exception):
    """The stream was reset, or its connection was lost."""

    def __init__(self, stream: "Stream") -> None:
        self.stream = stream


class Stream:
    """One HTTP/2 stream. Flow control holds the peer back until its data has been read."""

    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self._connection, self._number = connection, number
        self.head: Fields | None = None
        self.is_only_head = False
        self.trailers: Fields | None = None
        self.on_reset: Callable[[], object] = lambda: None
        self._data = bytearray()
        self._unacknowledged = 0
        self._ended = self._reset = False
        self._arrived, self._room = asyncio.Event(), asyncio.Event()

    async def read_head(self) -> Fields:
        while self.head is None:
            await self._wait(self._arrived)
        return self.head

    async def read(self) -> bytes:
        """Empty at the end. The peer may send more only once this has been taken."""
        while not (self._data or self._ended):
            self._acknowledge()  # padding
            await self._wait(self._arrived)
        data = bytes(self._data)
        self._data.clear()
        self._acknowledge()
        return data

    def send_head(self, fields: Fields, *, end: bool = False) -> None:
        with self._sending() as h2:
            h2.send_headers(self._number, fields, end_stream=end)

    async def write(self, data: bytes) -> None:
        while data:
            with self._sending() as h2:
                room = min(h2.local_flow_control_window(self._number), h2.max_outbound_frame_size)
                if sendable := self._connection.writable and room > 0:
                    h2.send_data(self._number, data[:room])
                    data = data[room:]
            if not sendable:
                await self._wait(self._room)

    def end(self, trailers: Fields | None) -> None:
        if trailers:
            self.send_head(trailers, end=True)
        else:
            with self._sending() as h2:
                h2.end_stream(self._number)

    def close(self, code: ErrorCodes = ErrorCodes.CANCEL) -> None:
        """Resets it, unless both sides have ended it."""
        self._acknowledge()
        with contextlib.suppress(StreamBroke), self._sending() as h2:
            if (state := h2.streams.get(self._number)) and not state.closed:
                h2.reset_stream(self._number, code)
        self._connection.streams.pop(self._number, None)

    def take(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived() | events.ResponseReceived():
                self.head = list(event.headers)
                self.is_only_head = event.stream_ended is not None
            case events.TrailersReceived():
                self.trailers = list(event.headers)
            case events.DataReceived():
                self._data += event.data
                self._unacknowledged += event.flow_controlled_length
            case events.StreamEnded():
                self._ended = True
            case events.StreamReset():
                self.abandon()
        self.wake()

    def abandon(self) -> None:
        self._reset = True
        self.wake()
        self.on_reset()

    def wake(self) -> None:
        self._arrived.set()
        self._room.set()

    async def _wait(self, event: asyncio.Event) -> None:
        if self._reset:
            raise StreamBroke(self)
        event.clear()
        await event.wait()

    def _acknowledge(self) -> None:
        if self._unacknowledged:
            self._connection.acknowledge(self._unacknowledged, self._number)
            self._unacknowledged = 0

    @contextlib.contextmanager
    def _sending(self) -> Iterator[H2Connection]:
        if self._reset:
            raise StreamBroke(self)
        try:
            yield self._connection.h2
        except H2Error:
            raise StreamBroke(self) from None
        self._connection.flush_soon()


class Http2Connection(asyncio.Protocol):
    """One HTTP/2 connection, with bounded buffers and a bounded turn on the event loop.

    With `accept` it is the server's end, and calls `accept` with each new stream.
    """

    def __init__(self, accept: Callable[[Stream], None] | None = None) -> None:
        self._accept = accept
        self.h2 = H2Connection(H2Configuration(client_side=accept is None))
        self.h2.local_settings = Settings(
            client=accept is None,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: _MAX_HEADERS_BYTES,
            },
        )
        self.streams: dict[int, Stream] = {}
        self.writable = True
        self._flush_is_due = self._retiring = self._lost = False
        self._received = bytearray()
        self._preface_bytes = _PREFACE_BYTES if accept else 0
        self._heads_allowed = 0

    @classmethod
    async def dial(cls, address: str, port: int, seconds: float, on_loopback: bool) -> Self:
        connection = cls()
        try:
            await dial(connection, address, port, seconds, on_loopback=on_loopback)
        except BaseException:
            connection.connection_lost(None)  # uvloop drops a cancelled dial's transport silently
            raise
        return connection

    @property
    def takes_calls(self) -> bool:
        return self.is_open and not self._retiring

    @property
    def is_open(self) -> bool:
        return not (self._lost or self._transport.is_closing())

    def open_stream(self, head: Fields, *, end: bool) -> Stream:
        self._heads_allowed = MAX_INTERIM_RESPONSES + 2  # and the response, and its trailers
        number = self.h2.get_next_available_stream_id()
        stream = self.streams[number] = Stream(self, number)
        stream.send_head(head, end=end)
        return stream

    def acknowledge(self, size: int, number: int) -> None:
        with contextlib.suppress(H2Error):
            self.h2.acknowledge_received_data(size, number)
        self.flush_soon()

    def send_goaway(self) -> None:
        """Sent past h2, which would refuse to finish the open streams after its own GOAWAY."""
        self._flush()
        if self.is_open:
            goaway = GoAwayFrame(last_stream_id=self.h2.highest_inbound_stream_id)
            self._transport.write(goaway.serialize())

    def close(self) -> None:
        self._flush()
        if self._accept:
            self._transport.close()
        else:
            self._transport.abort()  # closing would wait for a sandbox that may never read

    def flush_soon(self) -> None:
        """Frames made in one turn of the loop go out in one packet."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self.flush_soon()

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._take_frames()

    def connection_lost(self, error: Exception | None) -> None:
        self._lost = True
        for stream in list(self.streams.values()):
            stream.abandon()

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        self._wake_all()

    def _take_frames(self, paused: bool = False) -> None:
        """For one short turn: a few bytes of headers can take long to decode."""
        turn_ends = time.monotonic() + _TURN_SECONDS
        self.flush_soon()
        try:
            while self.is_open and self._take_frame():
                if time.monotonic() > turn_ends and self.is_open:
                    self._transport.pause_reading()
                    asyncio.get_running_loop().call_soon(self._take_frames, True)
                    return
        except (H2Error, HyperframeError):
            self.close()
        if paused and self.is_open:
            self._transport.resume_reading()

    def _take_frame(self) -> bool:
        """False if no whole frame has arrived. Each is checked before h2 buffers or decodes it."""
        frame, size = None, self._preface_bytes
        if not size:
            if len(self._received) < _HEADER_BYTES:
                return False
            frame, length = Frame.parse_frame_header(memoryview(self._received[:_HEADER_BYTES]))
            if length > FRAME_MAX_LEN:  # we never allow more than this default
                raise InvalidFrameError(f"a frame of {length} bytes")
            size = _HEADER_BYTES + length
        if len(self._received) < size:
            return False
        encoded, self._preface_bytes = bytes(self._received[:size]), 0
        del self._received[:size]
        if isinstance(frame, GoAwayFrame):
            # Kept from h2, which would end the open streams too.
            frame.parse_body(memoryview(encoded)[_HEADER_BYTES:])
            self._retiring = True
            if frame.error_code or not self.streams:
                self.close()
            return True
        if isinstance(frame, HeadersFrame) and not self._accept:
            self._heads_allowed -= 1
            if self._heads_allowed < 0:
                raise ProtocolError("too many interim responses")
        for event in self.h2.receive_data(encoded):
            self._dispatch(event)
        return True

    def _dispatch(self, event: events.Event) -> None:
        number = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived) and self._accept:
            stream = self.streams[number] = Stream(self, number)
            stream.take(event)
            self._accept(stream)
        elif number in self.streams:
            self.streams[number].take(event)
        elif isinstance(event, events.DataReceived):
            self.acknowledge(event.flow_controlled_length, number)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._wake_all()

    def _wake_all(self) -> None:
        for stream in self.streams.values():
            stream.wake()

    def _flush(self) -> None:
        self._flush_is_due = False
        if (data := self.h2.data_to_send()) and self.is_open:
            self._transport.write(data)
            if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                self._transport.abort()
