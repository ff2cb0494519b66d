"""Status writes settle in any order, survive others' edits, and fights are named."""

import itertools

import pytest

from api import Condition, ConfigMap, Conflict, Model, ObjectMeta, Resource, Status
from controller import Controller, child_of
from envtest import faults
from tests.support import whole, write_to, writes
from tests.support.gadgets import Gadget, GadgetStatus, gadget, until

pytestmark = pytest.mark.usefixtures("gadgets")

STEPS = {
    "condition": lambda obj, ctx: ctx.set_condition(obj, Condition.true("Ready", "Done")),
    "fresh": lambda obj, ctx: ctx.set_status(obj, GadgetStatus(id="x", phase="Up")),
    "id": lambda obj, ctx: ctx.set_status(obj, obj.status.replace(id="x")),
    "phase": lambda obj, ctx: ctx.set_status(obj, obj.status.replace(phase="Up")),
    "other": lambda obj, ctx: ctx.set_status(
        obj,
        obj.status.with_conditions([Condition.true("B", "Done")], obj.metadata.generation, ctx.now),
    ),
}


async def test_any_order_of_status_writes_settles_with_all_of_them(env):
    orders = [*itertools.permutations(STEPS, 4)]

    async def reconcile(obj, ctx):
        for step in orders[int(obj.name)]:
            await STEPS[step](obj, ctx)

    manager = await env.start(Controller(Gadget, reconcile))
    for number in range(len(orders)):
        await env.create(gadget(str(number)))
    await env.settled()
    for obj in await env.list(Gadget):
        steps, status = set(orders[int(obj.name)]), obj.status
        assert (status.id, status.phase) == ("x", "Up"), steps
        assert (status.holds("Ready"), status.holds("B")) == (
            "condition" in steps,
            "other" in steps,
        )
    assert len(writes(env)) <= 4 * len(orders)
    assert fights(manager) == 0


def fights(manager):
    sample = manager.metrics.registry.get_sample_value
    return sample("controller_runtime_fights_total", {"controller": "gadget"})


@pytest.mark.parametrize("by", ["condition", "replace", "list"])
async def test_a_reconcile_that_undoes_its_own_write_settles_and_is_named(env, by):
    async def reconcile(obj, ctx):
        if by == "condition":
            await ctx.set_condition(obj, Condition.false("Ready", "Working"))
        elif by == "list":
            await ctx.set_status(obj, GadgetStatus(conditions=(Condition.true("B", "Done"),)))
        else:
            await ctx.set_status(obj, obj.status.replace(phase="Working"))
            await ctx.set_status(obj, obj.status.replace(phase="Done"))
        await ctx.set_condition(obj, Condition.true("Ready", "Done"))

    await env.start(Controller(Gadget, reconcile))
    made = await env.create(gadget())
    assert "changes it back" in (await env.until_event(made, "ControllerFight")).note
    await env.settled()
    status = (await env.get(made)).status
    assert status.holds("Ready")
    assert status.phase == ("Done" if by == "replace" else "")
    assert writes(env).count("PATCH gadgets/status") <= 5


async def test_a_status_that_changes_at_every_reconcile_is_named_and_slowed(env):
    async def reconcile(obj, ctx):
        await ctx.set_status(obj, GadgetStatus(id=ctx.now.isoformat()))

    manager = await env.start(Controller(Gadget, reconcile))
    event = await env.until_event(await env.create(gadget()), "ControllerFight")
    assert f"changes status.id of Gadget {env.namespace}/g, which causes the next" in event.note
    count = len(env.proxy.writes)
    await until(env, lambda: len(env.proxy.writes) >= count + 2)
    assert env.proxy.writes[-1].received - env.proxy.writes[-2].received > 0.9
    assert fights(manager) == 1


async def test_two_controllers_that_undo_each_other_name_each_other(env):
    def insisting(name):
        async def reconcile(obj, ctx):
            await ctx.ensure(ConfigMap(metadata=child_of(obj), data={"colour": name}))

        return Controller(Gadget, reconcile, name=name, owns=[ConfigMap])

    await env.start(insisting("red"), insisting("blue"))
    event = await env.until_event(await env.create(gadget()), "ControllerFight")
    other = {"red-controller": "blue", "blue-controller": "red"}[event.reporting_controller]
    assert event.note.startswith(f"{other}-controller keeps undoing the write to data.colour")


async def test_following_a_value_that_goes_up_and_down_is_no_fight(env):
    async def reconcile(obj, ctx):
        await ctx.set_status(obj, GadgetStatus(count=obj.spec.size))

    manager = await env.start(Controller(Gadget, reconcile))
    made = await env.create(gadget())
    for size in [2, 3] * 30:
        await env.patch(made, {"spec": {"size": size}})
        await env.until(made, lambda found, size=size: found.status.count == size)
    assert fights(manager) == 0


@pytest.mark.parametrize(
    ("edit", "subresource"),
    [
        ({"metadata": {"labels": {"a": "b"}}}, ""),
        ({"spec": {"size": 2}}, ""),
        ({"status": {"phase": "Theirs"}}, "status"),
    ],
)
async def test_an_edit_during_a_reconcile_loses_no_outside_id(env, edit, subresource):
    created, generations = [], []

    async def reconcile(obj, ctx):
        if not obj.status.id:
            created.append(f"id-{len(created)}")
            await env.patch(obj, edit, subresource=subresource)
            obj = await ctx.set_status(obj, obj.status.replace(id=created[-1]))
            obj = await ctx.set_condition(obj, Condition.true("Ready", "Made"))
            generations.append(obj.status.condition("Ready").observed_generation)
            with pytest.raises(Conflict):  # what else it decided is still out of date
                await ctx.delete_if_unchanged(obj)

    await env.start(Controller(Gadget, reconcile))
    made = await env.create(gadget())
    await env.settled()
    status = (await env.get(made)).status
    assert (created, status.id, generations) == (["id-0"], "id-0", [1])
    assert status.phase == edit.get("status", {}).get("phase", "")


