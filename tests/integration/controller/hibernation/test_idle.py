"""Suspension, wake and deletion, as far as no archive is involved."""

import asyncio
import math

import pytest

from api import (
    IdleRules,
    Invalid,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxActivity,
    SandboxPolicySpec,
)
from api.sandboxes import names
from envtest import faults
from tests.support import (
    claim,
    in_seconds,
    pod_of,
    policy,
    ready,
    ready_policy,
    ready_pool,
    said,
    sandbox,
    says,
    short_form,
    template,
    under,
    until_reason,
    write_to,
)
from tests.support.hibernation import (
    archiver,
    edit_rules,
    finish,
    go_idle,
    gone_idle,
    idle_policy,
    is_suspension,
    pass_time,
    request_archive,
    request_wake,
    sleeper,
    suspend_after,
    until_none,
    until_record,
    until_state,
)

pytestmark = pytest.mark.usefixtures("sandboxes")


async def test_an_idle_sandbox_loses_its_pod_and_a_wake_brings_another(env):
    box = await sleeper(env)
    first = await pod_of(env, box)
    await go_idle(env)
    suspended = await env.until(box, lambda s: s.status.holds("Suspended"))
    activity = await until_state(env, box, "Suspended")

    assert (activity.status.asleep_since - activity.spec.active_until).total_seconds() >= 60
    assert says(suspended) == ("False", "SandboxIdle", "Sandbox is suspended until it is called")
    assert suspended.spec == box.spec
    assert len(await env.list(PersistentVolumeClaim)) == 1

    await request_wake(env, box)
    awake = await until_state(env, box, "Running")
    assert (await pod_of(env, box)).uid != first.uid
    assert awake.status.last_wake_ms > 0
    assert awake.status.asleep_since is None


async def test_pool_members_and_sandboxes_without_idle_rules_are_never_touched(env):
    await ready_policy(env, idle_policy())
    await ready_policy(env, policy("plain"))
    await ready_pool(env, 2, template(meta=under()))
    await ready(env, sandbox("free"))
    await ready(env, sandbox("confined", meta=under("plain")))
    claimed = await ready(env, claim())

    await go_idle(env)
    await until_reason(env, claimed, "SandboxIdle")

    assert [a.name for a in await env.list(SandboxActivity)] == [claimed.status.sandbox.name]
    others = [s for s in await env.list(Sandbox) if s.key != claimed.sandbox_key]
    assert len(others) == 4
    assert all(s.ready and names.HIBERNATION not in s.annotations for s in others)


async def test_a_report_that_races_the_suspension_wins_if_it_lands_first(env):
    box = await sleeper(env)
    pod = await pod_of(env, box)

    async def report_first(forward):
        await request_wake(env, box)
        return await forward()

    race = env.proxy.inject(is_suspension, report_first)
    await go_idle(env)
    await race.fired.wait()
    await env.settled()

    assert (await env.find(SandboxActivity, "box")).status.state == "Running"
    assert not (await env.get(pod)).deleting


async def test_a_suspension_that_arrives_after_the_wake_does_nothing(env):
    box, late, called = await sleeper(env), [], asyncio.Event()
    pod = await pod_of(env, box)
    await env.settled()

    async def lose_for_now(forward):
        late.append(forward)
        await request_wake(env, box)
        called.set()

    env.proxy.inject(write_to(Sandbox, "PATCH"), lose_for_now)
    await go_idle(env)
    await called.wait()
    await until_state(env, box, "Running")

    assert (await late[0]()).code == 409
    assert not (await env.get(pod)).deleting


async def test_silence_while_the_api_server_failed_is_not_taken_for_idleness(env):
    await ready_policy(env, idle_policy())
    async with env.node.hold():
        box = await env.create(sandbox(meta=under()))
        await until_state(env, box, "Running")
        outage = env.proxy.inject(lambda c: c.is_for(SandboxActivity), faults.refuse(500), math.inf)
    await env.until(box, lambda s: s.ready)
    await go_idle(env)
    outage.cancel()
    over = env.clock.now()

    await pass_time(env, *[1] * 90)
    activity = await until_state(env, box, "Suspended")
    assert (activity.status.asleep_since - over).total_seconds() >= 5


async def test_what_a_user_suspended_stays_down_until_they_resume_it(env):
    box = await gone_idle(env)
    await until_reason(env, box, "SandboxIdle")
    await env.patch(box, {"spec": {"operatingMode": "Suspended"}})
    await env.settled()

    await request_wake(env, box, 0)
    await env.settled()
    assert await env.list(Pod) == []
    assert not (await env.find(SandboxActivity, "box")).wake_requested

    await env.patch(box, {"spec": {"operatingMode": "Running"}})
    await env.until(box, lambda s: s.ready)


