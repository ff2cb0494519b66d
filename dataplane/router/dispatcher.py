"""The steps of every request, whatever its protocol: authorize, wake, route, deliver and log."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote

import structlog
from cachetools import TTLCache

from api import Key, Pod, SandboxClaim
from api.clock import utc_now
from api.model import Json
from api.sandboxd import COMMAND_ENV_HEADER, PASSIVE_HEADER, RESTART_HEADER, command_env_header
from api.sandboxes.images import SANDBOXD_PORTS
from api.sandboxes.restarts import last_restart
from dataplane.activity import ActivityReporter
from dataplane.proxy.connections import ConnectionLimit
from dataplane.proxy.http import ProxyError, too_many_requests
from dataplane.router.audit import AuditedRequest, AuditLog, action_of
from dataplane.router.auth import Authorizer, Caller, Credentials, Peer
from dataplane.router.errors import (
    Moved,
    NotDelivered,
    NotListening,
    ServiceStarting,
    forbidden,
    missing,
)
from dataplane.router.freezing import IdleFreezer
from dataplane.router.headers import Headers, for_sandbox
from dataplane.router.metrics import RouterMetrics
from dataplane.router.resolver import Backend, BackendResolver, stays_down
from dataplane.router.settings import Settings
from dataplane.router.targets import Target
from dataplane.router.timeouts import KEEPALIVE_SECONDS
from dataplane.router.waking import Waker

T = TypeVar("T")

_REDIAL_PAUSES = (0.2, 0.4, 0.8, 0)
# A pod with no probe is Ready before sandboxd listens.
_START_SECONDS, _START_POLL_SECONDS = 15, 0.025
_PORTS_KEPT = 10_000
_CLIENT_LEFT = 499
# A wake gives up at this share of the client's timeout, so that the client still gets the error.
_SHARE_OF_TIMEOUT = 0.9


@dataclass(slots=True)
class RequestState:
    """One request, as far as it has got."""

    protocol: str
    method: str
    peer: Peer
    target: Target | None = None
    caller: Caller | None = None
    """Set once it is admitted."""
    authorization: str = ""
    """The header, if it is for the sandbox."""
    own_headers: dict[str, str] = field(default_factory=dict)
    """Any more that the router tells the sandbox."""
    audit: AuditedRequest | None = None
    wake_deadline: float = 0
    backend: Backend | None = None
    in_use: Key | None = None
    """The Sandbox that it keeps awake."""
    passive: bool = False
    """Its sandbox's policy says that it is not activity."""
    status: int = _CLIENT_LEFT
    reason: str = ""

    def is_meant_for(self, sandbox_uid: str) -> bool:
        assert self.target
        assert self.caller is not None
        return not {self.target.uid, self.caller.only_uid} - {"", sandbox_uid}

    def added_headers(self) -> Headers:
        assert self.backend
        assert self.target
        added = {"Authorization": self.authorization}
        if self.target.port in SANDBOXD_PORTS:
            added[RESTART_HEADER] = quote(last_restart(self.backend.pod))
            added[COMMAND_ENV_HEADER] = command_env_header(self.backend.command_env)
            added[PASSIVE_HEADER] = "true" * self.passive
        return [(name, value) for name, value in (added | self.own_headers).items() if value]

    def fail(self, error: ProxyError) -> None:
        self.status, self.reason = error.status, error.reason


def _is_early(error: NotDelivered, pod: Pod, state: RequestState, began: float) -> bool:
    """Whether the port is about to open. Raises ProxyError if the request cannot wait for that."""
    assert state.target
    if isinstance(error, ServiceStarting) or not pod.ready:
        if time.monotonic() < state.wake_deadline:
            return True
        detail = f"The sandbox has yet to open port {state.target.port}: {state.target.key.name}"
        raise ProxyError(503, "NotReady", detail)
    since = pod.status.since("Ready")
    return (
        isinstance(error, NotListening)
        and state.target.port in SANDBOXD_PORTS
        and time.monotonic() - began < _START_SECONDS
        and since is not None
        and (utc_now() - since).total_seconds() < _START_SECONDS
    )


