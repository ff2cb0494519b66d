"""Cuts HTTP/2 bytes into frames, so that each can be judged before h2 buffers or decodes it."""

from typing import NamedTuple

from hyperframe.exceptions import InvalidFrameError
from hyperframe.frame import FRAME_MAX_LEN, Frame

_HEADER_BYTES = 9


class Piece(NamedTuple):
    frame: Frame | None
    """With only its header parsed. None for a client's preface."""
    encoded: bytes

    @property
    def body(self) -> memoryview:
        return memoryview(self.encoded)[_HEADER_BYTES:]


class FrameCutter:
    def __init__(self, preface_bytes: int) -> None:
        self._preface_bytes = preface_bytes
        self._buffer = bytearray()

    def add(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Piece | None:
        """Raises hyperframe's errors."""
        frame, size = None, self._preface_bytes
        if not size:
            if len(self._buffer) < _HEADER_BYTES:
                return None
            frame, length = Frame.parse_frame_header(memoryview(self._buffer[:_HEADER_BYTES]))
            if length > FRAME_MAX_LEN:  # we never allow more than this default
                raise InvalidFrameError(f"a frame of {length} bytes")
            size = _HEADER_BYTES + length
        if len(self._buffer) < size:
            return None
        piece, self._preface_bytes = Piece(frame, bytes(self._buffer[:size])), 0
        del self._buffer[:size]
        return piece
