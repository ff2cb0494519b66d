"""Who may copy what, and into what. Here the test plays the router."""

import json

import pytest

from api import (
    Client,
    Forbidden,
    Invalid,
    Lifecycle,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxPolicySpec,
    SandboxSnapshot,
    SandboxStorage,
    SandboxTemplate,
    ShortSandbox,
    VolumeRetention,
)
from api.sandboxes import names
from api.sandboxes.copy import SandboxCopy
from controller import controller_reference
from envtest import faults
from envtest.proxy import Reply
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    in_seconds,
    members,
    pod_of,
    pod_template,
    policy,
    pool,
    ready,
    ready_policy,
    ready_pool,
    restricted_kubeconfig,
    said,
    sandbox,
    sandbox_of,
    says,
    short_form,
    template,
    under,
    until_message,
    whole,
    write_to,
)
from tests.support.hibernation import finish, pass_time
from tests.support.machines import with_workspace
from tests.support.quotas import set_quota
from tests.support.snapshots import finished, fork, rollback, snapshot

ALICE = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: alice}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: alice}
rules:
  - apiGroups: [sandbox.k8s.io]
    resources: [sandboxsnapshots, sandboxforks, sandboxrollbacks]
    verbs: [create, patch]
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes/proxy],
     resourceNames: [hers], verbs: [create]}
  - {apiGroups: [sandbox.k8s.io], resources: [sandboxsnapshots],
     resourceNames: [hers], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: alice}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: alice}
