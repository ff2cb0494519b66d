"""The short form, as far as the objects that it becomes."""

import math
from dataclasses import replace

import pytest

from api import (
    AlreadyExists,
    Invalid,
    Key,
    Namespace,
    NetworkPolicy,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    PolicyReference,
    Sandbox,
    SandboxPolicy,
    SandboxStorage,
    ShortSandbox,
    Variable,
    unpack,
)
from api.client.apply import apply, delete_manifest
from api.sandboxes import names
from controller import Manager, Settings, add_sandbox_controllers
from controller.shortform.namespaces import LimitRange, ResourceQuota
from envtest import Cluster, Env, SimulatedNode, faults
from sandboxctl.install.credential_guard import credential_guard
from sandboxctl.install.manifests import NAME, NAMESPACE, Install
from tests.support import (
    ROOT,
    in_seconds,
    pod_of,
    policy,
    ready,
    ready_policy,
    restricted_kubeconfig,
    run,
    said,
    sandbox,
    says,
    short_form,
    under,
    until_reason,
    whole,
    write_to,
    writes,
)


async def test_the_sample_becomes_a_sandbox_and_a_policy_and_takes_them_with_it(sandboxes):
    env = sandboxes
    await env.apply((ROOT / "config/samples/short-form.yaml").read_text())
    short = await env.until(await env.find(ShortSandbox, "agent"), lambda s: s.ready)
    [box], [made] = await env.owned_by(short, Sandbox), await env.owned_by(short, SandboxPolicy)
    assert (made.spec.network, box.labels[names.POLICY]) == ("restricted", made.name)
    assert (short.status.pod_ips, short.status.namespace) == (box.status.pod_ips, env.namespace)
    assert short.status.service_fqdn == f"agent.{env.namespace}.svc.cluster.local"
    [container] = (await whole(env, await pod_of(env, box)))["spec"]["containers"]
    assert "--runtime=wasm" in container["command"]
    assert container["resources"]["limits"].items() >= {"cpu": "1", "memory": "512Mi"}.items()

    for name in ("sandboxes", "sandbox"):
        listed = await env.cluster.kubectl("get", name, "-n", env.namespace, "-o", "name")
        assert listed == "sandbox.agents.x-k8s.io/agent\n"
    await env.settled()
    before = len(env.proxy.calls)
    await env.patch(short, {"metadata": {"annotations": {"poke": "1"}}})
    await env.settled()
    assert writes(env, before) == []

    await env.delete(short)
    for kind in (Sandbox, SandboxPolicy, NetworkPolicy):
        await env.eventually(lambda kind=kind: env.list(kind), lambda left: not left)


@pytest.mark.parametrize(
    ("name", "spec", "field"),
    [
        ("a", "{runtime: docker}", "spec.runtime"),
        ("a", "{resources: {memory: 512}}", "spec.resources.memory"),
        ("a", "{resources: {memory: 512MB}}", "spec.resources.memory"),
        ("a", "{resources: {cpu: 0}}", "spec.resources.cpu"),
        ("a", "{command: [--runtime=native]}", "spec.command"),
        ("a", "{policy: {}, policyRef: {name: p}}", "spec.policyRef"),
        ("a", "{policyRef: {name: other/p}}", "spec.policyRef.name"),
        ("a", "{env: [{name: 'A=B'}]}", "spec.env[0].name"),
        ("a", "{dedicatedNamespace: true, policy: {allowTo: [{sandbox: b}]}}", "spec.policy"),
        ("a", "{dedicatedNamespace: true, policy: {egress: {credentials: []}}}", "no credentials"),
        ("1st", "{}", "metadata.name"),
    ],
)
async def test_bad_input_is_refused_with_the_field_named(env, name, spec, field):
    head = "apiVersion: sandbox.k8s.io/v1alpha1, kind: Sandbox"
    with pytest.raises(Invalid) as refusal:
        await env.apply(f"{{{head}, metadata: {{name: {name}}}, spec: {spec}}}")
    assert field in str(refusal.value)


async def test_what_could_not_be_applied_cannot_be_edited(env):
    short = await env.create(short_form(storage=SandboxStorage(size="1Gi")))
    edits = {"runtime": "gvisor", "dedicatedNamespace": True}.items()
    for field, value in (*edits, ("storage", None), ("storage", {"size": "2Gi"})):
        with pytest.raises(Invalid, match=f"spec.{field}: .*cannot be changed"):
            await env.patch(short, {"spec": {field: value}})


async def test_it_has_no_way_to_name_a_secret_and_its_text_stays_text(sandboxes):
    env = sandboxes
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    sly = await env.create(
        short_form("sly"), {"spec": {"env": [secret], "serviceAccountName": "admin"}}
    )
    stored = str((await whole(env, await pod_of(env, sly)))["spec"])
    assert "secretKeyRef" not in stored
    assert "admin" not in stored
    made = await env.create(
        short_form(command=("echo", "$(A)"), env=(Variable(name="A", value="$$"),))
    )
    [container] = (await whole(env, await pod_of(env, made)))["spec"]["containers"]
    assert (container["args"], container["env"][-1]["value"]) == (["echo", "$$(A)"], "$$$$")


