"""Background writes, each of which waits for a permit from the scheduler."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from controller.runtime.scheduling.scheduler import Permit, Scheduler
from workqueue import Priority

# Wraps each write: `async with pace(): await client.patch(...)`.
Pace: TypeAlias = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class WriteQueue:
    """Writes of one priority, which get permits in the order that they asked."""

    def __init__(self, scheduler: Scheduler, priority: Priority) -> None:
        self._scheduler = scheduler
        self._priority = priority
        self._waiting: deque[tuple[float, asyncio.Future[Permit]]] = deque()

    def pace(self, first_permit: Permit | None = None) -> Pace:
        """For one writer. A reconcile's first write uses the permit that started it."""
        unused = [first_permit] if first_permit else []
        one_waiting = asyncio.Lock()  # or a writer with many writes would crowd out the next
        clock = self._scheduler.clock

        @contextlib.asynccontextmanager
        async def paced() -> AsyncIterator[None]:
            permit = unused.pop() if unused else await self._acquire(one_waiting)
            started, seconds = clock.monotonic(), None
            try:
                yield
                seconds = clock.monotonic() - started  # a refusal says nothing of load
            finally:
                self._scheduler.release(permit, seconds)

        return paced

    async def _acquire(self, one_waiting: asyncio.Lock) -> Permit:
        async with one_waiting:
            granted: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
            self._waiting.append((self._scheduler.clock.monotonic(), granted))
            self._scheduler.request(self, self._priority)
            return await granted

    # What the scheduler calls.

    def waiting_since(self, priority: Priority) -> float | None:
        while self._waiting and self._waiting[0][1].cancelled():
            self._waiting.popleft()
        return self._waiting[0][0] if self._waiting else None

    def grant(self, permit: Permit) -> None:
        self._waiting.popleft()[1].set_result(permit)
