"""What runs beside the reconciles: timers, outside queues, tasks, checks and threads."""

import asyncio
import threading

import aiohttp
import pytest

from controller import Controller, Election
from envtest.control_plane import free_ports
from tests.support.gadgets import Gadget, gadget, until

pytestmark = pytest.mark.usefixtures("gadgets")


def recording(seen, **options):
    async def reconcile(obj, ctx):
        seen.append(obj.name)

    return Controller(Gadget, reconcile, **options)


async def test_the_timer_reconciles_every_object_whatever_the_predicate(env):
    seen = []
    for name in "ab":
        await env.create(gadget(name))
    await env.start(recording(seen, resync_seconds=600, when=lambda change: change.old is None))
    for rounds, seconds in ((1, 0), (1, 500), (2, 100), (3, 600)):
        env.clock.advance(seconds)
        await env.settled()
        assert sorted(seen) == ["a"] * rounds + ["b"] * rounds


async def test_an_outside_queue_gives_keys_and_is_followed_again_after_it_fails(env):
    seen, messages = [], asyncio.Queue()

    async def from_queue(cache):
        while True:
            yield env.key({"one": "g", "two": "absent"}[await messages.get()])

    await env.start(recording(seen, sources=[from_queue]))
    await env.create(gadget())
    await env.settled()
    for message in ("two", "malformed", "one"):
        messages.put_nowait(message)
    await until(env, lambda: seen == ["g", "g"])


async def test_a_task_runs_only_on_the_leader_and_ends_before_the_lease_is_given_up(env):
    log = []

    def candidate(name):
        async def lead(manager):
            log.append(f"{name} began")
            if len(log) == 2:
                raise ZeroDivisionError
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.3)
                log.append(f"{name} ended")

        async def everywhere(manager):
            log.append(f"{name} is up")

        quick = {"lease_seconds": 3, "renew_deadline_seconds": 2, "retry_seconds": 0.1}
        manager = env.manager(lease=Election("leader", env.namespace, **quick))
        manager.add_task(lead)
        manager.add_task(everywhere, leader_only=False)
        return manager

    first, second = await env.run(candidate("first")), candidate("second")
    await until(env, lambda: len(log) == 3)
    standing_by = asyncio.create_task(env.run(second))
    await until(env, lambda: "second is up" in log)
    await env.stop(first)
    await standing_by
    await until(env, lambda: "second began" in log)
    assert log[1:] == [*["first began"] * 2, "second is up", "first ended", "second began"]


async def test_an_authors_check_decides_readiness(env):
    verdicts, [port] = [True, False, ZeroDivisionError("secret")], free_ports(1)

    async def check():
        if isinstance(verdict := verdicts.pop(0), Exception):
            raise verdict
        return verdict

    manager = env.manager(probe_address=f"127.0.0.1:{port}")
    manager.add_readiness_check("database", check)
    await env.run(manager)
    async with aiohttp.ClientSession() as http:
        responses = [await http.get(f"http://127.0.0.1:{port}/readyz") for _ in range(3)]
        assert [(each.status, await each.text()) for each in responses] == [
            (200, "ok"),
            (503, "the check database is false"),
            (503, "the check database failed"),
        ]


async def test_a_blocking_call_holds_up_only_its_own_object_and_never_overlaps(env):
    calls, release = [], threading.Event()

    def sdk(name):
        calls.append(name)
        return name == "quick" or release.wait(30)

    async def reconcile(obj, ctx):
        assert await ctx.run_blocking(sdk, name=obj.name)

    manager = await env.start(Controller(Gadget, reconcile, timeout_seconds=0.1))
    try:
        await env.create(gadget("hung"))
        sample = manager.metrics.registry.get_sample_value
        timeouts = "controller_runtime_reconcile_timeouts_total"
        await until(env, lambda: sample(timeouts, {"controller": "gadget"}) >= 3)
        await env.create(gadget("quick"))
        await until(env, lambda: "quick" in calls)
        assert calls.count("hung") == 1
    finally:
        release.set()
    await until(env, lambda: calls.count("hung") == 2)
