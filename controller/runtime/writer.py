"""Requests whose outcome goes straight into the cache, so that it is never stale for long."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import msgspec

from api.client.client import Client, Propagation, object_path
from api.errors import ApiError, NotFound, Unavailable
from api.managed_fields import last_writers
from api.model import Json
from api.resource import Key, R, Resource, object_version
from api.selectors import Selector
from controller.runtime.cache import Cache
from controller.runtime.errors import STALE_CACHE
from controller.runtime.fights import Fights, Writes
from controller.runtime.scheduling import Pace

# No object has it. The server ignores it when an apply creates, so such an apply can only create.
_NO_VERSION = "1"


class _UnconfirmedWrites(set[tuple[str, type[Resource], Key]]):
    """Writes that got no clear response: the field manager, and the object that it wrote."""


class Writer:
    """The requests of one reconcile. It guarantees three things.

    Each response goes into the cache at once, so the next reconcile reads this one's writes.
    After a lost race, the cache is brought up to date before the reconcile runs again.
    After a write with no response, its object is read live before anything new is decided.
    """

    def __init__(
        self, client: Client, cache: Cache, field_manager: str, pace: Pace, fights: Fights
    ) -> None:
        self._fights = fights
        self._pace = pace
        self._client = client
        self._cache = cache
        self.field_manager = field_manager
        self._reconciled: Resource | None = None
        self.writes = Writes()

    async def confirm_earlier_writes(self, reconciled: Resource) -> None:
        self._reconciled = reconciled
        if unconfirmed := self._cache.state.find(reconciled, _UnconfirmedWrites):
            for manager, kind, key in [*unconfirmed]:
                if manager == self.field_manager:
                    await self.fetch(kind, key)
                    unconfirmed.discard((manager, kind, key))

    async def fetch(self, kind: type[R], key: Key) -> R | None:
        informer = self._cache.tracked(kind)
        return await (informer.refresh(key) if informer else self._client.find(kind, key))

    async def fetch_all(self, kind: type[R], namespace: str | None, selector: Selector) -> list[R]:
        return [self._stored(obj) for obj in await self._client.list(kind, namespace, selector)]

    async def read_whole(self, obj: Resource) -> Json:
        """With the fields that its class lacks."""
        try:
            stored: Json = await self._client.request("GET", object_path(obj.info, obj.key))
        except NotFound:
            self._gone(obj)
            raise
        self._stored(type(obj).decode(msgspec.json.encode(stored)))
        return stored

    async def create(self, obj: R, extra: Mapping[str, Any] | None, strict: bool) -> R:
        manager = self.field_manager
        return await self._create(
            obj, lambda: self._client.create(obj, extra=extra, strict=strict, field_manager=manager)
        )

    async def apply(self, desired: R, manifest: Json, current: R | None) -> R:
        """A server-side apply to this very version of an object, or with None to a free name."""
        version = current.metadata.resource_version if current else _NO_VERSION
        conditions = {"resourceVersion": version} | ({"uid": current.uid} if current else {})
        body = manifest | {"metadata": manifest["metadata"] | conditions}

        def send() -> Awaitable[R]:
            return self._client.apply_manifest(type(desired), desired.key, body, self.field_manager)

        if current is None:
            return await self._create(desired, send)
        return self._stored(await self._change(current, "", msgspec.json.encode(manifest), send))

    async def _create(self, obj: R, send: Callable[[], Awaitable[R]]) -> R:
        if not obj.name:
            raise ValueError(
                "choose the name yourself: a lost response cannot be traced without it"
            )
        informer = self._cache.tracked(type(obj))
        position = informer.position if informer else 0
        async with self._repairing(obj):
            created = await send()
        self.writes.versions.add(object_version(created))
        self.writes.created = True
        if informer:
            informer.note_created(created, position)
        return created

    async def _change(
        self, obj: R, subresource: str, body: bytes, send: Callable[[], Awaitable[R]]
    ) -> R:
        reconciled = self._reconciled or obj
        if fields := self._fights.keeps_being_undone(reconciled.key, obj, subresource):
            # Now, because this write will take the fields from whoever it was.
            with contextlib.suppress(ApiError):
                others = last_writers(await self.read_whole(obj), subresource, self.field_manager)
                self._fights.report_opponents(reconciled, fields, others)
        async with self._repairing(obj):
            changed = await send()
        self.writes.versions.add(object_version(changed))
        if object_version(changed) != object_version(obj):
            self.writes.patched.setdefault(obj.uid, [obj]).append(changed)
            self._fights.count(reconciled.key, obj, changed, subresource, body)
        return changed

    async def patch(self, obj: R, patch: Mapping[str, Any], subresource: str = "") -> R:
        if not obj.metadata.resource_version:
            raise ValueError(f"{obj.info.kind} {obj.key} was not read from the cluster")

        def send() -> Awaitable[R]:
            return self._client.patch(
                type(obj),
                obj.key,
                patch,
                subresource=subresource,
                if_version=obj.metadata.resource_version,
                field_manager=self.field_manager,
            )

        patched = await self._change(obj, subresource, msgspec.json.encode(patch), send)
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
                unconfirmed.add((self.field_manager, kind, obj.key))
            raise

    def _stored(self, obj: R) -> R:
        if informer := self._cache.tracked(type(obj)):
            informer.note_stored(obj)
        return obj

    def _gone(self, obj: R) -> None:
        if informer := self._cache.tracked(type(obj)):
            informer.note_gone(obj)