class Dispatcher:
    """Takes a request through `admit`, `wake` and `deliver`, in that order, inside `track`.

    A request reaches only the Sandbox that its caller may reach, and at most once. The sandbox
    counts as in use until the request ends.
    """

    def __init__(
        self,
        settings: Settings,
        authorizer: Authorizer,
        resolver: BackendResolver,
        metrics: RouterMetrics,
        activities: ActivityReporter,
        freezer: IdleFreezer,
    ) -> None:
        self._activities, self._freezer = activities, freezer
        self._waker = Waker(resolver, activities, metrics, settings.max_waiting_requests)
        self._settings, self._authorizer = settings, authorizer
        self._resolver, self._metrics = resolver, metrics
        self._admitted = ConnectionLimit[Key](settings.max_requests_per_sandbox)
        self._on_loopback: TTLCache[tuple[str, int], bool] = TTLCache(
            _PORTS_KEPT, KEEPALIVE_SECONDS
        )
        self.is_paused: Callable[[Key], bool] | None = None
        """For a claim, where the E2B API is served."""
        self.audit_log = AuditLog(metrics) if settings.audit else None
        self._log = structlog.get_logger().bind()
        metrics.in_flight.set_function(lambda: self._admitted.open)

    @contextlib.contextmanager
    def track(self, protocol: str, method: str, peer: Peer) -> Iterator[RequestState]:
        """Releases what the request held, and logs it, however it ends."""
        state, began = RequestState(protocol, method, peer), time.monotonic()
        try:
            yield state
        finally:
            if state.audit:
                state.audit.end(state.status)
            if state.in_use:
                self._activities.end(state.in_use)
            if state.target and state.caller is not None:
                self._admitted.remove(state.target.key)
            self._record(state, time.monotonic() - began)

    async def admit(self, state: RequestState, target: Target, credentials: Credentials) -> None:
        """Authorize before any lookup, so that an outsider cannot learn which sandboxes exist."""
        state.target = target
        caller = await self._authorizer.authorize(
            credentials.token, target, state.method, state.peer
        )
        state.authorization = await self._authorizer.for_sandbox(credentials, target, state.peer)
        sandbox = self.is_paused and self._resolver.sandbox(target.key)
        claim = sandbox and sandbox.controller_key(SandboxClaim)
        if self.is_paused and claim and self.is_paused(claim):  # or it would wait for ever
            raise ProxyError(
                409, "Paused", f"The sandbox was paused through the E2B API: {claim.name}"
            )
        self.enter(state, target, caller)

    def enter(self, state: RequestState, target: Target, caller: Caller) -> None:
        """In place of `admit`, for a caller that has been authorized in another way."""
        state.target = target
        if self._admitted.is_full_for(target.key):
            busy = self._settings.max_requests_per_sandbox
            detail = f"The sandbox has {busy} requests in flight already: {target.key.name}"
            raise too_many_requests(detail)
        self._admitted.add(target.key)
        state.caller = caller

    def audit(self, state: RequestState, received: Iterable[tuple[str, str]] = ()) -> None:
        """From here on, what the admitted request does is recorded, if it does anything."""
        assert state.target
        if self.audit_log and (action := action_of(state.method, state.target)):
            write = functools.partial(self._write_audit, self.audit_log, state)
            # Only those that the sandbox gets, since they decide how it reads the body.
            forwarded = reversed(for_sandbox(list(received), "", "", "", ""))
            headers = {name.lower(): value for name, value in forwarded}
            state.audit = AuditedRequest(action, state.target, headers, write)

    def _write_audit(self, log: AuditLog, state: RequestState, action: str, facts: Json) -> None:
        if state.backend and state.caller is not None:
            unnamed = "port-forward" if state.peer.is_port_forward else "unnamed"
            who = {"user": state.caller.user or unnamed, "peer": state.peer.address}
            where = {"sandbox": state.backend.sandbox.name, "claim": state.backend.claim}
            log.write(action, state.backend.sandbox.namespace, **who, **where, **facts)

    async def wake(self, state: RequestState, timeout: float = math.inf) -> None:
        """Wait for a hibernating sandbox to run again. Call it before `deliver`."""
        assert state.target
        seconds = min(self._settings.wake_timeout, timeout * _SHARE_OF_TIMEOUT)
        state.wake_deadline = state.wake_deadline or time.monotonic() + seconds
        state.passive = self._is_ignored(state, state.target)
        if not state.passive:
            await self._waker.wake(state.target.key, state.is_meant_for, state.wake_deadline)

    def _is_ignored(self, state: RequestState, target: Target) -> bool:
        """Raises ProxyError, with the policy's status, if only a wake could deliver it."""
        sandbox = self._resolver.sandbox(target.key)
        activity = sandbox and self._activities.of(sandbox)
        if not (sandbox and activity and activity.status.ignored_requests):
            return False
        if state.protocol == "grpc" or stays_down(sandbox) or not state.is_meant_for(sandbox.uid):
            return False
        for rule in activity.status.ignored_requests:
            if rule.matches(state.method, target.port, target.path):
                if (phase := activity.status.state) != "Running":
                    detail = f"The sandbox is {phase}, and this request does not wake it."
                    raise ProxyError(rule.status, "Idle", detail)
                return True
        return False

    async def deliver(self, state: RequestState, send: Callable[[Backend], Awaitable[T]]) -> T:
        """`send` runs again only after it raised NotDelivered."""
        assert state.target
        assert state.caller is not None
        pauses, began = list(_REDIAL_PAUSES), time.monotonic()
        while pauses:
            backend = await self._route(state, state.target, state.caller)
            try:
                return await self._send(state, backend, send)
            except Moved:
                pauses.pop(0)
                await self.wake(state)
            except NotDelivered as error:
                if _is_early(error, backend.pod, state, began):
                    await asyncio.sleep(_START_POLL_SECONDS)
                    continue
                self._metrics.dial_failures.inc()
                self._resolver.pod_check.forget(backend.pod_uid)
                await asyncio.sleep(pauses.pop(0))
        detail = f"Could not connect to the backend sandbox: {state.target.key.name}"
        raise ProxyError(502, "Unreachable", detail)

    async def _send(
        self, state: RequestState, backend: Backend, send: Callable[[Backend], Awaitable[T]]
    ) -> T:
        """To the pod's address, or else to its loopback: first to the one that worked last."""
        assert state.target
        if state.target.port in SANDBOXD_PORTS:
            state.backend = backend
            return await send(backend)
        if state.passive:  # sandboxd would take any other connection for use
            with contextlib.suppress(NotListening):
                state.backend = backend._replace(on_loopback=True, passive=True)
                return await send(state.backend)
        self._freezer.thaw(backend)
        place = (backend.pod_uid, state.target.port)
        on_loopback = place in self._on_loopback
        try:
            state.backend = backend._replace(on_loopback=on_loopback)
            return await send(state.backend)
        except NotListening as error:
            self._on_loopback.pop(place, None)
            if isinstance(error, ServiceStarting):
                raise
        state.backend = backend._replace(on_loopback=not on_loopback)
        sent = await send(state.backend)
        if not on_loopback:
            self._on_loopback[place] = True
        return sent

    async def _route(self, state: RequestState, target: Target, caller: Caller) -> Backend:
        backend = await self._resolver.find(target.key)
        if not state.is_meant_for(backend.sandbox_uid):
            backend = await self._resolver.find(target.key, afresh=True)
        if caller.only_uid not in ("", backend.sandbox_uid):
            raise forbidden()
        if target.uid not in ("", backend.sandbox_uid):
            raise missing(target.key.name)
        if not (state.in_use or state.passive):
            self._activities.begin(backend.sandbox)
            state.in_use = backend.sandbox
        return backend

    def _record(self, state: RequestState, seconds: float) -> None:
        self._metrics.requests.labels(state.protocol, state.status).inc()
        self._metrics.duration.labels(state.protocol).observe(seconds)
        if state.reason:
            self._metrics.refusals.labels(state.reason).inc()
        if self._settings.access_log:
            facts = {
                "sandbox": state.target and str(state.target.key),
                "port": state.target and state.target.port,
                "claim": state.backend and state.backend.claim,
                "user": state.caller and state.caller.user,
                "reason": state.reason,
            }
            self._log.info(
                "request",
                protocol=state.protocol,
                method=state.method,
                status=state.status,
                ms=round(seconds * 1000, 1),
                peer=state.peer.address,
                **{name: value for name, value in facts.items() if value},
            )
