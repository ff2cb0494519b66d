"""Undo a body's Content-Encoding, a little at a time."""

import zlib
from collections.abc import Iterator

ENCODINGS = ("gzip", "x-gzip", "deflate")

_PIECE_BYTES = 64 * 1024
_GZIP_OR_ZLIB, _BARE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


class BadCompression(Exception):
    """Its text completes "the compressed body ..."."""


class Inflater:
    def __init__(self, encoding: str) -> None:
        self._may_be_bare = encoding == "deflate"
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        full = False
        while data or full:
            if self._member is None or self._member.eof:
                # Some servers leave out zlib's header, which has 8 in its first four bits.
                bare = self._may_be_bare and data[0] & 0x0F != 8
                self._member = zlib.decompressobj(_BARE if bare else _GZIP_OR_ZLIB)
            try:
                piece = self._member.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise BadCompression("is damaged") from None
            ended = self._member.eof
            data = self._member.unused_data if ended else self._member.unconsumed_tail
            full = len(piece) == _PIECE_BYTES and not ended
            yield piece

    def finish(self) -> None:
        if self._member and not self._member.eof:
            raise BadCompression("broke off")
