"""Claims: warm and cold binding, injection, status and expiry."""

import asyncio
import math
from datetime import datetime

import pytest

from api import (
    EnvVar,
    Lifecycle,
    NetworkPolicy,
    ObjectMeta,
    Pod,
    PodMetadata,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    SandboxWarmPool,
    UpdateStrategy,
    unpack,
)
from api.sandboxes import names
from controller import Settings, child_of, controller_reference
from envtest import faults
from tests.support import (
    claim,
    in_seconds,
    members,
    plain_pod,
    pod_of,
    pod_template,
    pool,
    ready,
    ready_pool,
    sandbox,
    sandbox_of,
    says,
    template,
    until_message,
    until_reason,
    volume,
    write_to,
    writes,
)

TEAM = "sandbox.users.io/team"


async def test_a_warm_claim_takes_a_member_in_two_writes_without_restarting_it(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, tpl=template(service=True))
    [member] = await env.owned_by(warm, Sandbox)
    pod, mark = await pod_of(env, member), len(env.proxy.calls)
    assert pod.annotations[names.SAFE_TO_EVICT] == "true"
    meta = {
        "labels": {names.CREATED_BY: "python-client"},
        "annotations": {names.TRACE_CONTEXT: "{}"},
    }

    bound = await ready(
        env, claim(meta=meta, additional_pod_metadata=PodMetadata(labels={TEAM: "a"}))
    )

    assert says(bound) == ("True", "DependenciesReady", "Pod is Ready; Service Exists")
    assert bound.status.since("Ready") == member.status.since("Ready")
    assert bound.status.sandbox.name == member.name
    assert bound.status.sandbox.pod_ips == member.status.pod_ips
    assert bound.status.sandbox.service_fqdn == member.status.service_fqdn
    await env.settled()
    calls = [call for call in env.proxy.calls[mark:] if "claim-controller" in str(call.url)]
    assert list(map(str, calls)) == [
        "PATCH sandboxes",
        "PATCH sandboxclaims/status",
        "PATCH sandboxclaims",
    ]

    taken = await env.get(member)
    assert taken.metadata.owner_references == (controller_reference(bound),)
    assert taken.labels == {
        names.LAUNCH_TYPE: "warm",
        names.CLAIM_UID: bound.uid,
        names.TEMPLATE_HASH: names.name_hash("tpl"),
        names.CREATED_BY: "python-client",
    }
    assert (taken.template_name, taken.annotations[names.TRACE_CONTEXT]) == ("tpl", "{}")
    after = await env.get(pod)
    assert after.uid == pod.uid
    assert (after.labels[TEAM], after.labels[names.CLAIM_UID]) == ("a", bound.uid)
    assert after.annotations[names.CLAIM_NAME] == "claim"
    assert names.POOL_HASH not in after.labels
    assert names.SAFE_TO_EVICT not in after.annotations

    notes = (await env.get(bound)).annotations
    assert notes[names.SANDBOX_NAME] == member.name
    observed, first_ready = (
        datetime.fromisoformat(notes[k]) for k in (names.FIRST_OBSERVED_AT, names.FIRST_READY_AT)
    )
    assert observed <= first_ready
    [event] = await env.events(bound)
    assert (event.reason, event.action, event.reporting_controller) == (
        "SandboxAdopted",
        "Adoption",
        "sandboxclaim-controller",
    )
    assert event.note == f'Adopted warm pool Sandbox "{member.name}"'
    await members(env, warm, lambda ms: len(ms) == 1 and ms[0].ready)


async def test_an_empty_pool_gives_a_cold_sandbox_with_secure_defaults(sandboxes):
    env = sandboxes
    await ready_pool(env, 0, template(pod_template=pod_template({"app": "x"})))
    bound = await ready(env, claim())
    box = await sandbox_of(env, bound)
    digest = names.name_hash("tpl")
    assert box.name == "claim"
    assert box.labels == {
        names.LAUNCH_TYPE: "cold",
        names.CLAIM_UID: bound.uid,
        names.TEMPLATE_HASH: digest,
    }
    assert box.spec.pod_template.metadata.labels == {
        "app": "x",
        names.CLAIM_UID: bound.uid,
        names.TEMPLATE_HASH: digest,
    }
    spec = unpack(box.spec.pod_template.spec)
    assert spec["automountServiceAccountToken"] is False
    assert (spec["dnsPolicy"], spec["dnsConfig"]) == (
        "None",
        {"nameservers": ["8.8.8.8", "1.1.1.1"]},
    )
    assert (await env.until_event(bound, "SandboxProvisioned")).note == 'Created Sandbox "claim"'
    await env.settled()
    assert names.SANDBOX_NAME not in (await env.get(bound)).annotations

    await env.delete(bound)
    await env.until_gone(box)


