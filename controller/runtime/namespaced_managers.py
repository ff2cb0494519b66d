"""A cluster-wide manager leaves alone a namespace in which the same program runs for itself."""

import asyncio
from collections.abc import Sequence
from typing import Any

import structlog

from api.core import Lease
from api.rbac import Permission
from api.selectors import Selector
from controller.runtime.leader_election import SERVES_NAMESPACE, Election
from controller.runtime.worker import Workers
from informers import Change, InformerFactory, Scope

PERMISSION = Permission(Lease, "get", "list", "watch")

_RETRY_SECONDS, _LONGEST_WAIT_SECONDS = 5, 600

_log = structlog.get_logger(component="manager")


class NamespacedManagers:
    """Knows one by its Lease, which has our Lease's name and says which namespace it serves.

    A Lease counts only for its own namespace, so nobody can take another's from us.
    """

    def __init__(
        self, lease_name: str, informers: InformerFactory, work: Sequence[Workers[Any]]
    ) -> None:
        self._lease_name, self._work = lease_name, work
        self._lapses: dict[str, asyncio.Task[None]] = {}
        self._leases = informers.informer(Lease, Scope(selector=Selector.parse(SERVES_NAMESPACE)))
        self._leases.subscribe(self._note)

    def stop(self) -> None:
        for lapse in self._lapses.values():
            lapse.cancel()

    def serves(self, namespace: str) -> bool:
        return namespace in self._lapses

    def _note(self, change: Change[Lease]) -> None:
        lease = change.versions[-1]
        if lease.name != self._lease_name:
            return
        if change.new is None or lease.labels[SERVES_NAMESPACE] != lease.namespace:
            self._end(lease.namespace)
        # One that was released keeps its time, so that a restart moves nothing.
        elif lease.spec.holder_identity:
            if earlier := self._lapses.get(lease.namespace):
                earlier.cancel()
            else:
                _log.info("leaving a namespace to its own controller", namespace=lease.namespace)
            self._lapses[lease.namespace] = asyncio.create_task(self._lapse(lease))

    async def _lapse(self, lease: Lease) -> None:
        """A renewal cancels it. So does one that the watch has missed, once it is read live."""
        # Twice its time, so that its own standby comes first. A tenant may have written that time.
        seconds = lease.spec.lease_duration_seconds or Election.lease_seconds
        await asyncio.sleep(min(2 * seconds, _LONGEST_WAIT_SECONDS))
        while True:
            try:
                await self._leases.refresh(lease.key)
                break
            except Exception as error:
                _log.warning("could not read a Lease", lease=str(lease.key), error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(0)  # for that cancellation to arrive
        self._end(lease.namespace)

    def _end(self, namespace: str) -> None:
        if lapse := self._lapses.pop(namespace, None):
            lapse.cancel()
            _log.info("a namespace has no controller of its own any more", namespace=namespace)
            for workers in self._work:
                workers.source.take_up(lambda key: key.namespace == namespace)
