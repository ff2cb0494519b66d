"""One kind's cache. It merges what the watch reports with what this process has just written.

A write's reply goes into the store at once, so every reader sees it and the watch's echo is
dropped. For each key, the higher resourceVersion wins, whichever way it arrived.
"""

import asyncio
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, cast

import structlog

from api.client.client import Client
from api.errors import MalformedObject
from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from informers.reflector import Reflector, Unreadable, version_of
from informers.store import Store

_CHANGES_BETWEEN_YIELDS = 200


@dataclass(frozen=True)
class Scope:
    """Which objects of a kind to cache: by default all, in every namespace."""

    namespace: str | None = None
    selector: Selector = EVERYTHING

    def includes(self, obj: Resource) -> bool:
        elsewhere = self.namespace and obj.info.namespaced and obj.namespace != self.namespace
        return not elsewhere and self.selector.matches(obj.labels)


@dataclass(frozen=True, slots=True)
class Change(Generic[R]):
    """An add has no `old`, and a delete has no `new`. In an update both have the same UID."""

    old: R | None
    new: R | None
    initial: bool = False  # part of the first list, rather than something that just happened

    @property
    def versions(self) -> list[R]:
        return [obj for obj in (self.old, self.new) if obj is not None]


class Informer(Generic[R]):
    def __init__(self, client: Client, kind: type[R], scope: Scope) -> None:
        self._client = client
        self.kind = kind
        self.scope = scope
        self.store: Store[R] = Store()
        self.synced = asyncio.Event()
        self._reflector = Reflector(client, kind, scope.namespace, scope.selector, sink=self)
        self._handlers: list[Callable[[Change[R]], None]] = []
        self._position = 0  # the store reflects every change up to this resourceVersion
        # Both hide what replies have shown to be past, until the watch gets there too.
        self._floors: dict[Key, int] = {}  # a key's versions up to this one
        self._tombstones: dict[str, int] = {}  # all of a deleted UID; gives its last known version
        self._unreadable: dict[Key, Unreadable] = {}
        self._log = structlog.get_logger(component="informer", kind=kind.info.kind)

    async def run(self) -> None:
        await self._reflector.run()

    def subscribe(self, handler: Callable[[Change[R]], None]) -> None:
        """Call `handler` after each change to the store, starting with what it holds now."""
        self._handlers.append(handler)
        for obj in self.store:
            handler(Change(None, obj, initial=True))

    def get(self, key: Key) -> R | None:
        """Raises MalformedObject for one that exists but cannot be read: that is not "gone"."""
        if self._unreadable and key in self._unreadable:
            raise MalformedObject(f"{key}: {self._unreadable[key].error}")
        return self.store.get(key)

    # What this process learned from its own requests.

    async def refresh(self, key: Key) -> R | None:
        """Read it live. The answer goes into the store, where the newer version wins."""
        cached = self.store.get(key)
        if live := await self._client.find(self.kind, key):
            self.note_stored(live)
        elif cached:
            self.note_gone(cached)
        return live

    def note_stored(self, obj: R) -> None:
        version = version_of(obj)
        if version <= self._position:
            return
        if self.scope.includes(obj):
            self.changed(obj)
        else:
            self._hide_through(obj.key, version)

    def note_gone(self, obj: R) -> None:
        version, known = int(obj.metadata.resource_version or 0), self._known(obj.key)
        # A tombstone needs a version in scope, or no DELETED event would come to remove it.
        if known is not None and known.uid == obj.uid:
            self._tombstones[obj.uid] = version_of(known)
            version = max(version, version_of(known))
        elif version > self._position and self.scope.includes(obj):
            self._tombstones[obj.uid] = max(version, self._tombstones.get(obj.uid, 0))
        self._hide_through(obj.key, version)

    def _hide_through(self, key: Key, version: int) -> None:
        """By key, because the watch may still bring predecessors that we have never seen."""
        if version > max(self._position, self._floors.get(key, 0)):
            self._floors[key] = version
        if (known := self._known(key)) is not None and version_of(known) <= version:
            self._forget(key)

    # What the reflector reports.

    def advanced(self, version: int) -> None:
        self._position = max(self._position, version)
        self._drop_spent_floors()

    def changed(self, obj: Resource) -> None:
        version, known = version_of(obj), self._known(obj.key)
        if known is not None and version_of(known) >= version:
            return
        if version <= self._floors.get(obj.key, 0):
            return
        if obj.uid in self._tombstones:
            self._hide_through(obj.key, version)  # it still outdates a predecessor
            return
        if isinstance(obj, Unreadable):
            self._log.warning("skipping a malformed object", object=str(obj.key), error=obj.error)
            self._unreadable[obj.key] = obj
            self._remove(obj.key)
            return
        self._unreadable.pop(obj.key, None)
        if known is not None and known.uid != obj.uid:
            self._remove(obj.key)
        new = cast(R, obj)
        self._notify(Change(self.store.put(new), new, initial=not self.synced.is_set()))

    def deleted(self, obj: Resource) -> None:
        # An earlier DELETED event only says that it once left the selector.
        if version_of(obj) >= self._tombstones.get(obj.uid, 0):
            self._tombstones.pop(obj.uid, None)
        known = self._known(obj.key)
        if known is not None and version_of(known) <= version_of(obj):
            self._forget(obj.key)

    async def replace(self, objects: list[Resource], version: int) -> None:
        """Adopt a complete list, reporting what changed while no watch was open."""
        if version < self._position:  # etcd was restored from a backup: trust nothing we hold
            self._floors.clear()
            self._tombstones.clear()
            for key in self._keys():
                self._forget(key)
        for count, obj in enumerate(objects, 1):
            self.changed(obj)
            if count % _CHANGES_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        # No yield from here on: replies to our own writes arrive during the ones above.
        listed = {obj.uid for obj in objects}
        for key in self._keys():
            known = self._known(key)
            if known and known.uid not in listed and version_of(known) <= version:
                self._forget(key)
        self._drop_spent_tombstones(listed, version)
        self._position = version
        self._drop_spent_floors()
        self.synced.set()

    def _drop_spent_tombstones(self, listed_uids: set[str], version: int) -> None:
        """Keep only those whose DELETED event is still to come."""
        self._tombstones = {
            uid: last_seen
            for uid, last_seen in self._tombstones.items()
            if uid in listed_uids or last_seen > version
        }

    def _drop_spent_floors(self) -> None:
        if self._floors:
            self._floors = {key: at for key, at in self._floors.items() if at > self._position}

    def _keys(self) -> list[Key]:
        return [*(obj.key for obj in self.store), *self._unreadable]

    def _known(self, key: Key) -> Resource | None:
        return self.store.get(key) or self._unreadable.get(key)

    def _forget(self, key: Key) -> None:
        self._unreadable.pop(key, None)
        self._remove(key)

    def _remove(self, key: Key) -> None:
        if (old := self.store.remove(key)) is not None:
            self._notify(Change(old, None))

    def _notify(self, change: Change[R]) -> None:
        for handler in self._handlers:
            try:
                handler(change)
            except Exception:  # one odd object must not stop the informer
                self._log.error(
                    "a handler failed",
                    object=str(change.versions[0].key),
                    exception=traceback.format_exc(),
                )
