"""A Sandbox's pod, status, suspension and expiry."""

import json
import math
from datetime import timedelta

import pytest

from api import Invalid, PersistentVolumeClaim, Pod, Sandbox, Service
from api.sandboxes import names
from controller import Settings, controller_reference
from envtest import CommandFailed, faults
from envtest.proxy import Reply
from tests.support import (
    in_seconds,
    plain_pod,
    pod_of,
    pod_template,
    ready,
    sandbox,
    says,
    until_message,
    until_reason,
    volume,
    whole,
    write_to,
    writes,
)

SUSPEND = {"spec": {"operatingMode": "Suspended"}}
RESUME = {"spec": {"operatingMode": "Running"}}


async def test_a_sandbox_gets_its_pod_and_reports_it(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox("my-sandbox"))
    pod = await pod_of(env, box)

    assert pod.metadata.owner_references == (controller_reference(box),)
    assert pod.labels == {names.NAME_HASH: "374de8f5", names.SANDBOX_UID: box.uid}
    assert pod.annotations == {}
    assert "sandbox-controller" in {
        m["manager"] for m in (await whole(env, pod))["metadata"]["managedFields"]
    }
    assert {c.type: (c.status, c.reason, c.message) for c in box.status.conditions} == {
        "Ready": ("True", "DependenciesReady", "Pod is Ready"),
        "Suspended": ("False", "NotSuspended", "Sandbox is not suspended"),
        "PodScheduled": ("True", "PodScheduled", ""),
    }
    assert {c.observed_generation for c in box.status.conditions} == {1}
    assert box.status.selector == f"{names.NAME_HASH}=374de8f5,{names.SANDBOX_UID}={box.uid}"
    assert box.status.pod_ips == (pod.status.pod_ips[0].ip,)
    assert box.status.node_name == "simulated"
    assert (box.annotations, box.labels, box.metadata.finalizers) == ({}, {}, ())
    await env.settled()
    assert [e.reason for e in await env.events(box)] == ["SandboxPodCreated", "SandboxReady"]


async def test_a_restart_writes_nothing_to_a_settled_sandbox(env):
    first = await env.start_sandbox_controllers()
    await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    await env.settled()
    await env.stop(first)
    mark = len(env.proxy.calls)
    await env.start_sandbox_controllers()
    await env.settled()
    assert writes(env, mark) == []


async def test_ready_says_what_the_pod_lacks(sandboxes, monkeypatch):
    monkeypatch.setattr("controller.sandbox.events._UNSCHEDULABLE_AFTER", timedelta(seconds=1))
    env = sandboxes
    async with env.node.hold():
        box = await env.create(sandbox())
        box = await until_message(env, box, "Pod exists with phase: Pending")
        unreported = "Pod has not reported a PodScheduled condition yet"
        assert says(box, "PodScheduled") == ("Unknown", "PodSchedulingUnknown", unreported)
        pod = await env.node.refuse(await pod_of(env, box), "no room")
        box = await until_reason(env, box, "Unschedulable", "PodScheduled")
        assert (await env.until_event(box, "SandboxPodUnschedulable")).note == "no room"

        pod = await env.node.stall(pod, "ImagePullBackOff", "no such image")
        detail = 'container "main" is waiting: ImagePullBackOff: no such image'
        await until_message(env, box, f"Pod exists with phase: Pending; {detail}")
        stuck = await env.until_event(box, "SandboxPodStuck")
        assert (stuck.type, stuck.note) == ("Warning", detail)

        pod = await env.node.make_unready(pod)
        unready = await until_message(env, box, "Pod is Running but not Ready")
        assert unready.status.since("Ready") == box.status.since("Ready")


async def test_pod_metadata_follows_the_template_in_place(sandboxes):
    env = sandboxes
    labels = {"a": "1", "b": "2", names.POOL_HASH: "forged"}
    meta = {"labels": {names.CREATED_BY: "me", names.TEMPLATE_HASH: "forged"}}
    box = await ready(env, sandbox(meta=meta, pod_template=pod_template(labels, {"note": "x"})))
    pod = await pod_of(env, box)
    assert pod.labels.keys() == {"a", "b", names.NAME_HASH, names.SANDBOX_UID, names.CREATED_BY}
    assert pod.labels[names.CREATED_BY] == "unknown"
    assert pod.annotations[names.PROPAGATED_LABELS] == "a,b"
    assert names.POOL_HASH in (await env.until_event(box, "ReservedKeysIgnored")).note

    await env.patch(pod, {"metadata": {"labels": {"theirs": "kept", "a": "altered"}}})
    edit = {"labels": {"b": None, "empty": ""}, "annotations": None}
    await env.patch(box, {"spec": {"podTemplate": {"metadata": edit}}})
    pod = await env.until(pod, lambda p: "empty" in p.labels and p.labels["a"] == "1")
    assert "b" not in pod.labels
    assert pod.labels["theirs"] == "kept"
    assert pod.annotations == {names.PROPAGATED_LABELS: "a,empty", names.PROPAGATED_ANNOTATIONS: ""}


