"""The controller finds out what a platform does differently. A real API server plays each one."""

import contextlib
import json

import pytest

from api import (
    ConfigMap,
    Forbidden,
    Invalid,
    NetworkPolicy,
    ObjectMeta,
    Peer,
    Pod,
    PodMetadata,
    Sandbox,
    SandboxStorage,
    SandboxWarmPool,
    unpack,
)
from api.client.apply import apply, delete_manifest
from api.sandboxes import names
from controller import Settings, platform
from controller.enforcement.canaries import Canaries
from controller.platform import AWS_NETWORK_POLICY_GROUP, CILIUM_GROUP, OPENSHIFT_GROUP, Platform
from envtest import Cluster
from envtest.plugin import running
from sandboxctl.install.manifests import Install
from tests.support import (
    ROOT,
    claim,
    ctl,
    members,
    pod_template,
    policy,
    ready,
    ready_policy,
    ready_pool,
    sandbox,
    sandbox_of,
    says,
    short_form,
    template,
    under,
    until_message,
    until_reason,
    whole,
)
from tests.support.hibernation import archiver, arguments_of, request_archive
from tests.support.platforms import serving_group
from tests.support.webhook import mutating_pods

ASSIGNED = 1000680000


@pytest.fixture(scope="module")
def cluster():
    """Of its own: the doctor looks at every namespace, and these tests add API groups."""
    with running(Cluster(controller_manager=True)) as started:
        yield started


async def finding(env, check):
    report = await ctl(env, "doctor", "--no-canaries", "-o", "json")
    [found] = [each for each in json.loads(report.out)["checks"] if each["check"] == check]
    return found


async def spec_of(env, name):
    return (await whole(env, await env.until_exists(Pod, name)))["spec"]


def firewall_of(pod):
    """How AWS's agent groups pods."""
    return "-".join(pod.name.split("-")[:-1]) or pod.name


async def test_under_aws_agent_no_two_pods_share_a_firewall(env, launch):
    before = await env.start_sandbox_controllers()
    warm = await ready_pool(env, 2)
    in_use = [await ready(env, sandbox(f"old-{number}")) for number in (1, 2)]
    await env.stop(before)
    async with serving_group(env, AWS_NETWORK_POLICY_GROUP):
        await launch()
        await members(
            env,
            warm,
            lambda found: sum(m.ready and names.POD_NAME in m.annotations for m in found) == 2,
        )
        taken = await sandbox_of(env, await ready(env, claim()))
        assert taken.launch_type == "warm"
        assert (await env.find(Pod, f"{taken.name}-{taken.uid[:8]}-0")).controlled_by(taken)

        named = [await ready(env, sandbox(name)) for name in ("agent", "agent-1", "agent-0")]
        pods = [await env.find(Pod, box.annotations[names.POD_NAME]) for box in named]
        assert [(await whole(env, pod))["spec"]["hostname"] for pod in pods] == [
            b.name for b in named
        ]
        assert f"{env.namespace}/old-1" in (await finding(env, "Pod names"))["detail"]

        for box in (*in_use, named[0]):
            await env.patch(box, {"spec": {"operatingMode": "Suspended"}})
            asleep = await env.until(box, lambda b: b.status.holds("Suspended"))
            await env.patch(box, {"spec": {"operatingMode": "Running"}})
            resumed = await env.until(box, lambda b: b.ready)
        for seen in (asleep, resumed):
            assert seen.annotations[names.POD_NAME] == pods[0].name, "SDKs remember it"
        await env.eventually(  # the pods of the pool's older members are collected
            lambda: env.list(Pod), lambda pods: len(set(map(firewall_of, pods))) == len(pods) >= 7
        )
        assert "no sandbox's pod shares" in (await finding(env, "Pod names"))["detail"]

        await env.delete(named[0])
        await env.until_gone(pods[0])
        successor = await ready(env, sandbox("agent"))
        assert successor.annotations[names.POD_NAME].rpartition("-")[0] != firewall_of(pods[0])


@pytest.mark.parametrize("name", ["agent", "a" * 51 + "-long"])
async def test_under_aws_agent_a_namesake_runs_no_second_pod_on_the_volumes(env, name):
    await env.start_sandbox_controllers(Settings(platform=Platform(shares_rules_by_name=True)))
    first = await ready(env, sandbox(name))
    [pod] = await env.list(Pod)
    await env.client.delete(first, propagation="Orphan")
    await env.until_gone(first)
    second = await ready(env, sandbox(name))
    assert [(each.uid, each.controlled_by(second)) for each in await env.list(Pod)] == [
        (pod.uid, True)
    ]

    await env.patch(pod, {"metadata": {"finalizers": ["example.com/slow-to-stop"]}})
    await env.delete(second)
    await env.until(pod, lambda p: p.deleting)
    third = await until_message(env, await env.create(sandbox(name)), "is owned by Sandbox")
    assert len(await env.list(Pod)) == 1
    await env.patch(pod, {"metadata": {"finalizers": None}})
    third = await env.until(third, lambda b: b.ready)
    assert third.annotations[names.POD_NAME].endswith(f"{third.uid[:8]}-0")


