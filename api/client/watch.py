"""Cut a watch response into events."""

import msgspec

from api.client.nesting import split_below
from api.errors import Unavailable, error_from


class WatchEvent(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode = msgspec.json.Decoder(WatchEvent).decode


class LineSplitter:
    """Joins chunks into lines of any length. A tail that is cut off is never returned."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, tail = chunk.split(b"\n")
        if lines and self._pending:
            lines[0] = b"".join([*self._pending, lines[0]])
            self._pending.clear()
        if tail:
            self._pending.append(tail)
        return [line for line in lines if line and not line.isspace()]


def parse_event(line: bytes) -> WatchEvent:
    """Decode one line, raising the error that an ERROR event carries."""
    try:
        event = _decode_event(line)
    except (msgspec.DecodeError, ValueError) as error:
        raise Unavailable(f"the watch sent something other than an event: {error}") from None
    if event.type == "ERROR":
        raise error_from(bytes(event.object))
    return event


def _decode_event(line: bytes) -> WatchEvent:
    try:
        return _decode(line)
    except RecursionError:
        outline, [obj] = split_below(line, 1)
        return WatchEvent(_decode(outline).type, obj)
