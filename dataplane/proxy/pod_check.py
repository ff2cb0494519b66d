"""The live pod check.

A dead pod's address soon goes to another tenant's pod, and a cache may not show that yet. So a
proxy reads the pod from the API server before it trusts the address: the router before it connects
to a pod, and the gateway before it believes that a connection comes from one.
"""

import asyncio
import contextlib
import math
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TTLCache

from api import ApiError, MalformedObject
from dataplane.proxy.http import unverified

K = TypeVar("K", bound=Hashable)

# No address passes from one running pod to another this fast.
NEW_CONNECTION_SECONDS = 1
# For a further request on a connection that is already known to be the pod's.
NEXT_REQUEST_SECONDS = 10

_READ_TIMEOUT_SECONDS = 5


class LivePodCheck(Generic[K]):
    """Remembers when the API server last confirmed each pod. Concurrent callers share one read."""

    def __init__(self) -> None:
        self._confirmed_at: TTLCache[K, float] = TTLCache(100_000, NEXT_REQUEST_SECONDS)
        self._locks = weakref.WeakValueDictionary[K, asyncio.Lock]()

    async def ensure(self, pod: K, max_age: float, read: Callable[[K], Awaitable[None]]) -> None:
        """Call `read`, unless the pod was confirmed in the last `max_age` seconds.

        `read` refreshes the cache, and calls `confirm` if it finds the pod. With a `max_age` of 0,
        only a confirmation that comes after this call will do.
        """
        called_at = time.monotonic()
        if self._confirmed_since(pod, called_at - max_age):
            return
        async with self._locks.setdefault(pod, asyncio.Lock()):
            if not self._confirmed_since(pod, time.monotonic() - max_age if max_age else called_at):
                await read(pod)

    def confirm(self, pod: K) -> None:
        self._confirmed_at[pod] = time.monotonic()

    def forget(self, pod: K) -> None:
        self._confirmed_at.pop(pod, None)

    def _confirmed_since(self, pod: K, moment: float) -> bool:
        return self._confirmed_at.get(pod, -math.inf) > moment


@contextlib.asynccontextmanager
async def live_read(failure: str) -> AsyncIterator[None]:
    """If the reads in the block fail or time out, fail the request with this message."""
    try:
        async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
            yield
    except (ApiError, MalformedObject, TimeoutError):
        raise unverified(failure) from None
