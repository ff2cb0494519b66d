"""Replicas share the work: each object belongs to a shard, and each shard to one replica.

One Lease holds the whole state, in two annotations for each replica: a heartbeat, and its shards.
So a round costs a replica one write, however many shards it has, and the response shows the rest.
"""

import asyncio
import contextlib
import itertools
import math
import random
import time
import zlib
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

import structlog

from api.client.client import Client
from api.core import Lease
from api.errors import AlreadyExists, ApiError, Conflict, NotFound
from api.resource import Key, ObjectMeta
from controller.runtime.leader_election import Election, Elector, LeadershipLost
from controller.runtime.worker import Workers

# Every replica must agree on this and on `shard_of`, across releases too.
SHARDS = 120
HEARTBEAT = "heartbeat.sandbox.k8s.io/"
HELD = "shards.sandbox.k8s.io/"

# While shards change hands, nobody works on them. It is random, or replicas in step would
# spoil each other's conditional writes round after round.
_HURRY = (0.05, 0.4)


def shard_of(key: Key) -> int:
    return zlib.crc32(f"{key.namespace}/{key.name}".encode()) % SHARDS


def lease_name(election: Election) -> str:
    return f"{election.name}-shards"


def table_in(annotations: Mapping[str, str]) -> dict[str, set[int]]:
    """Each replica's shards."""
    table: dict[str, set[int]] = {}
    for name, value in annotations.items():
        if name.startswith((HEARTBEAT, HELD)):
            listed = value.split(",") if name.startswith(HELD) else ()
            shards = table.setdefault(name.partition("/")[2], set())
            shards.update(int(each) for each in listed if each.isdecimal())
    return table


def quota_of(replica: str, replicas: Collection[str]) -> int:
    """An arrival raises nobody's, and a departure lowers nobody's. So no other shard moves."""
    each, left_over = divmod(SHARDS, len(replicas))
    return each + (sorted(replicas).index(replica) < left_over)


def wanted_by(replica: str, table: Mapping[str, Set[int]], quota: int) -> set[int]:
    """Its own shards up to the quota, and then those that nobody has."""
    free = set(range(SHARDS)).difference(*table.values())
    return {*[*sorted(table[replica]), *sorted(free)][:quota]}


class _Heartbeat(NamedTuple):
    value: str
    seen_at: float


class Shards:
    """Keeps this replica's fair share. No two replicas ever work on one shard.

    A shard is taken by a write that is conditional on the version which showed it free. It is freed
    by its holder, once no reconcile in it runs, or by others, once its holder's heartbeat has stood
    still for the lease's time. By then the holder has passed its renew deadline, and stopped.
    """

    def __init__(
        self, client: Client, election: Election, elector: Elector, work: Sequence[Workers[Any]]
    ) -> None:
        self._client, self._election, self._elector, self._work = client, election, elector, work
        self._key = Key(elector.key.namespace, lease_name(election))
        self._replica = elector.short_identity
        self.active: Set[int] = frozenset()
        """Those that it holds, less those that it is handing over."""
        self._beats = itertools.count()
        self._heartbeats: dict[str, _Heartbeat] = {}
        self._safe_until = -math.inf
        self._log = structlog.get_logger(component="sharding", lease=str(self._key))

    def holds(self, key: Key) -> bool:
        return shard_of(key) in self.active

    def require_membership(self) -> None:
        """Check before each write."""
        if time.monotonic() >= self._safe_until:
            raise LeadershipLost(f"lost its shards in the Lease {self._key}")

    async def join(self) -> None:
        while not (await self._beat() and time.monotonic() < self._safe_until):  # noqa: ASYNC110
            await asyncio.sleep(self._election.retry_seconds / 2)

    async def run(self) -> None:
        """Until cancelled. Raises LeadershipLost."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._safe_until - time.monotonic()):
                    self.require_membership()
                    is_moving = (lease := await self._beat()) and await self._rebalance(lease)
                    pause = self._election.retry_seconds / 2
                    await asyncio.sleep(pause * random.uniform(*_HURRY) if is_moving else pause)
            self.require_membership()

    async def leave(self) -> None:
        """Hand over at once. Call it only when nothing of ours is still writing."""
        self.active, self._safe_until = frozenset(), -math.inf
        try:
            await self._annotate(_removal_of([self._replica]))
        except ApiError as error:
            self._log.warning("could not release the shards; they will lapse", error=error.message)

    async def _beat(self) -> Lease | None:
        started, beat = time.monotonic(), {HEARTBEAT + self._replica: str(next(self._beats))}
        try:
            try:
                lease = await self._annotate(beat)
            except NotFound:
                name, namespace = self._key.name, self._key.namespace
                metadata = ObjectMeta(name=name, namespace=namespace, annotations=beat)
                lease = await self._client.create(Lease(metadata=metadata))
        except ApiError as error:
            self._log_failure(error)
            return None
        if not self.active <= table_in(lease.annotations)[self._replica]:
            self._safe_until = -math.inf  # the Lease was deleted, edited or restored from a backup
            self.require_membership()
        # From when it was sent: others start their count no earlier than that.
        self._safe_until = started + self._election.renew_deadline_seconds
        return lease

    async def _rebalance(self, lease: Lease) -> bool:
        """Return whether more is about to move."""
        table, lapsed = table_in(lease.annotations), self._lapsed(lease)
        living = {replica: shards for replica, shards in table.items() if replica not in lapsed}
        # A leader that does not shard, as during an upgrade, works on every object.
        quota = quota_of(self._replica, living) if self._elector.leader_shards else 0
        if self._elector.leader_shards is False and self.active:
            self._log.warning("giving up its shards, since the leader does not shard")
        held, wanted = table[self._replica], wanted_by(self._replica, living, quota)
        self._activate(wanted & held)
        busy = {shard_of(key) for workers in self._work for key in workers.running_keys()}
        listed = wanted | (held & busy)
        if listed != held or lapsed:
            own = {HELD + self._replica: ",".join(map(str, sorted(listed)))}
            try:
                await self._annotate(_removal_of(lapsed) | own, lease.metadata.resource_version)
            except ApiError as error:
                self._log_failure(error)
                return True
            self._activate(wanted)
        return len(listed) != quota or self._elector.leader_shards is None

    def _lapsed(self, lease: Lease) -> list[str]:
        now, earlier, self._heartbeats = time.monotonic(), self._heartbeats, {}
        for replica in table_in(lease.annotations):
            value, last = lease.annotations.get(HEARTBEAT + replica, ""), earlier.get(replica)
            self._heartbeats[replica] = (
                last if last and last.value == value else _Heartbeat(value, now)
            )
        before = now - self._election.lease_seconds
        return [replica for replica, beat in self._heartbeats.items() if beat.seen_at < before]

    def _activate(self, shards: set[int]) -> None:
        if shards != self.active:
            gained, self.active = shards - self.active, shards
            self._log.info("its share has changed", shards=len(shards), of=SHARDS)
            for workers in self._work if gained else ():
                workers.source.take_up(lambda key: shard_of(key) in gained)

    async def _annotate(self, annotations: Mapping[str, str | None], if_version: str = "") -> Lease:
        patch = {"metadata": {"annotations": annotations}}
        return await self._client.patch(Lease, self._key, patch, if_version=if_version)

    def _log_failure(self, error: ApiError) -> None:
        if not isinstance(error, AlreadyExists | Conflict):
            self._log.warning("could not reach the Lease", error=error.message)


def _removal_of(replicas: Collection[str]) -> dict[str, str | None]:
    return {prefix + replica: None for replica in replicas for prefix in (HEARTBEAT, HELD)}
