"""What a campaign knows of sharded replicas, from their writes to the shards' Lease."""

from collections.abc import Collection, Iterable, Sequence

from api import Key, Lease, Resource
from controller.runtime.leader_election import Election
from controller.runtime.sharding import HEARTBEAT, HELD, SHARDS, shard_of, table_in
from envtest.proxy import Call


def _stored(calls: Sequence[Call], prefix: str) -> Iterable[tuple[Call, set[int]]]:
    """Its writes of its own heartbeat, or of its own shards."""
    for call in calls:
        if call.is_write and call.is_for(Lease) and call.code in (200, 201):
            annotations = call.json()["metadata"].get("annotations", {})
            own = {k: v for k, v in annotations.items() if k.startswith(prefix) and v is not None}
            for shards in table_in(own).values():
                yield call, shards


def shards_held(calls: Sequence[Call]) -> set[int]:
    return next((shards for _, shards in _stored(calls[::-1], HELD)), set())


def are_all_held(calls_of_each: Iterable[Sequence[Call]]) -> bool:
    """Whether the shards are shared out evenly among these replicas."""
    counts = [len(shards_held(calls)) for calls in calls_of_each]
    return sum(counts) == SHARDS and max(counts) - min(counts) <= 1


def writes_without_the_shard(
    name: str, calls: Sequence[Call], kinds: Collection[type[Resource]]
) -> Iterable[str]:
    """Only the replica that holds an object's shard may write its status."""
    beats, holdings = [*_stored(calls, HEARTBEAT)], [*_stored(calls, HELD)]
    for write in (call for call in calls if call.is_write and not call.is_for(Lease)):
        last_beat = max((c.received for c, _ in beats if c.received < write.received), default=0)
        if write.received - last_beat > Election.lease_seconds:
            yield f"{name} sent {write} after its shards had lapsed"
        if write.subresource == "status" and any(map(write.is_for, kinds)):
            earlier = [shards for call, shards in holdings if call.received < write.received]
            key = Key(write.namespace, write.name)
            if not earlier or shard_of(key) not in earlier[-1]:
                yield f"{name} sent {write} for {write.name} without holding its shard"
