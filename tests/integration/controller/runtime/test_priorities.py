"""What goes first, what waits, and how many requests a claim costs."""

import asyncio
import collections
import math
import time

import pytest
import yaml

from api import Client, ConfigMap, Forbidden, ObjectMeta, Pod, Sandbox, SandboxClaim
from api.client.apply import apply, delete_manifest
from api.sandboxes import names
from controller import Controller, child_of, slow_start
from controller.runtime.scheduling import scheduler
from controller.sandbox import priority as urgency
from controller.warmpool import reconciler as pools
from envtest import faults
from hack.bench.meters import dispatched
from sandboxctl.install.manifests import NAMESPACE
from tests.support import (
    ROOT,
    claim,
    members,
    pool,
    ready,
    ready_pool,
    restricted_kubeconfig,
    template,
    write_to,
)
from workqueue import Priority

WARM_CLAIM = {
    "PATCH sandboxes": 1,  # the take
    "PATCH sandboxclaims/status": 1,  # the commit
    "PATCH pods": 1,
    "PATCH sandboxclaims": 1,
    "POST events": 1,
    "POST sandboxes": 1,
    "POST pods": 1,
    "PATCH sandboxes/status": 2,  # the claimed one's generation, and the new one's Ready
}


def job(name):
    return ConfigMap(metadata=ObjectMeta(name=name))


def by_name(obj, cache):
    return Priority.__members__.get(obj.name.partition("-")[0].upper(), Priority.NORMAL)


def jobs(reconcile, **options):
    async def only_ours(obj, ctx):
        if obj.name != "kube-root-ca.crt" and not obj.controller_ref:
            await reconcile(obj, ctx)

    return Controller(ConfigMap, only_ours, priority=by_name, **options)


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


@pytest.mark.parametrize("count", [1, 20])
async def test_a_warm_claim_costs_nine_writes_and_no_read(env, monkeypatch, count):
    # However slow this machine is, the refill then ends before a passing state is written.
    monkeypatch.setattr(pools, "_COUNTS_LAG_SECONDS", 60)
    monkeypatch.setattr(urgency, "_MEMBER_START_SECONDS", 60)
    await env.start_sandbox_controllers()
    await ready_pool(env, count)
    earlier = len(env.proxy.calls)

    await asyncio.gather(*(ready(env, claim(f"c{n}")) for n in range(count)))
    await env.settled()

    made = collections.Counter(str(c) for c in env.proxy.calls[earlier:] if not c.is_watch)
    assert made == {request: times * count for request, times in WARM_CLAIM.items()}


async def test_nothing_comes_between_the_take_and_the_commit(sandboxes, monkeypatch):
    env = sandboxes
    monkeypatch.setattr(scheduler, "NORMAL_WAIT_SECONDS", 60)
    await ready_pool(env)
    earlier = len(env.proxy.writes)
    commit = write_to(SandboxClaim, "PATCH", "status")
    env.proxy.inject(commit, faults.before(lambda: asyncio.sleep(0.3)))
    await ready(env, claim())
    await env.settled()
    take, slow_commit, after, *_ = env.proxy.writes[earlier:]
    assert (str(take), commit(slow_commit)) == ("PATCH sandboxes", True)
    assert after.received - slow_commit.received > 0.29


async def test_a_stuck_claim_stops_neither_the_refill_nor_a_pods_protection(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 2)
    unstuck = asyncio.Event()
    stuck = env.proxy.inject(write_to(Sandbox, "PATCH"), faults.before(unstuck.wait))
    await env.create(claim("stuck"))
    await stuck.fired.wait()
    bound = await ready(env, claim())
    pod = await env.client.get(Pod, bound.sandbox_key)
    await env.until(pod, lambda p: names.SAFE_TO_EVICT not in p.annotations)
    await members(env, warm, lambda found: sum(m.ready for m in found) == 2)
    await env.until(bound, lambda c: names.FIRST_READY_AT in c.annotations)
    await env.until_event(bound, "SandboxAdopted")
    unstuck.set()


