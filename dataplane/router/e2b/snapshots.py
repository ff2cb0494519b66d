"""E2B's snapshots, which are used and deleted as templates. Each is a SandboxSnapshot."""

from typing import NamedTuple

from api import Key, SandboxKey, SandboxSnapshot, SandboxSnapshotSpec
from api.clock import utc_now
from dataplane.proxy.http import ProxyError
from dataplane.router.e2b.creation import Quota, created, marked, require_success
from dataplane.router.e2b.pools import find_pool
from dataplane.router.e2b.records import Held, SnapshotRecord, annotation_for, new_id, record_of
from dataplane.router.e2b.sandboxd_calls import target_in
from dataplane.router.e2b.store import OURS, Store

_UNCONFIRMED, _FOR_GOOD = "10m", "99999d"


class Taken(NamedTuple):
    snapshot: SandboxSnapshot
    record: SnapshotRecord

    def has_name(self, asked: str) -> bool:
        return asked.removesuffix(":default") in (self.snapshot.name, self.record.name or None)

    def described(self) -> dict[str, object]:
        return {"snapshotID": self.snapshot.name, "names": [*filter(None, [self.record.name])]}


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store, self._quota = store, Quota(store, store.snapshots, "snapshots")

    async def take(self, key: SandboxKey, held: Held, name: str) -> Taken:
        """As on E2B, it stays until it is deleted. One whose caller has gone expires soon."""
        store, most = self._store, key.spec.max_snapshots
        if await find_pool(store, Key(key.namespace, name)):
            raise ProxyError(409, "Conflict", f"A pool has the name {name}; choose another.")
        record = SnapshotRecord(sandbox_id=held.id, taken_at=utc_now(), name=name)
        metadata = marked(key, new_id("s", key), annotation_for(record))
        spec = SandboxSnapshotSpec(sandbox=target_in(held, 0, "").key.name, ttl=_UNCONFIRMED)
        async with self._quota.making(key, most, [metadata.name]):
            made = await created(store, SandboxSnapshot(metadata=metadata, spec=spec))
            require_success(await store.until(store.snapshots, made, lambda s: s.status.finished))
            self._quota.check(key, most)
            kept = await store.client.patch(SandboxSnapshot, made.key, {"spec": {"ttl": _FOR_GOOD}})
        return Taken(kept, record)

    async def all(self, namespace: str) -> list[Taken]:
        """The newest first."""
        listed = await self._store.client.list(SandboxSnapshot, namespace, OURS)
        kept = (each for each in listed if each.spec.ttl != _UNCONFIRMED)
        taken = [
            Taken(each, record) for each in kept if (record := record_of(each, SnapshotRecord))
        ]
        return sorted(taken, key=lambda each: each.record.taken_at, reverse=True)

    async def named(self, namespace: str, name: str) -> list[Taken]:
        """A name may have been given to several."""
        if not (found := [each for each in await self.all(namespace) if each.has_name(name)]):
            cause = f"namespace {namespace} has no pool or snapshot of that name"
            raise ProxyError(
                404, "NotFound", f"The template {name[:100]!r} was not found: {cause}."
            )
        return found

    async def delete(self, namespace: str, name: str) -> None:
        for each in await self.named(namespace, name):
            await self._store.delete(self._store.snapshots, each.snapshot)
