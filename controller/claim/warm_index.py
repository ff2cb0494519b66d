"""The pool members that could be handed out, kept sorted so that a pick scans no pool."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from api import Sandbox, SandboxWarmPool
from api.sandboxes import names
from informers import Change, Informer


class _Shelf(NamedTuple):
    pool: tuple[str, str]  # namespace and UID: a successor of the same name has other members
    addressed: bool
    ready: bool
    node: str


def _shelf_of(sandbox: Sandbox) -> _Shelf | None:
    owner, status = sandbox.controller_ref, sandbox.status
    if owner is None or not owner.is_a(SandboxWarmPool) or sandbox.deleting or sandbox.suspended:
        return None
    if not (names.POOL_HASH in sandbox.labels and names.TEMPLATE_HASH in sandbox.labels):
        return None
    if status.reason("Ready") not in ("", "DependenciesReady", "DependenciesNotReady"):
        return None
    pool = (sandbox.namespace, owner.uid)
    return _Shelf(pool, bool(status.pod_ips), sandbox.ready, status.node_name)


def became_available(change: Change[Sandbox]) -> bool:
    before, after = (
        _shelf_of(sandbox) if sandbox else None for sandbox in (change.old, change.new)
    )
    return after is not None and after.addressed and after != before


class Stock:
    def __init__(self, sandboxes: Informer[Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._pools: dict[tuple[str, str], dict[_Shelf, OrderedDict[str, Sandbox]]] = {}
        self._reserved: set[str] = set()
        sandboxes.subscribe(self._update)

    def best(self, pool: SandboxWarmPool, acceptable: Callable[[Sandbox], bool]) -> Sandbox | None:
        """Ready ones first; then from the node with the most left, to keep the pool spread out."""
        shelves = self._pools.get((pool.namespace, pool.uid), {})
        addressed = (shelf for shelf in shelves if shelf.addressed)
        for shelf in sorted(addressed, key=lambda s: (not s.ready, not s.node, -len(shelves[s]))):
            if (member := next(filter(acceptable, shelves[shelf].values()), None)) is not None:
                return member
        return None

    def has_starting(self, pool: SandboxWarmPool) -> bool:
        """Whether some member is on its way to having an address."""
        return any(not shelf.addressed for shelf in self._pools.get((pool.namespace, pool.uid), ()))

    @contextlib.contextmanager
    def reserved(self, member: Sandbox) -> Iterator[None]:
        """Keep our other workers off a member while one takes it. Safety does not rest on this."""
        self._reserved.add(member.uid)
        self._unshelve(member)
        try:
            yield
        finally:
            self._reserved.discard(member.uid)
            if (latest := self._sandboxes.store.get(member.key)) is not None:
                self._shelve(latest)

    def _update(self, change: Change[Sandbox]) -> None:
        if change.old and (change.new is None or _shelf_of(change.old) != _shelf_of(change.new)):
            self._unshelve(change.old)
        if change.new:
            self._shelve(change.new)

    def _shelve(self, sandbox: Sandbox) -> None:
        if sandbox.uid not in self._reserved and (shelf := _shelf_of(sandbox)):
            shelves = self._pools.setdefault(shelf.pool, {})
            shelves.setdefault(shelf, OrderedDict())[sandbox.uid] = sandbox

    def _unshelve(self, sandbox: Sandbox) -> None:
        shelf = _shelf_of(sandbox)
        if shelf is None or shelf not in (shelves := self._pools.get(shelf.pool, {})):
            return
        shelves[shelf].pop(sandbox.uid, None)
        if not shelves[shelf]:
            del shelves[shelf]
        if not shelves:
            del self._pools[shelf.pool]
