"""How many background writes the API server can take at once without slowing down."""

import math

from workqueue import Clock

LOWEST, HIGHEST = 2, 32

# Writes differ in cost about twofold, so only a slower one than this shows a queue.
_TOLERATED_SLOWDOWN = 3.0
_DECREASE = 0.9
_REMEMBER_SECONDS = 30.0


class ConcurrencyLimit:
    """Rises while writes are nearly as quick as the quickest of late, and falls otherwise."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._value = 2.0 * LOWEST
        self._quickest = self._quickest_before = math.inf
        self._forget_at = clock.monotonic() + _REMEMBER_SECONDS

    @property
    def value(self) -> int:
        return int(self._value)

    def observe(self, seconds: float, in_flight: int) -> None:
        if (now := self._clock.monotonic()) > self._forget_at:
            self._quickest_before, self._quickest = self._quickest, math.inf
            self._forget_at = now + _REMEMBER_SECONDS
        self._quickest = min(self._quickest, seconds)
        if seconds > _TOLERATED_SLOWDOWN * min(self._quickest, self._quickest_before):
            self._value = max(LOWEST, self._value * _DECREASE)
        elif in_flight >= self.value:  # room that goes unused proves nothing
            self._value = min(HIGHEST, self._value + 1 / self._value)
