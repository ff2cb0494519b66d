"""Lists, watches and requests that are refused, cut short or never answered."""

import asyncio
import collections
import contextlib
import gc
import json
import math
from types import SimpleNamespace

import pytest

from api import Client, ConfigMap, ObjectMeta, Resource, Selector, Unavailable
from envtest import faults
from envtest.proxy import Reply
from informers import Informer, Scope

OURS = Selector.parse("ours")
TOO_LARGE = faults.status_body(504) | {
    "reason": "Timeout",
    "details": {"causes": [{"reason": "ResourceVersionTooLarge"}], "retryAfterSeconds": 1},
}


def ours(name):
    return ConfigMap(metadata=ObjectMeta(name=name, labels={"ours": ""}))


def answer(code, body=b""):
    async def fault(forward):
        return Reply(code, body)

    return fault


def error_event(status):
    return answer(200, json.dumps({"type": "ERROR", "object": status}).encode() + b"\n")


async def no_answer(forward):
    await asyncio.Event().wait()


def is_watch(call):
    return call.is_watch


def watches(env):
    return [call for call in env.proxy.calls if call.is_watch]


def lists(env):
    """Not the requests for one item, which only ask for the server's version."""
    return [c for c in env.proxy.calls if not c.is_watch and c.url.query.get("limit") != "1"]


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


@pytest.fixture
async def inform(env):
    """Starts an informer behind the proxy, and does not wait for it."""
    async with contextlib.AsyncExitStack() as stack:

        async def stop(task):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        def start(kind=ConfigMap, **options):
            client = Client(env.proxy.kubeconfig, **options)
            informer = Informer(client, kind, Scope(env.namespace, OURS))
            stack.push_async_callback(client.close)
            stack.push_async_callback(stop, asyncio.create_task(informer.run()))
            return informer

        yield start


