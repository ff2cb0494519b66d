"""Decides which router replica carries out each SandboxCopy, and keeps its status.

A replica takes a copy by a conditional write, and then writes heartbeats. If those stop, another
takes over and starts again. Targets change only after one more conditional write, to Committing.
So a copy that was deleted, or taken over, changes nothing.
"""

import asyncio
import collections
import contextlib
from typing import Any

import structlog

from api import ApiError, Client, Conflict, Key, MalformedObject, NotFound
from api.sandboxes.copy import SandboxCopy
from controller import Permission
from dataplane.activity import ActivityReporter
from dataplane.proxy.availability import until_available
from dataplane.router.copying import CopyFailed, Copying
from dataplane.router.sandboxd_client import SandboxdClient
from informers import Change, Informer, Scope

COPY_PERMISSIONS = [
    Permission(SandboxCopy, "get", "list", "watch"),
    Permission(SandboxCopy, "patch", subresource="status"),
]

_HEARTBEAT_SECONDS, _TAKE_OVER_SECONDS = 2, 8
_RETRY_SECONDS = 0.5
_MOST_ATTEMPTS = 6
_AT_ONCE_IN_A_NAMESPACE = 4


class _Lost(Exception):
    """The copy was deleted, or another replica has it."""


class Copier:
    def __init__(
        self,
        client: Client,
        namespace: str | None,
        sandboxd: SandboxdClient,
        activities: ActivityReporter,
    ) -> None:
        self._client, self._namespace = client, namespace
        self._sandboxd, self._activities = sandboxd, activities
        self._informer = Informer(client, SandboxCopy, Scope(namespace))
        self._informer.subscribe(self._note_change)
        self._followed: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._slots = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_AT_ONCE_IN_A_NAMESPACE)
        )

    async def run(self) -> None:
        await until_available(
            self._client,
            SandboxCopy,
            COPY_PERMISSIONS,
            self._namespace,
            "not copying for snapshots",
        )
        try:
            await self._informer.run()
        finally:
            for task, _ in self._followed.values():
                task.cancel()

    def _note_change(self, change: Change[SandboxCopy]) -> None:
        old, new = change.old, change.new
        if old and old.uid in self._followed:
            task, changed = self._followed[old.uid]
            changed.set() if new and new.uid == old.uid else task.cancel()
        if new and new.uid not in self._followed and not new.status.finished:
            task = asyncio.create_task(self._follow(new.key, new.uid, changed := asyncio.Event()))
            self._followed[new.uid] = task, changed
            task.add_done_callback(lambda _: self._followed.pop(new.uid))

    async def _follow(self, key: Key, uid: str, changed: asyncio.Event) -> None:
        is_ours = False
        while (copy := self._informer.store.get(key)) and copy.uid == uid:
            if copy.status.finished:
                return
            if copy.status.attempts and not is_ours:
                changed.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _TAKE_OVER_SECONDS)
                    continue
            try:
                await self._attempt(_Attempt(self._client, self._informer, copy), changed)
                is_ours = True
            except* _Lost:
                is_ours = False
            except* (ApiError, MalformedObject) as errors:
                structlog.get_logger().warning("cannot copy", copy=str(key), error=repr(errors))
                is_ours = False
                await asyncio.sleep(_RETRY_SECONDS)

    async def _attempt(self, attempt: "_Attempt", changed: asyncio.Event) -> None:
        copy = attempt.copy
        if not _may_be_retried(copy):
            await attempt.fail("the router that was at work on it stopped")
            return
        await attempt.write(phase=copy.status.phase or "Copying", attempts=attempt.number)

        async def until_released() -> None:
            await attempt.write(phase="Paused")
            while not attempt.latest().spec.released:
                changed.clear()
                await changed.wait()

        copying = Copying(copy, attempt.number, self._sandboxd, self._activities)
        async with asyncio.TaskGroup() as tasks:
            beating = tasks.create_task(attempt.keep_beating())
            try:
                result = await copying.run(
                    self._slots[copy.namespace],
                    before_commit=lambda: attempt.write(phase="Committing"),
                    while_paused=until_released,
                )
                await attempt.write(phase="Succeeded", message=None, **result)
            except CopyFailed as failure:
                if not (failure.may_pass and _may_be_retried(attempt.latest())):
                    await attempt.fail(str(failure))
                else:
                    await attempt.write(message=str(failure))
                    await asyncio.sleep(_RETRY_SECONDS * attempt.number)
            beating.cancel()


def _may_be_retried(copy: SandboxCopy) -> bool:
    """A pause that has broken cannot be taken up again: the controller may have relied on it."""
    return copy.status.attempts < _MOST_ATTEMPTS and copy.status.phase != "Paused"


class _Attempt:
    """One replica's hold on a copy."""

    def __init__(self, client: Client, informer: Informer[SandboxCopy], copy: SandboxCopy) -> None:
        self._client, self._informer, self.copy = client, informer, copy
        self.number = copy.status.attempts + 1
        self._is_taken, self._writing = False, asyncio.Lock()

    def latest(self) -> SandboxCopy:
        latest = self._informer.store.get(self.copy.key)
        if not latest or latest.uid != self.copy.uid or latest.status.attempts != self.number:
            raise _Lost
        return latest

    async def write(self, **status: Any) -> None:
        """Raises _Lost. The first one takes the copy, as it was seen."""
        async with self._writing:
            while True:
                seen = self.latest() if self._is_taken else self.copy
                try:
                    written = await self._client.patch(
                        SandboxCopy,
                        seen.key,
                        {"status": status},
                        subresource="status",
                        if_version=seen.metadata.resource_version,
                    )
                except (Conflict, NotFound):
                    await self._informer.refresh(seen.key)
                    if not self._is_taken:
                        raise _Lost from None
                else:
                    self._is_taken = True
                    return self._informer.note_stored(written)

    async def fail(self, cause: str) -> None:
        if (self.latest() if self._is_taken else self.copy).status.phase == "Committing":
            cause += "; the files may have been replaced all the same"
        await self.write(phase="Failed", message=cause)

    async def keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            with contextlib.suppress(
                ApiError
            ):  # the write before the commit is the one that counts
                await self.write(heartbeats=self.latest().status.heartbeats + 1)
