"""Follows the record of each supervised sandbox, and turns it into logs, events and conditions.

Every replica follows every record, so none is missed while a replica starts or stops. Nothing that
a pod sends is trusted to be small, or slow.
"""

import asyncio
import contextlib
import functools
import hashlib
from datetime import UTC, datetime
from typing import Any

import msgspec
import structlog
from aiohttp.http import HttpProcessingError

from api import (
    AlreadyExists,
    ApiError,
    Client,
    Condition,
    Conflict,
    Event,
    Key,
    MalformedObject,
    NotFound,
    Pod,
    Sandbox,
    SandboxClaim,
)
from api.clock import utc_now
from api.events import new_event
from api.model import to_json
from api.sandboxes import names
from api.supervision import (
    FROZEN_BY_DETECTION,
    NOT_ASKED,
    PROGRAMS_IDENTIFIED,
    RECORD_PATH,
    Observation,
    State,
)
from controller import Permission
from dataplane.proxy.http import ProxyError
from dataplane.router.metrics import RouterMetrics
from dataplane.router.resolver import Backend, BackendResolver, RoutedSandbox, address_of
from dataplane.router.sandboxd_client import UNREACHABLE, Refusal, SandboxdClient
from informers import Change
from workqueue import TokenBucket

DETECTION_PERMISSIONS = [
    Permission(Sandbox, "patch", subresource="status"),
    Permission(Event, "create"),
]

_TYPES = (PROGRAMS_IDENTIFIED, FROZEN_BY_DETECTION)
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, _REFUSED_SECONDS = 0.02, 1, 10
_WRITE_SECONDS = 0.25
_LINES_A_SECOND, _LINES_AT_ONCE = 1000, 10_000  # twice what sandboxd sends
_EVENTS_A_SECOND, _EVENTS_AT_ONCE = 0.1, 25
_LINE = msgspec.json.Decoder(State | Observation)
_BROKEN = (*UNREACHABLE, ProxyError, HttpProcessingError, ValueError, RecursionError)


class Detections:
    def __init__(
        self,
        client: Client,
        resolver: BackendResolver,
        sandboxd: SandboxdClient,
        metrics: RouterMetrics,
    ) -> None:
        self._resolver, self._stopped = resolver, False
        self._new_follower = functools.partial(_Follower, client, resolver, sandboxd, metrics)
        self._followers: dict[str, tuple[_Follower, asyncio.Task[None]]] = {}
        resolver.subscribe(self._note_change)
        for sandbox in resolver.sandboxes():
            self._look_at(sandbox.key)

    def stop(self) -> None:
        self._stopped = True
        for _, task in self._followers.values():
            task.cancel()

    def _note_change(self, change: Change[Any]) -> None:
        changed = change.versions[-1]
        if not isinstance(changed, Pod):
            uid, key = changed.uid, changed.key
        elif names.SUPERVISED in changed.annotations and (owner := changed.controller_ref):
            uid, key = owner.uid, Key(changed.namespace, owner.name)
        else:
            return
        if uid in self._followers:
            self._followers[uid][0].changed.set()
        elif not self._stopped:
            self._look_at(key)

    def _look_at(self, key: Key) -> None:
        sandbox, pods = self._resolver.with_pods(key)
        if sandbox is None or sandbox.uid in self._followers:
            return
        if _supervised(pods) or any(map(sandbox.status.condition, _TYPES)):
            follower = self._new_follower(sandbox)
            self._followers[sandbox.uid] = follower, asyncio.create_task(self._run(follower))

    async def _run(self, follower: "_Follower") -> None:
        try:
            await follower.run()
        finally:
            del self._followers[follower.sandbox.uid]


def _supervised(pods: list[Pod]) -> str:
    """The UID of the one that is."""
    running = (pod for pod in pods if not pod.ended)
    return next((pod.uid for pod in running if names.SUPERVISED in pod.annotations), "")