async def test_a_dip_that_lasts_is_written_to_the_pool_and_its_members(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 2)
    async with env.node.hold():
        await ready(env, claim())
        await env.until(warm, lambda p: (p.status.replicas, p.status.ready_replicas) == (2, 1))
        await members(env, warm, lambda found: all(m.status.conditions for m in found))


async def test_work_starts_in_order_of_priority(env, monkeypatch):
    monkeypatch.setattr(scheduler, "NORMAL_WAIT_SECONDS", 60)
    monkeypatch.setattr(scheduler, "IDLE_WAIT_SECONDS", 60)
    passes, resume = [], asyncio.Event()

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        await resume.wait()

    manager = await env.start(jobs(reconcile, workers=1))
    for name in ("first", "idle", "low", "normal", "high"):
        made = await env.create(job(name))
        await until(env, lambda key=made.key: passes and manager.cache.get(ConfigMap, key))
    resume.set()
    await env.settled()
    assert passes == ["first", "high", "normal", "low", "idle"]


async def test_a_claim_that_waited_for_the_leader_goes_before_the_settled_ones(env):
    first = await env.start_sandbox_controllers()
    await ready_pool(env, 1)
    await env.stop(first)
    await env.create(template("other"))
    await env.create(pool("other", "other", replicas=5))
    pending = await env.create(claim())
    earlier = len(env.proxy.writes)
    await env.start_sandbox_controllers()
    await env.until(pending, lambda c: c.ready)
    order = [str(call) for call in env.proxy.writes[earlier:]]
    assert "POST sandboxes" not in order[: order.index("PATCH sandboxes")]


async def test_deferred_changes_share_one_write(env):
    async def reconcile(obj, ctx):
        wanted = obj.data.get("wanted")
        if obj.data.get("seen") != wanted and not ctx.defer(1.0):
            await ctx.patch(obj, {"data": {"seen": wanted}})

    made = await env.create(job("job"))
    await env.start(jobs(reconcile))
    started = time.monotonic()
    for wanted in "abc":
        await env.patch(made, {"data": {"wanted": wanted}})
    await env.settled()
    assert (await env.get(made)).data["seen"] == "c"
    assert env.proxy.writes[0].received - started > 0.99
    assert len(env.proxy.writes) < 3


async def test_a_deferred_write_that_keeps_failing_backs_off(env):
    async def reconcile(obj, ctx):
        if not ctx.defer():
            await ctx.patch(obj, {"data": {"done": "yes"}})

    env.proxy.inject(write_to(ConfigMap, "PATCH"), faults.refuse(500), math.inf)
    await env.start(jobs(reconcile))
    await env.create(job("job"))
    await until(env, lambda: len(env.proxy.writes) >= 9)
    assert env.proxy.writes[8].received - env.proxy.writes[7].received > 0.5


async def test_hung_background_writes_hold_up_neither_each_other_nor_urgent_work(env):
    resume, served = asyncio.Event(), []

    async def reconcile(obj, ctx):
        if obj.name == "high":
            served.append(obj.name)
        elif not obj.data:
            await ctx.patch(obj, {"data": {"done": "yes"}})

    env.proxy.inject(write_to(ConfigMap, "PATCH"), faults.before(resume.wait), math.inf)
    await env.start(jobs(reconcile, workers=8))
    for number in range(10):
        await env.create(job(f"low-{number}"))
    await until(env, lambda: len(env.proxy.writes) == 7)
    await env.create(job("high"))
    await until(env, lambda: served)
    assert len(env.proxy.writes) == 7
    resume.set()


@pytest.mark.parametrize(
    ("flood", "other"),
    [("high", "low"), ("high", "normal"), ("normal", "idle"), ("normal", "high")],
)
async def test_a_flood_that_fills_every_worker_starves_nothing(env, monkeypatch, flood, other):
    monkeypatch.setattr(scheduler, "IDLE_WAIT_SECONDS", 0.3)
    served, ended = [], asyncio.Event()

    async def reconcile(obj, ctx):
        served.append(obj.name)
        if obj.name == "high-stuck":  # so that all else counts as held back
            await ended.wait()
        elif obj.name != other and not ended.is_set():
            await asyncio.sleep(0.05)
            await ctx.touch(obj)

    await env.start(jobs(reconcile, workers=8))
    if other == "high":
        await env.create(job("high-stuck"))
    for number in range(30):
        await env.create(job(f"{flood}-{number}"))
    await env.create(job(other))
    await until(env, lambda: other in served)
    ended.set()


