"""What the leader remembers about a pool between reconciles. Losing it is harmless."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta

from api import SandboxWarmPool
from api.sandboxes.sandbox import service_name
from controller.settings import Settings
from controller.warmpool.plan import Member
from workqueue import Backoff, Clock, TokenBucket

_REPLACEMENT_BACKOFF = Backoff(first=10, longest=3600)
_PROVEN_AFTER = timedelta(minutes=1)
_NAME_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"  # no vowels, so no words


class RefillLimit:
    """When a pool may create: the replenish delay, then the refill rate."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        rate = settings.pool_refill_rate
        self._bucket = TokenBucket(rate, max(1.0, rate), clock.monotonic) if rate else None
        self._delay = settings.pool_replenish_delay_seconds
        self._clock = clock
        self._active = 0
        self._held_until: float | None = None

    def observe(self, active: int, replicas: int) -> None:
        if active >= replicas:
            self._held_until = None
        elif active < self._active and self._held_until is None:
            # Later drops do not extend the hold, or steady claims would drain the pool.
            self._held_until = self._clock.monotonic() + self._delay
        self._active = active

    def allow(self, wanted: int) -> int:
        if self._hold() > 0:
            return 0
        return self._bucket.take(wanted) if self._bucket else wanted

    def wait(self) -> float:
        return max(self._hold(), self._bucket.wait() if self._bucket else 0.0)

    def _hold(self) -> float:
        return 0.0 if self._held_until is None else self._held_until - self._clock.monotonic()


class ReplacementBackoff:
    """Each round of members that fails doubles the wait before the next."""

    def __init__(self) -> None:
        self._count = 0
        self._revision = ""
        self._earlier_rounds: frozenset[str] = frozenset()
        self._ready_since: dict[str, datetime] = {}  # of later members, at the last reconcile

    @property
    def extra_grace(self) -> timedelta:
        return timedelta(seconds=_REPLACEMENT_BACKOFF.delay(self._count - 1) if self._count else 0)

    def observe(self, revision: str, members: Sequence[Member], now: datetime) -> None:
        """Being Ready for a moment proves nothing. Staying so, or being claimed, does."""
        present = {member.sandbox.uid for member in members}
        recovered = any(
            uid not in present or now - since > _PROVEN_AFTER
            for uid, since in self._ready_since.items()
        )
        if recovered or revision != self._revision:
            self._count, self._revision = 0, revision
        self._ready_since = {
            member.sandbox.uid: member.sandbox.status.since("Ready") or now
            for member in members
            if member.ready and member.sandbox.uid not in self._earlier_rounds
        }

    def replaced(self, member: Member, members: Sequence[Member]) -> None:
        if member.sandbox.uid not in self._earlier_rounds:
            self._count += 1
            self._ready_since.clear()
            self._earlier_rounds = frozenset(m.sandbox.uid for m in members)


class PoolState:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.refill_limit = RefillLimit(settings, clock)
        self.backoff = ReplacementBackoff()
        self.counted_live = False
        self.warnings: set[str] = set()
        self.unconfirmed_names: set[str] = set()

    def next_name(self, pool: SandboxWarmPool) -> str:
        """A create with no response may still land. Under the same name it cannot land twice."""
        if self.unconfirmed_names:
            return self.unconfirmed_names.pop()
        suffix = "".join(secrets.choice(_NAME_ALPHABET) for _ in range(5))
        return service_name(pool.name, suffix)
