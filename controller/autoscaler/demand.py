"""How many members a pool needs, from when its claims came and how long a member takes. No I/O."""

import math
import statistics
from collections import deque
from typing import NamedTuple

# The next burst may be larger than the last.
_HEADROOM = 1.25
# Until a member has been seen to start.
_ASSUMED_START_SECONDS = 5.0
# From a claim until its replacement is created, and for timestamps that are cut to seconds.
_REFILL_SECONDS = 1.0
_LONGEST_START_SECONDS = 600.0
_STARTS_KEPT = 20


class _Peak(NamedTuple):
    at: float
    members: int


class Demand:
    """A claim is warm if the pool outlasts all the claims that come while one member starts.

    So a pool needs as many members as the most claims that came within one start time, of late.
    Times are monotonic seconds.
    """

    def __init__(self, replicas: int, now: float) -> None:
        """What came before is unknown, so the present size counts as a peak."""
        self._starts: deque[float] = deque(maxlen=_STARTS_KEPT)
        self._claims: deque[float] = deque()
        # Each is later and lower than the one before, so the first is the highest.
        self._peaks = deque([_Peak(now, replicas)])

    @property
    def start_seconds(self) -> float:
        return statistics.median_high(self._starts or [_ASSUMED_START_SECONDS]) + _REFILL_SECONDS

    def note_start(self, seconds: float) -> None:
        self._starts.append(min(max(0.0, seconds), _LONGEST_START_SECONDS))

    def note_claim(self, now: float) -> bool:
        """Return whether the pool now needs more than before."""
        self._claims.append(now)
        earliest = now - self.start_seconds
        while self._claims[0] < earliest:
            self._claims.popleft()
        peak = _Peak(now, math.ceil(len(self._claims) * _HEADROOM))
        is_highest = not self._peaks or peak.members > self._peaks[0].members
        while self._peaks and self._peaks[-1].members <= peak.members:
            self._peaks.pop()
        self._peaks.append(peak)
        return is_highest

    def needed(self, now: float, memory_seconds: float) -> tuple[int, float | None]:
        """How many members, and in how many seconds that will fall unless claims come."""
        while self._peaks and self._peaks[0].at + memory_seconds <= now:
            self._peaks.popleft()
        if not self._peaks:
            return 0, None
        return self._peaks[0].members, self._peaks[0].at + memory_seconds - now
