"""Everything that happened in a trial, in the order that etcd stored it, and its recorder."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias

from api import ApiError, Client, Key, Resource
from api.errors import Expired
from api.resource import R
from api.selectors import EVERYTHING
from envtest.env import versions_of
from envtest.proxy import Call

_RETRY_SECONDS = 0.1
_WATCH_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Step(Generic[R]):
    """One change to one object. A create has no `old`, and a removal has no `new`."""

    version: int
    obj: R
    """The object after the change, or its last state."""
    old: R | None
    new: R | None

    @property
    def starts_deletion(self) -> bool:
        return (
            self.old is not None and not self.old.deleting and (not self.new or self.new.deleting)
        )

    def __str__(self) -> str:
        verb = "removed" if self.new is None else "changed" if self.old else "created"
        return f"{self.obj.info.kind} {self.obj.key} {verb} at version {self.version}"


class World:
    """The objects that existed at one moment."""

    def __init__(self) -> None:
        self._objects: dict[type[Resource], dict[Key, Any]] = defaultdict(dict)

    def get(self, kind: type[R], key: Key | None) -> R | None:
        return self._objects[kind].get(key) if key else None

    def list(self, kind: type[R]) -> Sequence[R]:
        return [*self._objects[kind].values()]

    def apply(self, step: Step[Any]) -> None:
        objects = self._objects[type(step.obj)]
        if step.new is None:
            del objects[step.obj.key]
        else:
            objects[step.obj.key] = step.new


@dataclass(frozen=True)
class History:
    """The changes of a trial, and what an invariant needs to excuse some of them."""

    steps: Sequence[Step[Any]]
    """Each has `old`, `new`, `obj` and `starts_deletion`."""
    deleted_by_test: Callable[[Step[Any]], bool]
    """Whether the workload or the harness asked for this deletion, rather than a controller."""
    contested: bool
    """Whether two controllers ran at once with no election."""
    late_writes: Sequence[Call]
    """Writes that the harness delivered after their sender had died or moved on."""

    def replay(self, *kinds: type[R]) -> Iterator[tuple[Step[R], World]]:
        """Each change to these kinds, with the objects of all kinds as that change left them."""
        world = World()
        for step in self.steps:
            world.apply(step)
            if isinstance(step.obj, kinds):
                yield step, world


# Yields a sentence for each violation.
Invariant: TypeAlias = Callable[[History], Iterable[str]]


class _Stored(NamedTuple):
    obj: Resource
    encoded: bytes


class Observer:
    """Keeps every version of every object of some kinds, for the invariants to check.

    It watches the API server without the proxy, so no injected fault can hide a change from it.
    It shares no code with the informers. With no namespace, it leaves out what was there at start.
    """

    def __init__(
        self, client: Client, namespace: str | None, kinds: Iterable[type[Resource]]
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._by_uid: dict[type[Resource], dict[str, _Stored]] = {kind: {} for kind in kinds}
        self._resume_from: dict[type[Resource], str] = {}
        self._steps: list[Step[Any]] = []
        self._earlier: set[str] = set()

    async def start(self) -> None:
        for kind in self._by_uid:
            if self._namespace is None:
                self._earlier |= {obj.uid for obj in await self._client.list(kind)}
            await self._list(kind)

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, self._by_uid))

    def steps(self) -> list[Step[Any]]:
        """All kinds share one etcd here, so their versions are in one order."""
        return sorted(self._steps, key=lambda step: step.version)

    def objects(self) -> list[tuple[str, bytes]]:
        """The kind and the whole JSON of what exists now."""
        return [
            (kind.info.kind, stored.encoded)
            for kind, objects in self._by_uid.items()
            for stored in objects.values()
        ]

    async def is_current(self) -> bool:
        for kind, objects in self._by_uid.items():
            live = await self._client.list(kind, self._namespace)
            live = [obj for obj in live if obj.uid not in self._earlier]
            if versions_of(live) != versions_of(stored.obj for stored in objects.values()):
                return False
        return True

    async def _follow(self, kind: type[Resource]) -> None:
        while True:
            try:
                if kind not in self._resume_from:
                    await self._list(kind)
                await self._watch(kind)
            except Expired:  # only after a restart, and the trial stands still for that
                self._resume_from.pop(kind, None)
            except ApiError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _watch(self, kind: type[Resource]) -> None:
        events = self._client.watch(
            kind, self._namespace, EVERYTHING, after=self._resume_from[kind], seconds=_WATCH_SECONDS
        )
        async with contextlib.aclosing(events):
            async for event in events:
                if event.type != "BOOKMARK":
                    self._record(kind, bytes(event.object), gone=event.type == "DELETED")
                self._resume_from[kind] = Resource.decode(event.object).metadata.resource_version

    async def _list(self, kind: type[Resource]) -> None:
        [page] = [page async for page in self._client.pages(kind, self._namespace, EVERYTHING, 0)]
        listed = {kind.decode(item).uid: bytes(item) for item in page.items or ()}
        known = self._by_uid[kind]
        for uid in known.keys() - listed.keys():
            last = known.pop(uid).obj
            self._steps.append(Step(int(page.metadata.resource_version), last, last, None))
        for encoded in listed.values():
            self._record(kind, encoded, gone=False)
        self._resume_from[kind] = page.metadata.resource_version

    def _record(self, kind: type[Resource], encoded: bytes, gone: bool) -> None:
        obj, known = kind.decode(encoded), self._by_uid[kind]
        if obj.uid in self._earlier:
            return
        old = known.pop(obj.uid).obj if obj.uid in known else None
        if not gone:
            known[obj.uid] = _Stored(obj, encoded)
        if old is None or versions_of([old]) != versions_of([obj]):
            self._steps.append(
                Step(int(obj.metadata.resource_version), obj, old, None if gone else obj)
            )
