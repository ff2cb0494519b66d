"""Decides whose work starts next, across all of a manager's controllers."""

import asyncio
import math
from dataclasses import dataclass
from typing import Protocol

from controller.runtime.scheduling.concurrency_limit import HIGHEST, ConcurrencyLimit
from workqueue import Clock, Priority

# For how long NORMAL work gives way to HIGH, and IDLE work to LOW.
NORMAL_WAIT_SECONDS = 0.25
IDLE_WAIT_SECONDS = 5.0
_SHARE_DOUBLES_SECONDS = 2.0
_MOST_HELD_BACK_SECONDS = _SHARE_DOUBLES_SECONDS * math.log2(HIGHEST)
# A slow write, such as one behind a tenant's webhook, must not hold up everyone's.
_BACKGROUND_PERMIT_SECONDS = 0.25
_RECHECK_SECONDS = 0.02


@dataclass(eq=False, slots=True)
class Permit:
    """Allows one reconcile, or one background write. Return it with `Scheduler.release`."""

    priority: Priority
    granted_at: float


class WaitQueue(Protocol):
    """Work that waits for permits: a controller's keys, or its background writes."""

    def waiting_since(self, priority: Priority) -> float | None:
        """When its oldest work of this priority came, or None if it could start none.

        Infinity means that it must start more urgent work first.
        """

    def grant(self, permit: Permit) -> None: ...


class Scheduler:
    """Grants permits so that urgent work has the API server to itself, and no work starves.

    The API server is the bottleneck, so every other write delays an urgent one. While HIGH
    reconciles run, NORMAL ones wait a moment. Background work (LOW, then IDLE) gets a share that
    grows for as long as it is held back. At other times `ConcurrencyLimit` bounds it.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._limit = ConcurrencyLimit(clock)
        # Those that may have work, in the order that they take turns.
        self._waiting: dict[Priority, dict[WaitQueue, None]] = {each: {} for each in Priority}
        self._urgent: set[Permit] = set()
        self._background: set[Permit] = set()
        self._overdue_idle_next = False
        self._held_back_seconds = 0.0
        self._holding_back = False
        self._dispatched_at = clock.monotonic()
        self._dispatch_due = False
        self._recheck_due = False

    def request(self, queue: WaitQueue, priority: Priority) -> None:
        """Call whenever a queue may have become able to start something."""
        self._waiting[priority][queue] = None
        self._dispatch_soon()

    def release(self, permit: Permit, write_seconds: float | None = None) -> None:
        """Releasing a permit twice is harmless."""
        if permit in self._urgent:
            self._urgent.remove(permit)
        elif write_seconds is not None and not self._holding_back:
            self._limit.observe(write_seconds, len(self._background))
        self._background.discard(permit)
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due, now = False, self.clock.monotonic()
        self._account_for_time(now)
        # What is overdue gets the first chance, or under a flood it would never find a worker.
        if self._urgent or self._waiting[Priority.HIGH]:
            self._grant_background(self._share(), now)
            self._grant_all(Priority.NORMAL, now - NORMAL_WAIT_SECONDS)
        elif self._waiting[Priority.NORMAL]:
            self._grant_background(self._limit.value, now, now - IDLE_WAIT_SECONDS)
        self._grant_all(Priority.HIGH)
        self._holding_back = bool(self._urgent)
        if not self._holding_back:
            self._grant_all(Priority.NORMAL)
            self._grant_background(self._limit.value, now)
        if any(self._waiting.values()) and not self._recheck_due:  # time alone makes work overdue
            self._recheck_due = True
            self.clock.call_later(_RECHECK_SECONDS, self._recheck)

    def _account_for_time(self, now: float) -> None:
        elapsed, self._dispatched_at = now - self._dispatched_at, now
        if self._background or self._waiting[Priority.LOW] or self._waiting[Priority.IDLE]:
            held_back = self._held_back_seconds + (elapsed if self._holding_back else -elapsed)
            self._held_back_seconds = min(max(0.0, held_back), _MOST_HELD_BACK_SECONDS)
        else:
            self._held_back_seconds = 0.0
        expired_before = now - _BACKGROUND_PERMIT_SECONDS
        self._background = {p for p in self._background if p.granted_at >= expired_before}

    def _recheck(self) -> None:
        self._recheck_due = False
        self._dispatch_soon()

    def _share(self) -> int:
        """How many background permits may be out beside urgent work.

        It grows, because one write at a time cannot refill a pool across a slow network.
        """
        if self._held_back_seconds < NORMAL_WAIT_SECONDS:
            return 0
        return 1 << int(self._held_back_seconds / _SHARE_DOUBLES_SECONDS)

    def _grant_background(self, most: int, now: float, added_before: float = math.inf) -> None:
        while len(self._background) < most:
            self._overdue_idle_next = not self._overdue_idle_next
            if not (
                (self._overdue_idle_next and self._grant(Priority.IDLE, now - IDLE_WAIT_SECONDS))
                or self._grant(Priority.LOW, added_before)
                or self._grant(Priority.IDLE, added_before)
            ):
                return

    def _grant_all(self, priority: Priority, added_before: float = math.inf) -> None:
        while self._grant(priority, added_before):
            pass

    def _grant(self, priority: Priority, added_before: float) -> bool:
        queues = self._waiting[priority]
        for queue in [*queues]:
            if (since := queue.waiting_since(priority)) is None:
                del queues[queue]
            elif since < added_before:
                queues[queue] = queues.pop(queue)  # to the back
                permit = Permit(priority, self.clock.monotonic())
                if priority is Priority.HIGH:
                    self._urgent.add(permit)
                elif priority <= Priority.LOW:
                    self._background.add(permit)
                queue.grant(permit)
                return True
        return False
