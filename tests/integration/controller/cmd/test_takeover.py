"""Start on what kubernetes-sigs/agent-sandbox leaves behind, under its RBAC."""

import asyncio

import pytest

from api import (
    Condition,
    Lease,
    NetworkPolicy,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    SandboxWarmPool,
    Service,
    ServiceSpec,
    UpdateStrategy,
    crd_for,
    unpack,
)
from api.sandboxes import KINDS, names
from api.yaml import to_yaml
from controller import Manager, add_sandbox_controllers, controller_reference
from envtest import Cluster, Env
from tests.support import (
    claim,
    in_seconds,
    pod_template,
    pool,
    ready,
    restricted_kubeconfig,
    sandbox,
    template,
    volume,
)

LEASE = "a3317529.agent-sandbox.x-k8s.io"
NEWER_THAN_0_5_6 = {
    "failedPodPolicy",
    "persistentVolumeClaimRetentionPolicy",
    "readinessGracePeriodSeconds",
}
ALL = ["create", "delete", "get", "list", "patch", "update", "watch"]
THEIR_RULES = [
    {"apiGroups": [group], "resources": resources.split(), "verbs": verbs}
    for group, resources, verbs in [
        ("", "pods services persistentvolumeclaims", ALL),
        (names.GROUP, "sandboxes", ALL),
        (names.GROUP, "sandboxes/status sandboxes/finalizers", ["get", "patch", "update"]),
        (names.EXTENSIONS_GROUP, "sandboxclaims sandboxtemplates sandboxwarmpools", ALL),
        (
            names.EXTENSIONS_GROUP,
            "sandboxclaims/status sandboxwarmpools/status",
            ["get", "patch", "update"],
        ),
        (
            names.EXTENSIONS_GROUP,
            "sandboxclaims/finalizers sandboxtemplates/finalizers sandboxwarmpools/finalizers",
            ["get", "patch", "update"],
        ),
        ("networking.k8s.io", "networkpolicies", ALL),
        ("coordination.k8s.io", "leases", ALL),
        ("events.k8s.io", "events", ["create", "patch"]),
    ]
]

# The template as a person wrote it, and as it comes back from Go's types.
WRITTEN = {
    "resources": {"limits": {"cpu": "0.5"}},
    "env": [{"name": "A", "value": ""}],
    "tty": False,
}
AFTER_GO = {"resources": {"limits": {"cpu": "500m"}}, "env": [{"name": "A"}]}
DEFAULTS = {
    "automountServiceAccountToken": False,
    "dnsPolicy": "None",
    "dnsConfig": {"nameservers": ["8.8.8.8", "1.1.1.1"]},
}
OF_TEMPLATE = {names.TEMPLATE_HASH: names.name_hash("tpl")}


def crds_of(release):
    crds = [crd_for(kind) for kind in KINDS]
    for crd in crds if release == "0.5.6" else ():
        fields = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
        for name in NEWER_THAN_0_5_6:
            fields["spec"]["properties"].pop(name, None)
        if crd["spec"]["names"]["kind"] == "SandboxClaim":
            del fields["status"]["properties"]["sandbox"]["properties"]["serviceFQDN"]
    return crds


def owned(owner, release):
    reference = controller_reference(owner)
    if release == "0.5.6":
        reference = reference.replace(
            api_version=reference.api_version.replace("v1beta1", "v1alpha1")
        )
    return {"owner_references": (reference,)}


async def their_sandbox(env, release, name, owner, labels, pod_labels):
    old = release == "0.5.6"
    annotations = {names.TEMPLATE_NAME: "tpl"} | ({names.POD_NAME: name} if old else {})
    pod = pod_template(OF_TEMPLATE | pod_labels, container=AFTER_GO, **DEFAULTS)
    meta = {"labels": OF_TEMPLATE | labels, "annotations": annotations, **owned(owner, release)}
    box = await env.create(
        sandbox(name, meta, pod_template=pod, service=True, volume_claim_templates=(volume(),))
    )
    hashed = {names.NAME_HASH: names.name_hash(name)}
    selector = hashed | ({} if old else {names.SANDBOX_UID: box.uid})

    def child(child_name, child_labels):
        return ObjectMeta(name=child_name, labels=child_labels, **owned(box, release))

    await env.create(
        PersistentVolumeClaim(metadata=child(f"data-{name}", hashed), spec=volume().spec)
    )
    running = await env.create(
        Pod(metadata=child(name, selector | OF_TEMPLATE)), {"spec": unpack(pod.spec)}
    )
    running = await env.until(running, lambda p: p.ready)
    await env.create(
        Service(
            metadata=child(name, hashed), spec=ServiceSpec(cluster_ip="None", selector=selector)
        )
    )
    status = {
        "conditions": [their_ready()],
        "podIPs": [running.status.pod_ips[0].ip],
        "service": name,
    }
    return await env.patch(box, {"status": status}, subresource="status")


def their_ready():
    ready = Condition.true("Ready", "DependenciesReady", "Pod is Ready; Service Exists")
    return ready.replace(
        last_transition_time=in_seconds(-60).replace(microsecond=0), observed_generation=1
    )


