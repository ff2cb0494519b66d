"""Keeps reconciles that never return from using up a controller's workers."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from api.resource import Key
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller
from controller.runtime.scheduling import ScheduledQueue

_SLOW_SECONDS = 10.0


class ReconcileTimeout(Exception):
    """A reconcile was cancelled for taking too long."""


class _TimedOutIn(set[str]):
    """The controllers whose last reconcile of an object was cancelled."""


class Timeouts:
    """Cancels slow reconciles. Objects that have timed out then share half of the workers."""

    def __init__(self, controller: Controller[Any], queue: ScheduledQueue, cache: Cache) -> None:
        self._seconds = controller.timeout_seconds
        self._workers = controller.workers
        self._name = controller.label
        self._queue = queue
        self._objects = cache.track(controller.kind).store
        self._state = cache.state
        self._retries_running = 0

    def delay_for(self, key: Key) -> float:
        """For how many seconds its reconcile must be put off. Usually 0."""
        crowded = self._retries_running >= max(1, self._workers // 2) and self._timed_out(key)
        return min(_SLOW_SECONDS, self._seconds or 0) if crowded else 0

    @contextlib.asynccontextmanager
    async def limit(self, key: Key, ctx: Context) -> AsyncIterator[None]:
        task, retrying = asyncio.current_task(), self._timed_out(key)
        assert task

        def warn() -> None:
            if self._seconds and not is_short:
                deadline.reschedule(task.get_loop().time() + self._seconds - _SLOW_SECONDS)
            self._queue.stop_waiting_for(key)
            at = _waiting_at(task)
            ctx.log.warning(
                "a reconcile is still running", seconds=round(_SLOW_SECONDS), waiting_at=at
            )

        # Timers are costly, so a long deadline gets its own only once a reconcile is slow.
        is_short = (self._seconds or math.inf) <= _SLOW_SECONDS
        warning = task.get_loop().call_later(_SLOW_SECONDS, warn)
        self._retries_running += retrying
        try:
            async with asyncio.timeout(self._seconds if is_short else None) as deadline:
                yield
        except TimeoutError as error:
            if not deadline.expired():
                raise
            raise ReconcileTimeout(f"cancelled after {self._seconds:g} s") from error
        finally:
            warning.cancel()
            self._retries_running -= retrying
            if (deadline.expired() or retrying) and (obj := self._objects.get(key)):
                names = self._state.of(obj, _TimedOutIn)
                (names.add if deadline.expired() else names.discard)(self._name)

    def hold_every_worker(self) -> bool:
        """Whether reconciles that have had as long again to clean up leave no worker free."""
        overdue = 2 * (self._seconds or math.inf)
        return sum(seconds > overdue for seconds in self._queue.running_seconds()) >= self._workers

    def _timed_out(self, key: Key) -> bool:
        obj = self._objects.get(key)
        return obj is not None and self._name in (self._state.find(obj, _TimedOutIn) or ())


def _waiting_at(task: asyncio.Task[Any]) -> str:
    """The chain of awaits, outermost first. `Task.get_stack` gives only its first link."""
    places = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        places.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{frame.f_lineno}")
        awaited = awaited.cr_await
    return " > ".join(places)
