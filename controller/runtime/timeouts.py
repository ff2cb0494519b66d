"""Keeps reconciles that never return from using up a controller's workers."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from api.resource import Key

_SLOW_SECONDS = 10.0


class ReconcileTimeout(Exception):
    """A pass was cancelled for taking too long."""


class Timeouts:
    """Cancels slow passes. Keys that have timed out then share half of the workers."""

    def __init__(self, seconds: float | None, workers: int) -> None:
        self._seconds = seconds
        self._workers = workers
        self._timed_out: set[Key] = set()
        self._retries_running = 0

    def wait_for(self, key: Key) -> float:
        """For how many seconds its pass must be put off. Usually 0."""
        crowded = key in self._timed_out and self._retries_running >= max(1, self._workers // 2)
        return min(_SLOW_SECONDS, self._seconds or 0) if crowded else 0

    @contextlib.asynccontextmanager
    async def limit(self, key: Key, on_slow: Callable[[str], None]) -> AsyncIterator[None]:
        """`on_slow` is told where the pass waits, after 10 s."""
        task, retrying = asyncio.current_task(), key in self._timed_out
        assert task
        warning = task.get_loop().call_later(_SLOW_SECONDS, lambda: on_slow(_waiting_at(task)))
        self._retries_running += retrying
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                yield
        except TimeoutError as error:
            if not deadline.expired():
                raise
            raise ReconcileTimeout(f"cancelled after {self._seconds:g} s") from error
        finally:
            warning.cancel()
            self._retries_running -= retrying
            (self._timed_out.add if deadline.expired() else self._timed_out.discard)(key)

    def forget(self, key: Key) -> None:
        self._timed_out.discard(key)

    def hold_every_worker(self, running_seconds: Iterable[float]) -> bool:
        """Whether passes that have had as long again to clean up leave no worker free."""
        overdue = 2 * (self._seconds or math.inf)
        return sum(seconds > overdue for seconds in running_seconds) >= self._workers


def _waiting_at(task: asyncio.Task[Any]) -> str:
    """The chain of awaits, outermost first. `Task.get_stack` gives only its first link."""
    places = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        places.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{frame.f_lineno}")
        awaited = awaited.cr_await
    return " > ".join(places)
