"""Memory that requests share, so that no number of them can exhaust the container's."""

import asyncio
import contextlib
from collections.abc import Iterator

from dataplane.sandboxd.errors import CallError, Code

FREE_BYTES = 32 * 1024  # each holder may have this much whatever the others hold

_MOST_WAITING = 128  # each may have a full receive buffer
_WAIT_SECONDS = 60


class Budget:
    """A number of bytes that requests borrow and give back. The loans never exceed it."""

    def __init__(self, size: int) -> None:
        self._size = self._left = size
        self._waiting = 0
        self._released = asyncio.Event()

    def try_take(self, size: int) -> bool:
        if size > self._left:
            return False
        self._left -= size
        return True

    def release(self, size: int) -> None:
        self._left += size
        self._released.set()

    @contextlib.contextmanager
    def held_if_free(self, size: int) -> Iterator[bool]:
        """For work that can do without, so it leaves half to the work that cannot."""
        taken = self._left - size >= self._size // 2 and self.try_take(size)
        try:
            yield taken
        finally:
            self.release(size if taken else 0)

    async def hold(self, size: int, until: contextlib.ExitStack) -> None:
        """Wait for so much. Call it once for a request, or two could wait for each other."""
        if size > FREE_BYTES and size > self._left:
            await self._wait_for_room(size)
        self.hold_at_once(size, until)

    def hold_at_once(self, size: int, until: contextlib.ExitStack) -> None:
        """For a request that holds some already, and so must not wait."""
        if size > FREE_BYTES:
            if not self.try_take(size):
                raise _busy()
            until.callback(self.release, size)

    async def _wait_for_room(self, size: int) -> None:
        if self._waiting >= _MOST_WAITING:
            raise _busy()
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while size > self._left:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            raise _busy() from None
        finally:
            self._waiting -= 1


class Capture:
    """Keeps the start. With `keep_end`, it keeps half from each end: errors come last.

    If the budget runs out, the limit falls to what it holds by then. Close it after the response.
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


def _busy() -> CallError:
    return CallError(Code.TOO_MANY_REQUESTS, "too many large requests are under way; try again")
