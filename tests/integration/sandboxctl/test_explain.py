"""`sandboxctl explain` names the true cause."""

import pytest

from tests.support import (
    claim,
    pod_of,
    ready,
    ready_pool,
    said,
    sandbox,
    sandbox_of,
    until_message,
)
from tests.support.quotas import limited, set_quota

OUT_OF_MEMORY = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}


async def advice(env, name):
    return (await said(env, "explain", name)).splitlines()[-1]


async def report(env, box, states, **status):
    container = {"name": "main", "image": "i", "imageID": "", "ready": False, "restartCount": 1}
    status["containerStatuses"] = [container | states]
    await env.patch(await pod_of(env, box), {"status": status}, subresource="status")
    await env.settled()


@pytest.mark.parametrize(
    ("states", "status"),
    [
        ({"lastState": OUT_OF_MEMORY}, {}),
        (
            {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": OUT_OF_MEMORY},
            {"conditions": None},
        ),
        ({"state": OUT_OF_MEMORY}, {"conditions": None, "phase": "Failed"}),
    ],
    ids=["Ready again", "crash loop", "failed"],
)
async def test_an_out_of_memory_kill_is_named(sandboxes, states, status):
    await report(sandboxes, await ready(sandboxes, sandbox()), states, **status)
    assert "Raise the container's memory limit" in await advice(sandboxes, "box")


async def test_any_other_restart_is_named(sandboxes):
    crashed = {"lastState": {"terminated": {"exitCode": 2, "reason": "Error"}}}
    await report(sandboxes, await ready(sandboxes, sandbox()), crashed)
    assert "was restarted after exiting with 2" in await advice(sandboxes, "box")


async def test_a_restart_is_named_after_its_node_has_forgotten_the_cause(sandboxes):
    await report(sandboxes, await ready(sandboxes, sandbox()), {"state": {"running": {}}})
    assert "was restarted, and its node no longer knows why" in await advice(sandboxes, "box")


async def test_a_claim_that_lost_its_sandbox_is_not_said_to_be_fine(sandboxes):
    env = sandboxes
    await ready_pool(env, 1)
    bound = await ready(env, claim())
    await env.delete(await sandbox_of(env, bound))
    await env.until_event(bound, "SandboxMissing")
    await env.until(bound, lambda c: c.ready and c.sandbox_key != bound.sandbox_key)
    await env.settled()
    assert "started empty" in await advice(env, "claim")


async def test_each_refusal_by_a_quota_has_its_own_remedy(sandboxes):
    env = sandboxes
    await set_quota(env, "{limits.cpu: 2}")
    await ready_pool(env, 0)
    await ready(env, sandbox("first", pod_template=limited(cpu=2)))
    refused = {
        "Add them to `resources`": claim("no-limits"),
        "It alone asks for more": sandbox("too-big", pod_template=limited(cpu=3)),
        "Raise the namespace's ResourceQuota": sandbox("second", pod_template=limited(cpu=1)),
    }
    for remedy, obj in refused.items():
        await until_message(env, await env.create(obj), "quota")
        assert remedy in await advice(env, obj.name)
    assert (await advice(env, "no-limits")).endswith("release it and claim again.")


async def test_a_deletion_that_waits_is_not_blamed_on_the_controller(sandboxes):
    env = sandboxes
    await env.delete(await ready(env, sandbox(meta={"finalizers": ("example.com/hold",)})))
    assert await advice(env, "box") == "It waits for its finalizers: example.com/hold."
