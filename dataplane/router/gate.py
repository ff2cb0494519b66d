"""What every request goes through, whatever its protocol: admission, waking, routing, the log."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import structlog

from api import Key
from dataplane.activity import ActivityReporter, count_down
from dataplane.router.addressing import Target
from dataplane.router.auth import Authorizer, Caller, Peer, needs_no_token
from dataplane.router.directory import Directory
from dataplane.router.metrics import RouterMetrics
from dataplane.router.refusal import Moved, NotDelivered, Refusal, forbidden, missing
from dataplane.router.routes import Backend
from dataplane.router.settings import Settings
from dataplane.router.waking import Waker

T = TypeVar("T")

DIAL_SECONDS = 2
KEEPALIVE_SECONDS = 30

_REDIAL_PAUSES = (0.2, 0.4, 0.8, 0)
_CLIENT_LEFT = 499
_SHARE_OF_PATIENCE = 0.9


@dataclass(slots=True)
class Visit:
    """One request, as far as it has got."""

    protocol: str
    method: str
    peer: Peer
    target: Target | None = None
    caller: Caller | None = None
    """Set once it is admitted."""
    wake_deadline: float = 0
    backend: Backend | None = None
    in_use: Key | None = None
    """The Sandbox that it keeps awake."""
    status: int = _CLIENT_LEFT
    reason: str = ""

    def is_meant_for(self, sandbox_uid: str) -> bool:
        assert self.target
        assert self.caller is not None
        return not {self.target.uid, self.caller.only_uid} - {"", sandbox_uid}

    def refused(self, refusal: Refusal) -> None:
        self.status, self.reason = refusal.status, refusal.reason


class Gate:
    def __init__(
        self,
        settings: Settings,
        authorizer: Authorizer,
        directory: Directory,
        metrics: RouterMetrics,
        activities: ActivityReporter,
    ) -> None:
        self._activities = activities
        self._waker = Waker(directory, activities, metrics, settings.max_waiting_requests)
        self._settings, self._authorizer = settings, authorizer
        self._directory, self._metrics = directory, metrics
        self._admitted = collections.Counter[Key]()
        self._log = structlog.get_logger().bind()
        metrics.in_flight.set_function(self._admitted.total)

    @contextlib.contextmanager
    def visit(self, protocol: str, method: str, peer: Peer) -> Iterator[Visit]:
        visit, began = Visit(protocol, method, peer), time.monotonic()
        try:
            yield visit
        finally:
            if visit.in_use:
                self._activities.end(visit.in_use)
            if visit.target and visit.caller is not None:
                count_down(self._admitted, visit.target.key)
            self._record(visit, time.monotonic() - began)

    async def admit(self, visit: Visit, target: Target, token: str) -> None:
        """Before any lookup, so that a stranger cannot learn which sandboxes exist."""
        visit.target = target
        if needs_no_token(visit.peer, self._settings):
            caller = Caller()
        else:
            caller = await self._authorizer.authorize(token, target, visit.method, visit.peer)
        if (busy := self._admitted[target.key]) >= self._settings.max_requests_per_sandbox:
            detail = f"The sandbox has {busy} requests in flight already: {target.key.name}"
            raise Refusal(429, "TooManyRequests", detail)
        self._admitted[target.key] += 1
        visit.caller = caller

    async def awaken(self, visit: Visit, patience: float = math.inf) -> None:
        """Call it before `deliver`. The answer must come while the caller is still listening."""
        assert visit.target
        seconds = min(self._settings.wake_timeout, patience * _SHARE_OF_PATIENCE)
        visit.wake_deadline = visit.wake_deadline or time.monotonic() + seconds
        await self._waker.awaken(visit.target.key, visit.is_meant_for, visit.wake_deadline)

    async def deliver(self, visit: Visit, send: Callable[[Backend], Awaitable[T]]) -> T:
        """`send` runs again only after it raised NotDelivered."""
        assert visit.target
        for pause in _REDIAL_PAUSES:
            backend = visit.backend = await self._route(visit)
            try:
                return await send(backend)
            except Moved:
                await self.awaken(visit)
            except NotDelivered:
                self._metrics.dial_failures.inc()
                self._directory.doubt(backend)
                await asyncio.sleep(pause)
        detail = f"Could not connect to the backend sandbox: {visit.target.key.name}"
        raise Refusal(502, "Unreachable", detail)

    async def _route(self, visit: Visit) -> Backend:
        target, caller = visit.target, visit.caller
        assert target is not None
        assert caller is not None
        backend = await self._directory.find(target.key)
        if not visit.is_meant_for(backend.sandbox_uid):
            backend = await self._directory.find(target.key, afresh=True)
        if caller.only_uid not in ("", backend.sandbox_uid):
            raise forbidden()
        if target.uid not in ("", backend.sandbox_uid):
            raise missing(target.key.name)
        if backend.sandbox and not visit.in_use:
            self._activities.begin(backend.sandbox)
            visit.in_use = backend.sandbox
        return backend

    def _record(self, visit: Visit, seconds: float) -> None:
        self._metrics.requests.labels(visit.protocol, visit.status).inc()
        self._metrics.duration.labels(visit.protocol).observe(seconds)
        if visit.reason:
            self._metrics.refusals.labels(visit.reason).inc()
        if self._settings.access_log:
            facts = {
                "sandbox": visit.target and str(visit.target.key),
                "port": visit.target and visit.target.port,
                "claim": visit.backend and visit.backend.claim,
                "user": visit.caller and visit.caller.user,
                "reason": visit.reason,
            }
            self._log.info(
                "request",
                protocol=visit.protocol,
                method=visit.method,
                status=visit.status,
                ms=round(seconds * 1000, 1),
                peer=visit.peer.address,
                **{name: value for name, value in facts.items() if value},
            )
