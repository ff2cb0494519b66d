"""Creating, listing, pausing, copying and ending sandboxes, also across replicas."""

import asyncio
from datetime import timedelta

import pytest

from api import Pod, SandboxClaim, SandboxFork, SandboxSnapshot, SandboxWarmPool
from api.clock import utc_now
from api.sandboxes import names
from tests.support import assert_one_line, ctl, pod_template, policy, pool, template, under
from tests.support.e2b import AsyncSandbox, e2b
from tests.support.sandboxd import until

COUNTER = "n=0; while :; do echo $((n += 1)) > n.new; mv n.new n; sleep 0.02; done"


def seconds_until(moment):
    return (moment - utc_now()).total_seconds()


async def test_create_list_extend_and_kill(team):
    boxes = [
        await team.create(metadata={"n": str(n % 2), "a b": "c&d=é%"}, timeout=100)
        for n in range(3)
    ]
    ids = [box.sandbox_id for box in boxes]
    assert await team.ids(metadata={"n": "0", "a b": "c&d=é%"}) == [ids[2], ids[0]]
    assert await team.ids(state=[e2b.SandboxState.PAUSED]) == await team.ids(template="x") == []
    pages = AsyncSandbox.list(limit=2, order="asc", **team.options())
    assert [each.sandbox_id for each in await pages.next_items()] == ids[:2]
    assert await boxes[0].kill()
    assert [each.sandbox_id for each in await pages.next_items()] == ids[2:]
    assert not any([pages.has_next, await boxes[0].kill(), await boxes[0].is_running()])
    with pytest.raises(e2b.SandboxNotFoundException):
        await boxes[0].connect()
    with pytest.raises(e2b.SandboxNotRunningException):
        await boxes[0].commands.run("true")

    box = boxes[1]
    for change, left in (
        (box.connect(10), 100),
        (box.connect(200), 200),
        (box.set_timeout(50), 50),
    ):
        await change
        deadline = (await team.claim_of(box)).spec.lifecycle.shutdown_time
        assert deadline == (await box.get_info()).end_at
        assert left - 20 < seconds_until(deadline) <= left
    [*_, sample] = await box.get_metrics()
    assert 0 < sample.mem_used <= sample.mem_total
    assert await box.get_metrics(end=utc_now() - timedelta(hours=1)) == []
    claim = await team.claim_of(box)
    await box.set_timeout(1)
    await team.env.until_gone(claim)
    assert await team.ids() == ids[2:]


async def test_the_reported_end_obeys_the_pools_longest_time(team):
    env = team.env
    for each in await env.list(SandboxWarmPool):
        await env.patch(each, {"metadata": {"annotations": {names.MAX_TTL: "10m"}}})
    await env.settled()
    box = await team.create(timeout=3000)
    claim = await team.claim_of(box)
    limit = claim.created + timedelta(minutes=10)
    await env.eventually(box.get_info, lambda info: info.end_at == limit)
    await box.set_timeout(2000)
    await env.until(claim, lambda c: c.spec.lifecycle.shutdown_time == limit)
    await env.eventually(box.get_info, lambda info: info.end_at == limit)


async def test_what_cannot_be_honoured_is_refused_and_leaves_nothing(team):
    await team.env.create(template("bare"))
    await team.env.create(pool("bare", "bare", replicas=0))
    await team.env.create(pool("broken", "absent", replicas=0))
    for asked, cause in (
        ({"template": "absent"}, "'absent' was not found"),
        ({"template": "broken"}, "TemplateNotFound"),
        ({"allow_internet_access": False}, "set by its pool's policy"),
        ({"network": {"deny_out": ["0.0.0.0/0"]}}, "network.denyOut cannot be honoured"),
        ({"network": {"allow_out": []}}, "network.allowOut cannot be honoured"),
        ({"network": {"allow_public_traffic": True}}, "may not open ports to anyone"),
        ({"memory_mb": 4096}, "size is set by its pool"),
        ({"volume_mounts": {"/data": "v"}}, "volumeMounts cannot be honoured"),
        ({"envs": {"A=B": "c"}}, "needs a name with no ="),
        ({"envs": {"A": "x" * 40_000}}, "32 KiB at most"),
        ({"timeout": -1}, "timeout"),
        (
            {
                "template": "bare",
                "lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}},
            },
            "no volume at /workspace",
        ),
    ):
        with pytest.raises(e2b.SandboxException, match=cause):
            await team.create(**asked)
    for body in (b"{", b"[]", b'{"templateID": 1}', b"\xff", b"[" * 100_000):
        refused = await team.call("POST", "/v2/sandboxes", data=body)
        assert (refused.status, refused.json["code"]) == (400, 400)
    for query in ("limit=0", "nextToken=%ff", "state=x", "startedAfter=x"):
        assert (await team.call("GET", f"/v2/sandboxes?{query}")).status == 400
    assert (await team.call("POST", "/v3/templates")).status == 501
    assert await team.env.list(SandboxClaim) == []