async def test_without_a_priority_the_check_at_start_uses_every_worker(env):
    running, resume = [], asyncio.Event()

    async def reconcile(obj, ctx):
        running.append(time.monotonic())
        await resume.wait()

    for number in range(40):
        await env.create(job(f"job-{number}"))
    await env.start(Controller(ConfigMap, reconcile, workers=40))
    await until(env, lambda: len(running) == 40)
    resume.set()
    assert running[39] - running[0] < 1


async def test_a_callback_that_fails_on_one_object_stops_nothing(env):
    served = set()

    async def reconcile(obj, ctx):
        served.add(obj.name)

    await env.create(job("odd"))
    callbacks = {"priority": lambda obj, _: obj.data["no"], "rest_seconds": lambda obj: 1 / 0}
    await env.start(Controller(ConfigMap, reconcile, **callbacks))
    await env.create(job("next"))
    await until(env, lambda: {"odd", "next"} <= served)


async def test_the_writes_of_a_background_pass_are_paced(env, monkeypatch):
    monkeypatch.setattr(scheduler, "_BACKGROUND_PERMIT_SECONDS", 60)
    monkeypatch.setattr(scheduler.ConcurrencyLimit, "value", 3)
    in_flight, most = 0, 0

    async def count(forward):
        nonlocal in_flight, most
        in_flight += 1
        most = max(most, in_flight)
        await asyncio.sleep(0.05)
        reply = await forward()
        in_flight -= 1
        return reply

    async def reconcile(obj, ctx):
        children = [ConfigMap(metadata=child_of(obj, f"child-{n}")) for n in range(31)]
        await slow_start(ctx.ensure, children)

    env.proxy.inject(write_to(ConfigMap, "PATCH"), count, math.inf)
    await env.start(jobs(reconcile))
    await env.create(job("low"))
    await until(env, lambda: len(env.proxy.writes) == 31)
    assert most == 3


async def test_the_shipped_flow_schemas_sort_the_controllers_requests(env, tmp_path):
    text = (ROOT / "config/flowcontrol/flowcontrol.yaml").read_text()
    manifests = [*yaml.safe_load_all(text.replace(NAMESPACE, env.namespace))]
    account = "agent-sandbox-controller"
    await env.cluster.kubectl("create", "serviceaccount", account, "-n", env.namespace)
    kubeconfig = await restricted_kubeconfig(env, tmp_path, account)
    here = f"namespaces/{env.namespace}"
    expected = {
        ("PATCH", f"/apis/{names.GROUP}/v1beta1/{here}/sandboxes/a"): "claims",
        (
            "PATCH",
            f"/apis/{names.EXTENSIONS_GROUP}/v1beta1/{here}/sandboxclaims/a/status",
        ): "claims",
        ("PATCH", f"/api/v1/{here}/pods/a"): "claims",
        ("POST", f"/api/v1/{here}/pods"): "bulk",
        ("PATCH", f"/apis/coordination.k8s.io/v1/{here}/leases/a"): "lease",
    }

    async def schemas_of(client, method, path):
        before = await dispatched(env.client)
        with pytest.raises(Forbidden):  # it is sorted before it is authorized
            await client.request(method, path, {})
        return [name for name in await dispatched(env.client) - before if "sandbox" in name]

    for manifest in manifests:
        await apply(env.client, manifest)
    try:
        async with Client(kubeconfig) as client:
            for request, schema in expected.items():
                await env.eventually(
                    lambda request=request: schemas_of(client, *request),
                    [f"agent-sandbox-{schema}"].__eq__,
                )
    finally:
        for manifest in manifests:
            await delete_manifest(env.client, manifest)
