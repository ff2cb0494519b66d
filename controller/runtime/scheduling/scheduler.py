"""Decides whose work starts next, across all of a manager's controllers.

The API server is the bottleneck, so every other write delays an urgent one. While HIGH passes run,
NORMAL ones wait a moment, and background work (LOW, then IDLE) gets a share that grows for as long
as it is held back.
"""

import asyncio
import math
import time
from typing import Protocol

from controller.runtime.scheduling.concurrency_limit import WIDEST, Window
from workqueue import Priority

# After an urgent pass, its last write still has to reach whoever watches for it.
_LINGER_SECONDS = 0.002
# For how long NORMAL work gives way to HIGH, and IDLE work to LOW.
NORMAL_PATIENCE_SECONDS = 0.25
IDLE_PATIENCE_SECONDS = 5.0
_SHARE_DOUBLES_SECONDS = 2.0
_MOST_HELD_BACK_SECONDS = _SHARE_DOUBLES_SECONDS * math.log2(WIDEST)
# A slow write, such as one behind a tenant's webhook, must not hold up everyone's.
_TURN_SECONDS = 0.25
_RECHECK_SECONDS = 0.02


class Turn:
    """Leave to run a pass, or to make a background write. Hand it back with `Scheduler.end`."""

    __slots__ = ("priority", "started")

    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        self.started = time.monotonic()


class Contender(Protocol):
    def waiting_since(self, priority: Priority) -> float | None:
        """When its oldest work of this priority came, or None if it could start none.

        Infinity means that it must start more urgent work first.
        """

    def start(self, turn: Turn) -> None: ...


class Scheduler:
    def __init__(self) -> None:
        self.window = Window()
        # Those that may have work, in the order that they take turns.
        self._offers: dict[Priority, dict[Contender, None]] = {each: {} for each in Priority}
        self._urgent: set[Turn] = set()
        self._background: dict[Turn, None] = {}  # oldest first
        self._overdue_idle_next = False
        self._lingers_until = 0.0
        self._held_back_seconds = 0.0
        self._holding_back = False
        self._looked_at = time.monotonic()
        self._poked = False
        self._recheck: asyncio.TimerHandle | None = None

    def offer(self, contender: Contender, priority: Priority) -> None:
        """Call whenever a contender may have become able to start something."""
        self._offers[priority][contender] = None
        self._poke()

    def end(self, turn: Turn, write_seconds: float | None = None) -> None:
        """Ending a turn twice is harmless."""
        if turn in self._urgent:
            self._urgent.remove(turn)
            self._lingers_until = time.monotonic() + _LINGER_SECONDS
        elif write_seconds is not None and not self._holding_back:
            self.window.observe(write_seconds, len(self._background))
        self._background.pop(turn, None)
        self._poke()

    def _poke(self) -> None:
        if not self._poked:
            self._poked = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._poked, now = False, time.monotonic()
        self._keep_time(now)
        # What is overdue gets the first chance, or under a flood it would never find a worker.
        if self._is_urgent(now):
            self._start_background(self._share(), now)
            self._start_all(Priority.NORMAL, now - NORMAL_PATIENCE_SECONDS)
        elif self._offers[Priority.NORMAL]:
            self._start_background(self.window.width, now, now - IDLE_PATIENCE_SECONDS)
        self._start_all(Priority.HIGH)
        self._holding_back = self._is_urgent(now)
        if not self._holding_back:
            self._start_all(Priority.NORMAL)
            self._start_background(self.window.width, now)
        self._look_again_if_needed(now)

    def _keep_time(self, now: float) -> None:
        elapsed, self._looked_at = now - self._looked_at, now
        if self._background or self._offers[Priority.LOW] or self._offers[Priority.IDLE]:
            held_back = self._held_back_seconds + (elapsed if self._holding_back else -elapsed)
            self._held_back_seconds = min(max(0.0, held_back), _MOST_HELD_BACK_SECONDS)
        else:
            self._held_back_seconds = 0.0
        for turn in [turn for turn in self._background if now > turn.started + _TURN_SECONDS]:
            del self._background[turn]

    def _look_again_if_needed(self, now: float) -> None:
        lingering = not self._urgent and now < self._lingers_until
        if any(self._offers.values()) and (lingering or self._recheck is None):
            if self._recheck:
                self._recheck.cancel()
            delay = _LINGER_SECONDS if lingering else _RECHECK_SECONDS
            self._recheck = asyncio.get_running_loop().call_later(delay, self._look_again)

    def _look_again(self) -> None:
        self._recheck = None
        self._poke()

    def _is_urgent(self, now: float) -> bool:
        return bool(self._urgent) or now < self._lingers_until

    def _share(self) -> int:
        """How many background turns may run beside urgent work."""
        if self._held_back_seconds < NORMAL_PATIENCE_SECONDS:
            return 0
        return 1 << int(self._held_back_seconds / _SHARE_DOUBLES_SECONDS)

    def _start_background(self, most: int, now: float, added_by: float = math.inf) -> None:
        while len(self._background) < most:
            self._overdue_idle_next = not self._overdue_idle_next
            overdue = now - IDLE_PATIENCE_SECONDS
            if not (
                (self._overdue_idle_next and self._start_one(Priority.IDLE, overdue))
                or self._start_one(Priority.LOW, added_by)
                or self._start_one(Priority.IDLE, added_by)
            ):
                return

    def _start_all(self, priority: Priority, added_by: float = math.inf) -> None:
        while self._start_one(priority, added_by):
            pass

    def _start_one(self, priority: Priority, added_by: float = math.inf) -> bool:
        offers = self._offers[priority]
        for contender in [*offers]:
            if (since := contender.waiting_since(priority)) is None:
                del offers[contender]
            elif since < added_by:
                offers[contender] = offers.pop(contender)  # to the back
                contender.start(self._new_turn(priority))
                return True
        return False

    def _new_turn(self, priority: Priority) -> Turn:
        turn = Turn(priority)
        if priority is Priority.HIGH:
            self._urgent.add(turn)
        elif priority <= Priority.LOW:
            self._background[turn] = None
        return turn
