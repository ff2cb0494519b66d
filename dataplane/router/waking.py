"""Holds a request while its sandbox wakes, or is given files."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from api import Key, Pod, Sandbox
from api.sandboxes import names
from api.sandboxes.hibernation import LASTING_FAILURES, readable_record_of
from dataplane.activity import ActivityReporter
from dataplane.proxy.connections import count_down
from dataplane.proxy.http import ProxyError
from dataplane.router.errors import (
    missing,
)
from dataplane.router.metrics import RouterMetrics
from dataplane.router.resolver import BackendResolver, RoutedSandbox, stays_down
from informers import Change


class Waker:
    """Asks the controller to wake a sandbox, and holds a bounded number of requests until then."""

    def __init__(
        self,
        resolver: BackendResolver,
        activities: ActivityReporter,
        metrics: RouterMetrics,
        max_waiting: int,
    ) -> None:
        self._resolver, self._activities, self._metrics = resolver, activities, metrics
        self._max_waiting, self._waiting = max_waiting, collections.Counter[str]()
        self._changes: dict[Key, set[asyncio.Event]] = {}
        resolver.subscribe(self._note_change)
        activities.informer.subscribe(self._note_change)
        metrics.waiting.set_function(self._waiting.total)

    async def wake(self, key: Key, may_call: Callable[[str], bool], deadline: float) -> None:
        """Returns when routing will give a pod that stays, or an error that is final."""
        sandbox = self._resolver.sandbox(key)
        if sandbox is None or not may_call(sandbox.uid) or stays_down(sandbox):
            return
        activity = self._activities.of(sandbox)
        awaits_files = names.AWAITING_FILES in sandbox.annotations
        if not (activity or awaits_files or readable_record_of(sandbox).hibernating):
            return
        with self._activities.waking(sandbox.key):
            if activity and activity.awake:
                await self._activities.confirm(activity)
            if self._is_waking(key, sandbox.uid, woken=False):
                await self._wait(key, sandbox, deadline)

    async def _wait(self, key: Key, sandbox: RoutedSandbox, deadline: float) -> None:
        began = time.monotonic()
        with self._place_in_queue(sandbox.key) as changed:
            try:
                async with asyncio.timeout(deadline - began):
                    while self._is_waking(key, sandbox.uid, woken=True):
                        self._activities.note(sandbox.key)
                        await changed.wait()
                        changed.clear()
            except TimeoutError:
                activity = self._activities.of(sandbox)
                trouble = activity and activity.status.message and ", and its status says why"
                detail = f"The sandbox is still waking{trouble or ''}: {key.name}"
                raise ProxyError(503, "Waking", detail) from None
        self._metrics.wake_wait.observe(time.monotonic() - began)

    def _is_waking(self, key: Key, uid: str, *, woken: bool) -> bool:
        sandbox = self._resolver.sandbox(key)
        if sandbox is None or sandbox.uid != uid or stays_down(sandbox):
            return False
        activity, record = self._activities.of(sandbox), readable_record_of(sandbox)
        if activity and activity.status.state == "Deleting":
            raise missing(key.name)
        failure = record.failure if record.phase == "Restoring" and not record.job else None
        if failure and failure.reason in LASTING_FAILURES:
            detail = f"The sandbox cannot be restored ({failure.reason}): {key.name}"
            raise ProxyError(502, "Broken", detail)
        if record.hibernating or (activity and not activity.awake):
            return True
        if names.AWAITING_FILES in sandbox.annotations:
            return True
        woken = woken or bool(activity and activity.status.state == "Waking")
        return woken and self._resolver.is_starting(key)

    @contextlib.contextmanager
    def _place_in_queue(self, key: Key) -> Iterator[asyncio.Event]:
        """A namespace may hold only as many places as are still free, so others find some."""
        if self._waiting[key.namespace] >= self._max_waiting - self._waiting.total():
            raise ProxyError(503, "TooManyWaiting", "Too many requests are waiting for sandboxes.")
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
