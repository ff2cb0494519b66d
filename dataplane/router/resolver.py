"""Finds a sandbox's pod in the cache, and asks the API server whenever the cache could mislead."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from api import Client, Key, Model, Pod, Resource, Sandbox, SandboxClaim, Selector, Status
from api.resource import R
from api.sandboxes import names
from api.sandboxes.policy import NETWORK_POLICY_CONFLICT, NETWORK_POLICY_NOT_ENFORCED
from api.sandboxes.sandbox import is_unclaimed, tracked_key
from api.sandboxes.short_form import short_form_of
from controller import Permission
from dataplane.proxy.http import ProxyError
from dataplane.proxy.pod_check import NEW_CONNECTION_SECONDS, LivePodCheck, live_read
from dataplane.router.errors import Moved, missing
from dataplane.router.metrics import RouterMetrics
from dataplane.router.settings import Settings
from dataplane.router.timeouts import DIAL_SECONDS, NEW_POD_DIAL_SECONDS
from informers import Change, Informer, InformerFactory, Scope
from workqueue import TokenBucket

_BROKEN_REASONS = ("PodFailed", "PodSucceeded", "InvalidConfiguration", "MultiplePods")
PERMISSIONS = [Permission(kind, "get", "list", "watch") for kind in (Sandbox, Pod)]

_CANNOT_CHECK = "The router cannot check where the sandbox is just now."
# Anyone can ask for names that do not exist. Past this rate, the watch gets a second to catch up.
_RECHECKS_PER_SECOND = 50
_WATCH_LAG_SECONDS = 1
_POLL_SECONDS = 0.02


class _Spec(Model):
    operating_mode: str = "Running"


class RoutedSandbox(
    Resource, kind=Sandbox.info.kind, group=Sandbox.info.group, version=Sandbox.info.version
):
    """A Sandbox without its pod template, which is most of it."""

    spec: _Spec = _Spec()
    status: Status = Status()


class Backend(NamedTuple):
    """The pod that serves a sandbox now."""

    sandbox_uid: str
    claim: str
    pod_uid: str
    address: str
    sandbox: Key
    pod: Pod
    command_env: str = ""
    """Its claim's variables for commands, as JSON."""
    on_loopback: bool = False
    """The server that is wanted listens only there, so sandboxd relays to it."""
    passive: bool = False
    """With `on_loopback`: sandboxd is told that the connection is not use."""
    unready: bool = False
    """It may be dialled before it is Ready."""

    def authority(self, port: int) -> str:
        if self.on_loopback:  # such a server often refuses any other Host
            return f"localhost:{port}"
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


def backend_of(name: str, sandbox: RoutedSandbox | None, owned: Sequence[Pod]) -> Backend:
    """Readiness is read from the pod, because the Sandbox's status lags it by one write."""
    if sandbox is None or _is_hidden(sandbox):
        raise missing(name)
    backend = _pod_backend(name, sandbox, owned)
    if names.AWAITING_FILES in sandbox.annotations:
        raise ProxyError(503, "NotReady", f"The sandbox is being given its files: {name}")
    return backend


def _is_hidden(sandbox: RoutedSandbox) -> bool:
    return sandbox.deleting or is_unclaimed(sandbox) or names.SNAPSHOT_STORE in sandbox.labels


