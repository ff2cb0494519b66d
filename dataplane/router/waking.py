"""Holds a request while its idle sandbox wakes."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from api import Key, Pod, Sandbox, SandboxActivity
from api.sandboxes.hibernation import LASTING_FAILURES, readable_record_of
from dataplane.activity import ActivityReporter, count_down
from dataplane.router.directory import Directory
from dataplane.router.metrics import RouterMetrics
from dataplane.router.refusal import Refusal, missing
from dataplane.router.routes import RoutedSandbox, stays_down
from informers import Change


class Waker:
    def __init__(
        self, directory: Directory, activities: ActivityReporter, metrics: RouterMetrics, most: int
    ) -> None:
        self._directory, self._activities, self._metrics = directory, activities, metrics
        self._most_waiting, self._waiting = most, collections.Counter[str]()
        self._changes: dict[Key, set[asyncio.Event]] = {}
        directory.subscribe(self._note_change)
        activities.informer.subscribe(self._note_change)
        metrics.waiting.set_function(self._waiting.total)

    async def awaken(self, key: Key, may_call: Callable[[str], bool], deadline: float) -> None:
        """Returns when routing will give a pod that stays, or a refusal that is final."""
        sandbox = self._directory.sandbox(key)
        if sandbox is None or not may_call(sandbox.uid) or stays_down(sandbox):
            return
        activity = self._activities.of(sandbox)
        if not (activity or readable_record_of(sandbox).hibernating):
            return
        with self._activities.waking(sandbox.key):
            if activity and activity.awake:
                await self._activities.confirm(activity)
            if self._is_on_its_way(key, sandbox.uid, woken=False):
                await self._wait(key, sandbox, deadline)

    async def _wait(self, key: Key, sandbox: RoutedSandbox, deadline: float) -> None:
        began = time.monotonic()
        with self._place_in_queue(sandbox.key) as changed:
            try:
                async with asyncio.timeout(deadline - began):
                    while self._is_on_its_way(key, sandbox.uid, woken=True):
                        self._activities.note(sandbox.key)
                        await changed.wait()
                        changed.clear()
            except TimeoutError:
                activity = self._activities.of(sandbox)
                trouble = activity and activity.status.message and ", and its status says why"
                detail = f"The sandbox is still waking{trouble or ''}: {key.name}"
                raise Refusal(503, "Waking", detail) from None
        self._metrics.wake_wait.observe(time.monotonic() - began)

    def _is_on_its_way(self, key: Key, uid: str, *, woken: bool) -> bool:
        sandbox = self._directory.sandbox(key)
        if sandbox is None or sandbox.uid != uid or stays_down(sandbox):
            return False
        activity, record = self._activities.of(sandbox), readable_record_of(sandbox)
        _require_wakeable(key.name, activity)
        if record.hibernating and not self._activities.informer.synced.is_set():
            raise Refusal(503, "CannotWake", f"This router may not wake sandboxes: {key.name}")
        if record.phase == "Restoring" and record.failure and not record.job:
            _require_restorable(key.name, record.failure.reason)
        if record.hibernating or (activity and not activity.awake):
            return True
        woken = woken or bool(activity and activity.status.state == "Waking")
        return woken and self._directory.is_starting(key)

    @contextlib.contextmanager
    def _place_in_queue(self, key: Key) -> Iterator[asyncio.Event]:
        """A namespace may hold only as many places as are still free, so others find some."""
        if self._waiting[key.namespace] >= self._most_waiting - self._waiting.total():
            raise Refusal(503, "TooManyWaiting", "Too many requests are waiting for sandboxes.")
        self._waiting[key.namespace] += 1
        self._changes.setdefault(key, set()).add(changed := asyncio.Event())
        try:
            yield changed
        finally:
            count_down(self._waiting, key.namespace)
            self._changes[key].remove(changed)
            if not self._changes[key]:
                del self._changes[key]

    def _note_change(self, change: Change[Any]) -> None:
        if self._changes:
            obj = change.versions[-1]
            key = obj.controller_key(Sandbox) if isinstance(obj, Pod) else obj.key
            for changed in self._changes.get(key, ()) if key else ():
                changed.set()


def _require_wakeable(name: str, activity: SandboxActivity | None) -> None:
    if activity and activity.status.state == "Deleting":
        raise missing(name)


def _require_restorable(name: str, failure: str) -> None:
    if failure in LASTING_FAILURES:
        raise Refusal(502, "Broken", f"The sandbox cannot be restored ({failure}): {name}")