async def their_claim(env, release, name, sandbox_name, committed=True):
    warm = name != sandbox_name
    made = await env.create(
        claim(name, meta={"annotations": {names.SANDBOX_NAME: sandbox_name} if warm else {}})
    )
    identity = {names.CLAIM_UID: made.uid}
    labels = identity | {names.LAUNCH_TYPE: "warm" if warm else "cold"}
    box = await their_sandbox(env, release, sandbox_name, made, labels, identity)
    if committed:
        status = {
            "conditions": [their_ready()],
            "sandbox": {"name": box.name, "podIPs": box.status.pod_ips},
        }
        await env.patch(made, {"status": status}, subresource="status")


async def their_world(env, release):
    spec = {
        "pod_template": pod_template(container=WRITTEN),
        "service": True,
        "volume_claim_templates": (volume(),),
    }
    tpl = await env.create(template(**spec))
    policy = {"podSelector": {"matchLabels": OF_TEMPLATE}, "policyTypes": ["Ingress", "Egress"]}
    await env.create(
        NetworkPolicy(
            metadata=ObjectMeta(name="tpl-network-policy", **owned(tpl, release)), spec=policy
        )
    )
    warm = await env.create(pool(replicas=2, update_strategy=UpdateStrategy(type="Recreate")))
    hashes = {names.POOL_HASH: names.name_hash("pool"), names.TEMPLATE_CONTENT_HASH: "ef56b0f7"}
    for name in ("pool-aaaaa", "pool-bbbbb"):
        await their_sandbox(env, release, name, warm, hashes | {names.LAUNCH_TYPE: "warm"}, hashes)
    await their_claim(env, release, "warm", "pool-ccccc")
    await their_claim(env, release, "cold", "cold")
    await their_claim(env, release, "half-bound", "pool-ddddd", committed=False)


async def their_account(env, folder):
    rbac, named = "rbac.authorization.k8s.io/v1", {"metadata": {"name": "theirs"}}
    await env.apply(
        to_yaml([{"apiVersion": rbac, "kind": "ClusterRole", **named, "rules": THEIR_RULES}])
    )
    await env.cluster.kubectl("create", "serviceaccount", "theirs", "-n", env.namespace)
    await env.cluster.kubectl(
        "create",
        "clusterrolebinding",
        "theirs",
        "--clusterrole=theirs",
        f"--serviceaccount={env.namespace}:theirs",
    )
    return await restricted_kubeconfig(env, folder, "theirs")


async def inventory(env):
    kinds = (
        Pod,
        Service,
        PersistentVolumeClaim,
        NetworkPolicy,
        Sandbox,
        SandboxClaim,
        SandboxTemplate,
        SandboxWarmPool,
    )
    return {
        (kind.__name__, obj.name, obj.uid, obj.deleting)
        for kind in kinds
        for obj in await env.list(kind)
    }


async def check_takeover(crds, release, folder):
    async with Cluster(crds=crds) as cluster, Env(cluster) as env:
        await their_world(env, release)
        before = await inventory(env)
        manager = Manager(await their_account(env, folder))
        add_sandbox_controllers(manager)
        async with (
            env.history(Pod) as pods,
            env.history(Service) as services,
            env.history(SandboxClaim) as claims,
        ):
            await env.run(manager)
            await env.settled()

        assert await inventory(env) == before
        bindings = {(c.name, c.status.sandbox.name, c.ready) for c in claims if c.status.conditions}
        assert bindings == {
            ("warm", "pool-ccccc", True),
            ("cold", "cold", True),
            ("half-bound", "pool-ddddd", True),
        }
        # etcd numbers all writes in one sequence, so this is the order in which they happened.
        labels, selectors = {}, {}
        for obj in sorted([*pods, *services], key=lambda o: int(o.metadata.resource_version)):
            if isinstance(obj, Pod):
                labels[obj.name] = obj.labels
            else:
                selectors[obj.name] = obj.spec.selector
            assert all(
                selector.items() <= labels[name].items() for name, selector in selectors.items()
            )
        assert all(names.SANDBOX_UID in selector for selector in selectors.values())
        assert (await ready(env, claim())).status.sandbox.name in ("pool-aaaaa", "pool-bbbbb")


@pytest.mark.parametrize("release", ["0.5.6", "1.0.15"])
async def test_no_pod_restarts_no_pool_churns_no_claim_rebinds_and_no_endpoint_drops(
    release, tmp_path
):
    await check_takeover(crds_of(release), release, tmp_path)


async def test_it_waits_while_the_other_controller_holds_the_lease(env, launch):
    theirs = await env.create(
        Lease(metadata=ObjectMeta(name=LEASE)),
        {"spec": {"holderIdentity": "them", "leaseDurationSeconds": 600}},
    )
    box = await env.create(sandbox())
    await launch("--leader-elect", f"--leader-election-namespace={env.namespace}")
    await env.eventually(
        lambda: asyncio.sleep(0, sum(call.name == LEASE for call in env.proxy.calls) > 1)
    )
    assert env.proxy.writes == []
    await env.patch(theirs, {"spec": {"holderIdentity": "", "leaseDurationSeconds": 1}})
    await env.until(box, lambda b: b.ready)
