"""One kind's cache. It merges what the watch reports with what this process has just written.

A write's response goes into the store at once, so every reader sees it and the watch's echo is
dropped. For each key, the higher resourceVersion wins, whichever way it arrived. Only a restore of
etcd turns versions back. A list that contradicts what was known before it shows one, and then wins.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, cast

import structlog

from api.client.client import Client
from api.errors import MalformedObject
from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from informers.callbacks import FAILURES, log_failure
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

    @property
    def rewound(self) -> bool:
        """An update to an earlier state, because etcd was restored from a backup."""
        return bool(self.old and self.new and version_of(self.new) <= version_of(self.old))


class _Past(NamedTuple):
    """What was known when a list was asked for. Unless etcd was restored, the list is later."""

    version: int
    floors: dict[Key, int]
    deleted_uids: set[str]


class Informer(Generic[R]):
    """Keeps `store` equal to the server's objects of one kind, and tells handlers of each change.

    Handlers run in order, on the event loop, with the store already changed. They may miss an
    intermediate version, but never the last. An object never goes back to an earlier version,
    unless etcd did.
    """

    def __init__(self, client: Client, kind: type[R], scope: Scope) -> None:
        self._client = client
        self.kind = kind
        self.scope = scope
        self.store: Store[R] = Store()
        self.synced = asyncio.Event()
        self.on_restore: Callable[[], None] = self.relist
        """Called at a sign that etcd was restored."""
        self._relist_asked = False
        self._interruption: asyncio.Timeout | None = None
        self._before_list = _Past(0, {}, set())
        self._reflector = Reflector(client, kind, scope.namespace, scope.selector, sink=self)
        self._handlers: list[Callable[[Change[R]], None]] = []
        self._position = 0  # the store reflects every change up to this resourceVersion
        # Both hide what responses have shown to be past, until the watch gets there too.
        self._floors: dict[Key, int] = {}  # a key's versions up to this one
        self._tombstones: dict[str, int] = {}  # all of a deleted UID; gives its last known version
        self._unreadable: dict[Key, Unreadable] = {}
        self._log = structlog.get_logger(component="informer", kind=kind.info.kind)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._interruption:
                        await self._reflector.run()
                finally:
                    self._interruption = None

    @property
    def current(self) -> bool:
        """False while it waits for a list: at start, and after an outage or a restore of etcd."""
        return not (self._reflector.needs_list or self._relist_asked)

    @property
    def position(self) -> int:
        return self._position

    def relist(self) -> None:
        """Leave the watch, or the wait before a retry, and list now."""
        self._relist_asked = True
        if self._interruption and not (self._interruption.expired() or self._reflector.listing):
            self._interruption.reschedule(0)

    def subscribe(self, handler: Callable[[Change[R]], None]) -> None:
        """Call `handler` after each change to the store, starting with what it holds now."""
        self._handlers.append(handler)
        for obj in self.store:
            self._call(handler, Change(None, obj, initial=True))

    def get(self, key: Key) -> R | None:
        """Raises MalformedObject for one that exists but cannot be read: that is not "gone"."""
        if self._unreadable and key in self._unreadable:
            raise MalformedObject(f"{key}: {self._unreadable[key].error}")
        return self.store.get(key)

    # What this process learned from its own requests.

    async def refresh(self, key: Key) -> R | None:
        """Read it live. The response goes into the store, where the newer version wins."""
        cached = self.store.get(key)
        if live := await self._client.find(self.kind, key):
            if cached and version_of(live) < version_of(cached):
                self._suspect_restore()
            self.note_stored(live)
        elif cached:
            self.note_gone(cached)
        return live

    def note_created(self, obj: R, position_before: int) -> None:
        """`position_before` is what `position` was when the request was sent."""
        if version_of(obj) <= position_before:
            self._suspect_restore()
        self.note_stored(obj)

    def _suspect_restore(self) -> None:
        if not self._relist_asked:
            self.on_restore()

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
        self._put(obj, known)

    def _put(self, obj: Resource, known: Resource | None) -> None:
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

    def list_begins(self) -> None:
        versions = [*map(version_of, self.store), *self._floors.values()]
        self._before_list = _Past(max(versions, default=0), {**self._floors}, {*self._tombstones})

    async def replace(self, objects: list[Resource], version: int) -> None:
        """Adopt a complete list, reporting what changed while no watch was open."""
        if self._is_contradicted_by(objects, version):
            self._log.warning(
                "versions went back, as after a restore of etcd; rebuilding the cache"
            )
            self._suspect_restore()
            self._rewind(objects, version)
        for count, obj in enumerate(objects, 1):
            self.changed(obj)
            if count % _CHANGES_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        # No yield from here on: responses to our own writes arrive during the ones above.
        listed = {obj.uid for obj in objects}
        for key in self._keys():
            known = self._known(key)
            if known and known.uid not in listed and version_of(known) <= version:
                self._forget(key)
        self._drop_spent_tombstones(listed, version)
        self._position = version
        self._drop_spent_floors()
        self._relist_asked = False
        self.synced.set()

    def _is_contradicted_by(self, objects: list[Resource], version: int) -> bool:
        """A restore may also raise the revision, so the list's own version is not enough."""
        past = self._before_list
        if version < max(self._position, past.version):
            return True
        for obj in objects if self.synced.is_set() else ():
            known, listed = self._known(obj.key), version_of(obj)
            if known is not None and listed < version_of(known) <= version:
                return True
            if obj.uid in past.deleted_uids or listed <= past.floors.get(obj.key, 0):
                return True
        return False

    def _rewind(self, objects: list[Resource], version: int) -> None:
        """In one step, so that no reader sees two histories mixed. What is the same stays."""
        self._floors.clear()
        self._tombstones.clear()
        self._position = version
        listed = {obj.key for obj in objects}
        for key in self._keys():
            if key not in listed:
                self._forget(key)
        for obj in objects:
            if obj != (known := self._known(obj.key)):
                self._put(obj, known)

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
            self._call(handler, change)

    def _call(self, handler: Callable[[Change[R]], None], change: Change[R]) -> None:
        try:
            handler(change)
        except FAILURES:
            key = change.versions[0].key
            log_failure("a handler failed", kind=self.kind.info.kind, object=str(key))