class _Follower:
    """Of one Sandbox, for as long as it has a supervised pod or our conditions."""

    def __init__(
        self,
        client: Client,
        resolver: BackendResolver,
        sandboxd: SandboxdClient,
        metrics: RouterMetrics,
        sandbox: RoutedSandbox,
    ) -> None:
        self._client, self._resolver, self._sandboxd = client, resolver, sandboxd
        self._metrics, self.sandbox, self.changed = metrics, sandbox, asyncio.Event()
        self._log = structlog.get_logger().bind(sandbox=str(sandbox.key))
        self._pod_changed = asyncio.Event()
        self._state: State | None = None
        self._position = ("", 0)
        self._lines = TokenBucket(_LINES_A_SECOND, _LINES_AT_ONCE)
        self._events = TokenBucket(_EVENTS_A_SECOND, _EVENTS_AT_ONCE)
        self._freezes = TokenBucket(_EVENTS_A_SECOND, _EVENTS_AT_ONCE)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            pod, reading = "", None
            while True:
                self.changed.clear()
                self._pod_changed.set()
                sandbox, pods = self._resolver.with_pods(self.sandbox.key)
                is_there = sandbox is not None and sandbox.uid == self.sandbox.uid
                self.sandbox = sandbox if sandbox and is_there else self.sandbox
                if pod != (current := _supervised(pods) if is_there else ""):
                    if reading:
                        reading.cancel()
                    pod, self._state = current, None
                    reading = self._tasks.create_task(self._keep_reading(pod)) if pod else None
                if not is_there:
                    return
                # While it cannot be read, what was last known of this pod stands.
                if (self._state or not pod) and await self._write_conditions():
                    await asyncio.sleep(_WRITE_SECONDS)
                elif pod:
                    await self.changed.wait()
                else:
                    return

    async def _write_conditions(self) -> bool:
        """Returns whether they differed."""
        sandbox, wanted = self.sandbox, _conditions(self._state)
        old = sandbox.status.conditions
        merged = sandbox.status.with_conditions(wanted, 0, utc_now()).conditions
        stale = set(_TYPES) - {each.type for each in wanted}
        if (new := tuple(each for each in merged if each.type not in stale)) == old:
            return False
        patch = {"status": {"conditions": [to_json(each) for each in new]}}
        version = sandbox.metadata.resource_version
        try:
            with contextlib.suppress(Conflict, NotFound):
                await self._client.patch(
                    RoutedSandbox, sandbox.key, patch, subresource="status", if_version=version
                )
        except (ApiError, MalformedObject) as error:
            self._log.warning("cannot report on a supervised sandbox", error=repr(error))
            await asyncio.sleep(_REFUSED_SECONDS)
        return True

    async def _keep_reading(self, pod_uid: str) -> None:
        """Even before it is Ready, which may wait for a connection that needs our report."""
        pause = _RETRY_SECONDS
        while True:
            while (backend := self._backend(pod_uid)) is None:
                self._pod_changed.clear()
                await self._pod_changed.wait()
            try:
                await self._read(backend)
            except Refusal as refusal:
                self._log.warning("cannot read a sandbox's record", error=str(refusal))
                await asyncio.sleep(_REFUSED_SECONDS)
            except _BROKEN:
                pass
            pause = _WRITE_SECONDS if self._state else min(2 * pause, _LONGEST_RETRY_SECONDS)
            self._state = None
            await asyncio.sleep(pause)

    def _backend(self, pod_uid: str) -> Backend | None:
        key, uid = self.sandbox.key, self.sandbox.uid
        for pod in self._resolver.with_pods(key)[1]:
            if pod.uid == pod_uid and (address := address_of(pod, unready=True)):
                return Backend(uid, "", pod_uid, address, key, pod, unready=True)
        return None

    async def _read(self, backend: Backend) -> None:
        self._log = self._log.bind(policy=backend.pod.labels.get(names.POLICY, ""))
        async with self._sandboxd.request(backend, "POST", RECORD_PATH, self._position) as response:
            while line := await response.content.readline():
                while not self._lines.take(1):  # noqa: ASYNC110
                    await asyncio.sleep(1)
                message = _LINE.decode(line)
                if isinstance(message, State):
                    run, after = self._position
                    self._position = message.run, after if run == message.run else 0
                    self._state = message
                    self.changed.set()
                else:
                    self._note(message)

    def _note(self, seen: Observation) -> None:
        run, namespace = self._position[0], self.sandbox.namespace
        self._position = run, seen.number or self._position[1]
        claim = self.sandbox.controller_key(SandboxClaim)
        facts = msgspec.to_builtins(seen) | ({"claim": claim.name} if claim else {})
        del facts["type"]
        facts["at"] = datetime.fromtimestamp(seen.at, UTC).isoformat()
        self._log.info("observation", run=run, **facts)
        if seen.kind == "dropped" and not seen.until:
            self._metrics.observations_dropped.labels(namespace).inc(max(0, seen.count))
        elif seen.rule:
            action = "refuse" if seen.refused else "report"
            self._metrics.detections.labels(namespace, seen.kind, action).inc()
            if (self._freezes if seen.froze else self._events).take(1):
                self._tasks.create_task(self._create_event(run, seen))

    async def _create_event(self, run: str, seen: Observation) -> None:
        """Every replica gives it the same name, so there is one."""
        if seen.kind == "exec":
            what = f"{seen.parent or 'a program'} starting {seen.program}"
        else:
            what = f"{seen.program} connecting to {seen.subject}"
        did = "refused" if seen.refused else "reported"
        note = f'The rule "{seen.rule}" {did} {what}' + (", and froze it" if seen.froze else "")
        suffix = hashlib.sha256(f"{run} {seen.number}".encode()).hexdigest()[:16]
        event = new_event(
            self.sandbox, "Warning", "Detected", "Detect", note, "sandbox-router", suffix
        )
        try:
            with contextlib.suppress(AlreadyExists):
                await self._client.create(event)
        except (ApiError, MalformedObject) as error:
            self._log.warning("dropped an event", error=repr(error))


def _conditions(state: State | None) -> list[Condition]:
    if state is None:
        return []
    key = f"The key of its sandboxd is {state.key_digest}"
    if state.unidentified:
        why = f"Rules that name programs allow nothing: {state.unidentified}. {key}"
        reason = "NotAsked" if state.unidentified == NOT_ASKED else "Unidentified"
        found = [Condition.false(PROGRAMS_IDENTIFIED, reason, why)]
    else:
        found = [Condition.true(PROGRAMS_IDENTIFIED, "Supervised", key)]
    if state.frozen_by:
        why = f'The rule "{state.frozen_by}" matched. See `sandboxctl audit`, then `thaw`'
        found.append(Condition.true(FROZEN_BY_DETECTION, "RuleMatched", why))
    return found
