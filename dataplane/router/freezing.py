"""Has each idle sandbox freeze itself, and records that for the controller.

The router asks because a policy lets nothing else in. Every replica asks, with a request that stays
open, and hangs up when activity is reported. A sandbox is frozen only while some replica asks.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from datetime import timedelta
from typing import NamedTuple

import aiohttp
import msgspec
import structlog
from aiohttp.http import HttpProcessingError

from api import ApiError, Key, MalformedObject, SandboxActivity
from api.clock import later
from api.sandboxd import FreezeRules, FreezeState
from api.sandboxes.activity import FreezeResult, Freezing
from dataplane.activity import ActivityReporter
from dataplane.proxy.http import ProxyError
from dataplane.router.resolver import Backend, BackendResolver
from dataplane.router.sandboxd_client import UNREACHABLE, Refusal, SandboxdClient
from informers import Change
from workqueue import Clock

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 60
_RECHECK_SECONDS = 30
_THAW_SECONDS = 5
# A sandbox is untrusted, and each new state of it costs two writes.
_STATES_AT_ONCE, _SECONDS_FOR_EACH_STATE = 4, 0.5


class _Order(NamedTuple):
    """A change to any of these ends the freeze."""

    uid: str
    generation: int
    rules: Freezing


class IdleFreezer:
    def __init__(
        self,
        resolver: BackendResolver,
        activities: ActivityReporter,
        sandboxd: SandboxdClient,
        clock: Clock,
    ) -> None:
        self._resolver, self._activities = resolver, activities
        self._sandboxd, self._clock = sandboxd, clock
        self._orders: dict[Key, tuple[_Order, asyncio.Task[None]]] = {}
        self._asked: set[Key] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        activities.informer.subscribe(self._note_change)
        for activity in activities.informer.store:
            self._follow(activity.key, activity)

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def thaw(self, backend: Backend) -> None:
        """For a request that passes sandboxd by. It need not wait, as the kernel holds it."""
        if backend.sandbox in self._asked:
            self._start(self._thaw(backend))

    async def _thaw(self, backend: Backend) -> None:
        with contextlib.suppress(Refusal, *UNREACHABLE):  # it then notices the connection itself
            async with asyncio.timeout(_THAW_SECONDS):
                await self._sandboxd.call(backend, "POST", "/v1/thaw")

    def _note_change(self, change: Change[SandboxActivity]) -> None:
        if not self._stopped:
            self._follow(change.versions[-1].key, change.new)

    def _follow(self, key: Key, activity: SandboxActivity | None) -> None:
        rules = activity.status.freezing if activity and activity.has_started else None
        order = activity and rules and _Order(activity.uid, activity.metadata.generation, rules)
        if key in self._orders and self._orders[key][0] != order:
            self._orders.pop(key)[1].cancel()
            self._asked.discard(key)
        if activity and order and key not in self._orders:
            self._orders[key] = order, self._start(self._keep_frozen(activity, order))

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_frozen(self, activity: SandboxActivity, order: _Order) -> None:
        due = later(activity.spec.active_until, timedelta(seconds=order.rules.after_seconds))
        await self._clock.sleep(max(0, (due - self._clock.now()).total_seconds()))
        key, pause, said = activity.key, _RETRY_SECONDS, ""
        blank = FreezeResult(generation=order.generation, rules=order.rules)
        self._asked.add(key)
        while True:
            try:
                await self._ask(await self._resolver.find(key), blank)
                failure, pause, said = "", _RETRY_SECONDS, ""
            except ProxyError:  # it has no pod just now
                failure = ""
            except Refusal as refusal:
                failure = str(refusal)
            except UNREACHABLE:
                failure = "the router gets no response from its sandboxd"
            if failure != said or not failure:  # once, since another replica may get through
                await self._record(key, blank.replace(failure=(said := failure)))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _ask(self, backend: Backend, blank: FreezeResult) -> None:
        """Returns when the pod or its container has gone."""
        rules = FreezeRules(blank.rules.after_seconds, blank.rules.with_jobs)
        result, count = blank, 0
        async with self._sandboxd.request(backend, "POST", "/v1/freeze", rules) as response:
            while (await self._resolver.find(backend.sandbox)).pod_uid == backend.pod_uid:
                try:
                    line = await asyncio.wait_for(response.content.readline(), _RECHECK_SECONDS)
                    state = msgspec.json.decode(line, type=FreezeState)
                    result = blank.replace(
                        pod_uid=backend.pod_uid,
                        frozen=state.frozen,
                        jobs=state.jobs,
                        use=state.use[:32],
                    )
                except TimeoutError:
                    pass
                except (aiohttp.ClientError, HttpProcessingError, ValueError, RecursionError):
                    return
                await self._record(backend.sandbox, result)
                if (count := count + 1) > _STATES_AT_ONCE:
                    await asyncio.sleep(_SECONDS_FOR_EACH_STATE)

    async def _record(self, key: Key, result: FreezeResult) -> None:
        try:
            while activity := self._activities.informer.store.get(key):
                is_current = activity.metadata.generation == result.generation
                if not is_current or activity.freeze_result == result:
                    return
                await self._activities.patch(activity, result.patch())
        except (ApiError, MalformedObject) as error:
            log = structlog.get_logger()
            log.warning("cannot report a freeze", sandbox=str(key), error=repr(error))
