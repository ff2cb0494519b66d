"""A timeout on silence, rather than on the whole of a long transfer."""

import asyncio
import math
from types import TracebackType


class Watchdog:
    """`async with` it raises TimeoutError unless fed in time. It can be entered again."""

    def __init__(self, silence_seconds: float, life_seconds: float = math.inf) -> None:
        self._loop = asyncio.get_running_loop()
        self._silence_seconds = silence_seconds
        self._end_of_life = self._loop.time() + life_seconds
        self._timeout: asyncio.Timeout | None = None

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout_at(self._deadline()).__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        await timeout.__aexit__(kind, error, trace)

    def feed(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline())

    def _deadline(self) -> float:
        return min(self._loop.time() + self._silence_seconds, self._end_of_life)
