"""Snapshots, forks and rollbacks, with a real router and a real sandboxd in each pod."""

import asyncio

import pytest

from api import (
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxSnapshot,
    unpack,
)
from api.sandboxes import names
from api.sandboxes.copy import SandboxCopy
from controller.snapshot.store import store_key
from envtest import faults
from tests.support import claim, ready, ready_pool, says, write_to
from tests.support.hibernation import pass_time, until_none, until_state
from tests.support.machines import CSI_CLASS, with_workspace
from tests.support.snapshots import finished, fork, rollback, snapshot, succeeded


async def source(env, machines, storage_class=None, replicas=0):
    await ready_pool(env, replicas, with_workspace(storage_class=storage_class))
    name = (await ready(env, claim("source"))).status.sandbox.name
    await machines.run(name, "echo first > file")
    return name


async def through_router(machines, sandbox):
    return await machines.router.send("GET", "/download/file", name=sandbox, port=8888)


@pytest.mark.parametrize(("storage_class", "method"), [(None, "Copy"), (CSI_CLASS, "CSI")])
async def test_a_snapshot_serves_rollbacks_forks_and_templates_and_leaves_nothing(
    env, machines, storage_class, method
):
    name = await source(env, machines, storage_class)
    taken = await succeeded(env, snapshot(sandbox=name))
    assert taken.status.method == method
    await machines.run(name, "echo second > file; touch more")

    await succeeded(env, rollback(sandbox=name))
    assert (await through_router(machines, name)).body == b"first\n"
    assert not (machines.folder_of(name) / "more").exists()
    assert (await through_router(machines, store_key(taken).name)).status == 404

    await env.delete(await env.find(SandboxClaim, "source"))
    await succeeded(env, fork(snapshot="before"))
    assert (await through_router(machines, "twin")).body == b"first\n"
    is_clone = "dataSource" in unpack((await env.find(PersistentVolumeClaim, "data-twin")).spec)
    assert is_clone == (method == "CSI")

    seeded = with_workspace("seeded", {"annotations": {names.SNAPSHOT: "before"}}, storage_class)
    await ready_pool(env, 1, seeded, name="seeded")
    member = (await ready(env, claim("warm", "seeded"))).status.sandbox.name
    assert member != "warm"
    assert (await through_router(machines, member)).body == b"first\n"


async def test_a_fork_by_csi_is_cut_during_a_pause_and_its_snapshot_goes(env, machines):
    name, states = await source(env, machines, CSI_CLASS, replicas=1), []
    await machines.run(name, "sleep 1000 &")
    machines.at_cut = lambda: asyncio.sleep(0, states.extend(machines.states()))
    await succeeded(env, fork(sandbox=name))
    assert ("T" in states, "T" in machines.states()) == (True, False)
    assert (await through_router(machines, "twin")).body == b"first\n"
    for kind in (SandboxSnapshot, SandboxCopy):
        await until_none(env, kind)


async def test_an_idle_store_loses_its_pod_and_is_woken_for_a_rollback(env, machines):
    name = await source(env, machines)
    taken = await succeeded(env, snapshot(sandbox=name))
    store = await env.client.get(Sandbox, store_key(taken))
    await env.until(store, lambda s: s.ready)
    await env.patch(
        await env.find(SandboxPolicy, store.name), {"spec": {"idle": {"suspendAfter": "1s"}}}
    )
    await pass_time(env, 20)  # which the router's last report covers
    await until_state(env, store, "Suspended")
    await env.eventually(lambda: env.find(Pod, store.name), lambda pod: pod is None)
    await machines.run(name, "rm file")
    await succeeded(env, rollback(sandbox=name))
    assert (await through_router(machines, name)).body == b"first\n"


async def test_a_request_waits_out_a_rollback_and_a_cancelled_one_changes_nothing(env, machines):
    name = await source(env, machines)
    await succeeded(env, snapshot(sandbox=name))
    await machines.run(name, "echo second > file")
    staged, go_on = asyncio.Event(), asyncio.Event()

    async def hold():
        staged.set()
        await go_on.wait()

    def commits(call):
        return write_to(SandboxCopy, "PATCH", "status")(call) and b"Committing" in call.body

    env.proxy.inject(commits, faults.before(hold))
    asked = await env.create(rollback(sandbox=name))
    await staged.wait()
    held = asyncio.ensure_future(through_router(machines, name))
    await env.until(await env.find(SandboxClaim, "source"), lambda c: says(c)[1] == "AwaitingFiles")
    assert not held.done()
    await env.delete(asked)
    await env.until_gone(asked)
    go_on.set()
    assert (await held).body == b"second\n"
    await env.settled()
    assert (machines.folder_of(name) / "file").read_text() == "second\n"


async def test_a_copy_that_fails_says_why_and_leaves_nothing(env, machines):
    name = await source(env, machines)
    await machines.run(name, "chmod 0 file")
    for asked in (snapshot(sandbox=name), fork(sandbox=name, count=2)):
        _, reason, message = says(await finished(env, asked))
        assert (reason, "./file: Cannot open: Permission denied" in message) == ("CopyFailed", True)
    for kind in (Sandbox, SandboxClaim, PersistentVolumeClaim):
        await env.eventually(lambda k=kind: env.list(k), lambda left: len(left) == 1)
    await until_none(env, SandboxPolicy)
