"""The router's part: it reports activity, and holds requests while a sandbox wakes."""

import asyncio
import contextlib
import json
import math

import aiohttp
import pytest
from aiohttp import web

from api import NetworkPolicy, ObjectMeta, Pod, SandboxActivity
from api.sandboxes import names
from dataplane import ports
from envtest import faults
from envtest.proxy import Reply
from tests.support import ready_policy, sandbox, under, until_reason, volume, write_to
from tests.support.hibernation import (
    finish,
    go_idle,
    idle_policy,
    is_suspension,
    pass_time,
    suspend_after,
    until_none,
    until_state,
)
from tests.support.router import RouterHarness
from tests.support.sandboxd import raw


class WakeHarness:
    """The real controller and router. The test says when a pod is Ready."""

    def __init__(self, env, stack):
        self.env, self.router, self.stack = env, RouterHarness(env, stack), stack
        self.send, self.received, self.release = self.router.send, [], asyncio.Event()

    async def start(self, *flags, **options):
        await self.prepare(*flags, **options)
        self.pod = await self.let_start()

    async def prepare(self, *flags, spans=(), environment=None, **rules):
        env = self.env
        await env.start_sandbox_controllers()
        await ready_policy(env, idle_policy(*spans, **rules))
        await self.router.serve(self._serve)
        await self.router.start_router(*flags, environment=environment)
        self.box = await env.create(sandbox(meta=under(), volume_claim_templates=(volume(),)))

    async def until_router_knows(self, state):
        cache = self.router.server._activities.informer.store
        await self.env.eventually(
            lambda: asyncio.sleep(0, cache.get(self.box.key)),
            lambda activity: activity and activity.status.state == state,
        )

    async def let_start(self, name="box"):
        def is_new(pod):
            return pod and not (pod.deleting or pod.spec.scheduling_gates or pod.ready)

        pod = await self.env.eventually(lambda: self.env.find(Pod, name), is_new)
        return await self.env.node.make_ready(pod, address="127.0.0.1")

    async def suspend_after(self, span):
        await suspend_after(self.env, span)
        await self.env.settled()

    async def let_hibernate(self):
        async def after_a_minute():  # A request that has only just ended may still be reported.
            await go_idle(self.env)
            return await self.env.find(SandboxActivity, "box")

        await self.env.eventually(after_a_minute, lambda activity: not activity.awake)
        await until_reason(self.env, self.box, "SandboxIdle")
        await until_none(self.env, Pod)

    async def until_waiting(self, count):
        line = f"sandbox_router_requests_waiting {count}.0"
        await self.env.eventually(self.router.metrics, lambda text: line in text)

    async def until_reports(self, count):
        await self.env.eventually(
            lambda: asyncio.sleep(0, self.reports()), lambda r: r[count - 1 :]
        )

    async def outlast_suspend_after(self):
        """An open request is reported once in each quarter of it."""
        for _ in range(6):
            reported = len(self.reports())
            await pass_time(self.env, 15)
            await self.until_reports(reported + 1)

    async def another_router(self):
        other = RouterHarness(self.env, self.stack)
        other.backend_port = self.router.backend_port
        await other.start_router()
        return other

    def reports(self):
        calls = filter(write_to(SandboxActivity, "PATCH"), self.env.proxy.calls)
        return [call for call in calls if call.code == 200 and "spec" in call.json()]

    async def _serve(self, request):
        if request.path == "/chat":
            await (socket := web.WebSocketResponse()).prepare(request)
            async for message in socket:
                await socket.send_str(message.data)
            return socket
        self.received.append(await request.read())
        if request.path == "/hold":
            await self.release.wait()
        return web.Response(text="served")


@pytest.fixture
async def waking(env, monkeypatch):
    async with env.node.hold(), contextlib.AsyncExitStack() as stack:
        made = WakeHarness(env, stack)
        monkeypatch.setattr(ports, "SANDBOXD_HTTP", made.router.closed_port)  # for the probes
        yield made


async def test_many_callers_wake_it_once_and_each_is_delivered_once(waking):
    await waking.start()
    routers = [waking.router, await waking.another_router()]
    await waking.let_hibernate()

    bodies = [str(number).encode() for number in range(40)]
    asking = asyncio.gather(*(routers[int(b) % 2].send("POST", data=b) for b in bodies))
    await waking.until_waiting(20)
    await until_state(waking.env, waking.box, "Waking")
    assert waking.received == []
    await waking.let_start()

    assert {answer.status for answer in await asking} == {200}
    assert sorted(waking.received) == sorted(bodies)
    assert len(list(filter(write_to(Pod, "POST"), waking.env.proxy.calls))) == 2
    assert "sandbox_router_wake_wait_seconds_count 20.0" in await waking.router.metrics()