async def test_no_internet_is_honoured_by_a_pool_that_has_none(team):
    await team.env.create(policy())
    await team.env.create(template("closed", under()))
    await team.env.create(pool("closed", "closed", replicas=0))
    assert await (await team.create("closed", allow_internet_access=False)).is_running()


async def test_a_retried_create_makes_one_sandbox(team):
    other = await team.add_replica()
    boxes = await asyncio.gather(
        *(team.create(idempotency_key="a", api=api, timeout=900) for api in (None, other, None))
    )
    boxes.append(await team.create(idempotency_key="a", timeout=900))
    assert {box.sandbox_id for box in boxes} == {c.name for c in await team.env.list(SandboxClaim)}
    assert len(await team.ids()) == 1
    with pytest.raises(e2b.SandboxException, match="came with another request"):
        await team.create(idempotency_key="a", timeout=5)


async def test_an_abandoned_create_leaks_nothing(team):
    await team.env.create(
        template("stuck", pod_template=pod_template(schedulingGates=[{"name": "never"}]))
    )
    await team.env.create(pool("stuck", "stuck", replicas=0))
    for_good = {"timeout": 86_400, "lifecycle": {"on_timeout": "pause"}}
    creating = asyncio.create_task(team.create("stuck", **for_good))
    [claim] = await team.env.eventually(lambda: team.env.list(SandboxClaim))
    # This is all that is left if its replica dies now.
    assert seconds_until(claim.spec.lifecycle.shutdown_time) <= 300
    assert claim.spec.lifecycle.shutdown_policy == "Delete"
    creating.cancel()
    await team.env.until_gone(claim)

    # One that is kept for a retry is not paused for good by a timeout that never began.
    brief = for_good | {"timeout": 1, "idempotency_key": "k"}
    creating = asyncio.create_task(team.create("stuck", **brief))
    [claim] = await team.env.eventually(lambda: team.env.list(SandboxClaim))
    creating.cancel()
    await asyncio.sleep(1.5)
    assert (await team.env.get(claim)).spec == claim.spec


async def test_a_retry_never_harms_what_an_earlier_attempt_gave_out(team):
    other, source = await team.add_replica(), await team.create()
    await source.create_snapshot("ready")
    for template_id in ("base", "ready"):
        asked = {"idempotency_key": template_id, "envs": {"A": "b"}}
        attempts = (team.create(template_id, api=api, **asked) for api in (None, other))
        results = await asyncio.gather(*attempts, return_exceptions=True)
        [box, *_] = [each for each in results if not isinstance(each, e2b.ServiceBusyException)]
        await box.commands.run("echo $A > f")
        await team.env.patch(
            await team.claim_of(box),
            {"metadata": {"annotations": {names.REQUESTED_MODE: "Suspended"}}},
        )
        claim = await team.env.until(await team.claim_of(box), lambda c: not c.ready)
        assert (await team.create(template_id, **asked)).sandbox_id == box.sandbox_id
        assert (await team.claim_of(box)).uid == claim.uid


