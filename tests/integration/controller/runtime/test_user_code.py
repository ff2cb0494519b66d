"""No function of a user's, and no single object, stops a manager or starves the other objects."""

import asyncio
import sys

import msgspec
import pytest
import structlog
from prometheus_client import Gauge

from api import MalformedObject, Opaque, Resource
from api.client.client import collection_path
from api.model import ABSENT
from controller import Controller, RetryError, Watch, same_key
from envtest.control_plane import free_ports
from tests.support import http_get
from workqueue import QueueObserver, WorkQueue


class Gadget(Resource, group="test.example.com", version="v1"):
    spec: Opaque = ABSENT

    def __post_init__(self):
        super().__post_init__()
        if self.name == "undecodable" and self.uid:
            raise KeyError("a bug in the kind's class")


@pytest.fixture(autouse=True)
async def gadgets(env):
    await env.cluster.install(Gadget)


async def add(env, name, spec="{}"):
    """As text, because Python can neither encode nor decode some of these."""
    body = f'{{"apiVersion": "test.example.com/v1", "kind": "Gadget", "spec": {spec},'
    body += f' "metadata": {{"name": "{name}"}}}}'
    path = collection_path(Gadget.info, env.namespace)
    await env.client.request("POST", path, msgspec.Raw(body.encode()), raw=True)


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))


def raising(error):
    def function(*_):
        raise error

    return function


FAULTY = {
    "predicate raises": {"when": raising(KeyError("x"))},
    "predicate exits": {"when": lambda change: sys.exit(1)},
    "predicate is cancelled": {"when": raising(asyncio.CancelledError())},
    "watch's predicate raises": {"watches": [Watch(Gadget, same_key, raising(KeyError("x")))]},
    "mapper exits": {"watches": [Watch(Gadget, lambda obj, cache: sys.exit(1))]},
    "mapper gives no keys": {"watches": [Watch(Gadget, lambda obj, cache: [["x"], None])]},
    "priority is none": {"priority": lambda obj, cache: None},
    "priority is out of range": {"priority": lambda obj, cache: 7},
    "rest is text": {"rest_seconds": lambda obj: "soon"},
    "rest is endless": {"rest_seconds": lambda obj: float("inf")},
}


@pytest.mark.parametrize("options", FAULTY.values(), ids=FAULTY)
async def test_a_faulty_callback_is_logged_and_every_object_is_still_reconciled(env, options):
    seen = set()

    async def reconcile(obj, ctx):
        seen.add(obj.name)

    await add(env, "at-start")
    with structlog.testing.capture_logs() as logs:
        await env.start(Controller(Gadget, reconcile, **options))
        await add(env, "later")
        await until(env, lambda: seen == {"at-start", "later"})
        await env.settled()
    assert any("Traceback" in line.get("exception", "") for line in logs)


class Unprintable(Exception):
    __str__ = raising(ValueError("no text"))


@pytest.mark.parametrize(
    "error",
    [SystemExit(1), asyncio.CancelledError(), Unprintable(), RetryError(object(), "odd reason")],
    ids=lambda error: type(error).__name__,
)
async def test_whatever_a_reconciler_raises_is_retried(env, error):
    passes = []

    async def reconcile(obj, ctx):
        passes.append(obj.name)
        if len(passes) == 1:
            raise error

    await env.start(Controller(Gadget, reconcile))
    await add(env, "odd")
    await until(env, lambda: len(passes) == 2)
    await env.settled()


@pytest.mark.parametrize(
    ("name", "spec"),
    [("undecodable", "{}"), ("deep", '{"a":' * 2000 + '"}]\\""' + "}" * 2000)],
    ids=["class raises", "nested deeply"],
)
@pytest.mark.parametrize("arrives", ["in the list", "in the watch"])
async def test_an_object_that_cannot_be_decoded_hides_no_other(env, name, spec, arrives):
    seen = set()

    async def reconcile(obj, ctx):
        seen.add(obj.name)

    if arrives == "in the list":
        await add(env, name, spec)
    await add(env, "before")
    manager = await env.start(Controller(Gadget, reconcile))
    if arrives == "in the watch":
        await add(env, name, spec)
    await add(env, "after")
    await until(env, lambda: seen == {"before", "after"})
    with pytest.raises(MalformedObject):
        manager.cache.get(Gadget, env.key(name))


async def test_a_metric_that_fails_spoils_no_other(env):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    manager = env.manager(metrics_address=address)
    Gauge("broken", "Fails", registry=manager.metrics.registry).set_function(lambda: 1 / 0)
    manager.metrics.census("mislabelled", "Fails", ("label",), lambda: {(None,): 1})
    manager.metrics.gauge("sound", "Works").set(7)
    await env.run(manager)
    status, text = await http_get(f"http://{address}/metrics")
    assert (status, "sound 7.0" in text) == (200, True)


async def test_a_queue_outlives_its_observer():
    observer = QueueObserver()
    observer.added = observer.started = observer.finished = raising(KeyError("x"))
    queue = WorkQueue(observer=observer)
    queue.add("key")
    queue.done(await queue.get())
    assert queue.idle


async def test_reconciles_that_never_return_are_named_cancelled_and_kept_to_half(env, monkeypatch):
    monkeypatch.setattr("controller.runtime.timeouts._SLOW_SECONDS", 0.1)
    hanging, starts, most_retries_at_once, served = set(), [], 0, set()

    async def hang_for_ever(obj, ctx):
        nonlocal most_retries_at_once
        if obj.name == "sound":
            served.add(obj.name)
            return
        starts.append(obj.name)
        hanging.add(obj.name)
        retries = sum(starts.count(name) > 1 for name in hanging)
        most_retries_at_once = max(most_retries_at_once, retries)
        try:
            await asyncio.Event().wait()
        finally:
            hanging.discard(obj.name)

    for number in range(10):
        await add(env, f"hangs-{number}")
    with structlog.testing.capture_logs() as logs:
        manager = await env.start(Controller(Gadget, hang_for_ever, timeout_seconds=0.5))
        await add(env, "sound")
        await until(env, lambda: served and len(starts) >= 25)
    assert most_retries_at_once == 5
    assert any("hang_for_ever" in line.get("waiting_at", "") for line in logs)
    assert any(line.get("error") == "cancelled after 0.5 s" for line in logs)
    sample = manager.metrics.registry.get_sample_value
    assert sample("controller_runtime_reconcile_timeouts_total", {"controller": "gadget"}) >= 10


async def test_healthz_fails_once_no_worker_can_be_got_back(env):
    released = asyncio.Event()

    async def ignore_cancellation(obj, ctx):
        try:
            await released.wait()
        except asyncio.CancelledError:
            await released.wait()

    address = f"127.0.0.1:{free_ports(1)[0]}"
    manager = env.manager(probe_address=address)
    manager.add(Controller(Gadget, ignore_cancellation, workers=1, timeout_seconds=0.1))
    await env.run(manager)
    await add(env, "stubborn")

    def health():
        return http_get(f"http://{address}/healthz")

    assert "gadget" in (await env.eventually(health, lambda reply: reply[0] == 503))[1]
    released.set()
    await env.eventually(health, lambda reply: reply[0] == 200)
