"""Replicas that share the work, and managers that divide the namespaces."""

import asyncio
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from api import Key, Lease, ObjectMeta, Secret, SetupError
from controller import Controller, Election, LeadershipLost, Manager
from controller.runtime.leader_election import SERVES_NAMESPACE
from controller.runtime.sharding import SHARDS, shard_of, table_in
from envtest import faults

OBJECTS = 40


def election(env, name="test", namespace=None):
    timing = {"lease_seconds": 4, "renew_deadline_seconds": 3, "retry_seconds": 0.2}
    return Election(name, namespace or env.namespace, **timing)


class Replica:
    def __init__(self, env, *, sharding=True, also_as_leader=False, **options):
        self.reconciled, self.as_leader, self.gate = Counter(), set(), asyncio.Event()
        self.gate.set()
        self.remembered = {}
        options.setdefault("lease", election(env))
        self.manager = env.manager(sharding=sharding, **options)
        self.manager.add(Controller(Secret, self.reconcile, sharded=True, workers=OBJECTS))
        if also_as_leader:
            self.manager.add(Controller(Secret, self.lead, name="leader-only"))

    async def reconcile(self, obj, ctx):
        self.reconciled[obj.key] += 1
        (runs := ctx.state(obj, list)).append(1)
        self.remembered[obj.key] = len(runs)
        await self.gate.wait()

    async def lead(self, obj, ctx):
        self.as_leader.add(obj.key)

    def share(self, keys):
        return {
            key for key in keys if key in self.reconciled and self.manager.reconciles(Secret, key)
        }


async def start(env, **options):
    await env.run((replica := Replica(env, **options)).manager)
    return replica


async def objects(env):
    made = (env.create(Secret(metadata=ObjectMeta(name=f"c{n}"))) for n in range(OBJECTS))
    return {each.key for each in await asyncio.gather(*made)}


async def table(env):
    return table_in((await env.find(Lease, "test-shards")).annotations)


async def until_shared(env, *sizes):
    def is_even(found):
        return sorted(map(len, found.values())) == [*sizes]

    return await env.eventually(lambda: table(env), is_even)


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


async def test_each_object_has_one_replica_and_the_leader_runs_the_rest(env):
    replicas = [await start(env, also_as_leader=True) for _ in range(3)]
    await until_shared(env, 40, 40, 40)
    keys = await objects(env)
    await until(env, lambda: sum(len(each.reconciled) for each in replicas) >= OBJECTS)
    await env.settled()
    assert sum((each.reconciled for each in replicas), Counter()) == dict.fromkeys(keys, 1)
    assert all(each.reconciled for each in replicas)
    assert [each.as_leader for each in replicas] == [keys, set(), set()]
    sample = replicas[1].manager.metrics.registry.get_sample_value
    assert sample("sharding_shards", {"name": "test"}) == 40


async def test_a_stop_moves_only_that_share_and_what_was_remembered_is_dropped(env):
    keys, first = await objects(env), await start(env)
    await until(env, lambda: first.reconciled.keys() == keys)
    second = await start(env)
    await until_shared(env, 60, 60)
    await until(env, lambda: first.share(keys) | second.share(keys) == keys)
    moved = second.share(keys)
    await env.stop(second.manager)
    assert len(await table(env)) == 1  # at once, and not after the lease's time
    await until(env, lambda: all(first.reconciled[key] == 2 for key in moved))
    assert {key for key in keys if first.reconciled[key] == 1} == keys - moved
    assert set(first.remembered.values()) == {1}


