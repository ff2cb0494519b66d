"""Call blocking code in a thread, so that it holds up no other reconcile."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from api.resource import Key

T = TypeVar("T")


class BlockingCalls:
    """One controller's threads. A thread cannot be cancelled, so it may outlast its reconcile."""

    def __init__(self) -> None:
        self._running: dict[Key, set[Future[Any]]] = {}

    @property
    def idle(self) -> bool:
        return not self._running

    @property
    def keys(self) -> list[Key]:
        return [*self._running]

    async def run(self, key: Key, call: Callable[[], T]) -> T:
        loop, outcome = asyncio.get_running_loop(), Future[T]()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(call())
            except StopIteration as error:  # which a future cannot carry
                outcome.set_exception(RuntimeError(f"a blocking call raised {error!r}"))
            except BaseException as error:
                outcome.set_exception(error)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._ended, key, outcome)

        # Not from a pool: hung calls would use it up, and its threads would hold up the exit.
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        self._running.setdefault(key, set()).add(outcome)
        return await asyncio.wrap_future(outcome)

    async def wait_for_earlier(self, key: Key) -> None:
        """Or two calls for one object could run at once."""
        for outcome in [*self._running.get(key, ())]:
            await asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)

    async def wait_for_all(self) -> None:
        for key in [*self._running]:
            await self.wait_for_earlier(key)

    def _ended(self, key: Key, outcome: Future[Any]) -> None:
        self._running[key].discard(outcome)
        if not self._running[key]:
            del self._running[key]
