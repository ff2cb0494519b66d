"""From changes to keys: what controller-runtime calls sources, predicates and event handlers."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from api.resource import Key, ObjectVersion, R, Resource, object_version
from controller.runtime.cache import Cache
from controller.runtime.context import Services
from controller.runtime.controller import Controller, KeySource, Watch, always, no_keys, same_key
from controller.runtime.errors import WaitingError
from controller.runtime.fights import Writes
from controller.runtime.ownership import remote_owner
from controller.runtime.tasks import keep_running, name_of
from informers import Change
from informers.callbacks import FAILURES, log_failure
from workqueue import Priority

T = TypeVar("T")

_KEYS_BETWEEN_YIELDS = 500


class Source(Generic[R]):
    """Puts keys in one controller's queue, at their priority, from watches, timers and `sources`.

    It calls the author's predicates and mapping functions, and survives whatever they raise.
    Before `start` it queues nothing, or a standby would collect every key that ever existed.
    """

    def __init__(self, controller: Controller[R], services: Services) -> None:
        self._controller = controller
        self._cache = cache = services.cache
        self._queue = services.queue
        self._clock = services.clock
        self._fights = services.fights
        self._started = False
        self._is_ours = services.is_ours
        self._state_classes = services.state_classes
        self._loads = 0
        self._taken_up: asyncio.Queue[Callable[[Key], bool]] = asyncio.Queue()
        self._held: dict[Key, set[ObjectVersion | None]] = {}
        self._own_watch = Watch(controller.kind, same_key, controller.when)
        self._objects = cache.track(controller.kind).store
        children = [Watch(kind, self._owner_key) for kind in controller.children]
        for kind in controller.owns_elsewhere:
            cache.own_elsewhere(kind, controller.kind)
        watches: list[Watch[Any]] = [self._own_watch, *children, *controller.watches]
        for kind in controller.kinds:  # all first, since `subscribe` may call a mapping function
            cache.track(kind)
        for kind in dict.fromkeys(controller.kinds):
            if its_watches := [w for w in watches if w.kind is kind and w.keys is not no_keys]:
                cache.track(kind).subscribe(functools.partial(self._on_change, its_watches))

    @property
    def loading(self) -> bool:
        """True while it queues every object, or all that have just become its own."""
        return self._loads > 0 or not self._taken_up.empty()

    def reconciles(self, key: Key) -> bool:
        return self._started and self._is_ours(key)

    def take_up(self, keys: Callable[[Key], bool]) -> None:
        """These were someone else's until now, so what was remembered of them is out of date."""
        if self._started:
            for obj in self._objects if self._state_classes else ():
                for make in self._state_classes if keys(obj.key) else ():
                    self._cache.state.pop(obj, make)
            self._taken_up.put_nowait(keys)

    async def start(self) -> None:
        self._started = True
        await self._enqueue_all()

    async def run(self) -> None:
        """Follow the timer and the controller's `sources`, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._enqueue_taken_up())
            for source in self._controller.sources:
                follow = functools.partial(self._follow, source)
                tasks.create_task(keep_running(name_of(source), follow))
            while seconds := self._controller.resync_seconds:
                await self._clock.sleep(seconds)
                await self._enqueue_all()

    async def _follow(self, source: KeySource) -> None:
        async for key in source(self._cache):
            self.enqueue(Key(*key))
            await asyncio.sleep(0)  # it may never have to wait for one

    async def _enqueue_taken_up(self) -> None:
        while True:
            await self._enqueue_all(await self._taken_up.get())

    async def _enqueue_all(self, keys: Callable[[Key], bool] = lambda key: True) -> None:
        self._loads += 1
        for count, obj in enumerate(self._objects, 1):
            if keys(obj.key):
                self._on_change([self._own_watch], Change(None, obj, initial=True))
            if count % _KEYS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        self._loads -= 1

    def enqueue(self, key: Key) -> None:
        if self.reconciles(key) and self._objects.get(key) is not None:
            self._queue.add(key, self.priority_of(key))

    def enqueue_after(self, key: Key, seconds: float) -> None:
        self._queue.add_after(key, seconds, self.retry_priority_of(key))

    @contextlib.contextmanager
    def holding_changes(self, key: Key, writes: Writes) -> Iterator[None]:
        """Around a reconcile. Changes count at its end, at the priority that the key has then."""
        changes = self._held[key] = set()
        try:
            yield
        except WaitingError:  # which is no failure, and has no backoff
            raise
        except BaseException:
            # Its own writes, such as the error in its status, must not cut the backoff short.
            changes -= writes.versions
            raise
        finally:
            del self._held[key]
            if obj := self._objects.get(key):
                changes -= self._fights.review(obj, writes, changes)
            if writes.need_no_reconcile:
                changes -= writes.versions
            if changes:
                only_its_own = changes <= writes.versions and self._queue.has_deferred(key)
                self._queue.add(key, Priority.IDLE if only_its_own else self.priority_of(key))

    def priority_of(self, key: Key) -> Priority:
        rank = self._controller.priority
        return self._call(
            rank and (lambda obj: Priority(rank(obj, self._cache))), key, Priority.NORMAL
        )

    def retry_priority_of(self, key: Key) -> Priority:
        """For timers and retries: what expires or keeps failing must not hold up all else."""
        return min(Priority.NORMAL, self.priority_of(key))

    def rest_seconds_of(self, key: Key) -> float:
        rest = self._controller.rest_seconds
        asked = self._call(rest and (lambda obj: _finite(rest(obj))), key, 0.0)
        return max(asked, self._fights.rest_seconds(key))

    def _on_change(self, watches: list[Watch[Any]], change: Change[Any]) -> None:
        if not self._started:
            return
        for key in self._keys_for(watches, change):
            if self._objects.get(key) is None:
                self._queue.drop(key)
            elif key in self._held:
                self._held[key].add(change.new and object_version(change.new))
            elif self._is_ours(key):
                priority = self.priority_of(key)
                routine = change.initial and priority is Priority.NORMAL
                self._queue.add(key, Priority.IDLE if routine else priority)

    def _passes_predicate(self, watch: Watch[Any], change: Change[Any]) -> bool:
        # No predicate may hide an object's own deletion, or a finalizer would hold it for ever.
        deleting = watch is self._own_watch and (change.new is None or change.new.deleting)
        try:
            return bool(deleting or watch.when(change) or change.rewound)
        except FAILURES:
            self._log_failure("a predicate failed; reconciling anyway", change.versions[0])
            return True

    def _keys_for(self, watches: list[Watch[Any]], change: Change[Any]) -> dict[Key, None]:
        """In the order given, so that whatever has waited longest is queued first."""
        keys: dict[Key, None] = {}
        versions = change.versions
        for watch in watches:
            counts = watch.when is always or self._passes_predicate(watch, change)
            for obj in versions if counts else ():
                try:
                    for key in watch.keys(obj, self._cache):
                        keys[key if type(key) is Key else Key(*key)] = None
                except FAILURES:
                    self._log_failure("a watch's `keys` failed", obj)
        return keys

    def _owner_key(self, child: Resource, cache: Cache) -> Iterable[Key]:
        key = child.controller_key(self._controller.kind)
        if self._controller.owns_elsewhere and (owner := remote_owner(child)):
            key = owner.key if owner.resource == self._controller.kind.info.qualified_name else None
        return (key,) if key else ()

    def _call(self, callback: Callable[[R], T] | None, key: Key, default: T) -> T:
        if callback is None or (obj := self._objects.get(key)) is None:
            return default
        try:
            return callback(obj)
        except FAILURES:
            self._log_failure("a callback failed", obj)
            return default

    def _log_failure(self, message: str, obj: Resource) -> None:
        log_failure(
            message, controller=self._controller.label, kind=obj.info.kind, object=str(obj.key)
        )


def _finite(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise ValueError(f"{seconds} is not a number of seconds")
    return float(seconds)
