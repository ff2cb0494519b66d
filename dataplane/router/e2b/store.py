"""The API's view of the cluster, which is its only database."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from api import (
    Client,
    Conflict,
    Key,
    NotFound,
    Resource,
    SandboxClaim,
    SandboxFork,
    SandboxKey,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
    Selector,
)
from api.clock import utc_now
from api.model import Json
from api.resource import R
from api.sandboxes import names
from dataplane.proxy.http import ProxyError
from dataplane.router.e2b.errors import no_such
from dataplane.router.e2b.records import Held, Record, is_id_in
from informers import Change, Informer, InformerFactory, Scope

OURS = Selector.parse(names.API_KEY)

_ATTEMPTS = 20


class Store:
    def __init__(self, client: Client, informers: InformerFactory, namespace: str | None) -> None:
        self.client, self._namespace = client, namespace
        self.keys = informers.informer(SandboxKey, Scope(namespace))
        self.pools = informers.informer(SandboxWarmPool, Scope(namespace))
        self.templates = informers.informer(SandboxTemplate, Scope(namespace))
        self.claims = informers.informer(SandboxClaim, Scope(namespace, OURS))
        self.forks = informers.informer(SandboxFork, Scope(namespace, OURS))
        self.snapshots = informers.informer(SandboxSnapshot, Scope(namespace, OURS))
        self._waiters: dict[tuple[type, Key], set[asyncio.Event]] = {}
        self.claims.store.add_index(_by_name)
        watched: list[Informer[Any]] = [self.claims, self.forks, self.snapshots]
        for informer in watched:
            informer.store.add_index(by_api_key)
            informer.subscribe(self._note_change)

    def serves(self, namespace: str) -> bool:
        return self._namespace in (None, namespace)

    def is_paused(self, claim: Key) -> bool:
        held = Held.of(self.claims.store.get(claim), utc_now())
        return bool(held and held.record.paused)

    def cached(self, sandbox_id: str) -> Held | None:
        claims = self.claims.store.lookup(_by_name, sandbox_id)
        return Held.of(next(iter(claims), None), utc_now())

    async def find(self, key: Key) -> Held | None:
        """Live, since the caller may just have changed it through another replica."""
        return Held.of(await self.claims.refresh(key), utc_now()) if is_id_in(key) else None

    async def get(self, key: Key) -> Held:
        if (held := await self.find(key)) is None:
            raise no_such("sandbox", key.name)
        return held

    async def update(
        self, held: Held, change: Callable[[Record], Record], spec: Json | None = None
    ) -> Held:
        """`change` gets the latest record. `spec` has more fields of the claim's to set."""
        uid = held.claim.uid
        for _ in range(_ATTEMPTS):
            if (record := change(held.record).replace(confirmed=True)) == held.record:
                return held
            key, version = held.claim.key, held.claim.metadata.resource_version
            (patch := record.patch(held.record))["spec"] |= spec or {}
            with contextlib.suppress(Conflict, NotFound):
                claim = await self.client.patch(SandboxClaim, key, patch, if_version=version)
                self.claims.note_stored(claim)
                return Held(claim, record)
            if (held := await self.get(key)).claim.uid != uid:
                raise no_such("sandbox", key.name)
        raise ProxyError(503, "Busy", "Too many calls are changing this sandbox at once.")

    async def delete(self, informer: Informer[R], obj: R) -> None:
        with contextlib.suppress(NotFound, Conflict):
            if await self.client.delete(obj) is None and obj.uid:
                informer.note_gone(obj)

    async def until(self, informer: Informer[R], made: R, holds: Callable[[R], object]) -> R:
        """By the watch, so that the cache then also has whatever was created before `made`."""
        place, was_seen = (informer.kind, made.key), False
        self._waiters.setdefault(place, set()).add(changed := asyncio.Event())
        try:
            while True:
                seen = informer.store.get(made.key)
                if seen and seen.uid == made.uid and not seen.deleting:
                    if holds(seen):
                        return seen
                    was_seen = True
                elif was_seen or informer.position >= int(made.metadata.resource_version):
                    raise ProxyError(
                        409, "Deleted", f"{made.name} was deleted before it was ready."
                    )
                await changed.wait()
                changed.clear()
        finally:
            self._waiters[place].remove(changed)
            if not self._waiters[place]:
                del self._waiters[place]

    def _note_change(self, change: Change[Any]) -> None:
        obj = change.versions[-1]
        for changed in self._waiters.get((type(obj), obj.key), ()):
            changed.set()


def by_api_key(obj: Resource) -> Iterable[Hashable]:
    return [Key(obj.namespace, obj.labels.get(names.API_KEY, ""))]


def _by_name(claim: SandboxClaim) -> Iterable[Hashable]:
    return [claim.name] if is_id_in(claim.key) else []