async def test_a_pause_keeps_memory_whichever_replica_dies(team):
    first, second = team.api, await team.add_replica()
    box = await team.create()
    name = (await team.claim_of(box)).status.sandbox.name
    counting = await box.commands.run(COUNTER, background=True, timeout=0)
    await counting.disconnect()
    await team.env.eventually(lambda: box.files.exists("n"))
    assert [await box.pause(), await box.pause(), await box.is_running()] == [True, False, False]
    assert await team.ids(state=[e2b.SandboxState.PAUSED]) == [box.sandbox_id]
    assert (await team.claim_of(box)).spec.lifecycle.shutdown_time is None
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        await box.commands.run("true")
    assert (await first.send("GET", "/list/", name=name, port=8888)).headers[
        "X-Sandbox-Error"
    ] == "Paused"
    assert_one_line(await ctl(team.env, "resume", box.sandbox_id), 1, "connect()")
    assert (await ctl(team.env, "status")).out.count(" Paused ") == 2  # the claim and its Sandbox
    stood_at = (count := team.machines.folder_of(name) / "n").read_text()
    await asyncio.sleep(0.3)
    await first.stop_router()
    await asyncio.sleep(0.3)
    assert count.read_text() == stood_at

    team.api = second
    box = await AsyncSandbox.connect(box.sandbox_id, **team.options())
    await until(lambda: int(count.read_text()) > int(stood_at))
    assert [each.pid for each in await box.commands.list()] == [counting.pid]

    await box.pause()
    await box.set_paused_retention(3600)
    assert 3500 < seconds_until((await team.claim_of(box)).spec.lifecycle.shutdown_time) <= 3600
    await team.env.client.delete(pod := await team.env.find(Pod, name), grace_seconds=0)
    await team.env.eventually(
        lambda: team.env.find(Pod, name), lambda p: p and p.uid != pod.uid and p.ready
    )
    with pytest.raises(e2b.SandboxException, match="and with that its memory"):
        await box.connect()
    assert await (await box.connect()).files.exists("n")


async def test_a_pause_without_memory_gives_up_the_pod(team):
    box = await team.create(envs={"A": "kept"})
    name = (await team.claim_of(box)).status.sandbox.name
    await box.commands.run("echo file > f; sleep 600 &")
    await box.pause(keep_memory=False)
    assert await team.env.find(Pod, name) is None
    await box.connect()
    assert (await box.commands.run("cat f; echo $A; pgrep sleep || :")).stdout == "file\nkept\n"
    await box.commands.run("sleep 600 &")
    await box.pause()
    await box.connect(on_resume="reboot")
    assert (await box.commands.run("pgrep sleep || :")).stdout == ""


async def test_a_timeout_can_pause_and_a_request_resume(team):
    box = await team.create(timeout=2, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleeping = await box.commands.run("sleep 600", background=True, timeout=0)
    await team.env.eventually(box.get_info, lambda info: info.state == "paused")
    await until(lambda: "T" in team.machines.states())
    assert not await box.is_running()
    assert (await box.commands.run("pgrep sleep")).stdout == f"{sleeping.pid}\n"
    await sleeping.disconnect()


async def test_forks_and_snapshots_copy_files_and_say_that_they_copy_no_memory(team):
    box = await team.create(envs={"A": "source", "B": "source"}, metadata={"m": "1"})
    await box.files.write("f", "original")
    forks = await box.fork(timeout=900, count=2)
    await forks[0].files.write("f", "changed")
    assert (await forks[1].commands.run("cat f; echo $A")).stdout == "originalsource\n"
    assert 800 < seconds_until((await team.claim_of(forks[1])).spec.lifecycle.shutdown_time) <= 900
    assert {*await team.ids(metadata={"m": "1"})} == {each.sandbox_id for each in (box, *forks)}

    await box.commands.run("sleep 600 &")
    for refused in (box.fork(), box.create_snapshot()):
        with pytest.raises(e2b.SandboxException, match="copies files and not memory"):
            await refused
    taken = await box.create_snapshot("ready", mode="filesystem")
    assert await box.list_snapshots().next_items() == [taken]
    assert await forks[0].list_snapshots().next_items() == []
    await box.kill()
    later = await team.create("ready", envs={"B": "own"}, metadata={"copy": "files"})
    assert (
        await later.commands.run("cat f; echo $A $B; sleep 600 &")
    ).stdout == "originalsource own\n"
    [twin] = await later.fork()
    assert (await twin.commands.run("echo $B")).stdout == "own\n"
    deleted = [
        await AsyncSandbox.delete_snapshot(taken.snapshot_id, **team.options()) for _ in range(2)
    ]
    assert deleted == [True, False]
    assert await team.env.list(SandboxSnapshot) == await team.env.list(SandboxFork) == []