@pytest.fixture
def pauses(monkeypatch):
    """The waits that reflectors ask for. They take no time, and neither does a watch."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr("informers.reflector.asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr("informers.reflector.time", SimpleNamespace(monotonic=lambda: 0.0))
    return asked


async def until_watching(env, informer):
    """Only a watch can bring an object that is made after the list."""
    await until(env, lambda: watches(env) and watches(env)[-1].code == 200)
    made = await env.create(ours(f"after-{len(watches(env))}"))
    await until(env, lambda: informer.get(made.key))
    return made


async def test_a_list_asks_for_the_present_and_the_watch_starts_from_its_version(env, inform):
    await env.create(ours("old"))
    unselected = await env.create(ConfigMap(metadata=ObjectMeta(name="newer")))
    listed_at = []

    async def noting(forward):
        reply = await forward()
        listed_at.append(json.loads(reply.body)["metadata"]["resourceVersion"])
        return reply

    env.proxy.inject(lambda call: not call.is_watch, noting)
    await until_watching(env, inform())
    [listing], [watch] = lists(env), watches(env)
    assert "resourceVersion" not in listing.url.query
    assert [watch.url.query["resourceVersion"]] == listed_at
    assert int(listed_at[0]) >= int(unselected.metadata.resource_version)
    assert 300 <= int(watch.url.query["timeoutSeconds"]) <= 600


@pytest.mark.parametrize(
    "fault",
    [answer(504, json.dumps(TOO_LARGE).encode()), error_event(TOO_LARGE)],
    ids=["status", "event"],
)
async def test_a_version_that_the_server_has_not_reached_means_a_relist(env, inform, fault):
    env.proxy.inject(is_watch, fault)
    await until_watching(env, inform())
    assert [call.is_watch for call in env.proxy.calls] == [False, True, False, True]
    assert not any("resourceVersion" in call.url.query for call in lists(env))


async def test_a_resumed_watch_never_rewinds(env, inform, pauses):
    old = await env.create(ours("old"))
    informer = inform()
    newest = await until_watching(env, informer)
    await env.delete(old)  # the last event is about the oldest object
    await until(env, lambda: informer.get(old.key) is None)
    changes = []
    informer.subscribe(lambda change: change.initial or changes.append(change.new))
    await env.proxy.end_watches(ConfigMap)
    await until(env, lambda: len(watches(env)) == 2)
    latest = await until_watching(env, informer)
    assert changes == [latest]
    resumed_from = int(watches(env)[1].url.query["resourceVersion"])
    assert resumed_from > int(newest.metadata.resource_version)
    assert len(lists(env)) == 1


@pytest.mark.parametrize(
    "fault",
    [
        faults.refuse(500),
        faults.refuse(429, "storage is (re)initializing", retry_after=1),
        error_event(faults.status_body(500)),
        answer(200),
        answer(200, b"<html>\xff</html>\n"),
    ],
    ids=["refused", "watch cache starting", "error event", "empty", "not an event"],
)
async def test_failing_watches_back_off_with_jitter_and_resume_without_a_list(
    env, inform, pauses, fault
):
    env.proxy.inject(is_watch, fault, times=8)
    await until_watching(env, inform())
    longest = [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
    shares = [pause / most for pause, most in zip(pauses, longest, strict=True)]
    assert all(0.75 <= share <= 1 for share in shares)
    assert len({round(share, 6) for share in shares}) > 1
    assert len(lists(env)) == 1


async def test_relists_back_off_too_when_every_watch_has_expired(env, inform, pauses):
    env.proxy.inject(is_watch, faults.refuse(410), times=4)
    await until_watching(env, inform())
    assert pauses == pytest.approx([0, 1.4, 2.8, 5.6], rel=0.15)
    assert len(lists(env)) == 5


async def test_a_list_that_fails_halfway_publishes_nothing(env, inform, pauses, monkeypatch):
    monkeypatch.setattr("informers.reflector._PAGE_SIZE", 2)
    for name in "abc":
        await env.create(ours(name))
    second_page = env.proxy.inject(
        lambda call: "continue" in call.url.query, faults.refuse(500), math.inf
    )
    informer = inform()
    await until(env, lambda: pauses)
    assert (len(informer.store), informer.synced.is_set()) == (0, False)
    second_page.cancel()
    await until(env, informer.synced.is_set)
    assert len(informer.store) == 3


@pytest.mark.parametrize("method", ["GET", "POST", "PATCH", "DELETE"])
async def test_a_request_that_is_never_answered_meets_its_deadline(env, method):
    env.proxy.inject(lambda _: True, no_answer)
    async with Client(env.proxy.kubeconfig, timeout=0.1) as client, asyncio.timeout(env.timeout):
        with pytest.raises(Unavailable, match="did not respond in time"):
            await client.request(method, f"/api/v1/namespaces/{env.namespace}/configmaps/a")


async def test_a_list_that_is_never_answered_is_tried_again(env, inform, pauses):
    made = await env.create(ours("a"))
    env.proxy.inject(lambda call: not call.is_watch, no_answer)
    informer = inform(timeout=0.5)
    await until(env, informer.synced.is_set)
    assert list(informer.store) == [made]


@pytest.mark.parametrize("code", [429, 503])
async def test_a_retry_waits_as_long_as_it_was_told(env, code):
    env.proxy.inject(lambda _: True, faults.refuse(code, retry_after=1))
    async with Client(env.proxy.kubeconfig) as client:
        assert await client.find(ConfigMap, env.key("a")) is None
    refused, retried = env.proxy.calls
    assert retried.received - refused.received > 0.99  # timers have a grain of 1 ms


async def test_open_watches_leave_connections_for_requests(env):
    many = 110  # more than our requests in flight, and than aiohttp's default pool
    made = await env.create(ours("a"))
    after = made.metadata.resource_version
    async with Client(env.proxy.kubeconfig) as client, asyncio.timeout(4 * env.timeout):

        async def first_event():
            events = client.watch(ConfigMap, env.namespace, OURS, after=after, seconds=300)
            async with contextlib.aclosing(events):
                return (await anext(events)).type

        async with asyncio.TaskGroup() as tasks:
            watching = [tasks.create_task(first_event()) for _ in range(many)]
            await until(env, lambda: sum(call.code == 200 for call in watches(env)) == many)
            await client.delete(made)
    assert [task.result() for task in watching] == ["DELETED"] * many


async def test_a_long_list_is_taken_in_slices_and_cached_compactly(env, inform):
    turn, work = 0, collections.Counter()

    class Counted(Resource, group="", version="v1", kind="ConfigMap"):
        @classmethod
        def decode(cls, encoded):
            work["decoded", turn] += 1
            return super().decode(encoded)

    await asyncio.gather(*(env.create(ours(f"item-{number}")) for number in range(510)))
    informer = inform(Counted)
    informer.subscribe(lambda _: work.update([("handled", turn)]))
    async with asyncio.timeout(env.timeout):
        while not informer.synced.is_set():
            turn += 1
            await asyncio.sleep(0)
    assert [call.url.query["limit"] for call in lists(env)] == ["500", "500"]
    assert work.total() == 2 * 510
    assert max(work.values()) <= 200
    cached = informer.get(env.key("item-0"))
    assert "managedFields" not in cached.manifest()["metadata"]
    assert not gc.is_tracked(cached)
    assert not gc.is_tracked(cached.metadata)
