"""A manager whose caches, Lease, loop or own tasks let it down, and what it leaves on objects."""

import asyncio
import json
import math
import time

import pytest
import yaml

from api import (
    Client,
    Condition,
    ConfigMap,
    Lease,
    Namespace,
    NamespaceTerminating,
    NotServed,
    ObjectMeta,
    Sandbox,
    Service,
    ServicePort,
    ServiceSpec,
)
from api.sandboxes import KINDS
from controller import Controller, Election, Finalizer, LeadershipLost, RetryError, child_of
from envtest import faults
from tests.support import pod_of, pod_template, ready, sandbox, whole, write_to, writes
from workqueue import TokenBucket

RENEWAL = write_to(Lease, "PATCH")
FOR_EVER = faults.before(lambda: asyncio.Event().wait())


async def eventually(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


def electing(env, deadline=60, **options):
    timing = {"lease_seconds": deadline + 1, "renew_deadline_seconds": deadline}
    election = Election("leader", env.namespace, retry_seconds=0.05, **timing)
    return env.manager(lease=election, **options)


def renewals(env):
    return sum(RENEWAL(call) and call.code == 200 for call in env.proxy.calls)


async def test_no_pass_runs_until_every_cache_has_synced(env):
    children_seen, listing = [], asyncio.Event()

    async def reconcile(obj, ctx):
        children_seen.append(len(ctx.cache.owned_by(obj, ConfigMap)))

    owner = await env.create(sandbox())
    await env.create(ConfigMap(metadata=child_of(owner)))
    env.proxy.inject(lambda call: call.is_for(ConfigMap), faults.before(listing.wait))
    manager = env.manager()
    manager.add(Controller(Sandbox, reconcile, owns=[ConfigMap]))
    starting = asyncio.create_task(env.run(manager))
    await eventually(env, lambda: manager.cache.get(Sandbox, owner.key))
    edited = await env.patch(owner, {"metadata": {"labels": {"edited": ""}}})
    await eventually(env, lambda: manager.cache.get(Sandbox, owner.key) == edited)
    assert children_seen == []
    listing.set()
    await starting
    await env.settled()
    assert children_seen == [1]


async def test_one_hung_renewal_is_given_up_in_time_to_keep_the_lease(env):
    hung = env.proxy.inject(RENEWAL, FOR_EVER)
    manager = await env.run(electing(env))
    await eventually(env, lambda: renewals(env))
    assert hung.fired.is_set()
    sample = manager.metrics.registry.get_sample_value
    assert sample("leader_election_master_status", {"name": "leader"}) == 1


async def test_a_leader_whose_renewals_hang_exits_at_its_deadline(env, monkeypatch):
    monkeypatch.setattr("controller.runtime.manager._LEASE_REQUEST_SECONDS", 600)
    env.proxy.inject(RENEWAL, FOR_EVER, times=math.inf)
    manager = electing(env, deadline=2)
    with pytest.raises(LeadershipLost):
        await asyncio.wait_for(manager.run(handle_signals=False), 2 * env.timeout)
    assert manager.working.is_set()


@pytest.mark.parametrize(("tokens", "arriving"), [(1000, 64), (1, 1)], ids=["slots", "rate limit"])
async def test_renewals_are_not_stuck_behind_busy_requests(env, tokens, arriving):
    answering = asyncio.Event()
    env.proxy.inject(lambda call: call.name == "busy", faults.before(answering.wait), math.inf)
    manager = await env.run(electing(env, request_limit=TokenBucket(rate=0.001, burst=tokens)))
    async with asyncio.TaskGroup() as tasks:
        backlog = [
            tasks.create_task(manager.client.find(ConfigMap, env.key("busy"))) for _ in range(120)
        ]
        await eventually(env, lambda: sum(c.name == "busy" for c in env.proxy.calls) == arriving)
        before = renewals(env)
        await eventually(env, lambda: renewals(env) >= before + 3)
        assert all(request.cancel() for request in backlog)  # none had finished


async def test_a_blocked_loop_shows_in_the_lag_metric(env):
    async def blocking(obj, ctx):
        time.sleep(0.8)  # noqa: ASYNC251 - blocking is the point

    def long_lags():
        sample = manager.metrics.registry.get_sample_value
        short = sample("event_loop_lag_seconds_bucket", {"le": "0.5"})
        return sample("event_loop_lag_seconds_count") - short

    manager = await env.start(Controller(Sandbox, blocking))
    before = long_lags()
    await env.create(sandbox())
    await env.settled()
    assert await env.eventually(lambda: asyncio.sleep(0, long_lags() - before)) >= 1


@pytest.mark.parametrize("cause", ["dead informer", "cancellation"])
async def test_a_manager_that_is_brought_down_leaves_no_task_behind(env, monkeypatch, cause):
    began = asyncio.Event()

    async def endless(obj, ctx):
        began.set()
        await asyncio.Event().wait()

    def managers_tasks():
        tasks = asyncio.all_tasks() - earlier
        return [task for task in tasks if "RequestHandler" not in repr(task)]  # not the proxy's

    await env.create(sandbox())
    earlier = asyncio.all_tasks()
    manager = electing(env)
    manager.add(Controller(Sandbox, endless, owns=[ConfigMap]))
    running = asyncio.create_task(manager.run(handle_signals=False))
    await eventually(env, began.is_set)
    if cause == "cancellation":
        running.cancel()
    else:
        # No object or handler can kill one, so its loop itself must fail.
        monkeypatch.setattr("informers.reflector.Reflector.run", lambda _: 1 / 0)
        manager.cache.track(ConfigMap).relist()
    await eventually(env, running.done)
    with pytest.raises(asyncio.CancelledError if cause == "cancellation" else ZeroDivisionError):
        running.result()
    assert managers_tasks() == []


@pytest.mark.parametrize("ending", ["cancelled", "server error"])
async def test_a_write_that_landed_without_an_answer_is_not_made_again(env, ending):
    limits = []

    async def reconcile(obj, ctx):
        if not ctx.cache.owned_by(obj, ConfigMap):
            async with asyncio.timeout(None) as limit:
                limits.append(limit)
                await ctx.create(ConfigMap(metadata=child_of(obj, f"attempt-{len(limits)}")))
        await ctx.set_condition(obj, Condition.true("Ready", "Done"))

    async def land_it(forward):
        await forward()
        if ending == "server error":
            return await faults.refuse(500)(forward)
        limits[0].reschedule(0)
        return await FOR_EVER(forward)

    await env.start(Controller(Sandbox, reconcile, owns=[ConfigMap]))
    env.proxy.inject(write_to(ConfigMap, "POST"), land_it)
    async with env.proxy.hold_events(ConfigMap):
        owner = await ready(env, sandbox())
    assert [child.name for child in await env.owned_by(owner, ConfigMap)] == ["attempt-1"]


async def test_a_terminating_namespace_stops_creates_but_not_finalizing(env):
    refusals, cleaned = [], []

    async def reconcile(obj, ctx):
        try:
            await ctx.create(ConfigMap(metadata=child_of(obj)))
        except NamespaceTerminating as error:
            refusals.append(error.code)
            raise

    async def cleanup(obj, ctx):
        cleaned.append(obj.name)

    async def is_refused():
        body, path = {"metadata": {"name": "probe"}}, f"/api/v1/namespaces/{env.namespace}"
        try:
            await env.client.request("POST", f"{path}/configmaps", body, params={"dryRun": "All"})
        except NamespaceTerminating:
            return True
        return False

    async def terminate():
        await env.delete(Namespace(metadata=ObjectMeta(name=env.namespace)))
        await env.eventually(is_refused)

    env.proxy.inject(write_to(ConfigMap, "POST"), faults.before(terminate))
    finalizer = Finalizer("example.com/ours", cleanup)
    await env.start(Controller(Sandbox, reconcile, owns=[ConfigMap], finalizer=finalizer))
    made = await env.create(sandbox())
    await eventually(env, lambda: refusals)
    await env.delete(made)
    await env.until_gone(made)
    assert set(refusals) == {403}
    assert set(cleaned) == {"box"}


async def test_retries_keep_no_state_on_an_object_whose_annotations_are_full(env):
    passes = []

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        if len(passes) < 4:
            raise RetryError("NotYet", "again")
        await ctx.set_condition(obj, Condition.true("Ready", "Done"))

    full = {"a": "x" * (256 * 1024 - 1)}
    await env.start(Controller(Sandbox, reconcile, events=False))
    done = await ready(env, sandbox(meta={"annotations": full}))
    await env.settled()
    assert (done.annotations, done.labels, done.metadata.finalizers) == (full, {}, ())
    assert writes(env) == ["PATCH sandboxes/status"]


async def test_fields_that_a_class_does_not_name_survive_its_writes(env):
    async def reconcile(obj, ctx):
        spec = ServiceSpec(selector=obj.labels, ports=(ServicePort(port=80),), cluster_ip="None")
        await ctx.ensure(Service(metadata=child_of(obj), spec=spec))

    await env.start(Controller(Sandbox, reconcile, owns=[Service]))
    owner = await env.create(sandbox(meta={"labels": {"app": "db"}}))
    service = await env.until_exists(Service, "box")
    await env.patch(service, {"spec": {"publishNotReadyAddresses": True}})
    await env.patch(owner, {"metadata": {"labels": {"app": "web"}}})
    await env.until(service, lambda found: found.spec.selector == {"app": "web"})
    assert (await whole(env, service))["spec"]["publishNotReadyAddresses"] is True
    assert writes(env) == ["PATCH services"] * 2


async def test_a_pod_gets_the_fields_of_its_spec_that_we_do_not_model(sandboxes):
    unmodelled = {"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["db"]}], "subdomain": "boxes"}
    box = await ready(sandboxes, sandbox(pod_template=pod_template(**unmodelled)))
    spec = (await whole(sandboxes, await pod_of(sandboxes, box)))["spec"]
    assert {name: spec[name] for name in unmodelled} == unmodelled


async def test_each_kind_has_one_version_and_so_needs_no_webhook(env):
    for info in (kind.info for kind in KINDS):
        path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{info.qualified_name}"
        crd = await env.client.request("GET", path)
        assert [version["name"] for version in crd["spec"]["versions"]] == ["v1beta1"]
        assert crd["spec"]["conversion"] == {"strategy": "None"}
        with pytest.raises(NotServed):
            await env.client.request("GET", f"/apis/{info.group}/v1alpha1/{info.plural}")


async def test_requests_that_need_a_login_together_run_its_plugin_once(env, tmp_path):
    config = yaml.safe_load(env.proxy.kubeconfig.read_text())
    version = {"apiVersion": "client.authentication.k8s.io/v1"}
    credential = version | {"kind": "ExecCredential", "status": config["users"][0]["user"]}
    script = ["-c", 'echo ran >> "$0"; echo "$1"', str(tmp_path / "runs"), json.dumps(credential)]
    config["users"][0]["user"] = {"exec": version | {"command": "sh", "args": script}}
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    async with Client(tmp_path / "config") as client:
        found = await asyncio.gather(*(client.find(ConfigMap, env.key("a")) for _ in range(10)))
    assert found == [None] * 10
    assert (tmp_path / "runs").read_text() == "ran\n"
