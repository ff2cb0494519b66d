"""Files, running work and archives are given up only where a spec says so."""

import asyncio
import math

import pytest
from k8s_agent_sandbox import SandboxClient, models
from kubernetes import config

from api import (
    IdleRules,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxActivity,
    SandboxPolicy,
    SandboxPolicySpec,
    SandboxStorage,
)
from api.sandboxes import names
from api.sandboxes.hibernation import readable_record_of, record_of
from envtest import faults
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    pod_of,
    pod_template,
    policy,
    ready,
    ready_policy,
    ready_pool,
    said,
    sandbox,
    sandbox_of,
    says,
    short_form,
    template,
    under,
    until_message,
    until_reason,
    volume,
    whole,
    write_to,
)
from tests.support.hibernation import (
    archived,
    archiver,
    archivers,
    edit_rules,
    finish,
    go_idle,
    idle_policy,
    pass_time,
    request_archive,
    sleeper,
    until_none,
    until_record,
)

MOUNTED = {"volumeMounts": [{"name": "data", "mountPath": "/workspace"}]}


def with_workspace(meta=None, container=None, **pod):
    made = pod_template(container=MOUNTED | (container or {}), **pod)
    return sandbox(meta=meta, pod_template=made, volume_claim_templates=(volume(),))


async def until_told(env, box, text):
    """Or until it is suspended, which fails the test."""
    activity = await env.until(
        await env.until_exists(SandboxActivity, box.name),
        lambda a: text in a.status.message or not a.awake,
    )
    assert activity.awake


async def mount_elsewhere(env):
    spec = {
        "containers": [{"name": "main", "image": "i"}],
        "volumes": [{"name": "theirs", "persistentVolumeClaim": {"claimName": "data-box"}}],
    }
    return await env.create(Pod(metadata=ObjectMeta(name="backup")), {"spec": spec})


async def test_a_workspace_with_no_volume_is_discarded_only_if_the_rules_say_so(sandboxes):
    env = sandboxes
    await ready_policy(env, policy(idle=IdleRules(suspend_after="1m", wait_for_jobs=False)))
    box = await ready(env, sandbox(meta=under()))
    witness = with_workspace(under())
    witness = await ready(env, witness.replace(metadata=witness.metadata.replace(name="witness")))
    await go_idle(env)
    await until_reason(env, witness, "SandboxIdle")
    await until_told(env, box, "no volume holds /workspace")
    assert "idle.discardFiles: true" in await said(env, "status")

    await edit_rules(env, discardFiles=True)
    await go_idle(env)
    await until_reason(env, box, "SandboxIdle")


async def test_a_mount_that_the_running_pod_lacks_does_not_count(sandboxes):
    env = sandboxes
    box = await sleeper(env, "1m", discard_files=False)
    await env.patch(box, {"spec": {"podTemplate": pod_template(container=MOUNTED)}})
    await go_idle(env)
    await until_told(env, box, "the next pod will have one")

    await env.delete(await pod_of(env, box))
    await go_idle(env)
    await until_reason(env, box, "SandboxIdle")


async def test_with_no_volume_it_keeps_its_pod_until_delete_after(sandboxes):
    env = sandboxes
    rules = IdleRules(suspend_after="1m", delete_after="3m", wait_for_jobs=False)
    await ready_policy(env, policy(idle=rules))
    async with env.history(SandboxActivity) as versions:
        box = await ready(env, sandbox(meta=under()))
        await go_idle(env)
        await go_idle(env, 120)
        await env.until_gone(box)
    assert {each.status.state for each in versions} <= {None, "Running", "Deleting"}


async def test_a_sandbox_that_nobody_can_ask_stays_up(sandboxes):
    env = sandboxes
    await ready_policy(env, policy(idle=IdleRules(suspend_after="1m")))
    box = await ready(env, with_workspace(under()))
    await go_idle(env)
    await until_told(env, box, "no router has asked")

    await edit_rules(env, waitForJobs=False)
    await go_idle(env)
    await until_reason(env, box, "SandboxIdle")


@pytest.mark.parametrize("source", ["short form", "policy"])
@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
async def test_keep_archive_counts_even_if_no_controller_saw_it_before_the_deletion(
    env, source, propagation
):
    manager = await env.start_sandbox_controllers()
    rules, keep = idle_policy("1m", "1m"), {"idle": {"keepArchive": True}}
    if source == "policy":
        doomed = [await ready_policy(env, rules), await env.create(with_workspace(under()))]
    else:
        spec = {"storage": SandboxStorage(size="1Gi"), "policy": rules.spec}
        doomed = [await env.create(short_form("box", **spec))]
    await go_idle(env)
    await finish(env, "save")
    await until_none(env, PersistentVolumeClaim)
    await env.settled()
    await env.stop(manager)

    await env.patch(doomed[0], {"spec": keep if source == "policy" else {"policy": keep}})
    for each in doomed:
        await env.client.delete(each, propagation=propagation)
    async with env.history(Pod) as versions:
        await env.start_sandbox_controllers()
        await env.eventually(
            lambda: asyncio.gather(env.list(Sandbox), archivers(env)),
            lambda found: not found[0] or any("-remove-" in pod.name for pod in found[1]),
        )
    assert not [pod.name for pod in versions if "-remove-" in pod.name]
    await env.until_gone(doomed[0])
    await until_none(env, SandboxPolicy)


async def test_a_short_form_is_held_only_while_it_has_an_archive(sandboxes):
    env = sandboxes
    rules = SandboxPolicySpec(idle=idle_policy("1m", "1m").spec.idle)
    short = await env.create(short_form("box", storage=SandboxStorage(size="1Gi"), policy=rules))
    await go_idle(env)
    await finish(env, "save")
    await env.until(short, lambda s: s.metadata.finalizers)

    await env.delete(short)
    await env.until_gone(short)
    await finish(env, "remove")
    await until_none(env, Sandbox)


