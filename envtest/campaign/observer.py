"""Records a namespace straight from the API server. It shares no code with the informers."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from api import ApiError, Client, Resource
from api.errors import Expired
from api.selectors import EVERYTHING
from envtest.campaign.history import Step

_RETRY_SECONDS = 0.1
_WATCH_SECONDS = 600


class _Stored(NamedTuple):
    obj: Resource
    encoded: bytes


class Observer:
    """Keeps every version of every object of some kinds, for the invariants to check.

    It watches the API server without the proxy, so no injected fault can hide a change from it.
    """

    def __init__(self, client: Client, namespace: str, kinds: Iterable[type[Resource]]) -> None:
        self._client = client
        self._namespace = namespace
        self._by_uid: dict[type[Resource], dict[str, _Stored]] = {kind: {} for kind in kinds}
        self._resume_from: dict[type[Resource], str] = {}
        self._steps: list[Step[Any]] = []

    async def start(self) -> None:
        for kind in self._by_uid:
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
            if _revisions(live) != _revisions(stored.obj for stored in objects.values()):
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
                metadata = msgspec.json.decode(event.object, type=_Versioned).metadata
                self._resume_from[kind] = metadata.resource_version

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
        old = known.pop(obj.uid).obj if obj.uid in known else None
        if not gone:
            known[obj.uid] = _Stored(obj, encoded)
        if old is None or _revisions([old]) != _revisions([obj]):
            self._steps.append(
                Step(int(obj.metadata.resource_version), obj, old, None if gone else obj)
            )


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _Versioned(msgspec.Struct):
    metadata: _Version


def _revisions(objects: Iterable[Resource]) -> set[tuple[str, str]]:
    return {(obj.uid, obj.metadata.resource_version) for obj in objects}