subjects: [{kind: ServiceAccount, name: alice}]
"""


async def next_copy(env):
    def open_ones(copies):
        return [each for each in copies if not each.status.finished]

    return open_ones(await env.eventually(lambda: env.list(SandboxCopy), open_ones))[0]


async def served(env, request):
    made = await env.create(request)
    await env.patch(await next_copy(env), {"status": {"phase": "Succeeded"}}, subresource="status")
    return await env.until(made, lambda latest: latest.status.phase == "Succeeded")


async def refused(env, request):
    return says(await finished(env, request))[1:]


async def test_nobody_copies_from_or_into_a_sandbox_that_they_may_not_enter(copying, tmp_path):
    env = copying
    await env.apply(ALICE)
    async with Client(await restricted_kubeconfig(env, tmp_path, "alice")) as alice:

        async def verdict(request):
            placed = request.replace(metadata=request.metadata.replace(namespace=env.namespace))
            try:
                await alice.dry_run(placed)
            except Forbidden as error:
                return error.message
            return "allowed"

        await env.eventually(lambda: verdict(snapshot(sandbox="hers")), lambda v: v == "allowed")
        for request in (
            fork(sandbox="hers"),
            fork(snapshot="hers"),
            rollback(sandbox="hers", snapshot="hers"),
        ):
            assert await verdict(request) == "allowed"
        for request in (
            snapshot(sandbox="his"),
            fork(sandbox="his"),
            rollback(sandbox="his", snapshot="hers"),
        ):
            assert "sandboxes/proxy on his" in await verdict(request)
        for request in (fork(snapshot="his"), rollback(sandbox="hers", snapshot="his")):
            assert "may not use the SandboxSnapshot his" in await verdict(request)
    for request in (snapshot(sandbox="hers"), fork(sandbox="hers"), rollback(sandbox="hers")):
        with pytest.raises(Invalid, match="cannot be changed"):
            await env.patch(await env.create(request), {"spec": {"sandbox": "his"}})


async def test_without_the_admission_policy_nothing_is_served(copying):
    env = copying

    async def admit(forward):
        return Reply(201, json.dumps({}).encode())

    env.proxy.inject(write_to(SandboxSnapshot, "POST"), admit, times=3)
    await ready(env, short_form())
    for request in (snapshot(sandbox="agent"), fork(sandbox="agent"), rollback(sandbox="agent")):
        assert (await refused(env, request))[0] == "GuardMissing"


async def test_a_fork_has_its_sources_policy_and_deadline_and_none_of_its_identity(copying):
    env = copying
    for name in ("loose", "tight"):
        await ready_policy(env, policy(name))
    await ready_pool(env, 1, with_workspace(meta=under("loose", "tight")))
    meta = {
        "labels": {names.POLICY: "tight", "thread": "7"},
        "annotations": {names.SECRET: "key", names.USER: "alice"},
    }
    lifecycle = Lifecycle(shutdown_time=in_seconds(3600).replace(microsecond=0))
    source = await ready(env, claim(meta=meta, lifecycle=lifecycle))
    asked = await env.create(fork(sandbox=source.status.sandbox.name))
    copy, twin = await next_copy(env), await env.find(SandboxClaim, "twin")
    assert [end.name for end in copy.spec.targets] == [twin.status.sandbox.name]
    assert not twin.ready

    await env.patch(copy, {"status": {"phase": "Succeeded"}}, subresource="status")
    await env.until(asked, lambda latest: latest.status.phase == "Succeeded")
    twin = await env.until(twin, lambda c: c.ready)
    assert (twin.labels, twin.spec, twin.metadata.owner_references) == (
        {names.POLICY: "tight"},
        source.spec,
        (),
    )
    assert not twin.annotations.keys() & {names.SECRET, names.USER, names.AWAITING_FILES}
    assert (await pod_of(env, await sandbox_of(env, twin))).labels[names.POLICY] == "tight"


async def test_no_files_go_under_other_rules(copying):
    env = copying
    await env.create(template("open", network_policy_management="Unmanaged"))
    warm = await ready_pool(env, 0, with_workspace())
    await ready(env, claim())
    await served(env, snapshot(sandbox="claim"))
    await env.patch(warm, {"spec": {"sandboxTemplateRef": {"name": "open"}}})
    await ready(env, claim("other"))
    for request in (
        fork(sandbox="claim"),
        fork("late", snapshot="before"),
        rollback(sandbox="other"),
    ):
        assert (await refused(env, request))[0] == "PolicyDiffers"
    await env.eventually(lambda: env.list(SandboxClaim), lambda left: len(left) == 2)


async def test_a_fork_of_a_snapshot_gets_the_policy_that_its_source_has_by_then(copying):
    env = copying
    source = await ready(env, short_form(policy=SandboxPolicySpec(network="internet")))
    await served(env, snapshot(sandbox="agent"))
    await env.patch(source, {"spec": {"policy": {"network": "restricted"}}})
    await env.settled()
    await served(env, fork(snapshot="before"))
    assert (await env.find(ShortSandbox, "twin")).spec.policy.network == "restricted"


async def test_an_imitation_of_a_fork_gets_no_files(copying):
    env = copying
    await ready_pool(env, 0, with_workspace())
    await ready(env, claim())
    marked = {"annotations": {names.AWAITING_FILES: "snapshot/before"}}
    await served(env, snapshot(sandbox="claim"))
    thief = await ready(env, claim("thief", meta=marked))
    assert names.AWAITING_FILES not in (await sandbox_of(env, thief)).annotations
    assert (await refused(env, fork("thief", sandbox="claim")))[0] == "NameTaken"
    assert await env.list(SandboxCopy) == []
    assert (await env.get(thief)).ready


async def test_files_that_were_there_before_are_never_replaced(copying):
    env = copying
    retained = {"persistent_volume_claim_retention_policy": VolumeRetention(when_deleted="Retain")}
    await ready_pool(env, 0, with_workspace(**retained))
    await ready(env, claim())
    await served(env, snapshot(sandbox="claim"))
    earlier = await sandbox_of(env, twin := await ready(env, claim("twin")))
    await env.delete(twin)
    await env.until_gone(earlier)
    await env.eventually(lambda: env.find(Pod, "twin"), lambda pod: pod is None)
    volume = await env.find(PersistentVolumeClaim, "data-twin")

    asked = await env.create(fork(sandbox="claim"))
    failed = await env.until(asked, lambda latest: latest.status.finished)
    assert 'PVC "data-twin" was there before' in says(failed)[2]
    await env.eventually(lambda: env.find(Sandbox, "twin"), lambda found: found is None)

    tpl = await env.find(SandboxTemplate, "tpl")
    await env.patch(tpl, {"metadata": {"annotations": {names.SNAPSHOT: "before"}}})
    await ready(env, claim("twin"))
    assert await env.list(SandboxCopy) == []
    assert (await env.get(volume)).uid == volume.uid


async def test_a_shared_workspace_and_a_plain_sandbox_are_not_forked(copying):
    env = copying
    shared = pod_template(
        container={"volumeMounts": [{"name": "team", "mountPath": "/workspace"}]},
        volumes=[{"name": "team", "persistentVolumeClaim": {"claimName": "team"}}],
    )
    await ready_pool(env, 0, template(pod_template=shared))
    await ready(env, claim())
    await ready(env, sandbox())
    await served(env, snapshot(sandbox="claim"))
    assert (await refused(env, fork(sandbox="claim")))[0] == "WorkspaceShared"
    assert (await refused(env, rollback(sandbox="claim")))[0] == "WorkspaceShared"
    assert (await refused(env, fork("plain", sandbox="box")))[0] == "NotForkable"
    assert_one_line(await ctl(env, "fork", "snapshot/none"), 1, 'no SandboxSnapshot "none"')


async def test_deleting_an_unfinished_fork_takes_its_forks(copying):
    env = copying
    await ready(env, short_form())
    asked = await env.create(fork(sandbox="agent", count=2))
    await next_copy(env)
    await env.delete(asked)
    await env.eventually(lambda: env.list(ShortSandbox), lambda left: len(left) == 1)


async def test_snapshots_count_against_a_quota_and_expire_unless_a_template_needs_them(copying):
    env = copying
    await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
    await set_quota(env, "{requests.storage: 3Gi}")
    await env.create(template(meta={"annotations": {names.SNAPSHOT: "needed"}}))
    taken = [
        await served(env, snapshot(name, sandbox="agent", ttl="1m")) for name in ("old", "needed")
    ]
    third = await env.create(snapshot("third", sandbox="agent", ttl="1m"))
    await env.until(third, lambda s: says(s) and "exceeded quota" in says(s)[2])
    await pass_time(env, 65)
    for expired in (taken[0], third):
        await env.until_gone(expired)
    for kind in (Sandbox, PersistentVolumeClaim):
        await env.eventually(lambda k=kind: env.list(k), lambda left: len(left) == 2)
    assert not (await env.get(taken[1])).deleting


async def test_a_backup_archives_a_sealed_fork_and_stops_nothing(copying):
    env = copying
    source = await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
    pod = await env.find(Pod, "agent")
    taken = await served(env, snapshot(sandbox="agent", archive=True))
    copy = await next_copy(env)
    assert copy.spec.seal
    await env.patch(copy, {"status": {"phase": "Succeeded"}}, subresource="status")
    for verb in ("check", "save"):
        await finish(env, verb)
    assert (await env.until(taken, lambda s: s.status.archive)).status.holds("Archived")
    await env.eventually(lambda: env.list(ShortSandbox), lambda left: len(left) == 1)
    assert ((await env.get(source)).ready, (await env.get(pod)).uid) == (True, pod.uid)


async def test_a_claim_moves_to_its_templates_current_version_on_the_same_volume(sandboxes):
    env = sandboxes
    await ready_pool(env, 1, with_workspace())
    box = await sandbox_of(env, await ready(env, claim()))
    volume = await env.find(PersistentVolumeClaim, f"data-{box.name}")
    assert await said(env, "upgrade", "claim") == "claim/claim is up to date\n"
    assert "behind" not in await said(env, "status")

    tpl = await env.find(SandboxTemplate, "tpl")
    await env.patch(tpl, {"spec": {"podTemplate": {"spec": {"hostname": "newer"}}}})
    assert "tpl (behind)" in await said(env, "status")
    assert await said(env, "upgrade", "claim") == "claim/claim upgraded\n"
    assert (await whole(env, await pod_of(env, box)))["spec"]["hostname"] == "newer"
    assert "behind" not in await said(env, "status")
    assert (await env.get(volume)).uid == volume.uid

    pod = await pod_of(env, box)
    await env.patch(tpl, {"spec": {"podTemplate": {"spec": pod_template().spec}}})
    assert_one_line(await ctl(env, "upgrade", "claim"), 1, "on another volume, or on none")
    assert (await env.get(pod)).uid == pod.uid


async def test_a_rollback_waits_for_a_snapshot_that_was_asked_for_first(copying):
    env = copying
    await ready(env, short_form())
    await served(env, snapshot(sandbox="agent"))
    await env.create(snapshot("latest", sandbox="agent"))
    asked = await env.create(rollback(sandbox="agent"))
    await until_message(env, asked, 'waiting for SandboxSnapshot "latest"')
    assert names.AWAITING_FILES not in (await env.find(Sandbox, "agent")).annotations


async def test_a_rollback_that_is_refused_opens_its_sandbox_again(copying):
    env = copying
    source = await ready(env, short_form())
    await served(env, snapshot(sandbox="agent"))
    env.proxy.inject(write_to(SandboxCopy, "POST"), faults.refuse(403, "exceeded quota"))
    assert await refused(env, rollback(sandbox="agent")) == ("Refused", "exceeded quota")
    await env.settled()
    assert (await env.get(source)).ready


async def test_a_fork_takes_no_snapshot_for_its_own_that_merely_names_it_as_owner(copying):
    env = copying
    for name in ("his", "hers"):
        await ready(env, short_form(name))
    his = await served(env, snapshot(sandbox="his"))
    asked = await env.create(fork(sandbox="hers"))
    copy = await next_copy(env)
    await env.patch(his, {"metadata": {"ownerReferences": [controller_reference(asked)]}})
    await env.delete(copy)
    await env.until_gone(copy)
    assert (await next_copy(env)).spec.source.name == "hers"


async def test_a_suspended_sandbox_is_neither_copied_nor_rolled_back(copying):
    source = await ready(copying, short_form())
    await copying.patch(source, {"spec": {"operatingMode": "Suspended"}})
    await copying.settled()
    for request in (snapshot(sandbox="agent"), fork(sandbox="agent"), rollback(sandbox="agent")):
        assert (await refused(copying, request))[0] == "SandboxSuspended"
    assert_one_line(await ctl(copying, "fork", "before"), 1, "fork snapshot/before")


async def test_correcting_a_templates_snapshot_replaces_the_members_that_wait_for_it(copying):
    env = copying
    tpl = await env.create(with_workspace(meta={"annotations": {names.SNAPSHOT: "typo"}}))
    [stuck] = await members(env, warm := await env.create(pool()), len)
    assert 'no usable SandboxSnapshot "typo"' in await said(env, "explain", "template/tpl")
    await env.patch(tpl, {"metadata": {"annotations": {names.SNAPSHOT: None}}})
    await env.until_gone(stuck)
    await env.until(warm, lambda p: p.status.ready_replicas == 1)
