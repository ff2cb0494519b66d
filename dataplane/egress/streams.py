"""Streams of bytes, plain or under TLS. Bytes can be put back, so TLS can begin after a look."""

import asyncio
import contextlib
import ssl
import time

from dataplane.proxy.http import bad_request

BUFFER_BYTES = 64 * 1024

# OpenSSL's buffers never shrink, so they get one record at a time.
_RECORD_BYTES = 16 * 1024
_TLS_HANDSHAKE = 0x16
_MAX_HELLO_BYTES = 64 * 1024


class Stream:
    """A TCP stream that knows when it was last active, and whether its reader has stalled."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._put_back = b""
        self.is_stalled = False
        """The far end is not reading, so our buffers are full."""
        self.last_active = time.monotonic()

    async def read(self) -> bytes:
        """Empty at the end."""
        data, self._put_back = self._put_back, b""
        data = data or await self._reader.read(BUFFER_BYTES)
        self.last_active = time.monotonic()
        return data

    def put_back(self, data: bytes) -> None:
        self._put_back = data + self._put_back

    async def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        self.is_stalled = True
        try:
            await self.writer.drain()
        finally:
            self.is_stalled = False
        self.last_active = time.monotonic()

    async def finish(self) -> None:
        """Say that nothing more will come."""
        if self.writer.can_write_eof() and not self.writer.is_closing():
            self.writer.write_eof()

    async def hang_up(self) -> None:
        """Finish, and read to the end: unread input would reset it, and lose our last response."""
        await self.finish()
        while await self.read():
            pass

    def abort(self) -> None:
        self.writer.transport.abort()


class TlsStream:
    """TLS over a Stream. With `server_name`, it is the client's end."""

    def __init__(
        self, under: Stream, context: ssl.SSLContext, server_name: str | None = None
    ) -> None:
        self._under = under
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._unfed = memoryview(b"")

    async def handshake(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError from None
            finally:
                await self._flush()

    async def read(self) -> bytes:
        records: list[bytes] = []
        while True:
            try:
                while record := self._tls.read(_RECORD_BYTES):
                    records.append(record)
            except ssl.SSLWantReadError:
                if (self._unfed or not records) and await self._fill():
                    continue
            except ssl.SSLZeroReturnError:
                pass
            return b"".join(records)

    async def write(self, data: bytes) -> None:
        records = []
        for start in range(0, len(data), _RECORD_BYTES):
            self._tls.write(memoryview(data)[start : start + _RECORD_BYTES])
            records.append(self._outgoing.read())
        await self._under.write(b"".join(records))

    async def finish(self) -> None:
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _fill(self) -> bool:
        data = self._unfed or memoryview(await self._under.read())
        self._incoming.write(data[:_RECORD_BYTES])
        self._unfed = data[_RECORD_BYTES:] or memoryview(b"")
        return bool(data)

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._under.write(data)


def _note_name(tls: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> int:
    _names_heard[tls] = name or ""
    return ssl.ALERT_DESCRIPTION_ACCESS_DENIED


# Lets OpenSSL read a ClientHello, and stops it once it has the name.
_HELLO_READER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_HELLO_READER.sni_callback = _note_name
_names_heard: dict[ssl.SSLObject | ssl.SSLSocket, str] = {}


async def name_in_hello(stream: Stream) -> str | None:
    """None if what comes is not TLS. All that it reads is put back."""
    seen = data = await stream.read()
    try:
        if not data or data[0] != _TLS_HANDSHAKE:
            return None
        tls = _HELLO_READER.wrap_bio(incoming := ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
        while data and len(seen) <= _MAX_HELLO_BYTES:
            incoming.write(data)
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                seen += (data := await stream.read())
            except ssl.SSLError:
                break
        if tls not in _names_heard:
            raise bad_request("the TLS handshake cannot be read")
        return _names_heard.pop(tls)
    finally:
        stream.put_back(seen)


async def copy_stream(source: Stream | TlsStream, sink: Stream | TlsStream) -> None:
    while data := await source.read():
        await sink.write(data)
    await sink.finish()
