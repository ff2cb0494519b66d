"""Nothing is lost on the word of a cache that is behind."""

import asyncio
import contextlib

import pytest

from api import PersistentVolumeClaim, Pod, Sandbox, SandboxActivity, SandboxPolicy
from api.sandboxes.hibernation import record_of
from controller import Election, Manager, Settings, add_sandbox_controllers
from tests.support import until_reason
from tests.support.hibernation import (
    archived,
    archiver,
    archivers,
    edit_rules,
    finish,
    gone_idle,
    pass_time,
    request_archive,
    request_wake,
    sleeper,
    until_none,
    until_state,
)


class Pair:
    """A leader that sees everything, and a standby whose watches the test can hold."""

    def __init__(self, env, holds):
        self._env, self._holds = env, holds
        lease = Election("pair", env.namespace, retry_seconds=0.4)
        direct = env.cluster.kubeconfig
        self.leader = Manager(direct, namespace=env.namespace, lease=lease, clock=env.clock)
        self.standby = env.manager(lease=lease)
        for manager in (self.leader, self.standby):
            add_sandbox_controllers(manager, Settings(policies=True, hibernation=True))

    async def start(self):
        await self._env.run(self.leader)
        self.standing_by = asyncio.create_task(self._env.run(self.standby))
        await self.standby.informers.wait_until_synced()

    async def stall(self, kind):
        await self._env.settled()
        await self._holds.enter_async_context(self._env.proxy.hold_events(kind))

    async def take_over(self):
        """The new leader does all that it will on what it knows, and then catches up."""
        await self._env.settled()
        await self._env.stop(self.leader)
        await self.standing_by
        await self._env.settled()
        await self._holds.aclose()
        await self._env.settled()


@pytest.fixture
async def pair(env):
    env.timeout = 60  # the standby waits for as long as the test takes
    async with contextlib.AsyncExitStack() as holds:
        await (both := Pair(env, holds)).start()
        yield both
        both.standing_by.cancel()


async def suspended(env, *spans):
    box = await gone_idle(env, *spans)
    await until_reason(env, box, "SandboxIdle")
    await until_none(env, Pod)
    return box


async def archive_on_request(env, box):
    await request_archive(env, box)
    await finish(env, "save")
    await until_none(env, PersistentVolumeClaim)
    await until_none(env, Pod)


async def still_there(env, obj):
    latest = await env.find(type(obj), obj.name)
    return latest is not None and latest.uid == obj.uid and not latest.deleting


@pytest.mark.parametrize("stalled", [[Sandbox], [SandboxActivity], [Sandbox, SandboxActivity]])
async def test_a_new_leader_that_missed_a_wake_leaves_the_pod_alone(env, pair, stalled):
    box = await suspended(env)
    for kind in stalled:
        await pair.stall(kind)
    await request_wake(env, box)
    await env.until(box, lambda s: s.ready)
    pod = await env.find(Pod, "box")

    await pair.take_over()
    assert await still_there(env, pod)
    assert (await env.find(SandboxActivity, "box")).status.state == "Running"


async def test_a_new_leader_that_missed_an_archive_makes_no_empty_volume(env, pair):
    box = await suspended(env)
    await pair.stall(Sandbox)
    await archive_on_request(env, box)

    await pair.take_over()
    assert await env.list(PersistentVolumeClaim) == []


async def test_a_new_leader_that_missed_the_restored_volumes_does_not_restore_again(env, pair):
    box = await sleeper(env, "1h")
    await archive_on_request(env, box)
    await pair.stall(PersistentVolumeClaim)
    await request_wake(env, box)
    await archiver(env, "restore")
    async with env.node.hold():
        await finish(env, "restore")
        pod = await env.until_exists(Pod, "box")

        await pair.take_over()
        assert record_of(await env.get(box)).phase == "Running"
        assert await still_there(env, pod)


async def test_a_new_leader_that_missed_the_end_of_a_restore_does_not_run_it_again(env, pair):
    box = await sleeper(env, "1h")
    await archive_on_request(env, box)
    await pair.stall(Pod)
    await request_wake(env, box)
    await archiver(env, "restore")
    await pair.stall(Sandbox)
    await finish(env, "restore")
    await until_state(env, box, "Running")
    await env.eventually(lambda: archivers(env), lambda found: not found)

    async with env.history(Pod) as versions:
        await pair.take_over()
    assert not [pod for pod in versions if pod.name != "box" and not pod.spec.scheduling_gates]


async def test_an_archive_is_kept_if_the_policy_has_only_just_said_so(sandboxes):
    env = sandboxes
    box = await archived(env)
    async with env.proxy.hold_events(SandboxPolicy):
        await edit_rules(env, keepArchive=True)
        await env.delete(box)
        await env.settled()
        assert await archivers(env) == []
    await env.until_gone(box)


async def test_nothing_is_deleted_under_a_rule_that_has_only_just_been_withdrawn(sandboxes):
    env = sandboxes
    box = await suspended(env, "1m", None, "2m")
    await env.settled()
    async with env.proxy.hold_events(SandboxPolicy):
        await edit_rules(env, deleteAfter=None)
        await pass_time(env, 120)
        await env.settled()
    assert await still_there(env, box)
