"""The claims that wait for a pool's next members, which go to them in the order that they came."""

from datetime import datetime
from typing import NamedTuple

from api import Key, SandboxClaim
from controller import Cache


class Wait(NamedTuple):
    since: datetime
    until: datetime
    """Then the claim takes any member that there is, or starts cold."""


class WaitQueue:
    """A pool's state. Without it a new claim wins each member, since it needs no waking."""

    def __init__(self) -> None:
        self._waits: dict[Key, Wait] = {}

    def add(self, claim: SandboxClaim, wait: Wait) -> None:
        self._waits[claim.key] = wait

    def remove(self, claim: SandboxClaim) -> None:
        self._waits.pop(claim.key, None)

    def ahead_of(self, wait: Wait, cache: Cache, now: datetime) -> int:
        """How many claims came earlier, and still wait."""
        claims = cache.track(SandboxClaim).store
        self._waits = {
            key: other
            for key, other in self._waits.items()
            if now < other.until and (claim := claims.get(key)) and not claim.sandbox_key
        }
        return sum(other.since < wait.since for other in self._waits.values())
