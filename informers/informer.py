"""One kind's cache. It merges what the watch reports with what this process has just written.

A write's reply goes into the store at once, so every reader sees it and the watch's echo is
dropped. For each key, the higher resourceVersion wins, whichever way it arrived.
"""

import asyncio
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, cast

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


class _Tombstone(NamedTuple):
    """Hides an object that we know has left, until the watch says so too."""

    last_seen: int
    hides_through: float


class Informer(Generic[R]):
    def __init__(self, client: Client, kind: type[R], scope: Scope) -> None:
        self.kind = kind
        self.scope = scope
        self.store: Store[R] = Store()
        self.synced = asyncio.Event()
        self._reflector = Reflector(client, kind, scope.namespace, scope.selector, sink=self)
        self._handlers: list[Callable[[Change[R]], None]] = []
        self._position = 0  # the store reflects every change up to this resourceVersion
        self._tombstones: dict[str, _Tombstone] = {}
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

    def note_stored(self, obj: R) -> None:
        version = version_of(obj)
        if version <= self._position:
            return
        if self.scope.includes(obj):
            self.changed(obj)
        elif (cached := self.store.get(obj.key)) and version_of(cached) < version:
            self._bury(cached, hides_through=version)

    def note_gone(self, obj: R) -> None:
        cached = self.store.get(obj.key)
        if cached is not None and cached.uid == obj.uid:
            self._bury(cached, hides_through=math.inf)

    def _bury(self, obj: R, hides_through: float) -> None:
        self._tombstones[obj.uid] = _Tombstone(version_of(obj), hides_through)
        self._remove(obj.key)

    # What the reflector reports.

    def advanced(self, version: int) -> None:
        self._position = max(self._position, version)

    def changed(self, obj: Resource) -> None:
        version, known = version_of(obj), self._known(obj.key)
        if known is not None and version_of(known) >= version:
            return
        if (tombstone := self._tombstones.get(obj.uid)) and version <= tombstone.hides_through:
            return
        if isinstance(obj, Unreadable):
            self._log.warning("skipping a malformed object", object=str(obj.key), error=obj.error)
            self._unreadable[obj.key] = obj
            self._remove(obj.key)
            return
        self._unreadable.pop(obj.key, None)
        if known is not None and known.uid != obj.uid:
            self._bury_predecessor(obj.key)
        new = cast(R, obj)
        self._notify(Change(self.store.put(new), new, initial=not self.synced.is_set()))

    def _bury_predecessor(self, key: Key) -> None:
        """Its last events may still come, after its successor has gone as well."""
        if (predecessor := self.store.get(key)) is not None:
            self._bury(predecessor, hides_through=math.inf)

    def deleted(self, obj: Resource) -> None:
        self._tombstones.pop(obj.uid, None)
        known = self._known(obj.key)
        if known is not None and version_of(known) <= version_of(obj):
            self._forget(obj.key)

    async def replace(self, objects: list[Resource], version: int) -> None:
        """Adopt a complete list, reporting what changed while no watch was open."""
        if version < self._position:  # etcd was restored from a backup: trust nothing we hold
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
        self.synced.set()

    def _drop_spent_tombstones(self, listed_uids: set[str], version: int) -> None:
        """Keep only those whose DELETED event is still to come."""
        self._tombstones = {
            uid: tombstone
            for uid, tombstone in self._tombstones.items()
            if tombstone.hides_through > version
            and (uid in listed_uids or tombstone.last_seen > version)
        }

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