async def test_writes_are_bounded_however_many_requests_and_routers(waking):
    await waking.prepare()
    routers, clock = [waking.router, await waking.another_router()], waking.env.clock
    pod, began, asked = await waking.let_start(), clock.monotonic(), 0
    while clock.monotonic() - began < 90 or asked <= 100:
        asked += len(await asyncio.gather(*(each.send() for each in routers * 4)))
        clock.advance(5)
    await waking.env.settled()

    assert len(waking.received) == asked
    assert 3 <= len(waking.reports()) <= (clock.monotonic() - began) / 15 + 1
    assert not (await waking.env.get(pod)).deleting


async def test_a_wake_that_may_not_start_a_pod_is_refused_at_once(waking):
    await waking.start()
    await waking.let_hibernate()
    spec = {"podSelector": {}, "ingress": [{}]}
    await waking.env.create(NetworkPolicy(metadata=ObjectMeta(name="theirs"), spec=spec))
    await waking.env.settled()
    refused = await asyncio.wait_for(waking.send(), 30)
    assert (refused.status, "NetworkPolicyConflict" in refused.json["detail"]) == (502, True)


async def test_an_open_request_keeps_it_up(waking):
    await waking.start()
    holding = asyncio.create_task(waking.send(path="/hold"))
    await waking.until_reports(1)
    await waking.outlast_suspend_after()
    assert not (await waking.env.get(waking.pod)).deleting

    waking.release.set()
    assert (await holding).status == 200
    await waking.let_hibernate()


async def test_a_websocket_wakes_it_and_keeps_it_up_in_silence(waking):
    await waking.start()
    await waking.let_hibernate()
    async with aiohttp.ClientSession(headers=waking.router.headers()) as session:
        opening = asyncio.ensure_future(
            session.ws_connect(f"http://127.0.0.1:{waking.router.port}/chat")
        )
        await waking.until_waiting(1)
        pod = await waking.let_start()
        async with await opening as socket:
            await waking.outlast_suspend_after()
            await socket.send_str("still there")
            assert await socket.receive_str() == "still there"
            assert not (await waking.env.get(pod)).deleting
    await waking.let_hibernate()


async def test_activity_and_a_wake_outlive_the_router_that_reported_them(waking):
    env = waking.env
    await waking.start()
    await waking.let_hibernate()
    await waking.suspend_after("1h")
    async with raw(waking.router.port, waking.router.head()):
        await until_state(env, waking.box, "Waking")
        await waking.router.stop_router()
    await waking.let_start()
    activity = await until_state(env, waking.box, "Running")

    successor = await waking.another_router()
    await env.patch(activity, {"spec": {"activeUntil": env.clock.now()}})
    assert (
        await env.eventually(successor.send, lambda _: len(waking.reports()) == 2)
    ).status == 200
    await successor.stop_router()
    await waking.suspend_after("10s")

    await go_idle(env, 20)  # Its report covers a minute.
    await env.settled()
    assert (await env.get(waking.box)).ready


async def test_a_request_that_loses_the_race_waits_for_the_next_pod(waking):
    env, asking = waking.env, []
    await waking.prepare()
    await waking.until_router_knows("Running")

    async def suspend_then_ask(forward):
        reply = await forward()
        asking.append(asyncio.create_task(waking.send("POST", data=b"racing")))
        await waking.until_waiting(1)  # though its cache says that the sandbox is awake
        return reply

    async with env.proxy.hold_events(SandboxActivity):
        env.proxy.inject(is_suspension, suspend_then_ask)
        pod = await waking.let_start()
        await go_idle(env)
        await env.until_gone(pod)
        assert waking.received == []
    await waking.let_start()

    assert (await asking[0]).status == 200
    assert waking.received == [b"racing"]


async def test_requests_are_served_while_reports_fail(waking):
    await waking.prepare()
    await waking.until_router_knows("Running")
    waking.env.proxy.inject(lambda c: c.is_for(SandboxActivity), faults.refuse(500), math.inf)
    await waking.let_start()
    await pass_time(waking.env, 35)  # into the half in which a request waits for its report
    assert (await waking.send()).status == 200


