"""Clients' connections: where they come from, their limits, and how they are drained."""

import asyncio
import collections
import ipaddress
import time
from collections.abc import Collection, Hashable
from typing import Generic, Protocol, TypeVar

import structlog
from cachetools import LRUCache

from workqueue import TokenBucket

K = TypeVar("K", bound=Hashable)

BACKLOG = 1024
# One timer that sweeps all connections costs less than a timer for each request.
SWEEP_SECONDS = 0.2


class ConnectionLimit(Generic[K]):
    """Counts open connections or requests by key, so that one client cannot take every place."""

    def __init__(self, per_key: float, total: float = float("inf")) -> None:
        self._per_key, self._total = per_key, total
        self._by_key = collections.Counter[K]()
        self.open = 0

    @property
    def is_full(self) -> bool:
        return self.open >= self._total

    def is_full_for(self, key: K) -> bool:
        return self._by_key[key] >= self._per_key

    def add(self, key: K) -> None:
        self._by_key[key] += 1
        self.open += 1

    def remove(self, key: K) -> None:
        count_down(self._by_key, key)
        self.open -= 1


class RateLimit:
    """A token bucket for each client, which holds `burst_seconds` of that client's rate."""

    def __init__(self, burst_seconds: int) -> None:
        self._burst_seconds = burst_seconds
        self._buckets: LRUCache[tuple[str, int], TokenBucket] = LRUCache(100_000)

    def allows(self, client: str, rate: int) -> bool:
        if (bucket := self._buckets.get((client, rate))) is None:
            bucket = self._buckets[client, rate] = TokenBucket(rate, self._burst_seconds * rate)
        return bool(bucket.take(1))


class Drainable(Protocol):
    def wind_down(self) -> None:
        """Close once no request is in flight. It is called at every sweep of a drain."""


async def drain(connections: Collection[Drainable], timeout: float) -> None:
    """Wait until the last of `connections` has closed and removed itself, or for `timeout`."""
    deadline = time.monotonic() + timeout
    while connections and time.monotonic() < deadline:
        for connection in list(connections):
            connection.wind_down()
        await asyncio.sleep(SWEEP_SECONDS)
    structlog.get_logger().info("stopped", connections_cut=len(connections))


def parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A dual-stack socket shows 10.0.0.1 as ::ffff:10.0.0.1, which this undoes."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def count_down(counter: collections.Counter[K], key: K) -> None:
    """A key that reaches zero is dropped, or keys that come and go would add up."""
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
