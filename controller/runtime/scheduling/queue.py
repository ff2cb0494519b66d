"""A controller's workqueue, under the manager's scheduler."""

import asyncio
import math
from collections import Counter
from contextlib import nullcontext
from typing import Any

from api.resource import Key
from controller.runtime.scheduling.scheduler import IDLE_WAIT_SECONDS, Permit, Scheduler
from controller.runtime.scheduling.writes import Pace, WriteQueue
from workqueue import Priority, WorkQueue

# While several priorities wait, a lower one gets a worker after this many keys of higher ones.
_MOST_PASSED_OVER = 3


class ScheduledQueue(WorkQueue[Key]):
    """A WorkQueue whose `get` also waits for the scheduler's permit, which `done` returns.

    A key waits in the queue and not in a worker, so a change can still raise its priority.
    A controller that is not `prioritized` did not ask to be held back, and its reconciles may wait
    for other things than the API server. So it returns each permit at once, and is never paced.
    """

    def __init__(
        self, scheduler: Scheduler, workers: int, *, prioritized: bool, **options: Any
    ) -> None:
        super().__init__(clock=scheduler.clock, **options)
        self._scheduler = scheduler
        self._prioritized = prioritized
        self._writes = WriteQueue(scheduler, Priority.LOW)
        self.event_pace = WriteQueue(scheduler, Priority.IDLE).pace()
        self._free_workers: list[asyncio.Future[Key | None]] = []
        # However slow background reconciles are, some workers stay free for urgent ones.
        self._free_for_background = workers - (workers // 8 if prioritized else 0)
        self._permits: dict[Key, Permit] = {}
        self._passed_over = Counter[Priority]()
        self._deferred_since: dict[Key, float] = {}
        self._deferred_now: set[Key] = set()

    @property
    def idle(self) -> bool:
        return super().idle and not self._deferred_since

    async def get(self) -> Key:
        if not self._closed:
            granted: asyncio.Future[Key | None] = asyncio.get_running_loop().create_future()
            self._free_workers.append(granted)
            for priority in self._waiting_priorities():
                self._scheduler.request(self, priority)
            if (key := await granted) is not None:
                return key
        return await super().get()

    def done(self, key: Key, rest_seconds: float = 0.0) -> None:
        if key not in self._deferred_now:
            self._deferred_since.pop(key, None)
        self._deferred_now.discard(key)
        if permit := self._permits.pop(key, None):
            self._free_for_background += permit.priority <= Priority.LOW
            self._scheduler.release(permit)
        super().done(key, rest_seconds)

    def drop(self, key: Key) -> None:
        super().drop(key)
        self._deferred_since.pop(key, None)

    def shut_down(self, *, drain: bool = True) -> None:
        super().shut_down(drain=drain)
        while self._has_free_worker():
            self._free_workers.pop().set_result(None)

    # For a key that is running.

    def pace(self, key: Key) -> Pace:
        """Each write of a background reconcile waits for a permit, but for the first."""
        permit = self._permits[key]
        in_background = self._prioritized and permit.priority <= Priority.LOW
        return self._writes.pace(permit) if in_background else nullcontext

    def stop_waiting_for(self, key: Key) -> None:
        """However urgent it was, other work gives way to it no longer."""
        self._scheduler.release(self._permits[key])

    def defer(self, key: Key, seconds: float) -> bool:
        """Queue a background reconcile, `seconds` after the first call. False if that is due."""
        now, priority = self._clock.monotonic(), self._permits[key].priority
        waited = now - self._deferred_since.get(key, now)
        # A key that keeps changing may never get a background reconcile.
        due = waited >= seconds + (0 if priority <= Priority.LOW else IDLE_WAIT_SECONDS)
        # A retry that put off what had failed would succeed, and so reset the backoff.
        if due or self.failures(key):
            return False
        self._deferred_since.setdefault(key, now)
        self._deferred_now.add(key)
        later = Priority.LOW if priority is Priority.LOW else Priority.IDLE
        if waited < seconds:
            self.add_after(key, seconds - waited, later)
        else:
            self.add(key, later)
        return True

    def has_deferred(self, key: Key) -> bool:
        return key in self._deferred_now

    # What the scheduler calls.

    def waiting_since(self, priority: Priority) -> float | None:
        blocked = priority <= Priority.LOW and not self._free_for_background
        if blocked or not self._lanes[priority] or not self._has_free_worker():
            return None
        owed_a_turn = self._passed_over[priority] >= _MOST_PASSED_OVER
        if not owed_a_turn and max(self._waiting_priorities()) > priority:
            return math.inf
        return next(iter(self._lanes[priority].values()))

    def grant(self, permit: Permit) -> None:
        for priority, lane in self._lanes.items():
            if priority == permit.priority or not lane:
                self._passed_over[priority] = 0
            elif priority < permit.priority:
                self._passed_over[priority] += 1
        self._free_for_background -= permit.priority <= Priority.LOW
        self._permits[key := self._take(permit.priority)] = permit
        self._free_workers.pop().set_result(key)
        if not self._prioritized:
            self._scheduler.release(permit)

    def _on_waiting(self, priority: Priority) -> None:
        self._scheduler.request(self, priority)

    def _waiting_priorities(self) -> list[Priority]:
        return [priority for priority, lane in self._lanes.items() if lane]

    def _has_free_worker(self) -> bool:
        while self._free_workers and self._free_workers[-1].cancelled():
            self._free_workers.pop()
        return bool(self._free_workers)
