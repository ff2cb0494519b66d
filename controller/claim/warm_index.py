"""The pool members that could be handed out, kept sorted so that a pick scans no pool."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from api import Sandbox, SandboxWarmPool
from api.sandboxes import names
from informers import Change, Informer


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

    def best(self, pool: SandboxWarmPool, acceptable: Callable[[Sandbox], bool]) -> Sandbox | None:
        """Ready ones first; then from the node with the most left, to keep the pool spread out."""
        buckets = self._pools.get((pool.namespace, pool.uid), {})
        addressed = (bucket for bucket in buckets if bucket.addressed)
        for bucket in sorted(addressed, key=lambda s: (not s.ready, not s.node, -len(buckets[s]))):
            if (member := next(filter(acceptable, buckets[bucket].values()), None)) is not None:
                return member
        return None

    def has_starting(self, pool: SandboxWarmPool) -> bool:
        """Whether some member is on its way to having an address."""
        return any(
            not bucket.addressed for bucket in self._pools.get((pool.namespace, pool.uid), ())
        )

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
