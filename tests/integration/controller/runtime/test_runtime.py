"""The framework, on a kind that is not ours."""

import asyncio
import math
import time

import pytest
import structlog

from api import (
    Condition,
    ConfigMap,
    Forbidden,
    Invalid,
    Lease,
    Model,
    Namespace,
    ObjectMeta,
    Resource,
    Service,
    ServicePort,
    ServiceSpec,
    Status,
)
from controller import (
    Controller,
    Election,
    Finalizer,
    LeadershipLost,
    RequeueAfter,
    RetryError,
    TerminalError,
    WaitingError,
    Watch,
    child_of,
    generation_changed,
    report_not_ready,
    reported_as,
    slow_start,
)
from envtest import faults
from tests.support import write_to, writes

QUICK = {"lease_seconds": 3, "renew_deadline_seconds": 2, "retry_seconds": 0.2}


class WidgetSpec(Model):
    size: int = 1


class Widget(Resource, group="test.example.com", version="v1"):
    spec: WidgetSpec = WidgetSpec()
    status: Status = Status()


@pytest.fixture(autouse=True)
async def widgets(env):
    await env.cluster.install(Widget)


def widget(name="w", **metadata):
    return Widget(metadata=ObjectMeta(name=name, **metadata), spec=WidgetSpec(size=2))


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


def recording(passes):
    async def reconcile(obj, ctx):
        passes.append(obj.name)

    return reconcile


async def test_a_pass_reads_its_own_writes_while_the_watch_lags(env):
    async def reconcile(obj, ctx):
        count = len(ctx.cache.owned_by(obj, ConfigMap))
        if count < 3:
            await ctx.create(ConfigMap(metadata=child_of(obj, f"child-{count}")))

    await env.start(Controller(Widget, reconcile, owns=[ConfigMap]))
    async with env.proxy.hold_events(ConfigMap):
        parent = await env.create(widget())
        await env.eventually(lambda: env.owned_by(parent, ConfigMap), lambda found: len(found) == 3)
        await env.settled()
    assert writes(env) == ["POST configmaps"] * 3


async def test_status_writes_chain_and_equal_ones_are_skipped(env):
    async def reconcile(obj, ctx):
        for type_ in ("A", "B"):
            await ctx.set_condition(obj, Condition.true(type_, "Done"))

    await env.start(Controller(Widget, reconcile))
    await env.until(
        await env.create(widget()), lambda w: w.status.holds("A") and w.status.holds("B")
    )
    await env.settled()
    assert [call.code for call in env.proxy.writes] == [200, 200]


async def test_a_conflict_is_decided_again_from_fresh_state_even_if_the_watch_lags(env):
    async def reconcile(obj, ctx):
        await ctx.set_condition(obj, Condition.true("Sized", "Done", str(obj.spec.size)))

    made = await env.create(widget())
    async with env.proxy.hold_events(Widget):
        race = faults.before(lambda: env.patch(made, {"spec": {"size": 9}}))
        env.proxy.inject(write_to(Widget, "PATCH", "status"), race)
        await env.start(Controller(Widget, reconcile))
        sized = await env.until(made, lambda w: w.status.holds("Sized"))
    assert sized.status.condition("Sized").message == "9"


async def test_ensure_settles_despite_server_defaults_and_spares_strangers(env):
    async def reconcile(obj, ctx):
        await ctx.ensure(
            Service(metadata=child_of(obj), spec=ServiceSpec(ports=(ServicePort(port=80),)))
        )

    stranger = await env.create(
        Service(metadata=ObjectMeta(name="taken"), spec=ServiceSpec(cluster_ip="None"))
    )
    await env.start(Controller(Widget, reconcile, owns=[Service]))
    await env.patch(await env.create(widget()), {"spec": {"size": 3}})
    await env.until_exists(Service, "w")
    assert (
        "has no owner"
        in (await env.until_event(await env.create(widget("taken")), "NameTaken")).note
    )
    assert await env.get(stranger) == stranger
    assert [w for w in writes(env) if "services" in w] == ["PATCH services"]


async def test_predicates_filter_and_watches_map(env):
    passes = []
    by_label = Watch(ConfigMap, lambda found, _: [env.key(found.labels.get("for", ""))])
    await env.start(
        Controller(Widget, recording(passes), when=generation_changed, watches=[by_label])
    )
    made = await env.create(widget())
    await env.settled()
    await env.patch(made, {"metadata": {"labels": {"ignored": ""}}})
    await env.settled()
    assert passes == ["w"]
    await env.create(ConfigMap(metadata=ObjectMeta(name="c", labels={"for": "w"})))
    await until(env, lambda: passes == ["w", "w"])


