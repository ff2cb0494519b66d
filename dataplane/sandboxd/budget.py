"""Memory that requests share, so that no number of them can exhaust the container's."""

import asyncio
import contextlib
from collections.abc import Iterator

from dataplane.sandboxd.errors import Code, Refused

FREE_BYTES = 32 * 1024  # each holder may have this much whatever the others hold

_MOST_WAITING = 128  # each may have a full receive buffer
_WAIT_SECONDS = 60


class Budget:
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
        if size <= FREE_BYTES:
            return
        if not self.try_take(size):
            await self._wait_to_take(size)
        until.callback(self.release, size)

    def hold_at_once(self, size: int, until: contextlib.ExitStack) -> None:
        """For a request that holds some already, and so must not wait."""
        if size > FREE_BYTES:
            if not self.try_take(size):
                raise _busy()
            until.callback(self.release, size)

    async def _wait_to_take(self, size: int) -> None:
        if self._waiting >= _MOST_WAITING:
            raise _busy()
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while not self.try_take(size):
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            raise _busy() from None
        finally:
            self._waiting -= 1


def _busy() -> Refused:
    return Refused(Code.TOO_MANY_REQUESTS, "too many large requests are under way; try again")