@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_a_volume_that_another_pod_mounts_is_not_taken_from_it(sandboxes, when):
    env = sandboxes
    box = await sleeper(env, "1m", "1m")
    [original] = await env.list(PersistentVolumeClaim)
    other = await mount_elsewhere(env) if when == "before" else None
    await go_idle(env)
    if when == "during":
        await archiver(env, "save")
        other = await mount_elsewhere(env)
    if when == "after":  # the copy is on record, but the controller could not yet delete
        env.proxy.inject(write_to(PersistentVolumeClaim, "DELETE"), faults.refuse(500), math.inf)
    if when != "before":
        await finish(env, "save")
    if when == "after":
        await until_record(env, box, lambda record: record.archive)
        other = await mount_elsewhere(env)

    told = await until_message(env, box, 'pod "backup" mounts PVC "data-box"')
    assert record_of(told).archive is None
    assert not (await env.get(original)).deleting

    await env.delete(other)
    await pass_time(env, 30)
    await archiver(env, "save")


async def test_an_archive_that_cannot_succeed_stops_nothing(sandboxes):
    env = sandboxes
    box = await ready(env, with_workspace())
    pod = await pod_of(env, box)
    asking = asyncio.create_task(ctl(env, "archive", "box"))
    [first] = await env.eventually(lambda: archivers(env))
    verb = first.name.split("-")[-2]
    await finish(env, verb, reason="StorageNotConfigured", message="no Secret", untouched=True)
    assert_one_line(await asking, 1, "no Secret", "It was not stopped")

    await mount_elsewhere(env)
    assert_one_line(await ctl(env, "archive", "box"), 1, 'pod "backup"', "It was not stopped")
    assert (await pod_of(env, box)).uid == pod.uid
    assert not (await env.get(pod)).deleting


async def test_a_check_counts_only_for_the_request_that_it_was_made_for(sandboxes):
    env = sandboxes
    box = await ready(env, with_workspace())
    await env.patch(box, {"metadata": {"annotations": {names.ARCHIVE_REQUESTED: "1"}}})
    await env.eventually(lambda: archivers(env))
    await env.patch(box, {"metadata": {"annotations": {names.ARCHIVE_REQUESTED: None}}})
    await finish(env, "check")
    await env.until(box, lambda b: not readable_record_of(b).job)
    await env.settled()

    asking = asyncio.create_task(ctl(env, "archive", "box"))
    await finish(env, "check", reason="StorageNotConfigured", message="no Secret", untouched=True)
    assert_one_line(await asking, 1, "no Secret", "It was not stopped")


async def test_archive_discards_a_workspace_only_if_told_to(sandboxes):
    env = sandboxes
    await ready(env, sandbox())
    refused = await ctl(env, "archive", "box", "--timeout=5s")
    assert_one_line(refused, 1, "no volume holds /workspace", "--discard-files")

    asking = asyncio.create_task(said(env, "archive", "box", "--discard-files"))
    await finish(env, "check")
    _, archive, _ = await finish(env, "save")
    assert await asking == f"{archive}\n"


async def test_the_archiver_that_removes_an_archive_can_start_whatever_the_template_says(sandboxes):
    env = sandboxes
    box = await ready(
        env, with_workspace(securityContext={"runAsUser": 0}, nodeSelector={"gpu": "retired"})
    )
    await request_archive(env, box)
    await archiver(env, "save")
    await env.delete(box)

    spec = (await whole(env, await archiver(env, "remove")))["spec"]
    assert spec["securityContext"]["runAsNonRoot"]
    assert "runAsUser" not in spec["securityContext"]
    assert "nodeSelector" not in spec


async def test_the_sdk_adopts_an_idle_claim_and_an_archived_one(sandboxes):
    env = sandboxes
    await ready_policy(env, idle_policy("1m", "1m"))
    await ready_pool(env, 0, template(meta=under(), volume_claim_templates=(volume(),)))
    made = await env.create(claim())

    def adopt():
        api = config.new_client_from_config(str(env.cluster.kubeconfig))
        nowhere = models.SandboxDirectConnectionConfig(api_url="http://127.0.0.1:1")
        with SandboxClient(api_client=api, connection_config=nowhere) as sdk:
            options = {"claim_name": "claim", "adopt_existing": True, "sandbox_ready_timeout": 3}
            return sdk.create_sandbox("pool", env.namespace, **options).sandbox_id

    await go_idle(env)
    await until_reason(env, made, "SandboxIdle")
    assert await asyncio.to_thread(adopt) == "claim"
    await finish(env, "save")
    made = await until_reason(env, made, "SandboxArchived")
    assert "A request through the router wakes it" in await said(env, "explain", "claim/claim")
    assert await asyncio.to_thread(adopt) == "claim"

    await env.patch(await sandbox_of(env, made), {"spec": {"operatingMode": "Suspended"}})
    assert says(await until_reason(env, made, "SandboxSuspended"))[0] == "False"


async def test_explain_says_what_a_terminating_sandbox_waits_for(sandboxes):
    env = sandboxes
    box = await archived(env)
    await env.delete(box)
    await finish(env, "remove", reason="StorageUnavailable", message="it is down")
    await until_record(env, box, lambda record: record.failure)

    explanation = (await ctl(env, "explain", "sandbox/box")).out
    assert "it is down" in explanation
    assert "sandbox.k8s.io/keep-archive=true" in explanation
