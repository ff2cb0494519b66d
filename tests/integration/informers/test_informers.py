"""List and watch, against a real API server."""

import asyncio
import json

import pytest

from api import ConfigMap, MalformedObject, Model, ObjectMeta, Resource, Selector
from envtest import Cluster, Env, faults
from envtest.proxy import Delivery
from informers import InformerFactory, Scope

GONE_EVENT = json.dumps({"type": "ERROR", "object": faults.status_body(410)}).encode() + b"\n"


class Colour(Model):
    colour: int = 0


class Misread(Resource, group="", version="v1", kind="ConfigMap"):
    data: Colour = Colour()


def config_map(name, labels=None, **data):
    return ConfigMap(metadata=ObjectMeta(name=name, labels=labels or {"test": ""}), data=data)


async def started(env, kind=ConfigMap):
    manager = env.manager(selectors={kind: Selector.parse("test")})
    informer = manager.cache.track(kind)
    await env.run(manager)
    await env.eventually(
        lambda: asyncio.sleep(0, any(c.is_watch and c.code for c in env.proxy.calls))
    )
    return informer


async def until_holds(env, informer, *names):
    await env.eventually(
        lambda: asyncio.sleep(0, {obj.name for obj in informer.store}), set(names).__eq__
    )


def lists(env):
    """Not the requests for one item, which only ask for the server's version."""
    reads = [c for c in env.proxy.calls if c.is_for(ConfigMap) and not c.is_watch]
    return [call for call in reads if call.url.query.get("limit") != "1"]


async def test_one_informer_is_shared_for_each_kind_and_scope(env):
    factory = InformerFactory(env.client)
    assert factory.informer(ConfigMap, Scope("a")) is factory.informer(ConfigMap, Scope("a"))
    assert factory.informer(ConfigMap, Scope("a")) is not factory.informer(ConfigMap, Scope("b"))


async def test_objects_enter_and_leave_by_label_and_other_namespaces_are_unseen(env):
    informer = await started(env)
    async with Env(env.cluster) as other:
        await other.create(config_map("elsewhere"))
    outside = await env.create(config_map("outside", {"other": ""}))
    inside = await env.create(config_map("inside"))
    await until_holds(env, informer, "inside")
    await env.patch(outside, {"metadata": {"labels": {"test": ""}}})
    await env.patch(inside, {"metadata": {"labels": None}})
    await until_holds(env, informer, "outside")


async def test_lists_are_paged_and_an_expired_token_falls_back_to_one_page(env, monkeypatch):
    monkeypatch.setattr("informers.reflector._PAGE_SIZE", 2)
    for name in "abcde":
        await env.create(config_map(name))
    assert len((await started(env)).store) == 5
    assert [call.url.query["limit"] for call in lists(env)] == ["2"] * 3
    assert not any("resourceVersion" in call.url.query for call in lists(env))

    env.proxy.inject(lambda call: "continue" in call.url.query, faults.refuse(410))
    assert len((await started(env)).store) == 5
    assert [call.url.query["limit"] for call in lists(env)[3:]] == ["2", "2", "0"]


async def test_holding_events_lets_earlier_ones_through_however_late_they_are(env):
    informer, holding = await started(env), asyncio.Event()

    async def until_holding(event):
        await holding.wait()
        return Delivery(event)

    env.proxy.inject_event(lambda call: call.is_for(ConfigMap), until_holding)
    for name in ("slow", "behind-it"):
        await env.create(config_map(name))
    async with env.proxy.hold_events(ConfigMap):
        await env.create(config_map("later"))
        holding.set()
        await until_holds(env, informer, "slow", "behind-it")
    await until_holds(env, informer, "slow", "behind-it", "later")


async def test_a_watch_cut_in_mid_event_resumes_without_a_list(env):
    informer = await started(env)
    async with env.proxy.hold_events(ConfigMap):
        await env.create(config_map("missed"))
        assert await env.proxy.end_watches(ConfigMap, b'{"type": "ADDED", "obj') == 1
    await until_holds(env, informer, "missed")
    assert len(lists(env)) == 1


@pytest.mark.parametrize("form", ["event", "status"])
async def test_gone_means_a_relist_that_reports_what_happened_in_the_gap(env, form):
    deleted, replaced = (
        await env.create(config_map("deleted")),
        await env.create(config_map("replaced")),
    )
    informer, changes = await started(env), []
    informer.subscribe(lambda change: change.initial or changes.append((change.old, change.new)))
    async with env.proxy.hold_events(ConfigMap):
        await env.delete(deleted)
        await env.delete(replaced)
        successor = await env.create(config_map("replaced"))
        if form == "status":
            env.proxy.inject(lambda call: call.is_watch, faults.refuse(410))
        await env.proxy.end_watches(ConfigMap, GONE_EVENT if form == "event" else b"")
        await until_holds(env, informer, "replaced")
    assert changes == [(replaced, None), (None, successor), (deleted, None)]


async def test_a_silent_watch_is_reopened(env, monkeypatch):
    monkeypatch.setattr("api.client.transport._WATCH_IDLE_SECONDS", 1.1)
    await started(env)
    await env.eventually(lambda: asyncio.sleep(0, sum(c.is_watch for c in env.proxy.calls) > 1))
    assert len(lists(env)) == 1


async def test_an_event_of_megabytes_gets_through(env):
    informer = await started(env)
    await env.create(
        config_map("huge", text="<" * 400_000)
    )  # six bytes each, as the server sends it
    await until_holds(env, informer, "huge")
    assert len(informer.get(env.key("huge")).data["text"]) == 400_000


async def test_a_malformed_object_is_set_aside_until_it_is_mended(env):
    listed = await env.create(config_map("listed", colour="red"))
    informer = await started(env, Misread)
    await env.create(config_map("watched", colour="red"))
    await env.create(config_map("fine"))
    await until_holds(env, informer, "fine")
    with pytest.raises(MalformedObject, match="colour"):
        informer.get(listed.key)
    await env.patch(listed, {"data": None})
    await until_holds(env, informer, "fine", "listed")


async def test_a_restart_of_the_api_server_is_survived():
    async with Cluster(crds=()) as cluster, Env(cluster) as env:
        informer = await started(env)
        await cluster.restart_api_server()
        await env.create(config_map("after"))
        env.timeout = 60
        await until_holds(env, informer, "after")


async def test_a_bookmark_moves_the_point_that_a_quiet_watch_resumes_from(env, monkeypatch):
    monkeypatch.setattr("informers.reflector._WATCH_SECONDS", (4, 4))
    await started(env)
    unseen = await env.create(config_map("unseen", {"other": ""}))

    def resumed_from():
        return [int(call.url.query["resourceVersion"]) for call in env.proxy.calls if call.is_watch]

    latest = int(unseen.metadata.resource_version)
    await env.eventually(lambda: asyncio.sleep(0, resumed_from()), lambda seen: seen[-1] >= latest)
    assert len(lists(env)) == 1


async def test_a_relist_on_request_leaves_a_watch_that_has_gone_silent(env):
    informer = await started(env)
    silenced = env.proxy.inject_event(lambda call: call.is_for(ConfigMap), faults.silence)
    await env.create(config_map("missed"))
    await silenced.fired.wait()
    informer.relist()
    assert not informer.current
    await until_holds(env, informer, "missed")
    assert informer.current