def _pod_backend(name: str, sandbox: RoutedSandbox, owned: Sequence[Pod]) -> Backend:
    reason = sandbox.status.reason("Ready")
    if reason == "SandboxExpired":
        raise ProxyError(410, "Expired", f"The sandbox has expired: {name}")
    if sandbox.spec.operating_mode == "Suspended":
        raise ProxyError(409, "Suspended", f"The sandbox is suspended: {name}")
    pods = [pod for pod in owned if not pod.deleting]
    if len(pods) == 1 and (address := address_of(pods[0])):
        claim = sandbox.controller_key(SandboxClaim)
        variables = sandbox.annotations.get(names.COMMAND_ENV, "")
        return Backend(
            sandbox.uid,
            claim.name if claim else "",
            pods[0].uid,
            address,
            sandbox.key,
            pods[0],
            variables,
        )
    if reason in _BROKEN_REASONS or len(pods) > 1 or any(p.ended or p.trouble for p in pods):
        raise ProxyError(502, "Broken", f"The sandbox's pod has ended or cannot run: {name}")
    if reason in (NETWORK_POLICY_CONFLICT, NETWORK_POLICY_NOT_ENFORCED):
        raise ProxyError(502, "Broken", f"The sandbox's pod may not start ({reason}): {name}")
    raise ProxyError(503, "NotReady", f"The sandbox is not ready yet: {name}")


def address_of(pod: Pod, *, unready: bool = False) -> str | None:
    will_do = pod.ready or _lacks_only_its_probe(pod) or (unready and pod.status.phase == "Running")
    serving = will_do and not (pod.deleting or pod.ended)
    return pod.status.pod_ips[0].ip if serving and pod.status.pod_ips else None


def _lacks_only_its_probe(pod: Pod) -> bool:
    """The kubelet asks once a second whether sandboxd listens. To dial it tells us sooner."""
    if names.READY_ONCE_LISTENING not in pod.annotations or pod.status.phase != "Running":
        return False
    own, inits = pod.status.container_statuses, pod.status.init_container_statuses
    is_alone = len(own) == 1 and all(each.state.terminated for each in inits)  # no mesh's sidecar
    return is_alone and not (own[0].restarted or pod.trouble)


def stays_down(sandbox: RoutedSandbox) -> bool:
    """Whether no request may wake it."""
    reason = sandbox.status.reason("Ready")
    finished = reason in _BROKEN_REASONS or reason == "SandboxExpired"
    return finished or _is_hidden(sandbox) or sandbox.spec.operating_mode == "Suspended"


