"""What the controller makes of a freeze. Here the test plays the router."""

import pytest

from api import Invalid, SandboxActivity
from api.sandboxes import names
from api.sandboxes.activity import FreezeResult, ProbeResult
from tests.support import pod_of, pod_template, whole
from tests.support.hibernation import (
    edit_rules,
    idle_policy,
    pass_time,
    request_wake,
    sleeper,
    until_state,
)

BURSTABLE = {"requests": {"cpu": "200m"}}
GUARANTEED = {"limits": {"cpu": "200m", "memory": "64Mi"}}


async def freezable(env, suspend=None, container=None, **rules):
    spec = {"pod_template": pod_template(container=container or {"resources": BURSTABLE})}
    return await sleeper(env, suspend, spec=spec, freeze_after="10s", **rules)


async def report(env, box, **result):
    await env.settled()
    activity, pod = await env.find(SandboxActivity, box.name), await pod_of(env, box)
    # The API server resizes only a pod whose node has reported its resources.
    running = {"state": {"running": {}}, "resources": BURSTABLE, "ready": True, "restartCount": 0}
    container = {"name": "main", "image": "i", "imageID": "", **running}
    await env.patch(pod, {"status": {"containerStatuses": [container]}}, subresource="status")
    asked = {"generation": activity.metadata.generation, "rules": activity.status.freezing}
    await env.patch(activity, FreezeResult(**asked, pod_uid=pod.uid, **result).patch())
    await env.settled()
    return (await env.get(activity)).status


async def cpu_of(env, box):
    await env.settled()
    pod = await whole(env, await pod_of(env, box))
    kept = names.CPU_REQUEST in pod["metadata"].get("annotations", {})
    return pod["spec"]["containers"][0]["resources"]["requests"]["cpu"], kept


@pytest.mark.parametrize("end", ["activity", "a direct request", "no more rules"])
async def test_a_frozen_pod_gives_back_its_cpu_until_the_freeze_ends(sandboxes, end):
    env = sandboxes
    box = await freezable(env)
    assert (await report(env, box, frozen=True)).state == "Frozen"
    assert await cpu_of(env, box) == ("10m", True)
    assert (await env.get(box)).ready
    if end == "activity":
        await request_wake(env, box)
    elif end == "a direct request":
        await report(env, box, use="request")
    else:
        await edit_rules(env)
    assert await cpu_of(env, box) == ("200m", False)


@pytest.mark.parametrize(
    ("container", "said"),
    [
        ({"resources": GUARANTEED}, "QOS"),
        (
            {
                "resources": BURSTABLE,
                "resizePolicy": [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}],
            },
            "its resizePolicy would restart it",
        ),
    ],
)
async def test_the_status_says_why_a_frozen_pod_keeps_its_cpu(sandboxes, container, said):
    box = await freezable(sandboxes, container=container)
    status = await report(sandboxes, box, frozen=True)
    assert (status.state, said in status.message) == ("Frozen", True)
    assert await cpu_of(sandboxes, box) == ("200m", False)


@pytest.mark.parametrize(("port", "freezes"), [(8888, True), (3000, False)])
async def test_a_probe_of_anything_but_sandboxd_rules_a_freeze_out(sandboxes, port, freezes):
    box = await freezable(sandboxes, container={"livenessProbe": {"httpGet": {"port": port}}})
    await sandboxes.settled()
    status = (await until_state(sandboxes, box, "Running")).status
    assert bool(status.freezing) == freezes
    assert ("never frozen: its livenessProbe" in status.message) != freezes


async def test_frozen_jobs_keep_it_from_suspension_and_are_not_thawed_for_that(sandboxes):
    env = sandboxes
    box = await freezable(env, "1m", freeze_jobs=True, wait_for_jobs=True)
    await report(env, box, frozen=True, jobs=True)
    await pass_time(env, 75, 6, 6)
    activity = await env.until(
        await env.find(SandboxActivity, box.name), lambda a: a.status.probe_requested_at
    )
    asked = activity.status.probe_requested_at
    await env.patch(activity, ProbeResult(requested_at=asked, seconds_since={"job": 0}).patch())
    await pass_time(env, 20)
    after = await env.get(activity)
    assert (after.status.state, after.spec) == ("Frozen", activity.spec)
    assert after.status.message == "its background jobs are frozen too; kept up by a background job"


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ({"suspend": "1m", "freeze_after": "2m"}, "cannot be less than freezeAfter"),
        ({"suspend": None, "freeze_after": "1m", "delete": "1h"}, "suspendAfter: Invalid"),
        ({"suspend": None}, "is required, unless freezeAfter is the only time"),
        ({"freeze_jobs": True}, "nothing is frozen without freezeAfter"),
    ],
)
async def test_a_schedule_that_makes_no_sense_is_refused(env, rules, said):
    with pytest.raises(Invalid, match=said):
        await env.create(idle_policy(**rules))