@pytest.mark.parametrize(
    ("edit", "options"),
    [({"status": {"id": "theirs"}}, {}), ({"status": {"phase": "Theirs"}}, {"if_unchanged": True})],
)
async def test_a_status_write_still_loses_where_it_must(env, edit, options):
    outcomes = []

    async def reconcile(obj, ctx):
        if not outcomes:
            with pytest.raises(Conflict) as caught:
                await ctx.set_status(obj, obj.status.replace(id="ours"), **options)
            outcomes.append(caught)

    made = await env.create(gadget())
    race = faults.before(lambda: env.patch(made, edit, subresource="status"))
    env.proxy.inject(write_to(Gadget, "PATCH", "status"), race)
    await env.start(Controller(Gadget, reconcile))
    await env.settled()
    assert (len(outcomes), (await whole(env, made))["status"]) == (1, edit["status"])


async def test_holds_is_false_from_an_edit_until_the_controller_has_seen_it(env):
    async def reconcile(obj, ctx):
        await STEPS["condition"](obj, ctx)

    manager = await env.start(controller := Controller(Gadget, reconcile))
    made = await env.until(await env.create(gadget()), lambda found: found.status.holds("Ready"))
    await env.stop(manager)
    edited = await env.patch(made, {"spec": {"size": 2}})
    assert (edited.status.holds("Ready"), edited.status.is_true("Ready")) == (False, True)
    assert not edited.status.replace(id="x").holds("Ready")
    await env.start(controller)
    ready = await env.until(made, lambda found: found.status.holds("Ready"))
    assert ready.status.condition("Ready").observed_generation == 2


async def test_a_zero_that_was_written_is_stored_once(env):
    async def reconcile(obj, ctx):
        await ctx.set_status(obj, GadgetStatus(count=obj.spec.size))

    await env.start(Controller(Gadget, reconcile))
    made = await env.create(gadget(size=0))
    for size in (0, 2, 0):
        await env.patch(made, {"spec": {"size": size}})
        await env.settled()
        assert (await whole(env, made))["status"] == {"count": size}
    assert len(writes(env)) == 3


async def test_a_status_of_another_class_is_refused(env):
    errors = []

    async def reconcile(obj, ctx):
        with pytest.raises(TypeError, match="is a GadgetStatus, not a Status") as caught:
            await ctx.set_status(obj, Status())
        errors.append(caught)

    await env.start(Controller(Gadget, reconcile))
    await env.create(gadget())
    await until(env, lambda: errors)


class Ids(Model):
    a: str = ""
    b: str = ""


class PairStatus(Status):
    phase: str = ""
    ids: Ids = Ids()
    count: int = 0


class Pair(Resource, group="test.example.com", version="v1"):
    status: PairStatus = PairStatus(phase="Pending")


async def test_writes_from_one_read_add_up_at_any_depth_and_over_any_default(env):
    async def reconcile(obj, ctx):
        if not obj.status.conditions:
            await ctx.set_condition(obj, Condition.true("Ready", "Done"))
            await ctx.set_status(obj, obj.status.replace(phase="Up"))
            await ctx.set_status(obj, obj.status.replace(ids=obj.status.ids.replace(a="1")))
            await ctx.set_status(obj, obj.status.replace(ids=obj.status.ids.replace(b="2")))
            await ctx.set_status(obj, obj.status.replace(count=0))

    await env.cluster.install(Pair)
    await env.start(Controller(Pair, reconcile))
    made = await env.create(Pair(metadata=ObjectMeta(name="p")))
    await env.settled()
    status = (await whole(env, made))["status"]
    assert (status["phase"], status["ids"], status["count"]) == ("Up", {"a": "1", "b": "2"}, 0)


async def test_two_controllers_that_wake_each_other_by_undone_writes_are_slowed(env):
    def flickering(name):
        async def reconcile(obj, ctx):
            await ctx.set_condition(obj, Condition.false(name, "Working"))
            await ctx.set_condition(obj, Condition.true(name, "Done"))

        return Controller(Gadget, reconcile, name=name)

    await env.start(flickering("a"), flickering("b"))
    await env.create(gadget())

    def has_rested():
        times = [call.received for call in env.proxy.writes]
        return any(later - earlier > 0.5 for earlier, later in itertools.pairwise(times))

    await until(env, has_rested)
    assert len(env.proxy.writes) < 300


async def test_to_acknowledge_many_requests_is_no_fight(env):
    async def reconcile(obj, ctx):
        if obj.annotations:
            await ctx.patch(obj, {"metadata": {"annotations": {"please": None}}})

    manager = await env.start(Controller(Gadget, reconcile))
    made = await env.create(gadget())
    for _ in range(30):
        await env.patch(made, {"metadata": {"annotations": {"please": "restart"}}})
        await env.until(made, lambda found: not found.annotations)
    assert fights(manager) == 0
