"""Output that is kept in memory, up to a limit."""

from dataplane.sandboxd.budget import FREE_BYTES, Budget


class Capture:
    """Keeps the start. With `keep_end`, it keeps half from each end: errors come last.

    If the budget runs out, the limit falls to what it holds by then. Close it after the reply.
    """

    def __init__(self, limit: int, budget: Budget, *, keep_end: bool = True) -> None:
        self._limit, self._budget, self._keep_end = limit, budget, keep_end
        self._start, self._end = bytearray(), bytearray()
        self._room = FREE_BYTES
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        self._make_room(min(len(self._start) + len(self._end) + len(chunk), self._limit))
        end_limit = self._limit // 2 if self._keep_end else 0
        start_limit = self._limit - end_limit
        if len(self._start) > start_limit:  # the limit has just fallen
            self._end[:0] = self._start[start_limit:]
            del self._start[start_limit:]
        fitting = start_limit - len(self._start)
        self._start += chunk[:fitting]
        self._end += chunk[fitting:]
        if (excess := len(self._end) - end_limit) > 0:
            del self._end[:excess]
            self.dropped += excess

    def take(self) -> bytes:
        """Its content, once."""
        cut = self.dropped and self._keep_end
        mark = f"\n[output truncated: {self.dropped} bytes left out]\n" if cut else ""
        content = b"".join([self._start, mark.encode(), self._end])
        self._start, self._end = bytearray(), bytearray()
        return content

    def close(self) -> None:
        self._budget.release(self._room - FREE_BYTES)
        self._room = FREE_BYTES

    def _make_room(self, size: int) -> None:
        if size > self._room:
            if self._budget.try_take(size - self._room):
                self._room = size
            else:
                self._limit = self._room
