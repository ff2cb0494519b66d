"""Shares one controller's workers among the lanes of its queue."""

import math
from collections import Counter

from api.resource import Key
from workqueue import Priority, WorkQueue

# While several lanes wait, a lower one gets a worker after this many passes of higher ones.
_MOST_PASSED_OVER = 3


class Workers:
    def __init__(self, queue: WorkQueue[Key], count: int, reserved: int) -> None:
        """Background passes never take the `reserved` ones, however slow they are."""
        self._queue = queue
        self._free = count
        self._free_for_background = count - reserved
        self._passed_over = Counter[Priority]()

    def waiting_since(self, priority: Priority) -> float | None:
        """As a Contender answers it."""
        if not self._free or (priority <= Priority.LOW and not self._free_for_background):
            return None
        since = self._queue.waiting_since(priority)
        if since is None or self._passed_over[priority] >= _MOST_PASSED_OVER:
            return since
        return math.inf if max(self.waiting_lanes()) > priority else since

    def waiting_lanes(self) -> list[Priority]:
        return [lane for lane in Priority if self._queue.waiting_since(lane) is not None]

    def take(self, priority: Priority) -> Key:
        lanes = self.waiting_lanes()
        for lane in Priority:
            if lane == priority or lane not in lanes:
                self._passed_over[lane] = 0
            elif lane < priority:
                self._passed_over[lane] += 1
        self._free -= 1
        self._free_for_background -= priority <= Priority.LOW
        return self._queue.take(priority)

    def release(self, priority: Priority) -> None:
        self._free += 1
        self._free_for_background += priority <= Priority.LOW
