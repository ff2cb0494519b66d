"""SandboxPolicy on a Sandbox: the gate, the pod's checks, and what deleting things cannot do."""

import json
import math

import pytest

from api import (
    FilesystemRules,
    Invalid,
    NetworkPolicy,
    ObjectMeta,
    Peer,
    Pod,
    ProcessRules,
    unpack,
)
from api.sandboxes import names
from controller import Settings
from envtest import faults
from tests.support import (
    ctl,
    pod_of,
    pod_template,
    policy,
    ready,
    ready_policy,
    sandbox,
    says,
    template,
    under,
    until_message,
    until_reason,
    whole,
    write_to,
    writes,
)
from tests.support.webhook import mutating_pods


@pytest.fixture
def confined():
    return sandbox(meta=under())


def egress_of(carrier):
    return unpack(carrier.spec).get("egress", [])


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ("{network: open}", "spec.network"),
        ("{network: none, allowTo: [{sandbox: a}]}", "spec.network"),
        ("{network: none, dns: true}", "spec.network"),
        ("{allowTo: [{cidr: 10.0.0.1}]}", "spec.allowTo[0].cidr"),
        ("{allowTo: [{cidr: 10.0.0.1/8}]}", "spec.allowTo[0].cidr"),
        ("{allowTo: [{cidr: '::ffff:10.0.0.0/104'}]}", "spec.allowTo[0].cidr"),
        ("{allowTo: [{cidr: 169.254.169.254/32}]}", "spec.allowTo[0].cidr"),
        *(
            (f"{{allowTo: [{{cidr: '{cidr}'}}]}}", "spec.allowTo[0].cidr")
            for cidr in (
                *("10.64.0.0/9", "1.2.3.5/31", "1.0.0.0/0", "1.2.3.4/33", "256.0.0.0/8"),
                *("010.0.0.0/8", "example.com/8", "2001:db8::/129", "1::2::/64", "FE80::/10"),
            )
        ),
        ("{allowTo: [{namespace: a, sandbox: b}]}", "spec.allowTo[0]"),
        ("{allowTo: [{policy: a, labels: {b: c}}]}", "spec.allowTo[0]"),
        ("{allowTo: [{ports: [443]}]}", "spec.allowTo[0]"),
        ("{allowFrom: [{sandbox: a, policy: b}]}", "spec.allowFrom[0]"),
        ("{allowTo: [{sandbox: ''}]}", "spec.allowTo[0].sandbox"),
        ("{allowTo: [{sandbox: a, ports: []}]}", "spec.allowTo[0].ports"),
        ("{allowTo: [{sandbox: a, ports: [0]}]}", "spec.allowTo[0].ports[0]"),
        ("{process: {runAsUser: 0}}", "spec.process.runAsUser"),
        ("{process: {seccompProfile: ../x}}", "spec.process.seccompProfile"),
        ("{filesystem: {writable: [/]}}", "spec.filesystem.writable"),
        ("{filesystem: {writable: [tmp]}}", "spec.filesystem.writable[0]"),
        ("{filesystem: {writable: [/tmp/..]}}", "spec.filesystem.writable[0]"),
        ("{filesystem: {writable: ['/a/*']}}", "spec.filesystem.writable[0]"),
        ("{filesystem: {writable: [//]}}", "spec.filesystem.writable[0]"),
        ("{filesystem: {readOnly: [/workspace/src]}}", "spec.filesystem.readOnly"),
    ],
)
async def test_an_invalid_policy_is_refused_with_the_field_named(env, spec, field):
    head = "apiVersion: sandbox.k8s.io/v1alpha1, metadata: {name: p}"
    for manifest, path in (
        (f"{{{head}, kind: SandboxPolicy, spec: {spec}}}", field),
        (
            f"{{{head}, kind: Sandbox, spec: {{policy: {spec}}}}}",
            field.replace("spec.", "spec.policy."),
        ),
    ):
        with pytest.raises(Invalid) as refusal:
            await env.apply(manifest)
        assert f"{path}: " in str(refusal.value)