async def test_a_burst_of_claims_shares_no_sandbox(sandboxes):
    env = sandboxes
    warm = await ready_pool(env, 10)
    stock = {member.name for member in await env.owned_by(warm, Sandbox)}
    bound = await asyncio.gather(*(ready(env, claim(f"c{n}")) for n in range(25)))
    served = {c.status.sandbox.name for c in bound}
    assert len(served) == 25
    assert stock <= served
    await env.until(warm, lambda p: p.status.ready_replicas == 10)
    await env.settled()
    assert len(await env.list(Sandbox)) == 35


async def test_env_and_volumes_force_a_cold_start(sandboxes):
    env = sandboxes
    open_template = template(
        env_vars_injection_policy="Allowed", volume_claim_templates_policy="Allowed"
    )
    await ready_pool(env, 1, open_template)
    with_env = await sandbox_of(
        env, await ready(env, claim("a", env=(EnvVar(name="K", value=""),)))
    )
    with_volume = await sandbox_of(
        env, await ready(env, claim("b", volume_claim_templates=(volume(),)))
    )
    assert (with_env.name, with_volume.name) == ("a", "b")
    assert unpack(with_env.spec.pod_template.spec)["containers"][0]["env"] == [
        {"name": "K", "value": ""}
    ]
    assert [v.metadata.name for v in with_volume.spec.volume_claim_templates] == ["data"]


async def test_a_rejected_claim_is_told_once_and_wakes_when_the_template_is_fixed(sandboxes):
    env = sandboxes
    tpl = await env.create(template())
    await env.create(pool(replicas=0))
    refused = await env.create(claim(env=(EnvVar(name="K", value="v"),)))
    await until_reason(env, refused, "EnvVarsInjectionRejected")
    await env.settled()
    assert await env.list(Sandbox) == []
    assert [(e.type, e.series) for e in await env.events(refused)] == [("Warning", None)]
    await env.patch(tpl, {"spec": {"envVarsInjectionPolicy": "Allowed"}})
    await env.until(refused, lambda c: c.ready)


async def test_a_claim_proceeds_as_its_pool_and_template_appear(sandboxes):
    env = sandboxes
    early = await until_reason(env, await env.create(claim()), "WarmPoolNotFound")
    assert says(early) == ("False", "WarmPoolNotFound", 'SandboxWarmPool "pool" not found')
    await env.create(pool(replicas=0))
    assert (
        says(await until_reason(env, early, "TemplateNotFound"))[2]
        == 'SandboxTemplate "tpl" not found'
    )
    await env.create(template())
    await env.until(early, lambda c: c.ready)


@pytest.mark.parametrize("name", ["", "../../secrets", "a?b=c#d", "%2e%2e", "x" * 5000])
async def test_a_pool_name_stays_a_name(sandboxes, name):
    lost = await sandboxes.create(claim(pool=name))
    assert not (await until_reason(sandboxes, lost, "WarmPoolNotFound")).ready


async def test_a_lagging_cache_never_reports_a_missing_pool(sandboxes):
    env = sandboxes
    async with env.proxy.hold_events(SandboxWarmPool), env.history(SandboxClaim) as versions:
        await env.create(template())
        await env.create(pool(replicas=0))
        await ready(env, claim())
    assert not {"WarmPoolNotFound", "TemplateNotFound"} & {
        c.status.reason("Ready") for c in versions
    }


async def test_a_claim_waits_briefly_for_a_member_that_is_starting(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=30))
    async with env.node.hold():
        await env.create(template())
        [member] = await members(env, await env.create(pool()), len)
        await env.settled()  # for its pod: nobody waits for a member without one
        waiting = await env.create(claim())
        await env.settled()
        assert (await env.get(waiting)).status.conditions == ()
        await env.node.make_unready(await pod_of(env, member))
        bound = await env.until(waiting, lambda c: c.sandbox_key)
        assert (bound.status.sandbox.name, bound.ready) == (member.name, False)


async def test_a_claim_starts_cold_when_no_member_gets_an_address_in_time(sandboxes):
    env = sandboxes
    async with env.node.hold():
        await env.create(template())
        await members(env, await env.create(pool()), len)
        await env.settled()
        bound = await env.until(await env.create(claim()), lambda c: c.sandbox_key)
        assert bound.status.sandbox.name == "claim"


