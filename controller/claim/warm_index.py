"""The pool members that could be handed out, kept sorted so that a pick scans no pool."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from api import Key, Sandbox, SandboxWarmPool
from api.sandboxes import names
from informers import Change, Informer

# For one of our own. Past that, replicas take from the far end.
_MOST_SEARCHED = 200


class _Bucket(NamedTuple):
    pool: tuple[str, str]  # namespace and UID: a successor of the same name has other members
    addressed: bool
    ready: bool
    node: str


def _bucket_of(sandbox: Sandbox) -> _Bucket | None:
    owner, status = sandbox.controller_ref, sandbox.status
    if owner is None or not owner.is_a(SandboxWarmPool) or sandbox.deleting or sandbox.suspended:
        return None
    if names.AWAITING_FILES in sandbox.annotations:
        return None
    if not (names.POOL_HASH in sandbox.labels and names.TEMPLATE_HASH in sandbox.labels):
        return None
    if status.reason("Ready") not in ("", "DependenciesReady", "DependenciesNotReady"):
        return None
    pool = (sandbox.namespace, owner.uid)
    return _Bucket(pool, bool(status.pod_ips), sandbox.ready, status.node_name)


def became_available(change: Change[Sandbox]) -> bool:
    before, after = (
        _bucket_of(sandbox) if sandbox else None for sandbox in (change.old, change.new)
    )
    return after is not None and after.addressed and after != before


class WarmIndex:
    """Follows the informer, so it always agrees with the cache. It only suggests a member."""

    def __init__(self, sandboxes: Informer[Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._pools: dict[tuple[str, str], dict[_Bucket, OrderedDict[str, Sandbox]]] = {}
        self._reserved: set[str] = set()
        sandboxes.subscribe(self._update)

    def best(
        self,
        pool: SandboxWarmPool,
        acceptable: Callable[[Sandbox], bool],
        is_ours: Callable[[Key], bool],
    ) -> Sandbox | None:
        """Ready ones first; then from the node with the most left, to keep the pool spread out.

        Under sharding, each replica starts with those in its own shards, so that they seldom race.
        """
        buckets = self._of(pool)
        addressed = (bucket for bucket in buckets if bucket.addressed)
        for bucket in sorted(addressed, key=lambda s: (not s.ready, not s.node, -len(buckets[s]))):
            members = buckets[bucket].values()
            ours = (member for member in islice(members, _MOST_SEARCHED) if is_ours(member.key))
            if member := next(filter(acceptable, chain(ours, reversed(members))), None):
                return member
        return None

    def count_available(self, pool: SandboxWarmPool) -> int:
        return sum(len(members) for each, members in self._of(pool).items() if each.addressed)

    def starting(self, pool: SandboxWarmPool) -> Iterator[Sandbox]:
        """The members that are on their way to having an address. Those with a node come first."""
        buckets = self._of(pool)
        for bucket in sorted((b for b in buckets if not b.addressed), key=lambda b: not b.node):
            yield from buckets[bucket].values()

    def _of(self, pool: SandboxWarmPool) -> dict[_Bucket, OrderedDict[str, Sandbox]]:
        return self._pools.get((pool.namespace, pool.uid), {})

    @contextlib.contextmanager
    def reserved(self, member: Sandbox) -> Iterator[None]:
        """Keep our other workers off a member while one takes it. Safety does not rest on this."""
        self._reserved.add(member.uid)
        self._remove(member)
        try:
            yield
        finally:
            self._reserved.discard(member.uid)
            if (latest := self._sandboxes.store.get(member.key)) is not None:
                self._add(latest)

    def _update(self, change: Change[Sandbox]) -> None:
        if change.old and (change.new is None or _bucket_of(change.old) != _bucket_of(change.new)):
            self._remove(change.old)
        if change.new:
            self._add(change.new)

    def _add(self, sandbox: Sandbox) -> None:
        if sandbox.uid not in self._reserved and (bucket := _bucket_of(sandbox)):
            buckets = self._pools.setdefault(bucket.pool, {})
            buckets.setdefault(bucket, OrderedDict())[sandbox.uid] = sandbox

    def _remove(self, sandbox: Sandbox) -> None:
        bucket = _bucket_of(sandbox)
        if bucket is None or bucket not in (buckets := self._pools.get(bucket.pool, {})):
            return
        buckets[bucket].pop(sandbox.uid, None)
        if not buckets[bucket]:
            del buckets[bucket]
        if not buckets:
            del self._pools[bucket.pool]