@pytest.mark.parametrize(
    ("runtime", "renamed"),
    [("gvisor", {}), ("kata", {}), ("firecracker", {"firecracker": "kata-fc"})],
)
async def test_a_runtime_needs_its_class(env, runtime, renamed):
    await env.start_sandbox_controllers(Settings(policies=True, runtime_classes=renamed))
    name = renamed.get(runtime, runtime)
    short = await until_reason(
        env, await env.create(short_form(runtime=runtime)), "RuntimeClassNotFound"
    )
    assert f'RuntimeClass "{name}"' in says(short)[2]
    assert await env.list(Pod) == []
    runtime_class = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": name},
    }
    await apply(env.client, runtime_class | {"handler": "any"})
    try:
        await env.until(short, lambda s: s.ready)
        assert (await whole(env, await pod_of(env, short)))["spec"]["runtimeClassName"] == name
    finally:
        await delete_manifest(env.client, runtime_class)


async def test_suspension_expiry_and_storage(sandboxes):
    env = sandboxes
    short = await ready(
        env, short_form(storage=SandboxStorage(size="1Gi"), shutdown_time=in_seconds(3600))
    )
    [volume] = await env.list(PersistentVolumeClaim)
    assert await said(env, "suspend", "agent") == "sbx/agent suspended\n"
    assert (await env.list(Pod), (await env.get(short)).spec.operating_mode) == ([], "Suspended")
    await said(env, "resume", "agent")
    assert "sbx/agent now expires" in await said(env, "extend", "agent", "1h")
    assert "sbx/agent" in await said(env, "status")

    await env.patch(short, {"spec": {"shutdownTime": in_seconds(-1)}})
    await until_reason(env, short, "SandboxExpired")
    assert not (await env.get(volume)).deleting
    await env.patch(short, {"spec": {"shutdownPolicy": "Delete"}})
    await env.until_gone(short)
    await env.until_gone(volume)


async def test_it_can_move_between_its_own_policy_and_a_shared_one(sandboxes):
    env = sandboxes
    pod = await pod_of(env, short := await ready(env, short_form()))
    await env.patch(short, {"spec": {"policyRef": PolicyReference(name="shared")}})
    await until_reason(env, short, "PolicyNotFound")
    assert "Create that SandboxPolicy" in await said(env, "explain", "agent")
    [kept] = await env.list(NetworkPolicy)
    assert kept.name == f"agent-{short.uid[:8]}-sandbox-policy"
    await env.create(policy("shared"))
    await env.until(short, lambda s: s.ready)
    assert (await env.get(pod)).labels[names.POLICY] == "shared"
    await env.eventually(lambda: env.list(NetworkPolicy), lambda left: len(left) == 1)


async def test_it_is_not_ready_under_a_new_policy_before_its_pod_is(sandboxes):
    env = sandboxes
    await ready_policy(env, policy("shared"))
    short = await ready(env, short_form())
    rule = env.proxy.inject(write_to(Pod, "PATCH"), faults.refuse(500), math.inf)
    async with env.history(ShortSandbox) as versions:
        await env.patch(short, {"spec": {"policyRef": {"name": "shared"}}})
        await until_reason(env, short, "ReconcilerError")
    assert not any(v.ready and v.status.conditions[0].observed_generation == 2 for v in versions)
    rule.cancel()
    await env.until(short, lambda s: s.ready)


async def test_the_policy_label_is_never_overlooked(sandboxes):
    env = sandboxes
    await env.create(policy(network="none"))
    labelled = await env.until(
        await env.create(short_form(), {"metadata": under()}), lambda s: s.ready
    )
    assert (await pod_of(env, labelled)).labels[names.POLICY] == "tight"
    assert "network none, which shuts out the router" in await said(env, "explain", "agent")
    both = await env.create(
        short_form("both"), {"metadata": under(), "spec": {"policy": {"network": "internet"}}}
    )
    await until_reason(env, both, "InvalidConfiguration")
    assert await env.find(Pod, "both") is None

    made = await env.find(SandboxPolicy, "tight")
    await env.patch(made, {"spec": {"network": "restricted", "process": {"runAsUser": 7}}})
    assert "started under earlier" in await said(env, "explain", "agent")
    await env.delete(made)
    assert "could not start another" in await said(env, "explain", "agent")


async def test_it_takes_over_nothing(sandboxes):
    env = sandboxes
    theirs = await ready(env, sandbox("agent"))
    short = await until_reason(env, await env.create(short_form()), "NameTaken")
    assert short.status.pod_ips == ()
    assert (await env.get(theirs)).spec == theirs.spec
    await until_reason(
        env,
        await env.create(short_form("own", dedicated_namespace=True)),
        "DedicatedNamespacesDisabled",
    )


