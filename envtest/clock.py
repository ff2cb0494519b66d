"""A clock that a test moves, so that it need not wait for a deadline."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from workqueue import Clock


@dataclass(eq=False)
class _Timer:
    due: float
    callback: Callable[[], None]
    pending: dict["_Timer", None]
    handle: asyncio.TimerHandle | None = None

    def cancel(self) -> None:
        self.pending.pop(self, None)
        if self.handle:
            self.handle.cancel()

    def fire(self) -> None:
        self.cancel()
        self.callback()


class FakeClock(Clock):
    """Keeps the real time, plus all that `advance` has added. It has `now()` and `sleep(seconds)`.

    With `stopped=True` only `advance` moves it. That suits tests with no API server.
    """

    def __init__(self, *, stopped: bool = False) -> None:
        self._stopped_at = datetime.now(UTC) if stopped else None
        self._ahead = 0.0
        self._pending: dict[_Timer, None] = {}

    def now(self) -> datetime:
        return (self._stopped_at or datetime.now(UTC)) + timedelta(seconds=self._ahead)

    def monotonic(self) -> float:
        return (0.0 if self._stopped_at else time.monotonic()) + self._ahead

    def call_later(self, seconds: float, callback: Callable[[], None]) -> _Timer:
        timer = _Timer(self.monotonic() + seconds, callback, self._pending)
        self._pending[timer] = None
        self._set(timer)
        return timer

    def advance(self, by: float | timedelta) -> None:
        """Jump ahead by so many seconds, and fire the timers that are then due, in order."""
        self._ahead += by.total_seconds() if isinstance(by, timedelta) else by
        for timer in sorted(self._pending, key=lambda timer: timer.due):
            if timer not in self._pending:  # an earlier one has cancelled it
                continue
            if timer.due <= self.monotonic():
                timer.fire()
            else:
                self._set(timer)

    def _set(self, timer: _Timer) -> None:
        if timer.handle:
            timer.handle.cancel()
        left = timer.due - self.monotonic()
        if left <= 0 or not self._stopped_at:
            timer.handle = asyncio.get_running_loop().call_later(left, timer.fire)