async def test_a_watchs_predicate_also_filters_terminating_objects(env):
    passes = []
    never = Watch(ConfigMap, lambda found, _: [env.key("w")], when=lambda change: False)
    await env.start(Controller(Widget, recording(passes), watches=[never]))
    await env.create(widget())
    held = await env.create(ConfigMap(metadata=ObjectMeta(name="c", finalizers=("a.io/b",))))
    await env.settled()
    await env.delete(held)
    await env.settled()
    await env.patch(held, {"metadata": {"finalizers": None}})
    assert passes == ["w"]


async def test_a_new_change_goes_ahead_of_the_initial_list(env):
    passes, resume = [], asyncio.Event()

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        await resume.wait()

    for name in "abc":
        await env.create(widget(name))
    manager = await env.start(Controller(Widget, reconcile, workers=1))
    await env.create(widget("new"))
    await until(env, lambda: manager.cache.get(Widget, env.key("new")))
    resume.set()
    await env.settled()
    assert passes == ["a", "new", "b", "c"]


async def test_each_outcome_of_a_pass(env):
    passes = []

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        match obj.name:
            case "terminal":
                # A message that differs each time must not make the status retrigger the pass.
                await ctx.set_condition(obj, Condition.false("Ready", "No", str(len(passes))))
                raise TerminalError("Hopeless", "give up")
            case "retried":
                raise RetryError("NotYet", "again")
            case "buggy":
                raise ZeroDivisionError
        return RequeueAfter(0.01)

    await env.start(Controller(Widget, reconcile))
    made = {
        name: await env.create(widget(name)) for name in ("terminal", "retried", "buggy", "timed")
    }
    await until(env, lambda: min(map(passes.count, ("retried", "buggy", "timed"))) >= 5)
    assert passes.count("terminal") == 1
    assert (await env.until_event(made["terminal"], "Hopeless")).note == "give up"
    assert len(await env.events(made["retried"])) == 1


async def test_an_error_counts_the_same_from_inside_a_task_group(env):
    passes = []

    async def fail(error):
        raise error

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail(TerminalError("Hopeless", "give up")))
            if obj.name == "mixed":
                tasks.create_task(fail(RetryError("NotYet", "again")))

    await env.start(Controller(Widget, reconcile, on_error=report_not_ready))
    for name, reason in (("terminal", "Hopeless"), ("mixed", "NotYet")):
        await env.until_event(await env.create(widget(name)), reason)
    await until(env, lambda: passes.count("mixed") >= 5)
    assert passes.count("terminal") == 1


async def test_a_cluster_scoped_controller_sees_every_namespace(env):
    seen = set()

    async def reconcile(namespace, ctx):
        seen.update(each.namespace for each in ctx.cache.list(ConfigMap))

    await env.start(Controller(Namespace, reconcile, watches=[Watch(ConfigMap)]))
    await until(env, lambda: "kube-system" in seen)


async def test_repeated_events_become_a_series_and_long_notes_are_cut(env, monkeypatch):
    monkeypatch.setattr("controller.runtime.events._REPEAT_DELAY_SECONDS", 0)

    async def reconcile(obj, ctx):
        ctx.event(obj, "Seen", "é" * 2000)

    await env.start(Controller(Widget, reconcile))
    made = await env.create(widget("x" * 253))
    event = await env.until_event(made, "Seen")
    await env.patch(made, {"spec": {"size": 3}})
    assert (await env.until(event, lambda e: e.series)).series.count == 2
    assert event.note == "é" * 512


async def test_a_finalizer_comes_first_goes_last_and_spares_other_entries(env):
    log = []

    async def reconcile(obj, ctx):
        log.append(obj.metadata.finalizers)

    async def cleanup(obj, ctx):
        log.append("cleanup")

    finalizer = Finalizer("example.com/ours", cleanup)
    await env.start(Controller(Widget, reconcile, finalizer=finalizer, when=generation_changed))
    made = await env.create(widget(finalizers=("example.com/theirs",)))
    await env.settled()
    theirs_goes = faults.before(
        lambda: env.patch(made, {"metadata": {"finalizers": ["example.com/ours"]}})
    )
    env.proxy.inject(write_to(Widget, "PATCH"), theirs_goes)
    await env.delete(made)
    await env.until_gone(made)
    assert log == [("example.com/theirs", "example.com/ours"), "cleanup", "cleanup"]


async def test_slow_start_doubles_and_stops_after_a_failed_wave():
    started = []

    async def act(number):
        started.append(number)
        if number == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await slow_start(act, range(100))
    assert started == list(range(7))


def candidate(env, reconcile, **options):
    manager = env.manager(lease=Election("leader", env.namespace, **QUICK), **options)
    manager.add(Controller(Widget, reconcile))
    return manager, asyncio.create_task(manager.run(handle_signals=False))