@pytest.fixture
async def everywhere():
    """A cluster of its own, because these controllers watch every namespace."""
    async with Cluster(controller_manager=True) as cluster, Env(cluster) as env:
        env.timeout = 40  # a namespace takes 5 s or more to go
        yield env


async def start_everywhere(env):
    manager = Manager(env.cluster.kubeconfig)
    add_sandbox_controllers(manager, Settings(policies=True, dedicated_namespaces=True))
    manager.add(SimulatedNode(manager.client).controller())
    return await env.run(manager)


async def test_a_dedicated_namespace_gets_a_copy_of_each_pull_secret_and_of_no_other_secret(
    tmp_path,
):
    async with Cluster() as cluster, Env(cluster) as env:
        install = Install(dedicated_namespaces=True)
        for manifest in (install.own_namespace(), *install.rbac()):
            await apply(env.client, manifest)
        create = ("create", "secret", "-n", NAMESPACE)
        login = ("--docker-server=example.com", "--docker-username=a", "--docker-password=b")
        await cluster.kubectl(*create, "docker-registry", "registry", *login)
        await cluster.kubectl(*create, "generic", "keys", "--from-literal=a=b")
        manager = Manager(await restricted_kubeconfig(env, tmp_path, NAME, NAMESPACE))
        settings = Settings(policies=True, dedicated_namespaces=True)
        add_sandbox_controllers(manager, replace(settings, image_pull_secrets=("registry", "keys")))
        await env.run(manager)
        short = await env.create(short_form(dedicated_namespace=True))
        assert "keys" in says(await until_reason(env, short, "PullSecretNotFound"))[2]
        listed = ("get", "secrets", "-n", short.sandbox_key.namespace, "--no-headers")
        assert (await cluster.kubectl(*listed)).split()[:-1] == [
            "registry",
            "kubernetes.io/dockerconfigjson",
            "1",
        ]


async def test_dedicated_namespaces(everywhere):
    env = everywhere
    squatted = await env.create(short_form("late", dedicated_namespace=True))
    theirs = await env.create(Namespace(metadata=ObjectMeta(name=squatted.sandbox_key.namespace)))
    manager = await start_everywhere(env)
    await until_reason(env, squatted, "NameTaken")
    await env.delete(squatted)
    await env.until_gone(squatted)
    assert not (await env.get(theirs)).deleting
    assert await env.client.list(Sandbox, theirs.name) == []

    shared = await env.create(policy("shared"))
    short = await ready(
        env, short_form(dedicated_namespace=True, policy_ref=PolicyReference(name="shared"))
    )
    there = short.status.namespace
    namespace = await env.client.get(Namespace, Key("", there))
    assert namespace.labels["pod-security.kubernetes.io/enforce"] == "restricted"
    [quota], [limits] = [await env.client.list(kind, there) for kind in (ResourceQuota, LimitRange)]
    assert unpack(quota.spec)["hard"].items() >= {"pods": "1", "requests.storage": "0"}.items()
    assert unpack(limits.spec)["limits"][0]["max"]["cpu"] == "1"
    assert await env.list(Pod) == []
    with pytest.raises(AlreadyExists):
        await env.create(sandbox("agent"))

    await env.patch(shared, {"spec": {"network": "none"}})
    [copy] = await env.client.list(SandboxPolicy, there)
    await env.until(copy, lambda p: p.spec.network == "none")
    await env.delete(short)
    await env.until_gone(short)
    assert await env.client.find(Namespace, namespace.key) is None

    # Uninstalling leaves nothing that waits for the controller, and then nothing at all.
    for manifest in (
        Install().own_namespace(),
        *Install().gateway_program().rbac,
        *credential_guard(),
    ):
        await apply(env.client, manifest)
    left = await ready(env, short_form("left", dedicated_namespace=True))
    await env.stop(manager)
    node = Manager(env.cluster.kubeconfig)
    node.add(SimulatedNode(node.client).controller())
    await env.run(node)
    uninstall = ("sandboxctl", "uninstall", f"--kubeconfig={env.cluster.kubeconfig}")
    assert f"namespace {left.status.namespace} no longer goes" in (await run(*uninstall)).out
    assert (await env.get(left)).metadata.finalizers == ()
    assert [p.metadata.finalizers for p in await env.client.list(NetworkPolicy)] == [(), ()]
    assert (await run(*uninstall, "--delete-sandboxes", "--yes")).code == 0
    assert await env.client.list(NetworkPolicy) == await env.client.list(Pod) == []
    assert (await env.client.get(Namespace, Key("", left.status.namespace))).deleting
    kinds = "clusterroles,validatingadmissionpolicies"
    assert "sandbox" not in await env.cluster.kubectl("get", kinds, "-o", "name")