async def test_the_gate_lifts_only_once_the_network_policy_exists(sandboxes, confined):
    env = sandboxes
    rule = env.proxy.inject(
        write_to(NetworkPolicy, "POST"), faults.refuse(403, "not now"), math.inf
    )
    made = await env.create(policy())
    box = await until_message(env, await env.create(confined), "waiting for the NetworkPolicy")
    assert "not now" in says(await until_reason(env, made, "NetworkPolicyRefused"))[2]
    pod = await pod_of(env, box)
    assert ([gate.name for gate in pod.spec.scheduling_gates], pod.spec.node_name) == (
        [names.POLICY],
        "",
    )

    rule.cancel()
    await env.until(box, lambda b: b.ready)
    stored = await whole(env, pod)
    assert "schedulingGates" not in stored["spec"]
    assert stored["spec"]["automountServiceAccountToken"] is False
    assert stored["spec"]["securityContext"] == {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert stored["spec"]["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    await env.settled()
    before = len(env.proxy.calls)
    for obj in (made, box):
        await env.patch(obj, {"metadata": {"annotations": {"poke": "1"}}})
    await env.settled()
    assert writes(env, before) == []


async def test_the_users_own_gate_and_profiles_pass_through(sandboxes):
    env = sandboxes
    await env.create(
        policy(
            process=ProcessRules(
                run_as_user=7, seccomp_profile="a/b.json", app_armor_profile="mine"
            )
        )
    )
    box = await env.create(
        sandbox(meta=under(), pod_template=pod_template(schedulingGates=[{"name": "theirs"}]))
    )
    pod = await env.until(await pod_of(env, box), lambda p: len(p.spec.scheduling_gates) == 1)
    spec = (await whole(env, pod))["spec"]
    assert spec["schedulingGates"] == [{"name": "theirs"}]
    assert spec["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": 7,
        "runAsGroup": 7,
        "seccompProfile": {"type": "Localhost", "localhostProfile": "a/b.json"},
        "appArmorProfile": {"type": "Localhost", "localhostProfile": "mine"},
    }


@pytest.mark.parametrize(
    "named",
    [
        {"meta": under()},
        {"meta": {"annotations": {names.POLICY: "tight"}}},
        {"pod_template": pod_template({names.POLICY: "tight"})},
    ],
)
async def test_a_missing_policy_stops_the_pod_until_it_is_created(sandboxes, named):
    env = sandboxes
    box = await until_reason(env, await env.create(sandbox(**named)), "PolicyNotFound")
    assert says(box)[2] == 'SandboxPolicy "tight" not found'
    assert await env.list(Pod) == []
    await env.create(policy())
    await env.until(box, lambda b: b.ready)
    assert (await pod_of(env, box)).labels[names.POLICY] == "tight"


async def test_an_empty_name_or_a_controller_without_policies_starts_no_pod(env, confined):
    await env.create(policy())
    manager = await env.start_sandbox_controllers(Settings(policies=False))
    await until_message(env, await env.create(confined), "runs without policies")
    await env.delete(confined.replace(metadata=ObjectMeta(name="box", namespace=env.namespace)))
    await env.stop(manager)
    await env.start_sandbox_controllers()
    await until_reason(env, await env.create(sandbox("blank", meta=under(""))), "PolicyNotFound")
    assert await env.list(Pod) == []


async def test_a_template_that_contradicts_the_policy_is_reported_not_overruled(sandboxes):
    env = sandboxes
    await env.create(policy())
    greedy = pod_template(hostPID=True, container={"securityContext": {"privileged": True}})
    box = await until_reason(
        env, await env.create(sandbox(meta=under(), pod_template=greedy)), "PolicyViolated"
    )
    assert 'hostPID is set; container "main" is privileged' in says(box)[2]
    assert "privileged" in (await env.until_event(box, "PolicyViolated")).note
    assert await env.list(Pod) == []


async def test_explain_tells_whether_a_template_meets_its_policy(env):
    async def explain(name):
        return json.loads((await ctl(env, "explain", f"template/{name}", "-o", "json")).out)

    await env.create(template("modest", under()))
    grasping = pod_template(hostPID=True, nodeName="mine")
    await env.create(template("greedy", under(), pod_template=grasping))
    orphan = await explain("modest")
    await env.create(policy())
    modest, greedy = await explain("modest"), await explain("greedy")

    assert [found["healthy"] for found in (orphan, modest, greedy)] == [False, True, False]
    assert orphan["advice"].startswith("Create that SandboxPolicy")
    assert "hostPID is set; nodeName would bypass" in greedy["chain"][0]["state"]


SIDECAR = {"op": "add", "path": "/spec/containers/-", "value": {"name": "mesh", "image": "mesh"}}


@pytest.mark.parametrize(
    ("mutation", "complaint"),
    [
        (SIDECAR, 'container "mesh" allows privilege escalation'),
        (
            {"op": "remove", "path": "/spec/containers/0/command"},
            "is not started as the policy needs",
        ),
    ],
)
async def test_a_pod_that_admission_has_loosened_stays_gated(
    sandboxes, tmp_path, confined, mutation, complaint
):
    env = sandboxes
    await env.create(policy(filesystem=FilesystemRules()))
    async with mutating_pods(env, tmp_path, mutation):
        box = await until_reason(env, await env.create(confined), "PolicyViolated")
    assert complaint in says(box)[2]
    await env.settled()
    assert (await pod_of(env, box)).spec.scheduling_gates


async def test_a_loosened_pod_whose_gate_was_stripped_is_deleted_once(
    sandboxes, tmp_path, confined
):
    env = sandboxes
    await ready_policy(env, policy())
    async with mutating_pods(
        env, tmp_path, SIDECAR, {"op": "remove", "path": "/spec/schedulingGates"}
    ):
        await until_message(
            env, await env.create(confined), "something removed its scheduling gate"
        )
        await env.settled()
    assert await env.list(Pod) == []
    assert writes(env).count("POST pods") == 1


async def test_a_gated_pod_is_replaced_when_the_policy_is_edited(sandboxes, confined):
    env = sandboxes
    rule = env.proxy.inject(write_to(NetworkPolicy, "POST"), faults.refuse(403), math.inf)
    made = await env.create(policy())
    first = await pod_of(env, box := await env.create(confined))
    await env.patch(made, {"spec": {"process": {"runAsUser": 9}}})
    await env.until_gone(first)
    rule.cancel()
    await env.until(box, lambda b: b.ready)
    assert (await whole(env, first))["spec"]["securityContext"]["runAsUser"] == 9


async def test_a_running_pod_gets_network_rules_at_once_and_says_what_it_lacks(sandboxes):
    env = sandboxes
    await env.create(policy())
    pod = await pod_of(env, box := await ready(env, sandbox()))
    await env.patch(box, {"metadata": under()})
    assert "suspend and resume" in says(await until_reason(env, box, "PolicyViolated"))[2]
    now = await env.get(pod)
    assert (now.uid, now.labels[names.POLICY]) == (pod.uid, "tight")
    await env.delete(pod)
    await env.until(box, lambda b: b.ready)


async def test_edits_and_tampering(sandboxes, confined):
    env = sandboxes
    made = await env.create(policy())
    pod = await pod_of(env, await ready(env, confined))
    [carrier] = await env.list(NetworkPolicy)
    await env.patch(made, {"spec": {"allowTo": [Peer(cidr="192.0.2.0/24", ports=(443,))]}})
    wanted = [
        {"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"protocol": "TCP", "port": 443}]}
    ]
    await env.until(carrier, lambda c: egress_of(c) == wanted)

    await env.patch(carrier, {"spec": {"egress": [{}]}, "metadata": {"finalizers": None}})
    await env.until(carrier, lambda c: egress_of(c) == wanted and c.metadata.finalizers)
    await env.patch(pod, {"metadata": {"labels": {names.POLICY: None}}})
    assert (await env.until(pod, lambda p: names.POLICY in p.labels)).uid == pod.uid


async def test_no_deletion_loosens_a_running_pod(sandboxes, confined):
    env = sandboxes
    made = await env.create(policy(allow_to=(Peer(sandbox="friend"),)))
    pod = await pod_of(env, box := await ready(env, confined))
    [first] = await env.list(NetworkPolicy)

    await env.delete(made)
    await env.patch(box, {"metadata": {"labels": {names.POLICY: None}}})
    await env.settled()
    assert not (await env.get(first)).deleting
    async with env.history(NetworkPolicy) as versions:
        await env.delete(first)
        await env.until_gone(first)
    [second] = await env.list(NetworkPolicy)
    assert unpack(second.spec) == unpack(first.spec)
    assert second.uid in {version.uid for version in versions}
    assert (await env.get(pod)).labels[names.POLICY] == "tight"
    assert (await env.get(box)).ready
    await until_reason(env, await env.create(sandbox("late", meta=under())), "PolicyNotFound")

    await env.delete(await env.find(type(box), "late"))
    async with env.node.hold(deletions=True):
        await env.delete(box)
        await env.until(pod, lambda p: p.deleting)
        await env.settled()
        assert not (await env.get(second)).deleting
    await env.until_gone(second)


async def test_a_stale_cache_does_not_lift_the_gate_under_a_network_policy_that_has_gone(
    sandboxes, confined
):
    env = sandboxes
    await ready_policy(env, policy())
    [carrier] = await env.list(NetworkPolicy)
    env.proxy.inject(write_to(NetworkPolicy, "POST"), faults.refuse(403), math.inf)
    async with env.proxy.hold_events(NetworkPolicy):
        await env.patch(carrier, {"metadata": {"finalizers": None}})
        await env.delete(carrier)
        box = await until_message(env, await env.create(confined), "waiting for the NetworkPolicy")
        assert (await pod_of(env, box)).spec.scheduling_gates


async def test_someone_elses_network_policy_is_left_alone(sandboxes):
    env = sandboxes
    theirs = NetworkPolicy(
        metadata=ObjectMeta(name="tight-sandbox-policy"), spec={"podSelector": {}}
    )
    theirs = await env.create(theirs)
    await until_reason(env, await env.create(policy()), "NameTaken")
    assert await env.get(theirs) == theirs


async def test_the_operators_closed_ranges_cannot_be_opened(env):
    await env.start_sandbox_controllers(Settings(policies=True, blocked_cidrs=("192.0.2.0/25",)))
    listed = (Peer(cidr="192.0.2.7/32"), Peer(cidr="192.0.2.0/24"))
    made = await ready_policy(env, policy(allow_to=listed))
    assert "without 192.0.2.7/32" in says(made)[2]
    [carrier] = await env.list(NetworkPolicy)
    assert egress_of(carrier) == [
        {"to": [{"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.0/25"]}}]}
    ]


async def test_a_wide_range_lets_in_no_private_address(sandboxes):
    await ready_policy(sandboxes, policy(allow_from=(Peer(cidr="0.0.0.0/0"),)))
    [carrier] = await sandboxes.list(NetworkPolicy)
    assert "10.0.0.0/8" in unpack(carrier.spec)["ingress"][1]["from"][0]["ipBlock"]["except"]


async def test_a_webhook_that_replaces_annotations_costs_no_pod(sandboxes, tmp_path, confined):
    await sandboxes.create(policy())
    replacing = {"op": "add", "path": "/metadata/annotations", "value": {"a": "b"}}
    async with mutating_pods(sandboxes, tmp_path, replacing):
        await ready(sandboxes, confined)
    assert writes(sandboxes).count("POST pods") == 1