async def test_only_the_leader_works_and_it_hands_over_after_its_last_pass(env):
    log, finish = [], asyncio.Event()

    async def slow(obj, ctx):
        log.append("first began")
        await finish.wait()
        await ctx.set_condition(obj, Condition.true("Ready", "Done"))
        log.append("first ended")

    await env.create(widget())
    leader, leading = candidate(env, slow, drain_seconds=30)
    await until(env, lambda: log)
    standby, standing_by = candidate(env, recording(log))
    await until(env, lambda: standby.informers.synced)
    leader.stop()
    renewed = (await env.find(Lease, "leader")).spec.renew_time
    await env.until(await env.find(Lease, "leader"), lambda lease: lease.spec.renew_time > renewed)
    finish.set()
    await leading
    await until(env, lambda: "w" in log)
    assert log[:3] == ["first began", "first ended", "w"]
    assert (await env.find(Lease, "leader")).spec.lease_transitions == 1
    standby.stop()
    await standing_by
    assert (await env.find(Lease, "leader")).spec.holder_identity == ""


async def test_a_drain_that_times_out_leaves_the_lease_to_lapse(env):
    began = asyncio.Event()

    async def stuck(obj, ctx):
        began.set()
        await asyncio.Event().wait()

    await env.create(widget())
    manager, running = candidate(env, stuck, drain_seconds=0.1)
    await began.wait()
    manager.stop()
    await running
    assert (await env.find(Lease, "leader")).spec.holder_identity


async def test_a_lease_is_timed_on_our_clock_whatever_its_renew_time_says(env):
    spec = {
        "holderIdentity": "other",
        "leaseDurationSeconds": 2,
        "renewTime": "2001-01-01T00:00:00.000000Z",
    }
    await env.create(Lease(metadata=ObjectMeta(name="leader")), {"spec": spec})
    manager, running = candidate(env, recording([]))
    await manager.working.wait()
    first_look, *_, taken = (call for call in env.proxy.calls if call.name == "leader")
    assert taken.received - first_look.received >= 2
    manager.stop()
    await running


async def test_a_leader_that_cannot_renew_exits(env):
    manager, running = candidate(env, recording([]))
    await manager.working.wait()
    env.proxy.inject(lambda call: call.is_for(Lease), faults.refuse(500), times=math.inf)
    with pytest.raises(LeadershipLost):
        await running


async def test_a_leader_that_was_paused_starts_no_write(env):
    async def pausing(obj, ctx):
        time.sleep(QUICK["renew_deadline_seconds"])  # noqa: ASYNC251 - blocking is the point
        await ctx.set_condition(obj, Condition.true("Ready", "Done"))

    await env.create(widget())
    _, running = candidate(env, pausing)
    with pytest.raises(LeadershipLost):
        await running
    assert "PATCH widgets/status" not in writes(env)


async def test_a_standby_queues_nothing(env):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 600}
    await env.create(Lease(metadata=ObjectMeta(name="leader")), {"spec": spec})
    standby, running = candidate(env, recording([]))
    made = await env.create(widget())
    await until(env, lambda: standby.cache.get(Widget, made.key))
    assert standby.idle
    standby.stop()
    await running


async def test_passes_that_write_nothing_still_let_other_tasks_run(env):
    log = []

    async def reconcile(obj, ctx):
        log.append("pass")
        asyncio.get_running_loop().call_soon(log.append, "other")

    for name in "ab":
        await env.create(widget(name))
    await env.start(Controller(Widget, reconcile, workers=1))
    await env.settled()
    assert log == ["pass", "other"] * 2


async def test_a_crash_logs_one_traceback_and_no_local_values(env, capsys):
    passes = []

    async def reconcile(obj, ctx):
        password = "hunter" + str(obj.spec.size)
        passes.append(len(password))
        raise ZeroDivisionError

    structlog.reset_defaults()
    await env.start(Controller(Widget, reconcile))
    await env.create(widget())
    await until(env, lambda: len(passes) > 3)
    logged = capsys.readouterr().out
    assert logged.count("Traceback") == 1
    assert "hunter2" not in logged


async def test_a_key_can_be_queued_from_outside_even_during_its_pass(env):
    passes, manager = [], env.manager()

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        if len(passes) == 1:
            manager.enqueue(Widget, [obj.key, env.key("absent")])

    manager.add(Controller(Widget, reconcile))
    await env.run(manager)
    await env.create(widget())
    await env.settled()
    assert passes == ["w", "w"]


async def test_a_strict_create_refuses_a_field_that_the_server_would_drop(env):
    unknown = {"spec": {"colour": "red"}}
    with pytest.raises(Invalid, match="colour"):
        await env.client.create(widget(namespace=env.namespace), extra=unknown, strict=True)


