"""Runs blocking work on files off the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.002


class FileThreads(ThreadPoolExecutor):
    """The threads of `in_thread`, as the loop's default executor. A copy can pause them."""

    def __init__(self) -> None:
        super().__init__()
        self._turn = threading.Condition()
        self._pauses = self._working = 0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def in_turn() -> T:
            with self._turn:
                self._turn.wait_for(lambda: not self._pauses)
                self._working += 1
            try:
                return fn(*args, **kwargs)
            finally:
                with self._turn:
                    self._working -= 1

        return super().submit(in_turn)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Work that has begun ends first."""
        with self._turn:
            self._pauses += 1
        try:
            while self._working:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            yield
        finally:
            with self._turn:
                self._pauses -= 1
                self._turn.notify_all()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A cancellation waits for the thread, so that no file is closed while it is in use."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()  # or it would be logged as never retrieved
        raise


@contextlib.asynccontextmanager
async def entered_in_thread(manager: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    stack = contextlib.ExitStack()
    try:
        yield await in_thread(stack.enter_context, manager)
    except BaseException as error:
        await in_thread(stack.__exit__, type(error), error, error.__traceback__)
        raise
    await in_thread(stack.close)