async def test_what_expired_or_finished_is_not_run_again(env):
    done = await sleeper(env)
    await env.node.succeed(await pod_of(env, done))
    await until_reason(env, done, "PodSucceeded")
    expired = await env.create(sandbox("old", meta=under(), shutdown_time=in_seconds(30)))
    await pass_time(env, 30)
    await go_idle(env)
    for box in (done, expired):
        await until_state(env, box, "Suspended")
        await request_wake(env, box)
    await env.settled()

    assert await env.list(Pod) == []
    assert says(await env.get(done))[1] == "PodSucceeded"
    assert says(await env.get(expired))[1] == "SandboxExpired"


async def test_delete_after_deletes_the_claim_or_short_form_too(env):
    rules = idle_policy("1m", None, "2m")
    await ready_policy(env, rules)
    await ready_pool(env, 0, template(meta=under()))
    short = short_form(policy=SandboxPolicySpec(idle=rules.spec.idle))
    made = [await env.create(each) for each in (claim(), short, sandbox(meta=under()))]

    await go_idle(env)
    await pass_time(env, 60)
    for each in made:
        await env.until_gone(each)
    await until_none(env, Sandbox)
    await until_none(env, SandboxActivity)


async def test_taking_the_rules_away_leaves_it_suspended_until_woken_and_then_alone(env):
    box = await gone_idle(env, "1m", None, "1h")
    await until_reason(env, box, "SandboxIdle")
    await edit_rules(env)
    await env.settled()
    assert await env.list(Pod) == []

    await request_wake(env, box, 0)
    await env.until(box, lambda s: s.ready)
    await until_none(env, SandboxActivity)


async def test_keep_awake_outlasts_a_gap_in_the_rules(env):
    box = await sleeper(env, "1h")
    await until_state(env, box, "Running")
    kept = await request_wake(env, box)
    await edit_rules(env)
    await env.settled()
    await suspend_after(env, "1m")
    await env.settled()
    assert (await env.get(kept)).spec.active_until >= kept.spec.active_until


async def test_time_without_rules_is_not_taken_for_idleness(env):
    box = await sleeper(env, "1h", "1h")
    await request_archive(env, box)
    await finish(env, "save", reason="StorageUnavailable", message="down")
    await until_record(env, box, lambda record: record.failure)
    await edit_rules(env)
    await request_wake(env, box, 0)
    await archiver(env, "remove")  # its SandboxActivity stays while this runs
    await env.settled()

    began = env.clock.now()
    await suspend_after(env, "1h")
    await env.settled()
    assert (await env.find(SandboxActivity, "box")).spec.active_until >= began


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ({"suspend_after": "1h30m"}, "one unit"),
        ({"suspend_after": "0s"}, "one unit"),
        ({"suspend_after": "10"}, "one unit"),
        ({"suspend_after": "2h", "archive_after": "119m"}, "less than suspendAfter"),
        ({"suspend_after": "1m", "archive_after": "2d", "delete_after": "47h"}, "archiveAfter"),
        ({"suspend_after": "1m", "keep_archive": True}, "no archive to keep"),
    ],
)
async def test_rules_that_make_no_sense_are_refused(env, rules, complaint):
    with pytest.raises(Invalid, match=complaint):
        await env.create(policy(idle=IdleRules(**rules)))


async def test_sandboxctl_shows_it_and_wakes_it(env):
    box = await gone_idle(env)
    await until_reason(env, box, "SandboxIdle")
    status, explanation = await asyncio.gather(said(env, "status"), said(env, "explain", "box"))
    assert "POD-HOURS SAVED" in status
    assert [line.split()[1] for line in status.splitlines() if line.startswith("box")] == [
        "Idle",
        "Suspended",
    ]
    assert explanation.startswith("ok ")
    assert "A request through the router wakes it" in explanation

    assert await said(env, "resume", "box") == "sandbox/box resumed\n"
    await said(env, "keep-awake", "box", "1d2h")
    activity = await until_state(env, box, "Running")
    assert in_seconds(26 * 3600 - 100) < activity.spec.active_until <= in_seconds(26 * 3600 + 1)
    assert "starts in 25h" in await said(env, "status")
    await said(env, "keep-awake", "box", "1s")
    await go_idle(env)
    await until_state(env, box, "Suspended")


async def test_it_can_be_kept_awake_for_ever(env):
    box = await gone_idle(env)
    activity = await until_state(env, box, "Suspended")
    await env.patch(activity, {"spec": {"activeUntil": "9999-12-31T23:59:59Z"}})
    await until_state(env, box, "Running")
    assert (await request_wake(env, box)).spec.active_until.year == 9999

    await suspend_after(env, "2m")
    await env.until(activity, lambda a: a.status.suspend_after_seconds == 120)
