"""config/admission, on the real API server."""

import secrets

import pytest

from api import Client, Invalid, Key, Namespace, ObjectMeta
from api.client.apply import apply
from api.mergepatch import merge
from api.sandboxes import names
from controller import Manager, Settings, add_sandbox_controllers
from envtest import Cluster, Env
from envtest.plugin import running
from sandboxctl.install.manifests import NAME, NAMESPACE, Install
from tests.support import ROOT, ready, restricted_kubeconfig, short_form

DIGEST = "example.com/a@sha256:" + "0" * 64
GUARDED = {"sandbox.k8s.io/admission": "enforce"}
CONTAINER = {
    "name": "main",
    "image": DIGEST,
    "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
POD = {
    "runtimeClassName": "gvisor",
    "automountServiceAccountToken": False,
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [CONTAINER],
}
TOKEN = {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}
GROUPS = {"Sandbox": names.GROUP, "SandboxTemplate": names.EXTENSIONS_GROUP}


def workload(kind, pod=None, name="x", labels=None):
    metadata = {"name": name, "labels": {names.POLICY: "p"} if labels is None else labels}
    spec = {"podTemplate": {"spec": merge(POD, pod or {})}}
    return {
        "apiVersion": f"{GROUPS[kind]}/v1beta1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
    }


def ours(kind, name="x", **spec):
    return {
        "apiVersion": "sandbox.k8s.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    }


def container(**changes):
    return {"containers": [merge(CONTAINER, changes)]}


def binding(kind, /, **subject):
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": "grant"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [subject],
    }


async def verdict(client, manifest, namespace="guarded"):
    try:
        await apply(client, manifest, namespace)
    except Invalid as refusal:
        return str(refusal)
    return "admitted"


async def set_up(cluster, earlier=()):
    async with Client(cluster.kubeconfig) as client:
        await client.create(Namespace(metadata=ObjectMeta(name="guarded", labels=GUARDED)))
        for namespace, manifest in earlier:
            await apply(client, manifest, namespace)
        await apply(client, workload("Sandbox", container(image="old"), "old", {}), "guarded")
        await cluster.kubectl("apply", "-k", ROOT / "config/admission")
        probes = [
            workload("Sandbox", {"hostPID": True}, "probe"),
            workload("SandboxTemplate", None, "probe", {}),
            ours("SandboxPolicy", "probe", filesystem={"bestEffort": True}),
            binding("RoleBinding", kind="ServiceAccount", name="sandboxed"),
        ]

        async def all_are_refused():
            fresh = {"metadata": {"name": f"probe-{secrets.token_hex(4)}"}}
            return "admitted" not in [await verdict(client, merge(p, fresh)) for p in probes]

        await cluster.wait_for("the admission policies", all_are_refused)


@pytest.fixture(scope="module")
def guarded():
    with running(Cluster(), set_up) as cluster:
        yield cluster


@pytest.fixture
async def client(guarded):
    async with Client(guarded.kubeconfig) as opened:
        yield opened


WORKLOADS = [
    ({}, "admitted"),
    ({"serviceAccountName": "sandboxed-a", "automountServiceAccountToken": True}, "admitted"),
    (container(image="example.com/a:1"), "by digest"),
    ({"initContainers": [CONTAINER | {"name": "init", "image": "b"}]}, "by digest"),
    (container(resources=None), "needs limits"),
    (container(resources={"limits": {"cpu": "4001m"}}), "at most cpu 4"),
    (container(resources={"limits": {"cpu": "4000m", "memory": "8192Mi"}}), "admitted"),
    (container(resources={"limits": {"cpu": "0.5", "memory": "8e9"}}), "admitted"),
    (container(resources={"limits": {"memory": "8.6G"}}), "memory 8Gi"),
    (container(resources={"limits": {"memory": "1E"}}), "memory 8Gi"),
    (container(resources={"limits": {"memory": 0}}), "needs limits"),
    ({"runtimeClassName": None}, "runtimeClassName must be one of gvisor"),
    ({"hostNetwork": True}, "hostNetwork"),
    ({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}, "hostPath"),
    (container(ports=[{"containerPort": 1, "hostPort": 1}]), "hostPort"),
    (container(securityContext={"privileged": True}), "privileged"),
    (container(securityContext={"capabilities": {"add": ["NET_RAW"]}}), "capabilities.add"),
    (container(securityContext=None), "allowPrivilegeEscalation"),
    (container(securityContext={"runAsNonRoot": False}), "runAsNonRoot"),
    (container(securityContext={"seccompProfile": {"type": "Unconfined"}}), "seccompProfile"),
    ({"automountServiceAccountToken": True}, "sandboxed-*"),
    ({"volumes": [TOKEN]}, "sandboxed-*"),
]


@pytest.mark.parametrize(("pod", "outcome"), WORKLOADS)
async def test_sandboxes_and_templates(client, pod, outcome):
    for kind in GROUPS:
        assert outcome in await verdict(client, workload(kind, pod))


OURS = [
    ("Sandbox", {"runtime": "kata"}, "admitted"),
    ("Sandbox", {"runtime": "wasm"}, "spec.runtime must be one of"),
    ("Sandbox", {"runtime": "kata", "image": "a:1"}, "by digest"),
    ("Sandbox", {"runtime": "kata", "resources": {"memory": "9Gi"}}, "memory 8Gi"),
    (
        "Sandbox",
        {"runtime": "kata", "policy": {"allowTo": [{"cidr": "10.1.0.0/16"}]}},
        "private",
    ),
    ("SandboxPolicy", {"allowTo": [{"cidr": "0.0.0.0/0"}, {"sandbox": "a"}]}, "admitted"),
    ("SandboxPolicy", {"allowTo": [{"cidr": "fd00::/8"}]}, "private"),
    ("SandboxPolicy", {"filesystem": {"bestEffort": True}}, "bestEffort"),
]


@pytest.mark.parametrize(("kind", "spec", "outcome"), OURS)
async def test_short_forms_and_policies(client, request, kind, spec, outcome):
    name = "x" + names.name_hash(request.node.name)
    assert outcome in await verdict(client, ours(kind, name, **spec))


async def test_a_policy_must_be_named_and_what_came_before_can_still_be_suspended(client):
    assert "name a SandboxPolicy" in await verdict(client, workload("Sandbox", None, "bare", {}))
    assert await verdict(client, workload("Sandbox", None, "bare")) == "admitted"
    assert "name a SandboxPolicy" in await verdict(client, workload("Sandbox", None, "bare", {}))
    old = workload("Sandbox", container(image="old"), "old", {})
    suspended = merge(old, {"spec": {"operatingMode": "Suspended"}})
    assert await verdict(client, suspended) == "admitted"
    assert await verdict(client, old, "default") == "admitted"


SUBJECTS = [
    ({"kind": "ServiceAccount", "name": "sandbox-router", "namespace": "a"}, "admitted"),
    ({"kind": "ServiceAccount", "name": "sandboxed", "namespace": "a"}, "get no rights"),
    ({"kind": "User", "name": "system:serviceaccount:a:sandboxed-b"}, "get no rights"),
    ({"kind": "Group", "name": "system:serviceaccounts:a"}, "one by one"),
    ({"kind": "Group", "name": "system:authenticated"}, "one by one"),
]


@pytest.mark.parametrize(("subject", "outcome"), SUBJECTS)
async def test_grants(client, subject, outcome):
    for kind in ("RoleBinding", "ClusterRoleBinding"):
        assert outcome in await verdict(client, binding(kind, **subject), "default")


async def test_the_controller_can_still_serve_a_short_form_that_passed(guarded, tmp_path):
    async with Env(guarded) as env:
        await env.client.patch(Namespace, Key("", env.namespace), {"metadata": {"labels": GUARDED}})
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "a"}
        for manifest in (
            Install().own_namespace(),
            *Install().rbac(),
            runtime | {"metadata": {"name": "kata"}},
        ):
            await apply(env.client, manifest)
        manager = Manager(
            await restricted_kubeconfig(env, tmp_path, NAME, NAMESPACE), namespace=env.namespace
        )
        add_sandbox_controllers(manager, Settings(policies=True))
        await env.run(manager)
        assert (await ready(env, short_form(runtime="kata"))).status.pod_ips


async def test_openshift_can_still_let_a_projects_pods_pull_its_images(client):
    group = {"kind": "Group", "name": "system:serviceaccounts:default"}
    outcomes = []
    for kind in ("RoleBinding", "ClusterRoleBinding"):
        pullers = {"metadata": {"name": "pullers"}, "roleRef": {"name": "system:image-puller"}}
        outcomes.append(await verdict(client, merge(binding(kind, **group), pullers), "default"))
    assert outcomes[0] == "admitted"
    assert "that group includes" in outcomes[1]


PEERS = [
    ({"namespace": "data"}, "cannot name that namespace"),
    *(({"cidr": c}, "private") for c in ("172.31.0.0/16", "100.127.0.0/16", "FD00:1::/32")),
    *(({"cidr": c}, "admitted") for c in ("172.32.0.0/16", "100.128.0.0/16", "0.0.0.0/0")),
]


@pytest.mark.parametrize(("peer", "outcome"), PEERS)
async def test_peers(client, peer, outcome):
    assert outcome in await verdict(client, ours("SandboxPolicy", "peers", allowTo=[peer]))
