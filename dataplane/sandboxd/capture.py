"""Output that is kept in memory, up to a limit."""


class Capture:
    """Keeps the start. With `keep_end`, it keeps half from each end: errors come last."""

    def __init__(self, limit: int, *, keep_end: bool = True) -> None:
        self._end_limit = limit // 2 if keep_end else 0
        self._start_limit = limit - self._end_limit
        self._start, self._end = bytearray(), bytearray()
        self._marked = keep_end
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        room = self._start_limit - len(self._start)
        self._start += chunk[:room]
        self._end += chunk[room:]
        if (excess := len(self._end) - self._end_limit) > 0:
            del self._end[:excess]
            self.dropped += excess

    def __bytes__(self) -> bytes:
        cut = self.dropped and self._marked
        mark = f"\n[output truncated: {self.dropped} bytes left out]\n" if cut else ""
        return b"".join([self._start, mark.encode(), self._end])
