"""Requests whose outcome goes straight into the cache, so that it is never stale for long."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeAlias

from api.client.client import Client, Propagation
from api.errors import NotFound, Unavailable
from api.resource import Key, R, Resource
from api.selectors import Selector
from controller.runtime.cache import Cache
from controller.runtime.errors import STALE_CACHE
from controller.runtime.scheduling import Pace

ObjectVersion: TypeAlias = tuple[str, str]  # UID and resourceVersion


def object_version(obj: Resource) -> ObjectVersion:
    return obj.uid, obj.metadata.resource_version


class _UnconfirmedWrites(set[tuple[str, type[Resource], Key]]):
    """Writes that got no clear response: the field manager, and the object that it wrote."""


class Writer:
    """The requests of one reconcile. It guarantees three things.

    Each response goes into the cache at once, so the next reconcile reads this one's writes.
    After a lost race, the cache is brought up to date before the reconcile runs again.
    After a write with no response, its object is read live before anything new is decided.
    """

    def __init__(self, client: Client, cache: Cache, field_manager: str, pace: Pace) -> None:
        self._pace = pace
        self._client = client
        self._cache = cache
        self._field_manager = field_manager
        self._reconciled: Resource | None = None
        self.written: set[ObjectVersion] = set()

    async def confirm_earlier_writes(self, reconciled: Resource) -> None:
        self._reconciled = reconciled
        if unconfirmed := self._cache.state.find(reconciled, _UnconfirmedWrites):
            for manager, kind, key in [*unconfirmed]:
                if manager == self._field_manager:
                    await self.fetch(kind, key)
                    unconfirmed.discard((manager, kind, key))

    async def fetch(self, kind: type[R], key: Key) -> R | None:
        informer = self._cache.tracked(kind)
        return await (informer.refresh(key) if informer else self._client.find(kind, key))

    async def fetch_all(self, kind: type[R], namespace: str | None, selector: Selector) -> list[R]:
        return [self._stored(obj) for obj in await self._client.list(kind, namespace, selector)]

    async def create(self, obj: R, extra: Mapping[str, Any] | None, strict: bool) -> R:
        if not obj.name:
            raise ValueError(
                "choose the name yourself: a lost response cannot be traced without it"
            )
        informer = self._cache.tracked(type(obj))
        position = informer.position if informer else 0
        async with self._repairing(obj):
            created = await self._client.create(
                obj, extra=extra, strict=strict, field_manager=self._field_manager
            )
        self.written.add(object_version(created))
        if informer:
            informer.note_created(created, position)
        return created

    async def patch(self, obj: R, patch: Mapping[str, Any], subresource: str = "") -> R:
        if not obj.metadata.resource_version:
            raise ValueError(f"{obj.info.kind} {obj.key} was not read from the cluster")
        async with self._repairing(obj):
            patched = await self._client.patch(
                type(obj),
                obj.key,
                patch,
                subresource=subresource,
                if_version=obj.metadata.resource_version,
                field_manager=self._field_manager,
            )
        self.written.add(object_version(patched))
        last_finalizer_went = (
            obj.deleting and obj.metadata.finalizers and not patched.metadata.finalizers
        )
        if last_finalizer_went and object_version(patched) == object_version(obj):
            self._gone(obj)  # the server deleted it rather than store a new version
            return patched
        return self._stored(patched)

    async def delete(self, obj: R, *, if_unchanged: bool, propagation: Propagation) -> R | None:
        remaining = None
        with contextlib.suppress(NotFound):
            async with self._repairing(obj):
                remaining = await self._client.delete(
                    obj, if_unchanged=if_unchanged, propagation=propagation
                )
        # With no version, someone else's delete overtook this one.
        if remaining is None or not remaining.metadata.resource_version:
            self._gone(obj)
            return None
        return self._stored(remaining)

    @contextlib.asynccontextmanager
    async def _repairing(self, obj: Resource) -> AsyncIterator[None]:
        kind = type(obj)
        try:
            async with self._pace():
                yield
        except STALE_CACHE:
            informer = self._cache.tracked(kind)
            cached = informer.store.get(obj.key) if informer else None
            version = cached.metadata.resource_version if cached else ""
            if informer and version == obj.metadata.resource_version:  # the watch is behind
                await self.fetch(kind, obj.key)
            raise
        except (Unavailable, asyncio.CancelledError):  # cancelling does not call a request back
            if self._reconciled:
                unconfirmed = self._cache.state.of(self._reconciled, _UnconfirmedWrites)
                unconfirmed.add((self._field_manager, kind, obj.key))
            raise

    def _stored(self, obj: R) -> R:
        if informer := self._cache.tracked(type(obj)):
            informer.note_stored(obj)
        return obj

    def _gone(self, obj: R) -> None:
        if informer := self._cache.tracked(type(obj)):
            informer.note_gone(obj)
