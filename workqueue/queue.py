"""The queue. A key is waiting, running, or running and due once more; it is never there twice."""

import asyncio
import enum
import functools
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import structlog

from workqueue.clock import Clock, Timer
from workqueue.limiters import Backoff, TokenBucket

K = TypeVar("K", bound=Hashable)

_DEFAULT_BACKOFF = Backoff()
_REAL_CLOCK = Clock()


class Priority(enum.IntEnum):
    """HIGH is for work that someone waits for. LOW and IDLE are background work."""

    IDLE = -1
    LOW = 0
    NORMAL = 1
    HIGH = 2


class ShutDown(Exception):
    """The queue is shut down and has nothing more to hand out."""


class QueueObserver:
    """Override these to export metrics."""

    def added(self) -> None: ...
    def retried(self) -> None: ...
    def started(self, waited_seconds: float) -> None: ...
    def finished(self, ran_seconds: float) -> None: ...


def _report(observe: Callable[..., None], *seconds: float) -> None:
    """An observer that fails must not leave a key half taken, or half added."""
    try:
        observe(*seconds)
    except Exception:
        structlog.get_logger().error("a queue's observer failed", exception=traceback.format_exc())


class _Delay(NamedTuple):
    due: float
    timer: Timer
    priority: Priority


class WorkQueue(Generic[K]):
    """Hands each key to one worker at a time: `key = await get()`, work, then `done(key)`.

    Adds of a waiting key merge. A key that is added while it runs is handed out again after `done`,
    so no change is missed. Each priority has a lane, and the most urgent lane goes first.
    """

    def __init__(
        self,
        *,
        backoff: Backoff = _DEFAULT_BACKOFF,
        retry_limit: TokenBucket | None = None,
        observer: QueueObserver | None = None,
        clock: Clock = _REAL_CLOCK,
    ) -> None:
        self._clock = clock
        self._backoff = backoff
        self._retry_limit = retry_limit
        self._observer = observer or QueueObserver()
        # Most urgent lane first; each maps a key to the time it was added.
        self._lanes: dict[Priority, OrderedDict[K, float]] = {
            priority: OrderedDict() for priority in sorted(Priority, reverse=True)
        }
        self._running: dict[K, float] = {}
        self._resting: dict[K, Timer] = {}
        self._due_again: dict[K, Priority] = {}
        self._delays: dict[K, _Delay] = {}
        self._failures: dict[K, int] = {}
        self._available = asyncio.Semaphore(0)
        self._idle = asyncio.Event()
        self._idle.set()
        self._closed = False

    def __len__(self) -> int:
        """How many keys wait for a worker. Delayed keys do not count."""
        return sum(map(len, self._lanes.values()))

    @property
    def idle(self) -> bool:
        """Whether no key is waiting or running. Delayed keys do not count."""
        return self._idle.is_set()

    def running_keys(self) -> list[K]:
        return [*self._running]

    def running_seconds(self) -> list[float]:
        """How long each running key has been running."""
        now = self._clock.monotonic()
        return [now - started for started in self._running.values()]

    def add(self, key: K, priority: Priority = Priority.NORMAL) -> None:
        """Queue a key. One that is there already keeps its place, or moves up in priority."""
        if self._closed:
            return
        if key in self._running or key in self._resting:
            self._due_again[key] = max(priority, self._due_again.get(key, priority))
            return
        for current, lane in self._lanes.items():
            if key in lane:
                if priority > current:
                    self._lanes[priority][key] = lane.pop(key)
                    self._on_waiting(priority)
                return
        self._enqueue(key, priority)

    def add_after(self, key: K, seconds: float, priority: Priority = Priority.NORMAL) -> None:
        """Queue a key later. Of two delays for one key, the earlier wins."""
        if self._closed:
            return
        due = self._clock.monotonic() + seconds
        if (pending := self._delays.get(key)) is not None:
            pending.timer.cancel()
            due, priority = min(due, pending.due), max(priority, pending.priority)
        delay = max(0.0, due - self._clock.monotonic())
        timer = self._clock.call_later(delay, functools.partial(self._end_delay, key))
        self._delays[key] = _Delay(due, timer, priority)

    def retry(self, key: K, priority: Priority = Priority.NORMAL, *, limited: bool = True) -> None:
        """Queue a key that failed, after its backoff and, if `limited`, the shared retry limit."""
        failures = self.failures(key)
        self._failures[key] = failures + 1
        shared_wait = self._shared_wait() if limited else 0.0
        _report(self._observer.retried)
        self.add_after(key, max(self._backoff.delay(failures), shared_wait), priority)

    def failures(self, key: K) -> int:
        return self._failures.get(key, 0)

    def forget(self, key: K) -> None:
        """Reset a key's backoff, after a success."""
        self._failures.pop(key, None)

    def cancel_delay(self, key: K) -> None:
        if (pending := self._delays.pop(key, None)) is not None:
            pending.timer.cancel()

    def drop(self, key: K) -> None:
        """Forget the backoff and the delay of a key whose object is gone."""
        self.forget(key)
        self.cancel_delay(key)

    async def get(self) -> K:
        """Wait for the most urgent key. Call `done` for it in a `finally`."""
        while True:
            await self._available.acquire()
            for priority, lane in self._lanes.items():
                if lane:
                    return self._take(priority)
            if self._closed:
                self._available.release()  # wake the next worker
                raise ShutDown

    def _on_waiting(self, priority: Priority) -> None:
        """A key has joined this lane. For a subclass that decides when `get` returns."""

    def _take(self, priority: Priority) -> K:
        key, added = self._lanes[priority].popitem(last=False)
        self._running[key] = now = self._clock.monotonic()
        _report(self._observer.started, now - added)
        return key

    def done(self, key: K, rest_seconds: float = 0.0) -> None:
        """While it rests, adds of the key merge and wait, as if it were still running."""
        _report(self._observer.finished, self._clock.monotonic() - self._running.pop(key))
        if rest_seconds and not self._closed:
            release = functools.partial(self._release, key)
            self._resting[key] = self._clock.call_later(rest_seconds, release)
        else:
            self._release(key)

    def _release(self, key: K) -> None:
        if timer := self._resting.pop(key, None):
            timer.cancel()
        if key in self._due_again:
            self._enqueue(key, self._due_again.pop(key))
        self._note_if_idle()

    def shut_down(self, *, drain: bool = True) -> None:
        """Accept no more keys. With `drain`, workers still get those that are due already."""
        self._closed = True
        for key in list(self._delays):
            self.cancel_delay(key)
        for key in list(self._resting):
            self._release(key)
        if not drain:
            self._due_again.clear()
            for lane in self._lanes.values():
                lane.clear()
        self._available.release()
        self._note_if_idle()

    async def join(self) -> None:
        """Wait until no key is waiting or running."""
        await self._idle.wait()

    def _enqueue(self, key: K, priority: Priority) -> None:
        self._lanes[priority][key] = self._clock.monotonic()
        _report(self._observer.added)
        self._idle.clear()
        self._available.release()
        self._on_waiting(priority)

    def _shared_wait(self) -> float:
        """Never past the longest backoff, however many keys are failing."""
        if self._retry_limit is None:
            return 0.0
        if self._retry_limit.wait() >= self._backoff.longest:
            return self._backoff.longest
        return self._retry_limit.reserve()

    def _end_delay(self, key: K) -> None:
        self.add(key, self._delays.pop(key).priority)

    def _note_if_idle(self) -> None:
        if not (self._running or self._resting or len(self)):
            self._idle.set()
