"""What the controller does around its archiver pods. The test plays them."""

import asyncio
import json

import pytest

from api import (
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxActivity,
    unpack,
)
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET, record_of
from controller import Settings
from controller.hibernation.desired import OBJECTS
from tests.support import (
    in_seconds,
    pod_template,
    ready,
    ready_policy,
    sandbox,
    says,
    under,
    until_message,
    until_reason,
    volume,
    whole,
    write_to,
)
from tests.support.hibernation import (
    SNAPSHOT,
    archived,
    archiver,
    archivers,
    end_container,
    finish,
    go_idle,
    gone_idle,
    idle_policy,
    pass_time,
    request_archive,
    request_wake,
    sleeper,
    until_none,
    until_record,
    until_state,
)

KEYS = {"name": ARCHIVE_SECRET}
DOWN = {"reason": "StorageUnavailable", "message": "cannot reach it", "untouched": True}


async def own_pods(env):
    return [pod for pod in await env.list(Pod) if names.ARCHIVER not in pod.labels]


async def copy_of(env, box):
    meta = {**under(), "annotations": {names.HIBERNATION: box.annotations[names.HIBERNATION]}}
    return await env.create(sandbox("copy", meta, volume_claim_templates=(volume(),)))


async def test_volumes_go_after_the_copy_and_the_copy_after_the_pod_is_ready(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m")
    [original] = await env.list(PersistentVolumeClaim)
    await archiver(env, "save")
    assert not (await env.get(original)).deleting
    assert names.ARCHIVE_FINALIZER in (await env.get(box)).metadata.finalizers

    _, archive, _ = await finish(env, "save")
    await env.until_gone(original)
    await until_reason(env, box, "SandboxArchived")
    assert await env.list(PersistentVolumeClaim) == []

    await request_wake(env, box)
    await archiver(env, "restore")
    assert await own_pods(env) == []
    async with env.node.hold():
        assert await finish(env, "restore") == ["restore", archive, SNAPSHOT]
        await env.until_exists(Pod, "box")
        await env.settled()
        assert record_of(await env.get(box)).archive.id == archive
        assert not [pod for pod in await archivers(env) if not pod.deleting]

    assert await finish(env, "remove") == ["remove", archive.partition("/")[0], "0", "1"]
    await env.until(box, lambda s: s.ready and not s.metadata.finalizers)


async def test_only_the_archiver_has_the_keys_and_it_saves_from_a_read_only_mount(sandboxes):
    env = sandboxes
    box = await sleeper(env, "1h", "1h")
    assert "sandbox-archive" not in json.dumps(await whole(env, await env.find(Pod, "box")))
    await request_archive(env, box)
    pod = await archiver(env, "save")
    spec = (await whole(env, pod))["spec"]

    assert spec["automountServiceAccountToken"] is False
    assert "MKNOD" in spec["containers"][0]["securityContext"]["capabilities"]["add"]
    mounts = {each["mountPath"]: each for each in spec["containers"][0]["volumeMounts"]}
    assert mounts["/archive/volumes/data"]["readOnly"] is True
    assert names.POLICY not in pod.labels
    assert not pod.controlled_by(box)
    stored = json.loads(pod.annotations[OBJECTS])["objects"]
    assert [each["kind"] for each in stored] == ["SandboxPolicy", "Sandbox"]


@pytest.mark.parametrize(
    "spec",
    [
        {"volumes": [{"name": "v", "secret": {"secretName": ARCHIVE_SECRET}}]},
        {"volumes": [{"name": "v", "projected": {"sources": [{"secret": KEYS}]}}]},
        {"volumes": [{"name": "v", "csi": {"driver": "s3", "nodePublishSecretRef": KEYS}}]},
        {"container": {"envFrom": [{"secretRef": KEYS}]}},
        {"container": {"env": [{"name": "K", "valueFrom": {"secretKeyRef": KEYS | {"key": "k"}}}]}},
        {"initContainers": [{"name": "first", "image": "i", "envFrom": [{"secretRef": KEYS}]}]},
    ],
)
async def test_a_sandbox_under_a_policy_cannot_have_the_keys(sandboxes, spec):
    env = sandboxes
    await ready_policy(env, idle_policy("1h"))
    box = await env.create(sandbox(meta=under(), pod_template=pod_template(**spec)))
    assert ARCHIVE_SECRET in says(await until_reason(env, box, "PolicyViolated"))[2]
    assert await env.list(Pod) == []


async def test_a_failed_save_deletes_nothing_and_says_why(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m", "1m")
    await finish(env, "save", **DOWN)
    await until_message(env, box, "cannot archive it (StorageUnavailable): cannot reach it")
    await pass_time(env, 1)
    await end_container(env, await archiver(env, "save"), 137, "")
    await until_message(env, box, "exited with 137")
    await pass_time(env, 2)
    await end_container(env, await archiver(env, "save"), 0, "not an outcome")
    await until_message(env, box, "exited with 0")

    [kept] = await env.list(PersistentVolumeClaim)
    assert not kept.deleting
    assert not (await env.get(box)).deleting
    assert "exited with 0" in (await until_state(env, box, "Suspended", "Archiving")).status.message


async def test_without_storage_it_can_still_be_deleted(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m")
    await archiver(env, "save")
    await env.delete(box)
    await finish(env, "remove", reason="StorageNotConfigured", message="no Secret")
    await env.until_gone(box)


async def test_a_failed_restore_starts_no_pod_and_is_tried_again(sandboxes):
    env = sandboxes
    box = await archived(env)
    await request_wake(env, box)
    await finish(env, "restore", reason="ArchiveDamaged", message="a pack is missing")
    failed = await until_message(env, box, "cannot restore it (ArchiveDamaged): a pack is missing")
    assert record_of(failed).archive
    assert await own_pods(env) == []

    await pass_time(env, 1)
    await finish(env, "restore")
    await env.until(box, lambda s: s.ready)


async def test_a_wake_during_the_save_ends_it_and_what_it_stored_is_removed(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m")
    [original] = await env.list(PersistentVolumeClaim)
    saving = await archiver(env, "save")

    await request_wake(env, box)
    await env.until_gone(saving)
    await env.until(box, lambda s: s.ready)

    assert (await finish(env, "remove"))[2:] == ["0", "1"]
    assert [each.uid for each in await env.list(PersistentVolumeClaim)] == [original.uid]


async def test_a_volume_lost_before_the_pod_is_ready_is_restored_again(sandboxes):
    env = sandboxes
    box = await archived(env)
    await request_wake(env, box)
    await archiver(env, "restore")
    async with env.node.hold():
        await finish(env, "restore")
        await env.until_exists(Pod, "box")
        [restored] = await env.list(PersistentVolumeClaim)
        await env.delete(restored)
        await until_reason(env, box, "SandboxRestoring")
    await archiver(env, "restore")
    assert await own_pods(env) == []


async def test_an_archiver_that_is_created_late_never_runs(sandboxes):
    env, late = sandboxes, []
    box = await archived(env)

    async def lose_for_now(forward):
        late.append(forward)

    env.proxy.inject(write_to(Pod, "POST"), lose_for_now)
    await request_wake(env, box)
    await finish(env, "restore")
    await finish(env, "remove")
    await env.eventually(lambda: archivers(env), lambda pods: not pods)

    async with env.history(Pod) as versions:
        assert (await late[0]()).code == 201
        await env.eventually(lambda: archivers(env), lambda pods: not pods)
    strays = [pod for pod in versions if names.ARCHIVER in pod.labels]
    assert strays
    assert all(pod.spec.scheduling_gates for pod in strays)


async def test_an_enlarged_volume_comes_back_as_large(sandboxes):
    env = sandboxes
    await ready_policy(env, idle_policy("1m", "1m"))
    labels = {names.ADOPTABLE: "true"}
    larger = PersistentVolumeClaim(
        metadata=ObjectMeta(name="data-box", labels=labels), spec=volume(size="5Gi").spec
    )
    await env.create(larger)
    box = await ready(env, sandbox(meta=under(), volume_claim_templates=(volume(size="1Gi"),)))
    await go_idle(env)
    await finish(env, "save")
    await until_none(env, PersistentVolumeClaim)

    await request_wake(env, box)
    restored = await env.until_exists(PersistentVolumeClaim, "data-box")
    assert unpack(restored.spec)["resources"]["requests"]["storage"] == "5Gi"


async def test_a_controller_without_hibernation_starts_no_pod_on_an_empty_volume(env):
    manager = await env.start_sandbox_controllers()
    await archived(env)
    await env.stop(manager)
    await env.start_sandbox_controllers(Settings(policies=True))
    await env.settled()

    assert await own_pods(env) == []
    assert await env.list(PersistentVolumeClaim) == []


async def test_a_record_that_is_dropped_or_garbled_gives_no_empty_volume(sandboxes):
    env = sandboxes
    box = await archived(env)
    await env.patch(box, {"metadata": {"annotations": {names.HIBERNATION: None}, "finalizers": []}})
    mended = await env.until(box, lambda s: s.metadata.finalizers)
    assert record_of(mended) == record_of(box)

    await env.patch(box, {"metadata": {"annotations": {names.HIBERNATION: '{"version":2}'}}})
    assert "cannot be read" in says(await until_reason(env, box, "InvalidConfiguration"))[2]
    assert await own_pods(env) == []
    assert await env.list(PersistentVolumeClaim) == []


async def test_a_copy_of_the_object_restores_the_archive_and_never_removes_it(sandboxes):
    env = sandboxes
    box = await archived(env)
    copy = await copy_of(env, box)
    await until_state(env, copy, "Archived")
    await request_wake(env, copy)

    assert (await finish(env, "restore"))[1] == record_of(box).archive.id
    await until_record(env, copy, lambda record: record.archive is None)
    await env.delete(copy)
    await env.until_gone(copy)


@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
async def test_the_archive_goes_with_its_sandbox_once_storage_answers(sandboxes, propagation):
    env = sandboxes
    box = await archived(env)
    await env.client.delete(box, propagation=propagation)
    await finish(env, "remove", **DOWN)
    await env.until_event(box, "StorageUnavailable")
    await pass_time(env, 1)
    assert (await finish(env, "remove"))[2:] == ["0", "1"]
    await env.until_gone(box)


@pytest.mark.parametrize("how", ["policy", "annotation", "garbled", "orphan", "retain", "copy"])
async def test_an_archive_that_is_to_be_kept_stays(sandboxes, how):
    env = sandboxes
    box = await archived(env, keep_archive=how == "policy")
    keep = {names.KEEP_ARCHIVE: "true"}
    edits = {
        "annotation": {"metadata": {"annotations": keep}},
        "garbled": {"metadata": {"annotations": {**keep, names.HIBERNATION: "{"}}},
        "retain": {"spec": {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}}},
    }
    await env.patch(box, edits.get(how, {}))
    if how == "copy":
        await until_state(env, await copy_of(env, box), "Archived")
    async with env.history(Pod) as versions:
        await env.client.delete(box, propagation="Orphan" if how == "orphan" else "Background")
        await env.until_gone(box)
    assert not [pod for pod in versions if "-remove-" in pod.name]


async def test_an_orphaning_delete_keeps_the_archive_though_the_cache_hears_of_it_late(sandboxes):
    env = sandboxes
    box = await archived(env)
    activity = await until_state(env, box, "Archived")
    await env.settled()
    async with env.proxy.hold_events(Sandbox):
        await env.client.delete(box, propagation="Orphan")
        await env.until(box, lambda s: "orphan" not in s.metadata.finalizers)
        await env.settled()
        assert (await env.get(activity)).uid == activity.uid
    await env.until_gone(box)
    assert await archivers(env) == []


async def test_a_requested_archive_needs_no_policy_and_outlives_the_wake(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(volume_claim_templates=(volume(),)))
    await request_archive(env, box)
    await archiver(env, "save")
    await request_wake(env, box, 0)  # it waits its turn

    _, archive, _ = await finish(env, "save")
    await finish(env, "restore")
    await until_none(env, SandboxActivity)

    awake = await env.until(box, lambda s: s.ready)
    assert record_of(awake).last_kept == archive
    assert names.ARCHIVE_REQUESTED not in awake.annotations
    assert awake.metadata.finalizers == ()
    await request_archive(env, box)
    swept = (await finish(env, "save"))[2]  # what it may sweep starts above the kept one
    assert swept == archive.partition("/")[2]


async def test_asking_for_an_archive_that_exists_updates_and_keeps_it(sandboxes):
    env = sandboxes
    box = await archived(env)
    await request_archive(env, box)
    assert await finish(env, "amend") == ["amend", record_of(box).archive.id]
    kept = await env.until(box, lambda s: not s.metadata.finalizers)
    assert record_of(kept).archive.kept


@pytest.mark.parametrize(("places", "running"), [(2, 2), (0, 1)])  # a namespace always gets one
async def test_only_so_many_archivers_run_unless_someone_waits(env, places, running):
    await env.start_sandbox_controllers(
        Settings(policies=True, hibernation=True, archive_helpers=places)
    )
    await ready_policy(env, idle_policy("1m", "1m"))
    boxes = [sandbox(f"box{n}", under(), volume_claim_templates=(volume(),)) for n in range(4)]
    boxes = await asyncio.gather(*(ready(env, box) for box in boxes))
    await go_idle(env)
    for box in boxes:
        await until_reason(env, box, "SandboxIdle")
    await env.settled()
    assert len(await archivers(env)) == running

    waiting = next(s for s in await env.list(Sandbox) if record_of(s).job is None)
    await request_archive(env, waiting)
    await env.eventually(lambda: archivers(env), lambda pods: len(pods) == running + 1)


async def test_a_volume_that_will_not_go_is_named_and_holds_up_the_wake(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m")
    [held] = await env.list(PersistentVolumeClaim)
    await env.patch(held, {"metadata": {"finalizers": ["example.com/held"]}})
    await finish(env, "save")
    activity = await until_state(env, box, "Archived")
    await request_wake(env, box)
    await pass_time(env, 10)
    await env.until(activity, lambda a: 'until PVC "data-box" has gone' in a.status.message)
    assert await own_pods(env) == []

    await env.patch(held, {"metadata": {"finalizers": None}})
    await finish(env, "restore")
    await env.until(box, lambda s: s.ready)


async def test_a_restore_never_wipes_a_volume_that_was_not_made_for_it(sandboxes):
    env = sandboxes
    box = await archived(env)
    metadata = ObjectMeta(name="data-box", labels={names.ADOPTABLE: "true"})
    older = await env.create(PersistentVolumeClaim(metadata=metadata, spec=volume().spec))
    await request_wake(env, box)
    await until_message(env, box, 'PVC "data-box" was there before')
    await env.settled()
    assert await env.list(Pod) == []

    await env.delete(older)
    await finish(env, "restore")
    await until_record(env, box, lambda record: record.archive is None)
    assert names.RESTORES not in (await env.find(PersistentVolumeClaim, "data-box")).annotations


async def test_one_that_expires_while_it_is_restored_is_archived_again(sandboxes):
    env = sandboxes
    box = await archived(env)
    await request_wake(env, box, 0)
    await archiver(env, "restore")
    await env.patch(box, {"spec": {"shutdownTime": in_seconds(-1)}})
    await finish(env, "restore", **DOWN)
    await until_state(env, box, "Archived")
    await until_none(env, PersistentVolumeClaim)


async def test_a_sandbox_cannot_pass_its_pod_off_as_an_archiver(sandboxes):
    await ready(sandboxes, sandbox(pod_template=pod_template({names.ARCHIVER: "true"})))
    assert await archivers(sandboxes) == []
