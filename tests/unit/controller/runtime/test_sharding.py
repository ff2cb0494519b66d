"""How shards are shared out, with no cluster."""

from hypothesis import given
from hypothesis import strategies as st

from api import Key
from controller.runtime.sharding import (
    HEARTBEAT,
    HELD,
    SHARDS,
    quota_of,
    shard_of,
    table_in,
    wanted_by,
)


def settle(table):
    for replica in [*table, *table]:  # one round to give up shards, and one to take them
        table[replica] = wanted_by(replica, table, quota_of(replica, table))


@given(st.lists(st.integers(0, 14).map(str), max_size=40))
def test_an_arrival_or_a_departure_moves_only_that_replicas_share(comings_and_goings):
    table = {}
    for replica in comings_and_goings:
        before = dict(table)
        if table.pop(replica, None) is None:
            table[replica] = set()
        settle(table)
        for other in table.keys() - {replica}:
            assert (
                table[other] <= before[other] if replica in table else table[other] >= before[other]
            )
        if sizes := [len(shards) for shards in table.values()]:
            assert sorted(shard for shards in table.values() for shard in shards) == [
                *range(SHARDS)
            ]
            assert max(sizes) - min(sizes) <= 1


def test_an_objects_shard_is_the_same_in_every_release():
    assert [shard_of(Key("default", name)) for name in ("a", "claim-1")] == [114, 24]


def test_the_table_survives_an_edit_by_hand():
    annotations = {f"{HEARTBEAT}a": "7", f"{HELD}b": "1,x,,2", "kubectl.kubernetes.io/note": "3"}
    assert table_in(annotations) == {"a": set(), "b": {1, 2}}
