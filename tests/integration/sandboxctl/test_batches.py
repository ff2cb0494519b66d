"""`claim --count`, and the commands that take `-l`."""

import json
import math
from datetime import timedelta

import pytest

from api import Lifecycle, SandboxClaim, Selector, SetupError
from sandboxctl.batch import for_each
from sandboxctl.commands import extend
from sandboxctl.connection import Target
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    in_seconds,
    ready,
    ready_pool,
    said,
    until_reason,
)


async def test_a_batch_is_claimed_shown_and_released_by_label(sandboxes):
    env = sandboxes
    await ready_pool(env, 3)
    other = await ready(env, claim("other"))
    ran = await ctl(env, "claim", "pool", "--count=20", "--name=eval", "-l", "run=7", "--ttl=1h")
    assert (ran.code, ran.out) == (0, "20 claims of batch eval are ready\n")
    hint, *progress = ran.err.splitlines()
    assert "-l sandbox.k8s.io/batch=eval" in hint
    assert progress == [f"{done} of 20 ready" for done in range(2, 21, 2)]
    batch = [each for each in await env.list(SandboxClaim) if each.uid != other.uid]
    assert {each.name for each in batch} == {f"eval-{number}" for number in range(1, 21)}
    assert all(each.ready and each.spec.lifecycle.shutdown_time for each in batch)
    assert_one_line(
        await ctl(env, "claim", "pool", "--count=2", "--name=eval"), 1, "exists already"
    )

    listed = json.loads(await said(env, "status", "-l", "run=7", "-o", "json"))["items"]
    assert sorted(each["kind"] for each in listed) == ["Sandbox"] * 20 + ["SandboxClaim"] * 20
    shown = await said(env, "status", "-l", "run in (7,8)")
    assert (shown.count(" Ready "), "other" in shown) == (40, False)

    assert_one_line(await ctl(env, "release", "eval"), 1, "-l sandbox.k8s.io/batch=eval")
    released = await said(env, "release", "-l", "sandbox.k8s.io/batch=eval")
    assert len(released.splitlines()) == 20
    assert [each.uid for each in await env.list(SandboxClaim)] == [other.uid]
    assert "No claim" in (await ctl(env, "release", "-l", "run=7")).err


async def test_a_batch_that_stalls_or_fails_says_so_and_stays(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    async with env.node.hold():
        ran = await ctl(env, "claim", "pool", "--count=3", "--timeout=2s")
    assert (ran.code, "0 of 3 claims are ready" in ran.err) == (1, True)
    ran = await ctl(env, "claim", "pool", "--count=3", "--env=A=b")
    assert (ran.code, "EnvVarsInjectionRejected" in ran.err) == (1, True)
    assert len(await env.list(SandboxClaim)) == 6


async def test_a_claim_that_cannot_be_extended_does_not_hold_up_the_others(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    await ready(env, claim("a-endless", meta={"labels": {"run": "7"}}))
    await said(env, "claim", "pool", "--count=20", "-l", "run=7", "--ttl=1h")
    await said(env, "claim", "pool", "--name=other", "--ttl=1h")

    async def ends():
        return {
            each.name: each.spec.lifecycle.shutdown_time for each in await env.list(SandboxClaim)
        }

    before, ran = await ends(), await ctl(env, "extend", "-l", "run=7", "30m")
    assert (ran.code, ran.out.count("now expires")) == (1, 20)
    assert "claim/a-endless has no shutdownTime" in ran.err
    assert "1 of 21 claims" in ran.err
    gains = {
        name: math.ceil((end - before[name]).total_seconds())
        for name, end in (await ends()).items()
        if end
    }
    assert (gains.pop("other"), set(gains.values())) == (0, {1800})


async def test_only_an_extension_by_name_revives_a_claim_and_says_so(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    past = Lifecycle(shutdown_time=in_seconds(-5), shutdown_policy="Retain")
    made = await env.create(claim(lifecycle=past, meta={"labels": {"run": "7"}}))
    made = await until_reason(env, made, "ClaimExpired")
    ran = await ctl(env, "extend", "-l", "run=7", "1h")
    assert (ran.code, "it has expired" in ran.err) == (1, True)
    assert (await env.get(made)).spec == made.spec
    assert_one_line(await ctl(env, "extend", "-l", "run=8", "1h"), 1, "no claim in namespace")
    assert "new, empty sandbox" in await said(env, "extend", "claim", "1h")


async def test_a_claim_that_expires_while_its_batch_is_extended_stays_expired(
    sandboxes, monkeypatch
):
    env = sandboxes
    await ready_pool(env, 0)
    soon = Lifecycle(shutdown_time=in_seconds(600), shutdown_policy="Retain")
    made = await ready(env, claim(lifecycle=soon, meta={"labels": {"run": "7"}}))

    async def expire_first(claims, action):
        env.clock.advance(601)
        await until_reason(env, made, "ClaimExpired")
        await for_each(claims, action)

    monkeypatch.setattr(extend, "for_each", expire_first)
    target = Target(str(env.cluster.kubeconfig), namespace=env.namespace)
    async with target.connect() as session:
        with pytest.raises(SetupError, match="1 of 1 claims"):
            await extend._extend_all(session, Selector.parse("run=7"), timedelta(hours=1))
    assert (await env.get(made)).spec == made.spec


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["release", "-l", " "], "would match everything"),
        (["release"], "either the names"),
        (["release", "a", "-l", "b=c"], "either the names"),
        (["extend", "1h"], "either a name or -l"),
        (["extend", "a", "1h", "-l", "b=c"], "either a name or -l"),
        (["extend", "-l", "b=c", "soon"], "'DURATION': expected a duration"),
        (["status", "-l", "a=b c"], "invalid label selector"),
        (["claim", "pool", "--count=0"], "not in the range"),
        (["claim", "pool", "-l", "a=b c"], "invalid label value"),
    ],
)
async def test_a_mistake_is_one_line(env, arguments, text):
    assert_one_line(await ctl(env, *arguments), 2, text)
