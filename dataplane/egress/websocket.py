"""Carry an origin's WebSocket messages to the sandbox, masked, as their parts arrive."""

import asyncio

from wsproto import ConnectionType
from wsproto.connection import Connection
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage

from dataplane.egress.http1 import EVENTS_IN_A_TURN
from dataplane.egress.masking import Mask
from dataplane.egress.streams import Stream, TlsStream


async def copy_masked(
    origin: Stream | TlsStream, first: bytes, sandbox: Stream | TlsStream, mask: Mask
) -> None:
    reading, writing = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)
    data = first or await origin.read()
    while data:
        reading.receive_data(data)
        for count, event in enumerate(reading.events(), 1):
            if count % EVENTS_IN_A_TURN == 0:
                await asyncio.sleep(0)
            await sandbox.write(writing.send(_masked(event, mask)))
            if isinstance(event, CloseConnection):
                return
        data = await origin.read()


def _masked(event: Event, mask: Mask) -> Event:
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