async def test_a_spec_edit_waits_for_the_next_pod(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox())
    first = await pod_of(env, box)
    await env.patch(box, {"spec": {"podTemplate": {"spec": {"hostname": "next"}}}})
    await env.until_event(box, "PodSpecPending")
    assert (await env.get(first)).uid == first.uid

    async with env.node.hold(deletions=True):
        await env.delete(first)
        dying = await until_reason(env, box, "PodTerminating")
        assert says(dying, "Suspended")[1] == "NotSuspended"
        await env.node.fail(first, exit_code=137)
        await env.settled()
        assert says(await env.get(box), "Finished") is None
    await env.until(box, lambda b: b.ready)
    assert (await whole(env, first))["spec"]["hostname"] == "next"


async def test_suspend_keeps_volumes_and_service_and_resume_brings_the_pod_back(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    kept = [*await env.list(PersistentVolumeClaim), *await env.list(Service)]
    async with env.node.hold(deletions=True):
        await env.patch(box, SUSPEND)
        box = await until_reason(env, box, "PodTerminating", "Suspended")
        assert says(box) == ("False", "SandboxSuspended", "Sandbox is suspending")
        await env.node.succeed(await pod_of(env, box))
        await env.settled()
    box = await env.until(box, lambda b: b.status.holds("Suspended"))
    assert says(box) == ("False", "SandboxSuspended", "Sandbox is suspended")
    assert says(box, "Suspended")[1:] == (
        "PodTerminated",
        "Pod has been terminated. Sandbox is suspended",
    )
    assert says(box, "PodScheduled") == ("False", "PodAbsent", "Sandbox has no backing Pod")
    assert says(box, "Finished") is None
    assert (box.status.pod_ips, box.status.service) == ((), "box")
    assert box.status.selector
    assert writes(env).count("DELETE pods") == 1
    await env.until_event(box, "SandboxSuspended")

    await env.patch(box, RESUME)
    await env.until(box, lambda b: b.ready and not b.status.is_true("Suspended"))
    assert [(await env.get(child)).uid for child in kept] == [child.uid for child in kept]


async def test_a_sandbox_created_suspended_has_no_pod_or_selector(sandboxes):
    box = await sandboxes.create(sandbox(operating_mode="Suspended"))
    box = await sandboxes.until(box, lambda b: b.status.holds("Suspended"))
    assert box.status.selector == ""
    assert await sandboxes.list(Pod) == []


async def test_suspending_spares_someone_elses_pod_and_notices_when_it_goes(sandboxes):
    env = sandboxes
    stranger = await plain_pod(env, "box")
    await env.settled()
    box = await env.create(sandbox(operating_mode="Suspended"))
    await until_reason(env, box, "PodNotOwned", "Suspended")
    assert not (await env.get(stranger)).deleting
    await env.delete(stranger)
    await env.until(box, lambda b: b.status.holds("Suspended"))


@pytest.mark.parametrize(
    ("end", "reason", "message"),
    [
        ("succeed", "PodSucceeded", "Pod completed successfully"),
        ("fail", "PodFailed", "Pod failed"),
    ],
)
async def test_finished_work_runs_again_only_after_a_resume(sandboxes, end, reason, message):
    env = sandboxes
    box = await ready(env, sandbox())
    pod = await getattr(env.node, end)(await pod_of(env, box))
    box = await until_reason(env, box, reason)
    assert says(box, "Finished") == ("True", reason, message)
    await env.until_event(box, reason)

    await env.delete(pod)
    await env.until_gone(pod)
    await env.settled()
    assert await env.list(Pod) == []

    await env.patch(box, SUSPEND)
    assert (await env.until(box, lambda b: b.status.holds("Suspended"))).status.holds("Finished")
    await env.patch(box, RESUME)
    assert says(await env.until(box, lambda b: b.ready), "Finished")[:2] == ("False", "NotFinished")


async def test_a_failed_pod_is_recreated_on_the_same_volume_if_asked(sandboxes):
    env = sandboxes
    box = await ready(
        env, sandbox(failed_pod_policy="Recreate", volume_claim_templates=(volume(),))
    )
    volumes = await env.list(PersistentVolumeClaim)
    failed = await env.node.fail(await pod_of(env, box))
    assert "5s" in (await env.until_event(box, "SandboxPodRecreateBackoff")).note
    assert says(await env.get(box))[1] == "DependenciesNotReady"
    await env.until_gone(failed)
    assert says(await env.until(box, lambda b: b.ready), "Finished") is None
    assert await env.list(PersistentVolumeClaim) == volumes


async def test_two_pods_freeze_the_sandbox(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox())
    extra = await plain_pod(env, "extra", owner_references=(controller_reference(box),))
    await until_reason(env, box, "MultiplePods")
    await env.patch(box, SUSPEND)
    box = await until_reason(env, box, "PodStateUnknown", "Suspended")
    assert "multiple Pods (2)" in says(box)[2]
    assert says(box, "PodScheduled")[:2] == ("Unknown", "PodSchedulingUnknown")
    assert box.status.pod_ips == ()
    await env.settled()
    assert not any(pod.deleting for pod in await env.list(Pod))
    [event] = [e for e in await env.events(box) if e.reason == "MultiplePods"]
    assert (event.type, event.action, event.reporting_controller) == (
        "Warning",
        "Reconciling",
        "sandbox-controller",
    )
    await env.delete(extra)
    await env.until(box, lambda b: b.status.holds("Suspended"))


async def test_expiry_is_announced_first_and_can_be_undone(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    await env.settled()
    mark, deadline = len(env.proxy.calls), in_seconds(1)
    await env.patch(box, {"spec": {"shutdownTime": deadline}})
    box = await env.until(box, lambda b: not b.status.selector)
    assert in_seconds(0) >= deadline
    assert says(box) == ("False", "SandboxExpired", "Sandbox has expired")
    assert says(box, "PodScheduled")[:2] == ("False", "SandboxExpired")
    assert (box.status.pod_ips, box.status.service, box.status.node_name) == ((), "", "")
    calls = env.proxy.calls[mark:]
    announced = next(i for i, call in enumerate(calls) if b"SandboxExpired" in call.body)
    assert announced < next(i for i, call in enumerate(calls) if call.method == "DELETE")
    assert await env.list(Service) == []
    assert len(await env.list(PersistentVolumeClaim)) == 1
    await env.until_event(box, "SandboxExpired")

    await env.patch(box, {"spec": {"shutdownTime": None}})
    assert (await env.until(box, lambda b: b.ready)).status.service == "box"


async def test_error_backoff_does_not_delay_expiry(sandboxes):
    env = sandboxes
    env.proxy.inject(write_to(Pod, "POST"), faults.refuse(500), times=math.inf)
    # Retries fall at about 2.6 s and 5.1 s, so only a timer of its own can be on time.
    deadline = in_seconds(3)
    box = await env.create(sandbox(shutdown_time=deadline, shutdown_policy="Delete"))
    await until_reason(env, box, "ReconcilerError")
    await env.until_gone(box)
    assert in_seconds(-1.5) < deadline


async def test_a_sandbox_born_expired_starts_nothing(sandboxes):
    box = await sandboxes.create(sandbox(shutdown_time=in_seconds(-5), service=True))
    await until_reason(sandboxes, box, "SandboxExpired")
    await sandboxes.settled()
    assert not {"POST pods", "POST services"} & set(writes(sandboxes))


async def test_an_invalid_pod_is_reported_once_and_not_retried(sandboxes):
    env = sandboxes
    mounts = {"volumeMounts": [{"name": "nowhere", "mountPath": "/x"}]}
    box = await env.create(sandbox(pod_template=pod_template(container=mounts)))
    assert "nowhere" in says(await until_reason(env, box, "InvalidConfiguration"))[2]
    await env.until_event(box, "SandboxPodCreateFailed")
    await env.settled()
    assert writes(env).count("POST pods") == 1


async def test_a_quota_shows_in_status_and_events_until_it_is_lifted(sandboxes):
    env = sandboxes
    await env.apply(
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, spec: {hard: {pods: 0}}}"
    )
    box = await until_message(env, await env.create(sandbox()), "exceeded quota")
    assert says(box)[1] == "ReconcilerError"
    assert says(box)[2].startswith("Error seen: ")
    assert (await env.until_event(box, "SandboxPodCreateFailed")).type == "Warning"
    await env.cluster.kubectl("delete", "quota", "q", "-n", env.namespace)
    await env.until(box, lambda b: b.ready)


async def test_a_refusal_by_admission_shows_in_status_and_events(sandboxes):
    env = sandboxes
    await env.cluster.kubectl(
        "label", "namespace", env.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    # Admission reads the label from a cache. Wait until it has arrived there.
    probe = ("run", "probe", "--image=x", "--dry-run=server", "-n", env.namespace)

    async def is_enforced():
        try:
            await env.cluster.kubectl(*probe)
        except CommandFailed:
            return True

    await env.eventually(is_enforced)
    box = await until_message(env, await env.create(sandbox()), "violates PodSecurity")
    assert "PodSecurity" in (await env.until_event(box, "SandboxPodCreateFailed")).note


async def test_a_failed_label_patch_leaves_a_healthy_sandbox_ready(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox())
    await env.patch(box, {"spec": {"podTemplate": {"metadata": {"labels": {"a": "not valid!"}}}}})
    await env.until_event(box, "SandboxPodUpdateFailed")
    box = await env.get(box)
    assert box.ready
    assert box.status.pod_ips


async def test_a_lost_reply_flashes_no_second_pod(sandboxes):
    env = sandboxes
    async with env.proxy.hold_events(Pod):
        env.proxy.inject(write_to(Pod, "POST"), faults.lose_reply)
        box = await env.create(sandbox())
        await env.until(box, lambda b: b.status.selector)
    assert writes(env).count("POST pods") == 1


async def test_deleting_a_sandbox_removes_its_children(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    children = [c for kind in (Pod, Service, PersistentVolumeClaim) for c in await env.list(kind)]
    assert len(children) == 3
    await env.delete(box)
    for child in children:
        await env.until_gone(child)


async def test_events_can_be_turned_off(env):
    await env.start_sandbox_controllers(Settings(sandbox_events=False, extensions=False))
    box = await ready(env, sandbox())
    await env.settled()
    assert await env.events(box) == []


@pytest.mark.parametrize("volumes", [None, [], [volume("other")], [volume(size="2Gi")]])
async def test_volume_claim_templates_cannot_change(env, volumes):
    box = await env.create(sandbox(volume_claim_templates=(volume(),)))
    with pytest.raises(Invalid, match="volumeClaimTemplates is immutable"):
        await env.patch(box, {"spec": {"volumeClaimTemplates": volumes}})


async def test_a_service_needs_a_short_name(env):
    long = await env.create(sandbox("x" * 64))
    with pytest.raises(Invalid, match="at most 63"):
        await env.patch(long, {"spec": {"service": True}})
    assert isinstance(await env.create(sandbox("x" * 63, service=True)), Sandbox)


async def test_a_terminating_sandbox_gets_no_writes(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(meta={"finalizers": ("example.com/hold",)}))
    await env.delete(box)
    await env.settled()
    mark, pod = len(env.proxy.calls), await pod_of(env, box)
    await env.delete(pod)
    await env.until_gone(pod)
    await env.settled()
    assert writes(env, mark) == []


async def test_a_terminating_namespace_is_not_retried_hot(sandboxes):
    env = sandboxes
    status = faults.status_body(403) | {"details": {"causes": [{"reason": "NamespaceTerminating"}]}}

    async def terminating(forward):
        return Reply(403, json.dumps(status).encode())

    env.proxy.inject(write_to(Pod, "POST"), terminating, times=math.inf)
    box = await env.create(sandbox())
    await env.settled()
    await env.settled()
    assert writes(env) == ["POST pods"]
    assert (await env.get(box)).status.conditions == ()


async def test_a_sandbox_takes_at_most_128_volumes(env):
    volumes = tuple(volume(f"v{number}") for number in range(129))
    await env.create(sandbox("most", volume_claim_templates=volumes[:128]))
    with pytest.raises(Invalid, match="at most 128"):
        await env.create(sandbox(volume_claim_templates=volumes))
