"""One informer for each kind and scope, however many parts of a process want it."""

import asyncio
from collections.abc import Iterator
from typing import Any

from api.client.client import Client
from api.resource import R, Resource
from informers.informer import Informer, Scope

_WHOLE_CLUSTER = Scope()


class InformerFactory:
    """Shares informers, so that a process has one watch and one store for each kind and scope."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._informers: dict[tuple[type[Resource], Scope], Informer[Any]] = {}
        self._started = False

    def __iter__(self) -> Iterator[Informer[Any]]:
        return iter(self._informers.values())

    def informer(self, kind: type[R], scope: Scope = _WHOLE_CLUSTER) -> Informer[R]:
        if (kind, scope) not in self._informers:
            if self._started:
                raise RuntimeError(f"ask for the {kind.__name__} informer before the factory runs")
            self._informers[kind, scope] = informer = Informer(self._client, kind, scope)
            informer.on_restore = self._relist_all
        return self._informers[kind, scope]

    async def run(self) -> None:
        """Run every informer until cancelled. If one dies, all do."""
        self._started = True
        async with asyncio.TaskGroup() as tasks:
            for informer in self:
                tasks.create_task(informer.run(), name=f"informer/{informer.kind.info.kind}")

    @property
    def synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self)

    @property
    def current(self) -> bool:
        return all(informer.current for informer in self)

    def _relist_all(self) -> None:
        """The other kinds were restored too, and their watches may not have noticed."""
        for informer in self:
            informer.relist()

    async def wait_until_synced(self) -> None:
        for informer in list(self):
            await informer.synced.wait()
