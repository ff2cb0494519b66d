"""How long to wait before trying again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

# Far past any cap, and far short of the 1024 doublings that overflow a float.
_MOST_DOUBLINGS = 64


@dataclass(frozen=True)
class Backoff:
    """Delays that start at `first` seconds and double up to `longest`."""

    first: float = 0.005
    longest: float = 1000.0

    def delay(self, earlier_failures: int) -> float:
        return min(self.longest, self.first * 2.0 ** min(earlier_failures, _MOST_DOUBLINGS))


class TokenBucket:
    """Allows `burst` actions at once, and `rate` a second after that. It starts full."""

    def __init__(
        self, rate: float, burst: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if not (rate > 0 and burst >= 1):
            raise ValueError(
                f"a token bucket needs rate > 0 and burst >= 1, not {rate} and {burst}"
            )
        self._rate = rate
        self._burst = burst
        self._clock = clock
        self._tokens = burst
        self._counted_at = clock()

    def reserve(self) -> float:
        """Take a token, on credit if need be. Return the seconds until it may be used."""
        wait = self.wait()
        self._tokens -= 1
        return wait

    def take(self, most: int) -> int:
        """Take up to `most` of the tokens that are there now, and return how many."""
        self._refill()
        taken = max(0, min(most, int(self._tokens)))
        self._tokens -= taken
        return taken

    def wait(self) -> float:
        """The seconds until there is a token."""
        self._refill()
        return max(0.0, (1 - self._tokens) / self._rate)

    def _refill(self) -> None:
        now = self._clock()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._rate)
        self._counted_at = now
