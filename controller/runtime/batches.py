"""Many writes of one sort."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def slow_start(action: Callable[[T], Awaitable[object]], items: Sequence[T]) -> None:
    """Act in parallel waves of 1, 2, 4 and so on, and stop after a wave with a failure.

    A quota that refuses the first create then costs one request, not hundreds.
    """
    done, size = 0, 1
    while done < len(items):
        wave = map(action, items[done : done + size])
        # Let the whole wave finish: cancelling a write would leave its outcome unknown.
        for outcome in await asyncio.gather(*wave, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        done, size = done + size, size * 2