@contextlib.asynccontextmanager
async def security_context_constraints(env, folder):
    """OpenShift's restricted-v2: it fills in a user and a group, and refuses any other."""

    def fill_in(pod):
        given = pod["spec"].get("securityContext", {})
        context = {"runAsUser": ASSIGNED, "fsGroup": ASSIGNED} | given
        return [{"op": "add", "path": "/spec/securityContext", "value": context}]

    in_range = " && ".join(
        f"object.spec.securityContext.?{field}.orValue(0) == {ASSIGNED}"
        for field in ("runAsUser", "fsGroup")
    )
    manifests = await env.apply(f"""
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{name: {env.namespace}}}
spec:
  matchConstraints:
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {env.namespace}}}}}
    resourceRules: [{{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}}]
  validations:
    - {{expression: "{in_range}", reason: Forbidden, message: fits no security context constraint}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{name: {env.namespace}}}
spec: {{policyName: {env.namespace}, validationActions: [Deny]}}
""")

    async def refuses():
        try:
            await admitted(env, unpack(pod_template(securityContext={"runAsUser": 1000}).spec))
        except Forbidden:
            return True
        return False

    try:
        async with serving_group(env, OPENSHIFT_GROUP), mutating_pods(env, folder, mutate=fill_in):
            await env.eventually(refuses)
            yield
    finally:
        for manifest in manifests:
            await delete_manifest(env.client, manifest)


async def admitted(env, spec, **metadata):
    pod = Pod(metadata=ObjectMeta(name="trial", namespace=env.namespace, **metadata))
    return (await env.client.dry_run(pod, extra={"spec": spec}))["spec"]


def deployed_pods():
    install = Install(egress_flags=()).without_crds()
    return [each["spec"]["template"] for each in install if each["kind"] == "Deployment"]


async def test_on_openshift_every_pod_of_ours_takes_the_namespaces_user(env, launch, tmp_path):
    async with security_context_constraints(env, tmp_path):
        for pod in deployed_pods():
            assert (await admitted(env, pod["spec"]))["securityContext"]["runAsUser"] == ASSIGNED
        async with Canaries(env.client, env.namespace, "image", 10).started("canary") as pair:
            assert pair.caller.ready

        await launch()
        await env.apply((ROOT / "config/samples/python-pool-openshift.yaml").read_text())
        await env.until(
            await env.find(SandboxWarmPool, "python"), lambda p: p.status.ready_replicas
        )
        await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
        await request_archive(env, await env.find(Sandbox, "agent"))
        assert "--adopt-files" in await arguments_of(env, await archiver(env, "save"))

        await ready_policy(env, policy(dns=True))
        rules = unpack((await env.find(NetworkPolicy, "tight-sandbox-policy")).spec)["egress"]
        [to_dns] = [rule for rule in rules if "openshift-dns" in str(rule)]
        assert {port["port"] for port in to_dns["ports"]} == {5353}

        fixed = pod_template(securityContext={"runAsUser": 1000})
        await until_reason(env, await env.create(sandbox(pod_template=fixed)), "ReconcilerError")
        assert "OpenShift chooses each pod's user" in (await ctl(env, "explain", "box")).out


async def test_on_autopilot_a_short_form_keeps_its_disk(env, launch, tmp_path):
    def lower_the_limit(pod):
        asked = pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"]
        path = "/spec/containers/0/resources/limits/ephemeral-storage"
        return [{"op": "replace", "path": path, "value": asked}]

    async with mutating_pods(env, tmp_path, mutate=lower_the_limit):
        await launch()
        await ready(env, short_form())
    resources = (await spec_of(env, "agent"))["containers"][0]["resources"]
    assert resources["limits"]["ephemeral-storage"] == "10Gi"
    assert resources["requests"]["cpu"] == "100m"