async def test_a_claim_does_not_wait_for_a_member_that_has_no_pod(env):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=600))
    env.proxy.inject(
        lambda call: write_to(Pod, "POST")(call) and call.json()["metadata"]["name"] != "claim",
        faults.refuse(500),
        times=math.inf,
    )
    await env.create(template())
    await members(env, await env.create(pool()), len)
    assert (await ready(env, claim())).status.sandbox.name == "claim"


async def test_ready_members_on_the_fullest_node_go_first(sandboxes):
    env = sandboxes
    async with env.node.hold():
        await env.create(template())
        warm = await env.create(pool(replicas=4))
        unready, alone, *together = await members(env, warm, lambda ms: len(ms) == 4)
        await env.node.make_unready(await pod_of(env, unready))
        await env.node.make_ready(await pod_of(env, alone))
        await env.apply("{apiVersion: v1, kind: Node, metadata: {name: second}}")
        for member in together:
            await env.node.make_ready(await pod_of(env, member), node="second")
            await env.until(member, lambda m: m.ready)
        await env.settled()
        assert (await ready(env, claim())).status.sandbox.name == together[0].name


@pytest.mark.parametrize("fate", ["failed", "terminating", "crash-looping"])
async def test_an_unsound_member_is_never_handed_out(env, fate):
    await env.start_sandbox_controllers(Settings(warm_candidate_grace_seconds=0))
    [member] = await env.owned_by(await ready_pool(env), Sandbox)
    pod = await pod_of(env, member)
    async with env.node.hold(deletions=True):
        match fate:
            case "failed":
                await env.node.fail(pod)
            case "terminating":
                await env.delete(pod)
            case "crash-looping":
                await env.node.stall(pod, "CrashLoopBackOff")
        await env.settled()
        bound = await env.until(await env.create(claim()), lambda c: c.sandbox_key)
        assert bound.status.sandbox.name == "claim"