class BackendResolver:
    """Resolves a sandbox's name to its pod, and that pod to an address.

    A client may learn that a sandbox is Ready before our watch does, so a miss is checked with a
    live read. Each new connection to a pod gets the live pod check.
    """

    def __init__(self, client: Client, settings: Settings, metrics: RouterMetrics) -> None:
        self._settings, self._metrics = settings, metrics
        namespace = settings.namespace or None
        self.informers = InformerFactory(client)
        self._sandboxes = self.informers.informer(RoutedSandbox, Scope(namespace))
        self._pods = self.informers.informer(Pod, Scope(namespace, Selector.parse(names.NAME_HASH)))
        self._pods.store.add_index(_by_owner)
        self._pods.store.add_index(_by_uid)
        self._rechecks = TokenBucket(_RECHECKS_PER_SECOND, 2 * _RECHECKS_PER_SECOND)
        self.pod_check = LivePodCheck[str]()

    async def find(self, key: Key, *, afresh: bool = False) -> Backend:
        if not afresh:
            with contextlib.suppress(ProxyError):
                return self._cached(key)
        if self._settings.namespace not in ("", key.namespace):
            raise missing(key.name)
        if self._rechecks.take(1):
            await self._reread(key)
            return self._cached(key)
        deadline = time.monotonic() + _WATCH_LAG_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(ProxyError):
                return self._cached(key)
        return self._cached(key)

    async def _reread(self, key: Key) -> None:
        async with live_read(_CANNOT_CHECK):
            await self._read(self._sandboxes, key)
            if (there := self._runs_in(key)) and not self._settings.namespace:
                await self._read(self._sandboxes, key := there)
            if sandbox := self._sandboxes.get(key):
                await self._read_pod(tracked_key(sandbox))

    async def address_to_dial(self, pod_uid: str, *, unready: bool = False) -> str:
        """Raises Moved unless the pod still serves, or with `unready` still runs."""
        if not self._settings.trust_cache:
            async with live_read(_CANNOT_CHECK):
                await self.pod_check.ensure(pod_uid, NEW_CONNECTION_SECONDS, self._reread_pod)
        if (pod := self._pod(pod_uid)) and (address := address_of(pod, unready=unready)):
            return address
        raise Moved

    def dial_seconds(self, pod_uid: str) -> float:
        pod = self._pod(pod_uid)
        return NEW_POD_DIAL_SECONDS if pod and not pod.ready else DIAL_SECONDS

    def subscribe(self, handler: Callable[[Change[Any]], None]) -> None:
        self._sandboxes.subscribe(handler)
        self._pods.subscribe(handler)

    def sandbox(self, key: Key) -> RoutedSandbox | None:
        """By the cache alone."""
        there = self._runs_in(key)
        sandbox = self._sandboxes.store.get(there or key)
        if there and sandbox and short_form_of(sandbox) != key:  # anyone can write the annotation
            return None
        return sandbox

    def for_copy(self, key: Key, uid: str) -> Backend:
        """By the cache alone. It also finds a sandbox that no caller may reach."""
        sandbox, pods = self.with_pods(key)
        if sandbox is None or sandbox.deleting or sandbox.uid != uid:
            raise missing(key.name)
        return _pod_backend(key.name, sandbox, pods)

    def running_pod(self, key: Key) -> tuple[RoutedSandbox, Pod] | None:
        """By the cache alone: a Sandbox that is someone's, and the pod that a node runs for it."""
        sandbox, pods = self.with_pods(key)
        if sandbox is None or _is_hidden(sandbox):
            return None
        return next(((sandbox, pod) for pod in pods if pod.spec.node_name and not pod.ended), None)

    def with_pods(self, key: Key) -> tuple[RoutedSandbox | None, list[Pod]]:
        """By the cache alone. It also finds a sandbox that no caller may reach."""
        sandbox = self._sandboxes.store.get(key)
        return sandbox, self._pods_of(sandbox) if sandbox else []

    def sandboxes(self) -> Iterable[RoutedSandbox]:
        return self._sandboxes.store

    def pods(self) -> Iterable[Pod]:
        return self._pods.store

    def is_starting(self, key: Key) -> bool:
        """By the cache alone."""
        try:
            self._cached(key)
        except ProxyError as error:
            return error.reason == "NotReady"
        return False

    def _cached(self, key: Key) -> Backend:
        sandbox = self.sandbox(key)
        return backend_of(key.name, sandbox, self._pods_of(sandbox) if sandbox else [])

    def _pods_of(self, sandbox: RoutedSandbox) -> list[Pod]:
        return self._pods.store.lookup(_by_owner, (sandbox.namespace, sandbox.uid))

    def _runs_in(self, key: Key) -> Key | None:
        """Where a short form with a dedicated namespace runs. Callers name its own namespace."""
        sandbox = self._sandboxes.store.get(key)
        namespace = sandbox and sandbox.annotations.get(names.RUNS_IN)
        return Key(namespace, key.name) if namespace else None

    def _pod(self, uid: str) -> Pod | None:
        return next(iter(self._pods.store.lookup(_by_uid, uid)), None)

    async def _reread_pod(self, uid: str) -> None:
        if pod := self._pod(uid):
            await self._read_pod(pod.key)

    async def _read_pod(self, key: Key) -> None:
        if pod := await self._read(self._pods, key):
            self.pod_check.confirm(pod.uid)

    async def _read(self, informer: Informer[R], key: Key) -> R | None:
        self._metrics.reads.inc()
        return await informer.refresh(key)


def _by_owner(pod: Pod) -> Iterable[Hashable]:
    """With the namespace: a pod anywhere can claim any owner."""
    return [(pod.namespace, owner.uid)] if (owner := pod.controller_ref) else []


def _by_uid(pod: Pod) -> Iterable[Hashable]:
    return [pod.uid]
