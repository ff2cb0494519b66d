"""Runs an author's long-lived coroutine, and starts it again if it fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from controller.process.program import first_cause
from controller.runtime.leader_election import LeadershipLost
from informers.callbacks import FAILURES, log_failure
from workqueue import Backoff

_BACKOFF = Backoff(first=0.1, longest=60)


async def keep_running(name: str, run: Callable[[], Awaitable[object]]) -> None:
    """Until it returns, or this task is cancelled."""
    supervisor, failures = asyncio.current_task(), 0
    assert supervisor is not None

    async def attempt() -> bool:
        try:
            await run()
        except FAILURES as error:
            if isinstance(error, Exception) and isinstance(first_cause(error), LeadershipLost):
                raise
            if not supervisor.cancelling():
                log_failure("a background task failed; starting it again", task=name)
            return False
        return True

    while True:
        started = time.monotonic()
        # In a task of its own, it cannot cancel its supervisor.
        if await asyncio.create_task(attempt(), name=name) or supervisor.cancelling():
            return
        failures = failures + 1 if time.monotonic() - started < _BACKOFF.longest else 0
        await asyncio.sleep(_BACKOFF.delay(failures))


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
