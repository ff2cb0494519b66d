"""Which of a program's processes reconciles an object, and whether this one may write.

Three things decide that: the leader election, the shards, and namespaces with their own manager.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import structlog

from api.client.client import Client
from api.core import Lease
from api.errors import SetupError
from api.rbac import Permission
from api.resource import Key
from controller.process import preflight
from controller.runtime import namespaced_managers
from controller.runtime.controller import Controller
from controller.runtime.leader_election import Election, Elector, LeadershipLost
from controller.runtime.metrics import Metrics
from controller.runtime.namespaced_managers import NamespacedManagers
from controller.runtime.sharding import Shards, lease_name
from controller.runtime.worker import Workers
from informers import InformerFactory

_log = structlog.get_logger(component="manager")


def lease_permissions(election: Election, *, sharding: bool) -> list[Permission]:
    names = [election.name, *([lease_name(election)] if sharding else [])]
    return [Permission(Lease, "create"), Permission(Lease, "get", "patch", names=names)]


class Coordinator:
    """A manager's standing among the others. With no `election`, it may always write."""

    def __init__(
        self,
        election: Election | None,
        sharding: bool,
        namespace: str | None,
        yields_to: str | None,
        leading: asyncio.Event,
    ) -> None:
        if sharding and election is None:
            raise SetupError("sharding rests on leader election", "Turn that on, or sharding off.")
        self._election, self._sharding, self._namespace = election, sharding, namespace
        self._yields_to = None if namespace else yields_to or (election and election.name)
        self._leading = leading
        self.elector: Elector | None = None
        self.shards: Shards | None = None
        self._namespaced: NamespacedManagers | None = None

    def is_ours(self, sharded: bool, key: Key) -> bool:
        if self._namespaced and self._namespaced.serves(key.namespace):
            return False
        return not (sharded and self.shards) or self.shards.holds(key)

    def fence(self) -> None:
        """Call it before each write. Raises LeadershipLost."""
        if self.shards:
            self.shards.require_membership()
            if not self._leading.is_set():
                return
        if self.elector:
            self.elector.require_leadership()
        elif self._election:
            raise LeadershipLost("the election has not begun")

    def check_controllers(self, controllers: Sequence[Controller[Any]]) -> None:
        if self._sharding and not any(controller.sharded for controller in controllers):
            raise SetupError("no controller can be sharded", "Give one `sharded=True`.")

    async def prepare(
        self,
        client: Client,
        informers: InformerFactory,
        work: Sequence[Workers[Any]],
        metrics: Metrics,
    ) -> None:
        """Before the informers run. `client` must not be fenced."""
        if self._election:
            await self._prepare_election(self._election, client, work, metrics)
        if self._yields_to and not self._namespaced:
            needs = [namespaced_managers.PERMISSION]
            if cause := await preflight.why_unavailable(client, [], needs, None):
                _log.info(
                    "cannot tell which namespaces have a controller of their own", cause=cause
                )
            else:
                self._namespaced = NamespacedManagers(self._yields_to, informers, work)

    async def hand_over(self) -> None:
        """Call it only when nothing of ours is still writing."""
        if self.shards:
            await self.shards.leave()
        if self.elector:
            await self.elector.release()

    def stop(self) -> None:
        if self._namespaced:
            self._namespaced.stop()

    async def _prepare_election(
        self, election: Election, client: Client, work: Sequence[Workers[Any]], metrics: Metrics
    ) -> None:
        namespace = election.namespace or (await client.credentials.current()).namespace
        needs = lease_permissions(election, sharding=self._sharding)
        await preflight.check_permissions(client, needs, namespace)
        await preflight.check_lease_namespace(client, namespace)
        self.elector = elector = Elector(
            client, election, namespace, serves=self._namespace, sharding=self._sharding
        )
        metrics.leading.labels(election.name).set_function(lambda: elector.leading)
        if self._sharding:
            sharded = [workers for workers in work if workers.controller.sharded]
            self.shards = shards = Shards(client, election, elector, sharded)
            metrics.shards.labels(election.name).set_function(lambda: len(shards.active))
