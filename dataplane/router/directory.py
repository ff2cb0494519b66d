"""Finds a sandbox's pod in the cache, and asks the API server whenever the cache could mislead.

A client may hear that a sandbox is Ready before our watch does, so a refusal is checked live. And
a dead pod's address goes to other tenants, so the pod is checked before each new connection.
"""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from typing import Any

from cachetools import TTLCache

from api import ApiError, Client, Key, MalformedObject, Pod, Selector
from api.resource import R
from api.sandboxes import names
from api.sandboxes.sandbox import tracked_key
from api.sandboxes.short_form import short_form_of
from controller import Permission
from dataplane.router.metrics import RouterMetrics
from dataplane.router.refusal import Moved, Refusal, missing, unsure
from dataplane.router.routes import Backend, RoutedSandbox, address_of, backend_of
from dataplane.router.settings import Settings
from informers import Change, Informer, InformerFactory, Scope
from workqueue import TokenBucket

PERMISSIONS = [Permission(kind, "get", "list", "watch") for kind in (RoutedSandbox, Pod)]

_READ_SECONDS = 5
# No address passes from a serving pod to another this fast.
_CONFIRMATION_SECONDS = 1
# Anyone can ask for names that do not exist. Past this rate, the watch gets a second to answer.
_RECHECKS_A_SECOND = 50
_WATCH_LAG_SECONDS = 1
_POLL_SECONDS = 0.02


class Directory:
    def __init__(self, client: Client, settings: Settings, metrics: RouterMetrics) -> None:
        self._settings, self._metrics = settings, metrics
        namespace = settings.namespace or None
        self.informers = InformerFactory(client)
        self._sandboxes = self.informers.informer(RoutedSandbox, Scope(namespace))
        self._pods = self.informers.informer(Pod, Scope(namespace, Selector.parse(names.NAME_HASH)))
        self._pods.store.add_index(_by_owner)
        self._pods.store.add_index(_by_uid)
        self._rechecks = TokenBucket(_RECHECKS_A_SECOND, 2 * _RECHECKS_A_SECOND)
        self._confirmed: TTLCache[str, bool] = TTLCache(100_000, _CONFIRMATION_SECONDS)
        self._confirming = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def find(self, key: Key, *, afresh: bool = False) -> Backend:
        if not afresh:
            with contextlib.suppress(Refusal):
                return self._cached(key)
        if self._settings.namespace not in ("", key.namespace):
            raise missing(key.name)
        if self._rechecks.take(1):
            await self._reread(key)
            return self._cached(key)
        deadline = time.monotonic() + _WATCH_LAG_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(Refusal):
                return self._cached(key)
        return self._cached(key)

    async def _reread(self, key: Key) -> None:
        async with _asking():
            await self._read(self._sandboxes, key)
            if (there := self._signposted(key)) and not self._settings.namespace:
                await self._read(self._sandboxes, key := there)
            if sandbox := self._sandboxes.get(key):
                await self._read_pod(tracked_key(sandbox))

    async def address_to_dial(self, pod_uid: str) -> str:
        """Raises Moved unless the pod still serves."""
        if not self._settings.trust_cache:
            async with _asking(), self._confirming.setdefault(pod_uid, asyncio.Lock()):
                if pod_uid not in self._confirmed and (pod := self._pod(pod_uid)):
                    await self._read_pod(pod.key)
        if (pod := self._pod(pod_uid)) and (address := address_of(pod)):
            return address
        raise Moved

    def doubt(self, backend: Backend) -> None:
        self._confirmed.pop(backend.pod_uid, None)

    def subscribe(self, handler: Callable[[Change[Any]], None]) -> None:
        self._sandboxes.subscribe(handler)
        self._pods.subscribe(handler)

    def sandbox(self, key: Key) -> RoutedSandbox | None:
        """By the cache alone."""
        there = self._signposted(key)
        sandbox = self._sandboxes.store.get(there or key)
        if there and sandbox and short_form_of(sandbox) != key:  # anyone can put up a signpost
            return None
        return sandbox

    def is_starting(self, key: Key) -> bool:
        """By the cache alone."""
        try:
            self._cached(key)
        except Refusal as refusal:
            return refusal.reason == "NotReady"
        return False

    def _cached(self, key: Key) -> Backend:
        sandbox = self.sandbox(key)
        owned = (
            self._pods.store.lookup(_by_owner, (sandbox.namespace, sandbox.uid)) if sandbox else []
        )
        return backend_of(key.name, sandbox, owned)

    def _signposted(self, key: Key) -> Key | None:
        """A short form in a dedicated namespace is addressed, and authorized, at home."""
        sandbox = self._sandboxes.store.get(key)
        namespace = sandbox and sandbox.annotations.get(names.RUNS_IN)
        return Key(namespace, key.name) if namespace else None

    def _pod(self, uid: str) -> Pod | None:
        return next(iter(self._pods.store.lookup(_by_uid, uid)), None)

    async def _read_pod(self, key: Key) -> None:
        if pod := await self._read(self._pods, key):
            self._confirmed[pod.uid] = True

    async def _read(self, informer: Informer[R], key: Key) -> R | None:
        self._metrics.reads.inc()
        return await informer.refresh(key)


@contextlib.asynccontextmanager
async def _asking() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_READ_SECONDS):
            yield
    except (ApiError, MalformedObject, TimeoutError):
        raise unsure("where the sandbox is") from None


def _by_owner(pod: Pod) -> Iterable[Hashable]:
    """With the namespace: a pod anywhere can claim any owner."""
    return [(pod.namespace, owner.uid)] if (owner := pod.controller_ref) else []


def _by_uid(pod: Pod) -> Iterable[Hashable]:
    return [pod.uid]
