"""Tells the controller which sandboxes are in use. The router and the gateway both do.

A report covers a span of time, and is conditional. So a sandbox costs one stored write in each
span, however many requests and replicas there are.
"""

import asyncio
import collections
import contextlib
from collections.abc import Iterator
from datetime import timedelta

import structlog

from api import (
    ApiError,
    Client,
    Conflict,
    Key,
    MalformedObject,
    NotFound,
    Resource,
    SandboxActivity,
)
from api.clock import later
from api.model import Json
from controller import Permission
from dataplane.proxy.availability import until_available
from dataplane.proxy.connections import count_down
from informers import Informer, Scope
from workqueue import Clock

ACTIVITY_PERMISSIONS = [Permission(SandboxActivity, "get", "list", "watch", "patch")]

_SWEEP_SECONDS = 0.25
_RETRY_SECONDS = 0.5
_REPORT_TIMEOUT_SECONDS = 2
_WRITES_AT_ONCE = 32


class ActivityReporter:
    """Keeps `activeUntil` ahead of the clock for each sandbox in use, and asks for wakes.

    Reports are sent in the background. Only `confirm` waits for one, and only for a bounded time.
    """

    def __init__(self, client: Client, namespace: str | None, clock: Clock | None = None) -> None:
        self._client, self._namespace, self._clock = client, namespace, clock or Clock()
        self.informer = Informer(client, SandboxActivity, Scope(namespace))
        self.settled = asyncio.Event()
        """It has listed them, or found that this cluster does not let it."""
        self._in_use = collections.Counter[Key]()
        self._wake_requests = collections.Counter[Key]()
        self._reports: dict[Key, asyncio.Task[None]] = {}
        self._first_tries: dict[Key, asyncio.Event] = {}
        self._slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._log = structlog.get_logger()

    async def run(self) -> None:
        warning = "not reporting activity, nor waking sandboxes"
        await until_available(
            self._client,
            SandboxActivity,
            ACTIVITY_PERMISSIONS,
            self._namespace,
            warning,
            self.settled.set,
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.informer.run())
                await self.informer.synced.wait()
                self.settled.set()
                while True:
                    await asyncio.sleep(_SWEEP_SECONDS)
                    for key in self._in_use:
                        self.note(key)
        finally:
            for report in self._reports.values():
                report.cancel()

    def of(self, sandbox: Resource) -> SandboxActivity | None:
        activity = self.informer.store.get(sandbox.key)
        return activity if activity and activity.controlled_by(sandbox) else None

    def begin(self, key: Key) -> None:
        self._in_use[key] += 1
        self.note(key)

    def end(self, key: Key) -> None:
        self.note(key)
        count_down(self._in_use, key)

    @contextlib.contextmanager
    def using(self, key: Key) -> Iterator[None]:
        self.begin(key)
        try:
            yield
        finally:
            self.end(key)

    @contextlib.contextmanager
    def waking(self, key: Key) -> Iterator[None]:
        """Only a request through the router wakes a sandbox. Other use only keeps it awake."""
        self._wake_requests[key] += 1
        try:
            with self.using(key):
                yield
        finally:
            count_down(self._wake_requests, key)

    def note(self, key: Key) -> None:
        """It is in use now."""
        if key not in self._reports and self._needing_report(key):
            self._first_tries[key] = asyncio.Event()
            self._reports[key] = asyncio.create_task(self._report(key))

    async def confirm(self, activity: SandboxActivity) -> None:
        """If its suspension may be near, wait to hear whether our report came first.

        With no response, go on: a controller cannot suspend it without the API server either.
        """
        margin = timedelta(seconds=activity.status.suspend_after_seconds / 2)
        first_try = self._first_tries.get(activity.key)
        if margin and first_try and self._clock.now() >= later(activity.spec.active_until, margin):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                    await first_try.wait()

    async def patch(self, activity: SandboxActivity, patch: Json) -> bool:
        """False if it has changed, as when another replica was first."""
        version = activity.metadata.resource_version
        try:
            self.informer.note_stored(
                await self._client.patch(SandboxActivity, activity.key, patch, if_version=version)
            )
        except (Conflict, NotFound):
            await self.informer.refresh(activity.key)
            return False
        return True

    def _needing_report(self, key: Key) -> SandboxActivity | None:
        if (activity := self.informer.store.get(key)) is None:
            return None
        status = activity.status
        if activity.awake:
            due = activity.first_step_seconds and activity.spec.active_until <= self._clock.now()
        else:
            due = key in self._wake_requests and not (activity.wake_requested or status.held)
        return activity if due else None

    async def _report(self, key: Key) -> None:
        try:
            while not await self._try_to_report(key):
                self._first_tries[key].set()
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._reports[key]
            self._first_tries.pop(key).set()

    async def _try_to_report(self, key: Key) -> bool:
        try:
            async with self._slots, asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                while activity := self._needing_report(key):
                    if await self.patch(activity, activity.report(self._clock.now())):
                        break
        except (ApiError, MalformedObject, TimeoutError) as error:
            if not self._first_tries[key].is_set():
                self._log.warning("cannot report activity", sandbox=str(key), error=repr(error))
            return False
        return True