@pytest.mark.parametrize("kind", [RetryError, TerminalError, WaitingError])
async def test_an_error_becomes_a_condition_and_an_event(env, kind):
    async def reconcile(obj, ctx):
        if obj.spec.size == 2:
            raise kind("TooBig", "at most 1")
        await ctx.set_condition(obj, Condition.true("Ready", "Fits"))

    await env.start(Controller(Widget, reconcile, on_error=report_not_ready))
    made = await env.create(widget())
    ready = (await env.until(made, lambda w: w.status.conditions)).status.condition("Ready")
    assert (ready.status, ready.reason, ready.message) == ("False", "TooBig", "at most 1")
    assert (await env.until_event(made, "TooBig")).type == "Warning"
    await env.patch(made, {"spec": {"size": 1}})
    await env.until(made, lambda w: w.status.holds("Ready"))


async def test_waiting_is_rechecked_without_counting_as_an_error_or_writing_again(env, monkeypatch):
    monkeypatch.setattr("controller.runtime.events._REPEAT_DELAY_SECONDS", 0)
    seen = []

    async def reconcile(obj, ctx):
        seen.append(ctx.now)
        raise WaitingError("NoLicence", "buy one", recheck_seconds=3600)

    manager = await env.start(Controller(Widget, reconcile, on_error=report_not_ready))
    await env.until_event(await env.create(widget()), "NoLicence")
    await env.settled()
    earlier = len(seen)
    env.clock.advance(3600)
    await until(env, lambda: len(seen) > earlier)
    await env.settled()
    assert (seen[-1] - seen[0]).total_seconds() >= 3600
    assert writes(env) == ["PATCH widgets/status", "POST events"]
    sample = manager.metrics.registry.get_sample_value
    assert sample("controller_runtime_reconcile_errors_total", {"controller": "widget"}) == 0


@pytest.mark.parametrize(("code", "reasons"), [(403, ["Refused"]), (409, [])])
async def test_a_refused_write_is_reported_and_a_lost_race_is_not(env, code, reasons):
    async def reconcile(obj, ctx):
        with reported_as("Refused", "no ConfigMap: ", retry=(Forbidden,)):
            await ctx.ensure(ConfigMap(metadata=child_of(obj)))

    env.proxy.inject(write_to(ConfigMap, "PATCH"), faults.refuse(code))
    await env.start(Controller(Widget, reconcile, owns=[ConfigMap]))
    made = await env.create(widget())
    await env.until_exists(ConfigMap, made.name)
    await env.settled()
    assert [event.reason for event in await env.events(made)] == reasons


async def test_state_lasts_between_reconciles_and_goes_with_its_object(env):
    counts = []

    async def reconcile(obj, ctx):
        ctx.state(obj, list).append(obj.spec.size)
        counts.append([*ctx.state(obj, list)])

    manager = await env.start(Controller(Widget, reconcile))
    first = await env.create(widget())
    await env.settled()
    await env.patch(first, {"spec": {"size": 3}})
    await env.settled()
    await env.delete(first)
    await env.settled()
    manager.cache.state.of(first, list)  # as a reconcile that outlasts its object would
    assert len(manager.cache.state) == 0
    await env.create(widget())
    await env.settled()
    assert counts == [[2], [2, 3], [2]]


async def test_a_finalizer_goes_only_on_chosen_objects_and_stays_until_cleanup_is_done(env):
    cleanups = []

    async def nothing(obj, ctx):
        pass

    async def cleanup(obj, ctx):
        cleanups.append(obj.name)
        return RequeueAfter(3600) if len(cleanups) == 1 else None

    finalizer = Finalizer("example.com/disk", cleanup, when=lambda obj, _: obj.name == "chosen")
    await env.start(Controller(Widget, nothing, finalizer=finalizer))
    chosen, other = [await env.create(widget(name)) for name in ("chosen", "other")]
    await env.settled()
    assert (await env.get(other)).metadata.finalizers == ()
    await env.delete(chosen)
    await env.settled()
    assert (cleanups, (await env.get(chosen)).deleting) == (["chosen"], True)
    env.clock.advance(3600)
    await env.until_gone(chosen)


async def test_a_cleanup_that_removes_its_own_finalizer_causes_no_second_write(env):
    async def nothing(obj, ctx):
        pass

    async def cleanup(obj, ctx):
        await ctx.patch(obj, {"metadata": {"finalizers": []}})

    await env.start(Controller(Widget, nothing, finalizer=Finalizer("example.com/disk", cleanup)))
    made = await env.until(await env.create(widget()), lambda w: w.metadata.finalizers)
    await env.delete(made)
    await env.until_gone(made)
    await env.settled()
    assert writes(env) == ["PATCH widgets"] * 2


async def test_a_reconcile_that_cancels_itself_is_retried_and_costs_no_worker(env):
    seen = []

    async def reconcile(obj, ctx):
        seen.append(obj.name)
        if len(seen) == 1:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    await env.start(Controller(Widget, reconcile, workers=1))
    await env.create(widget())
    await until(env, lambda: seen == ["w", "w"])
