"""How many background writes the API server can take at once without slowing down."""

import math
import time
from collections.abc import Callable

NARROWEST, WIDEST = 2, 32

# Writes differ in cost about twofold, so only a slower one than this shows a queue.
_TOLERATED_SLOWDOWN = 3.0
_NARROWING = 0.9
_REMEMBER_SECONDS = 30.0


class Window:
    """Widens while writes are nearly as quick as the quickest of late, and narrows otherwise."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._width = 2.0 * NARROWEST
        self._quickest = self._quickest_before = math.inf
        self._forget_at = clock() + _REMEMBER_SECONDS

    @property
    def width(self) -> int:
        return int(self._width)

    def observe(self, seconds: float, in_flight: int) -> None:
        if (now := self._clock()) > self._forget_at:
            self._quickest_before, self._quickest = self._quickest, math.inf
            self._forget_at = now + _REMEMBER_SECONDS
        self._quickest = min(self._quickest, seconds)
        if seconds > _TOLERATED_SLOWDOWN * min(self._quickest, self._quickest_before):
            self._width = max(NARROWEST, self._width * _NARROWING)
        elif in_flight >= self.width:  # room that goes unused proves nothing
            self._width = min(WIDEST, self._width + 1 / self._width)