async def test_past_the_deadline_or_the_queues_end_it_responds_503(waking):
    await waking.start("--wake-timeout=1500ms", "--max-waiting-requests=4")
    await waking.let_hibernate()
    hasty = asyncio.create_task(waking.send(x_sandbox_timeout="1"))
    patient = asyncio.create_task(waking.send())
    await waking.until_waiting(2)

    answers = [await waking.send(), await hasty, await patient]
    told = [(a.status, a.headers["X-Sandbox-Error"], a.headers["Retry-After"]) for a in answers]
    assert told == [(503, "TooManyWaiting", "1"), (503, "Waking", "1"), (503, "Waking", "1")]
    await waking.let_start()
    assert (await waking.send()).status == 200
    assert len(waking.received) == 1


async def test_a_caller_that_hangs_up_is_never_delivered(waking):
    await waking.start()
    await waking.let_hibernate()
    async with raw(
        waking.router.port, waking.router.head("POST /gone HTTP/1.1", content_length="0")
    ):
        await waking.until_waiting(1)
    await waking.until_waiting(0)
    await waking.let_start()

    assert (await waking.send("POST", data=b"next")).status == 200
    assert waking.received == [b"next"]


async def test_strangers_wake_nothing_and_nobody_wakes_what_a_user_suspended(waking):
    await waking.start(environment={"ROUTER_AUTH_TOKEN": "sesame"})
    await waking.let_hibernate()
    known = {"authorization": "Bearer sesame"}

    assert (await waking.send()).status == 401
    assert (await waking.send(x_sandbox_uid="a-predecessor", **known)).status in (404, 503)
    await waking.env.patch(waking.box, {"spec": {"operatingMode": "Suspended"}})
    await until_reason(waking.env, waking.box, "SandboxSuspended")
    assert (await waking.send(**known)).status == 409
    assert waking.reports() == []


async def test_a_damaged_archive_is_reported_without_waiting_for_the_deadline(waking):
    async def play(verb, **outcome):
        def started(pods):
            ours = (p for p in pods if names.ARCHIVER in p.labels and verb in p.name)
            return [pod for pod in ours if not pod.spec.scheduling_gates]

        pods = await waking.env.eventually(lambda: waking.env.list(Pod), started)
        await waking.env.node.make_ready(started(pods)[0])
        await finish(waking.env, verb, **outcome)

    await waking.start(spans=("1m", "1m"))
    await go_idle(waking.env)
    await play("save")
    await until_reason(waking.env, waking.box, "SandboxArchived")
    asking = asyncio.create_task(waking.send())
    await play("restore", reason="ArchiveDamaged", message="a pack is missing")

    answer = await asking
    assert answer.status == 502
    assert "ArchiveDamaged" in answer.json["detail"]


async def test_it_stays_up_until_it_says_that_it_is_not_in_use(waking, monkeypatch):
    monkeypatch.setattr(ports, "SANDBOXD_HTTP", waking.router.backend_port)

    def usage(**seen):
        return {"text": json.dumps({"version": 1, "secondsSince": seen})}

    async def serve(request):
        return web.Response(**answer)

    waking._serve, answer = serve, {"status": 404}  # as an earlier sandboxd answers
    await waking.start(wait_for_jobs=True)
    activity = await until_state(waking.env, waking.box, "Running")
    for answer, told in [  # noqa: B007
        ({"status": 404}, "lacks this release's sandboxd"),
        (usage(job=0, request=50), "kept up by a background job"),
        ({"text": "{}"}, "lacks this release's sandboxd"),
        (usage(job=0, exec=0), "kept up by kubectl exec"),
        (usage(job=-1), "lacks this release's sandboxd"),
        (usage(telepathy=0), "kept up by some use"),
    ]:
        await pass_time(waking.env, 75, 6)  # The countdown, and then the probe.
        await waking.env.until(activity, lambda a, told=told: told in a.status.message)
    assert not (await waking.env.get(waking.pod)).deleting

    answer = usage(job=1e300, request=500)
    await pass_time(waking.env, 75, 6)
    await until_reason(waking.env, waking.box, "SandboxIdle")
    await until_none(waking.env, Pod)
    assert (await waking.env.get(activity)).status.message == ""


async def test_a_router_that_may_not_report_activity_still_serves(waking):
    def asks_about_activities(call):
        is_routers = hasattr(waking.router, "server")  # the controller has asked by then
        return is_routers and any(kind in call.body for kind in (b'"sandboxactivities"', b'"*"'))

    async def refuse(forward):
        return Reply(201, b'{"status": {"allowed": false}}')

    waking.env.proxy.inject(asks_about_activities, refuse, math.inf)
    await waking.start(spans=("1h",))
    assert (await waking.send()).status == 200