async def test_a_shard_stays_until_its_reconcile_has_ended(env):
    first = Replica(env)
    first.gate.clear()
    keys = await objects(env)
    await env.run(first.manager)
    await until(env, lambda: first.reconciled.keys() == keys)
    second = await start(env)
    idle = len({*range(SHARDS // 2, SHARDS)} - {*map(shard_of, keys)})
    await until_shared(env, idle, SHARDS - idle)
    assert not second.reconciled
    first.gate.set()
    await until(env, lambda: second.reconciled)


async def test_a_replica_that_is_cut_off_stops_before_its_shards_move(env):
    keys, survivor = await objects(env), await start(env, kubeconfig=env.cluster.kubeconfig)
    running = asyncio.create_task((cut_off := Replica(env)).manager.run(handle_signals=False))
    await until_shared(env, 60, 60)
    await until(env, lambda: cut_off.reconciled)
    env.proxy.inject(lambda call: call.is_for(Lease), faults.drop, math.inf)
    with pytest.raises(LeadershipLost):
        await running
    assert survivor.share(keys) < keys
    await until_shared(env, SHARDS)
    await until(env, lambda: survivor.share(keys) == keys)


async def test_a_replica_stops_when_the_lease_no_longer_lists_its_shards(env):
    running = asyncio.create_task(Replica(env).manager.run(handle_signals=False))
    await env.until_exists(Lease, "test-shards")
    await until_shared(env, SHARDS)
    await env.delete(await env.find(Lease, "test-shards"))
    with pytest.raises(LeadershipLost):
        await asyncio.wait_for(running, env.timeout)


async def test_no_shard_is_taken_while_a_leader_works_on_everything(env):
    keys, plain = await objects(env), await start(env, sharding=False)
    sharded = await start(env)
    since = len(env.proxy.calls)
    await until(env, lambda: sum(c.name == "test-shards" for c in env.proxy.calls[since:]) > 5)
    assert (plain.reconciled.keys(), sharded.reconciled) == (keys, {})
    await env.stop(plain.manager)
    await until(env, lambda: sharded.reconciled.keys() == keys)


async def test_sharding_needs_an_election_and_something_to_shard(env):
    with pytest.raises(SetupError, match="leader election"):
        Manager(sharding=True)
    with pytest.raises(SetupError, match="sharded=True"):
        await env.run(env.manager(sharding=True, lease=election(env)))


@pytest.mark.parametrize("ends_by", ["lapsing", "deletion"])
async def test_a_cluster_wide_manager_leaves_a_namespace_to_its_own(env, ends_by):
    name, other = env.namespace, await env.add_namespace("other")
    own = await start(env, sharding=False, lease=election(env, name))
    wide = await start(
        env, sharding=False, also_as_leader=True, namespace=None, lease=election(env, name, other)
    )
    here, there = [
        (await env.create(Secret(metadata=ObjectMeta(name="s", namespace=namespace)))).key
        for namespace in (env.namespace, other)
    ]
    await until(env, lambda: there in wide.reconciled and here in own.reconciled)
    await env.stop(own.manager)
    assert here not in {*wide.reconciled, *wide.as_leader}
    if ends_by == "deletion":
        await env.delete(await env.find(Lease, name))
    await until(env, lambda: here in wide.reconciled and here in wide.as_leader)


@pytest.mark.parametrize("claims", ["another program", "another namespace"])
async def test_a_lease_counts_only_for_its_own_program_and_namespace(env, claims):
    name, other = env.namespace, await env.add_namespace("other")
    lease = election(env, "other") if claims == "another program" else election(env, name, other)
    await start(env, sharding=False, lease=lease)
    wide = await start(env, sharding=False, namespace=None, lease=None, yields_to=name)
    assert all(wide.manager.reconciles(Secret, Key(each, "s")) for each in (env.namespace, other))


async def test_a_watch_that_lags_takes_no_namespace_back(env):
    name = env.namespace
    await start(env, sharding=False, lease=election(env, name), kubeconfig=env.cluster.kubeconfig)
    wide = await start(env, sharding=False, namespace=None, lease=None, yields_to=name)
    async with env.proxy.hold_events(Lease):
        await until(env, lambda: any(c.name == name and c.code for c in env.proxy.calls))
        await env.settled()
        assert not wide.manager.reconciles(Secret, env.key("s"))


@pytest.mark.parametrize(("duration", "wait"), [(1, 2), (60, 120), (2**31 - 1, 600)])
async def test_a_namespace_is_taken_back_after_twice_its_leases_duration(
    env, monkeypatch, duration, wait
):
    """A tenant writes that duration, so there is a limit."""
    waits, lapsed, sleep = [], asyncio.Event(), asyncio.sleep

    async def sleep_until_lapsed(seconds):
        waits.append(seconds)
        await (lapsed.wait() if seconds else sleep(0))

    stand_in = SimpleNamespace(sleep=sleep_until_lapsed, create_task=asyncio.create_task)
    monkeypatch.setattr("controller.runtime.namespaced_managers.asyncio", stand_in)
    name = env.namespace
    metadata = ObjectMeta(name=name, labels={SERVES_NAMESPACE: name})
    spec = {"holderIdentity": "gone", "leaseDurationSeconds": duration}
    await env.create(Lease(metadata=metadata), {"spec": spec})
    wide = await start(env, sharding=False, namespace=None, lease=None, yields_to=name)
    await until(env, lambda: waits)
    assert waits == [wait]
    assert not wide.manager.reconciles(Secret, env.key("s"))
    lapsed.set()
    await until(env, lambda: wide.manager.reconciles(Secret, env.key("s")))