async def test_an_annotation_cannot_pick_a_sandbox(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    other = await env.create(pool("other"))
    [member] = await members(env, other, lambda ms: ms and ms[0].ready)
    picked = {names.SANDBOX_NAME: member.name}
    bound = await ready(env, claim(meta={"annotations": picked, "labels": picked}))
    await env.settled()
    bound = await env.get(bound)
    assert bound.status.sandbox.name == "claim"
    assert names.SANDBOX_NAME not in {*bound.annotations, *bound.labels}
    assert (await env.get(member)).controlled_by(other)


@pytest.mark.parametrize(("strategy", "served"), [("OnReplenish", True), ("Recreate", False)])
async def test_members_without_their_template(sandboxes, strategy, served):
    env = sandboxes
    await ready_pool(env, update_strategy=UpdateStrategy(type=strategy))
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.settled()
    late = await env.until(await env.create(claim()), lambda c: c.status.conditions)
    assert late.status.reason("Ready") == ("DependenciesReady" if served else "TemplateNotFound")
    if served:
        pod = await pod_of(env, await sandbox_of(env, late))
        await env.until(pod, lambda p: names.SAFE_TO_EVICT not in p.annotations)


async def test_a_sandbox_holding_the_claims_name_blocks_it(sandboxes):
    env = sandboxes
    await ready_pool(env)
    holder = await ready(env, sandbox("claim"))
    blocked = await until_reason(env, await env.create(claim()), "ReconcilerError")
    assert says(blocked)[2].startswith(
        'Error seen: sandbox "claim" is not controlled by claim "claim".'
    )
    await env.delete(holder)
    await env.until(blocked, lambda c: c.ready)


async def test_a_refused_cold_start_says_why(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    env.proxy.inject(write_to(Sandbox, "POST"), faults.refuse(422, "a rule forbids it"), times=1000)
    refused = await until_reason(env, await env.create(claim()), "InvalidConfiguration")
    assert "a rule forbids it" in says(refused)[2]


async def test_metadata_edits_reach_the_pod_and_bad_ones_keep_the_binding(sandboxes):
    env = sandboxes
    await ready_pool(env)
    bound = await ready(env, claim(additional_pod_metadata=PodMetadata(labels={TEAM: "a"})))
    pod = await pod_of(env, await sandbox_of(env, bound))
    edit = {"labels": None, "annotations": {"podsnapshot.gke.io/ps-name": "snap"}}
    await env.patch(bound, {"spec": {"additionalPodMetadata": edit}})
    pod = await env.until(pod, lambda p: "podsnapshot.gke.io/ps-name" in p.annotations)
    assert TEAM not in pod.labels

    await env.patch(
        bound, {"spec": {"additionalPodMetadata": {"labels": {"app": "sandbox-router"}}}}
    )
    refused = await until_reason(env, bound, "InvalidMetadata")
    assert refused.status.sandbox == bound.status.sandbox
    assert refused.status.condition("Ready").observed_generation == refused.metadata.generation
    assert "app" not in (await env.get(pod)).labels


async def test_the_claim_does_not_undo_a_suspension(sandboxes):
    env = sandboxes
    await ready_pool(env)
    bound = await ready(env, claim())
    box = await env.patch(await sandbox_of(env, bound), {"spec": {"operatingMode": "Suspended"}})
    bound = await until_message(env, bound, "Sandbox is suspended")
    await env.settled()
    assert (await env.get(box)).suspended
    assert (bound.status.sandbox.name, bound.status.sandbox.pod_ips) == (box.name, ())

    await env.patch(box, {"spec": {"shutdownTime": in_seconds(-1)}})
    expired = await until_reason(env, bound, "SandboxExpired")
    assert says(expired)[2] == "Underlying Sandbox resource has expired independently of the Claim."


async def test_a_lost_sandbox_shows_on_the_claim_before_it_is_replaced(sandboxes):
    env = sandboxes
    await ready_pool(env, 2)
    bound = await ready(env, claim())
    first = await sandbox_of(env, bound)
    async with env.history(SandboxClaim) as versions:
        await env.delete(first)
        await env.until(bound, lambda c: c.ready and c.status.sandbox.name != first.name)
    lost = next(c for c in versions if c.status.sandbox.name != first.name)
    assert (lost.sandbox_key, says(lost)) == (
        None,
        ("False", "SandboxMissing", "Sandbox does not exist"),
    )
    assert (await env.until_event(bound, "SandboxMissing")).type == "Warning"
    await env.until(bound, lambda c: c.annotations[names.SANDBOX_NAME] == c.status.sandbox.name)


async def test_finished_work_is_not_rerun_when_its_sandbox_is_removed(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    box = await sandbox_of(env, bound)
    await env.node.succeed(await pod_of(env, box))
    finished = await until_reason(env, bound, "PodSucceeded")
    assert [c.type for c in finished.status.conditions] == ["Finished", "Ready"]
    await env.delete(box)
    await until_reason(env, bound, "SandboxMissing")
    await env.settled()
    assert await env.list(Sandbox) == []


async def test_a_retained_claim_expires_and_can_be_revived(sandboxes):
    env = sandboxes
    await ready_pool(env)
    bound = await ready(env, claim())
    box = await sandbox_of(env, bound)
    await env.patch(bound, {"spec": {"lifecycle": {"shutdownTime": in_seconds(0.5)}}})
    expired = await env.until(bound, lambda c: c.sandbox_key is None)
    assert says(expired) == ("False", "ClaimExpired", "Claim expired. Sandbox cleanup initiated.")
    assert box.spec.shutdown_time is None
    await env.until_gone(box)
    assert (await env.until_event(bound, "ClaimExpired")).action == "Claim Expired"

    await env.patch(bound, {"spec": {"lifecycle": {"shutdownTime": in_seconds(600)}}})
    await env.until(bound, lambda c: c.ready)


@pytest.mark.parametrize("policy", ["Delete", "DeleteForeground"])
async def test_a_finished_claim_is_deleted_after_its_ttl(sandboxes, policy):
    env = sandboxes
    await ready_pool(env, 0)
    lifecycle = Lifecycle(ttl_seconds_after_finished=0, shutdown_policy=policy)
    bound = await ready(env, claim(lifecycle=lifecycle))
    box = await sandbox_of(env, bound)
    async with env.history(SandboxClaim) as versions:
        await env.node.fail(await pod_of(env, box))
        await env.until_gone(bound)
    await env.until_gone(box)
    assert "ClaimExpired" in {c.status.reason("Ready") for c in versions}
    assert any("foregroundDeletion" in c.metadata.finalizers for c in versions) == (
        policy != "Delete"
    )


async def test_a_claim_born_expired_never_binds(sandboxes):
    env = sandboxes
    await ready_pool(env)
    mark = len(env.proxy.calls)
    late = await env.create(claim(lifecycle=Lifecycle(shutdown_time=in_seconds(-1))))
    await until_reason(env, late, "ClaimExpired")
    await env.settled()
    assert "PATCH sandboxes" not in writes(env, mark)


async def test_a_claims_leftover_policy_is_deleted(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    spec = {"podSelector": {}}
    leftover = await env.create(
        NetworkPolicy(metadata=child_of(bound, "claim-network-policy"), spec=spec)
    )
    unrelated = await env.create(
        NetworkPolicy(metadata=ObjectMeta(name="b-network-policy"), spec=spec)
    )
    await env.settled()  # real leftovers are there before the controller starts
    await env.patch(bound, {"metadata": {"labels": {"poke": "1"}}})
    await ready(env, claim("b"))
    await env.until_gone(leftover)
    assert await env.get(unrelated) == unrelated


async def test_events_and_observability_annotations_can_be_turned_off(env):
    await env.start_sandbox_controllers(
        Settings(claim_events=False, claim_observability_annotations=False)
    )
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    await env.settled()
    assert list((await env.get(bound)).annotations) == [names.FIRST_READY_AT]
    assert await env.events(bound) == []
    assert len(await env.list(Pod)) == 1


async def test_labels_that_are_removed_from_a_bound_sandbox_come_back(sandboxes):
    env = sandboxes
    await ready_pool(env)
    box = await sandbox_of(env, await ready(env, claim()))
    await env.patch(box, {"metadata": {"labels": {names.LAUNCH_TYPE: None, names.CLAIM_UID: None}}})
    await env.until(box, lambda b: b.labels == box.labels)


async def test_a_terminating_sandbox_is_not_reported_ready(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    box = await env.patch(await sandbox_of(env, bound), {"metadata": {"finalizers": ["a.io/hold"]}})
    await env.delete(box)
    dying = await until_reason(env, bound, "SandboxNotReady")
    assert (dying.sandbox_key, says(dying)[2]) == (box.key, "Sandbox is being deleted")


async def test_expiry_spares_a_sandbox_that_the_claim_does_not_own(env):
    stranger = await env.create(sandbox("stranger"))
    late = await env.create(claim(lifecycle=Lifecycle(shutdown_time=in_seconds(-1))))
    await env.patch(late, {"status": {"sandbox": {"name": "stranger"}}}, subresource="status")
    await env.start_sandbox_controllers()
    assert says(await until_reason(env, late, "ClaimExpired"))[2].endswith("; deletion skipped.")
    await env.settled()
    assert not (await env.get(stranger)).deleting


async def test_a_claim_that_was_ready_before_we_looked_has_an_unknown_first_ready_time(env):
    first = await env.start_sandbox_controllers()
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    await env.settled()
    await env.stop(first)
    await env.patch(bound, {"metadata": {"annotations": {names.FIRST_READY_AT: None}}})
    await env.start_sandbox_controllers()
    await env.until(bound, lambda c: c.annotations.get(names.FIRST_READY_AT) == "unknown")


async def test_a_bound_claim_with_bad_metadata_still_expires_when_its_work_ends(sandboxes):
    env = sandboxes
    await ready_pool(env, 0)
    bound = await ready(env, claim(lifecycle=Lifecycle(ttl_seconds_after_finished=0)))
    await env.patch(bound, {"spec": {"additionalPodMetadata": {"labels": {"bare": "x"}}}})
    await until_reason(env, bound, "InvalidMetadata")
    await env.node.succeed(await pod_of(env, bound))
    await until_reason(env, bound, "ClaimExpired")


async def test_a_leftover_policy_stays_until_the_templates_policy_selects_the_pod(env):
    await env.create(template())
    old = await env.create(claim())
    meta = {
        "annotations": {names.TEMPLATE_NAME: "tpl"},
        "owner_references": (controller_reference(old),),
    }
    box = await env.create(sandbox("claim", meta))
    pod = await plain_pod(env, "claim", owner_references=(controller_reference(box),))
    leftover = NetworkPolicy(
        metadata=child_of(old, "claim-network-policy"), spec={"podSelector": {}}
    )
    leftover = await env.create(leftover)
    await env.start_sandbox_controllers()
    await env.until_gone(leftover)
    order = [call for call in writes(env) if call in ("PATCH pods", "DELETE networkpolicies")]
    assert order[-1] == "DELETE networkpolicies"
    assert (await env.get(pod)).labels[names.TEMPLATE_HASH] == names.name_hash("tpl")
