"""Work that passes have put off, for `Context.defer`."""

import time

from api.resource import Key
from controller.runtime.scheduling.scheduler import IDLE_PATIENCE_SECONDS
from workqueue import Priority, WorkQueue


class Deferrals:
    def __init__(self, queue: WorkQueue[Key]) -> None:
        self._queue = queue
        self._since: dict[Key, float] = {}
        self._renewed: set[Key] = set()

    def __bool__(self) -> bool:
        return bool(self._since)

    def defer(self, key: Key, priority: Priority, seconds: float) -> bool:
        now = time.monotonic()
        waited = now - self._since.get(key, now)
        # A key that keeps changing may never get a background pass.
        due = waited >= seconds + (0 if priority <= Priority.LOW else IDLE_PATIENCE_SECONDS)
        # A retry that put off what had failed would succeed, and so reset the backoff.
        if due or self._queue.failures(key):
            return False
        self._since.setdefault(key, now)
        self._renewed.add(key)
        later = Priority.LOW if priority is Priority.LOW else Priority.IDLE
        if waited < seconds:
            self._queue.add_after(key, seconds - waited, later)
        else:
            self._queue.add(key, later)
        return True

    def is_renewed(self, key: Key) -> bool:
        """Whether the pass that is running has put something off."""
        return key in self._renewed

    def pass_ended(self, key: Key) -> None:
        if key not in self._renewed:
            self.forget(key)
        self._renewed.discard(key)

    def forget(self, key: Key) -> None:
        self._since.pop(key, None)