async def test_a_mesh_stays_out_of_our_pods_and_of_those_under_our_rules(sandboxes, tmp_path):
    env, sidecar = sandboxes, {"name": "istio-proxy", "image": "proxy"}
    unless = {"key": "sidecar.istio.io/inject", "operator": "NotIn", "values": ["false"]}
    inject = {"op": "add", "path": "/spec/containers/0", "value": sidecar}

    async def has_sidecar(name):
        return (await spec_of(env, name))["containers"][0]["name"] == sidecar["name"]

    async with mutating_pods(env, tmp_path, inject, objectSelector={"matchExpressions": [unless]}):
        for pod in deployed_pods():
            spec = await admitted(env, pod["spec"], labels=pod["metadata"]["labels"])
            assert len(spec["containers"]) == 1
        await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
        await ready_pool(env, 0, template())
        await ready(env, claim())
        await ready(env, sandbox("plain"))
        assert [await has_sidecar(name) for name in ("agent", "claim", "plain")] == [
            False,
            False,
            True,
        ]
        assert (await env.find(Pod, "agent")).labels["istio.io/dataplane-mode"] == "none"

        await request_archive(env, await env.find(Sandbox, "agent"))
        assert not await has_sidecar((await archiver(env, "save")).name)

        await env.create(policy())
        asking = pod_template(labels={unless["key"]: "true"})
        box = await env.create(sandbox(meta=under(), pod_template=asking))
        assert "istio-proxy" in says(await until_reason(env, box, "PolicyViolated"))[2]


async def test_a_short_forms_pod_gets_metadata_of_the_allowed_domains(sandboxes):
    env, ours = sandboxes, {"sandbox.users.io/team": "red"}
    metadata = PodMetadata(labels=ours, annotations=ours)
    short = await ready(env, short_form(additional_pod_metadata=metadata))
    pod = await env.find(Pod, "agent")
    assert ours.items() <= pod.labels.items() & pod.annotations.items()

    risky = {"annotations": {"iam.amazonaws.com/role": "admin"}}
    await env.patch(short, {"spec": {"additionalPodMetadata": risky}})
    assert "iam.amazonaws.com" in says(await until_reason(env, short, "InvalidMetadata"))[2]
    assert "iam.amazonaws.com/role" not in (await env.get(pod)).annotations

    await env.patch(short, {"spec": {"additionalPodMetadata": None}})
    await env.until(pod, lambda p: not ours.keys() & {*p.labels, *p.annotations})


async def test_pull_secrets_reach_the_pods_that_we_compose(env, launch):
    await launch("--image-pull-secrets=ours", "--short-form-pull-secrets=theirs")

    async def secrets_of(name):
        return [each["name"] for each in (await spec_of(env, name))["imagePullSecrets"]]

    await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
    await ready(env, short_form("custom", image="example.com/custom:1"))
    assert [await secrets_of(name) for name in ("agent", "custom")] == [
        ["ours", "theirs"],
        ["theirs"],
    ]
    await request_archive(env, await env.find(Sandbox, "agent"))
    assert await secrets_of((await archiver(env, "save")).name) == ["ours", "theirs"]


async def test_the_name_servers_of_the_controllers_own_pod_open_on_port_53_alone(
    env, tmp_path, monkeypatch
):
    (tmp_path / "resolv.conf").write_text("search a.svc\nnameserver 169.254.169.254\n")
    monkeypatch.setattr(platform, "_RESOLV_CONF", tmp_path / "resolv.conf")
    assert platform.own_name_servers() == ()
    monkeypatch.setattr(platform, "own_namespace", lambda: "home")
    found = Platform(name_servers=platform.own_name_servers())
    await env.start_sandbox_controllers(Settings(policies=True, platform=found))
    await ready_policy(env, policy(network="internet"))
    await ready_policy(env, policy("closed"))

    async def rules_naming_it(name):
        spec = unpack((await env.find(NetworkPolicy, f"{name}-sandbox-policy")).spec)
        return [rule for rule in spec.get("egress", ()) if "169.254.169.254/32" in str(rule)]

    [rule] = await rules_naming_it("tight")
    assert {port["port"] for port in rule["ports"]} == {53}
    assert await rules_naming_it("closed") == []


async def test_only_a_policy_of_its_own_kind_may_name_a_namespace(sandboxes):
    peers = (Peer(namespace="data"), Peer(namespace="data", labels={"app": "db"}, ports=(5432,)))
    made = await ready_policy(sandboxes, policy(allow_to=peers))
    assert says(made)[1] == "InForce"
    with pytest.raises(Invalid, match="only a SandboxPolicy can name a namespace"):
        await sandboxes.create(short_form(policy=made.spec))


@pytest.mark.parametrize(
    ("labels", "verdict", "named"),
    [
        ("", "note", f"!{names.SANDBOX_UID}"),
        (f"!{names.NAME_HASH} k8s:!{names.SANDBOX_UID} !{names.CLAIM_UID}", "ok", "keeps"),
        ("!agents.x-k8s.io", "failed", names.TEMPLATE_HASH),
        ("app team", "failed", names.POLICY),
    ],
)
async def test_the_doctor_reads_ciliums_label_filter(env, labels, verdict, named):
    metadata = ObjectMeta(name="cilium-config", namespace="kube-system")
    await apply(env.client, ConfigMap(metadata=metadata, data={"labels": labels}).manifest())
    async with serving_group(env, CILIUM_GROUP):
        found = await finding(env, "Cilium's labels")
    assert found["verdict"] == verdict
    assert named in found["detail"] + found["remedy"]
