"""Background writes, each of which waits for a turn from the scheduler."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from controller.runtime.scheduling.scheduler import Scheduler, Turn
from workqueue import Priority

# Wraps each write.
Pace: TypeAlias = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class Line:
    """Writers that wait in order. Together they are one of the scheduler's contenders."""

    def __init__(self, scheduler: Scheduler, priority: Priority) -> None:
        self._priority = priority
        self.scheduler = scheduler
        self._waiting: deque[tuple[float, asyncio.Future[Turn]]] = deque()

    def waiting_since(self, priority: Priority) -> float | None:
        while self._waiting and self._waiting[0][1].cancelled():
            self._waiting.popleft()
        return self._waiting[0][0] if self._waiting else None

    def start(self, turn: Turn) -> None:
        self._waiting.popleft()[1].set_result(turn)

    async def turn(self) -> Turn:
        granted: asyncio.Future[Turn] = asyncio.get_running_loop().create_future()
        self._waiting.append((time.monotonic(), granted))
        self.scheduler.offer(self, self._priority)
        return await granted


class Pacer:
    """Paces one pass. Its first write uses the turn that started it, and so never waits."""

    def __init__(self, line: Line, first_turn: Turn | None = None) -> None:
        self._line = line
        self._unused = first_turn
        self._one_in_line = asyncio.Lock()  # or a pass with many writes would crowd out the next

    @contextlib.asynccontextmanager
    async def __call__(self) -> AsyncIterator[None]:
        turn, self._unused = self._unused, None
        if turn is None:
            async with self._one_in_line:
                turn = await self._line.turn()
        started, seconds = time.monotonic(), None
        try:
            yield
            seconds = time.monotonic() - started  # a refusal is quick, and says nothing of load
        finally:
            self._line.scheduler.end(turn, seconds)
