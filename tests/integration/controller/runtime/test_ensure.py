"""`ctx.ensure` beside other writers, and across restarts."""

import pytest

from api import (
    ConfigMap,
    Invalid,
    LabelSelector,
    Model,
    Namespace,
    ObjectMeta,
    Opaque,
    Resource,
    Secret,
    Selector,
)
from api.kinds import core_v1 as core
from api.kinds.apps_v1 import Deployment, DeploymentSpec
from api.kinds.rbac_v1 import ClusterRole
from controller import Controller, Operator, Watch, child_of
from envtest import faults
from tests.support import whole, write_to, writes
from tests.support.gadgets import Gadget, gadget, until

pytestmark = pytest.mark.usefixtures("gadgets")

LABELS = {"app": "g"}


def deployment(owner, labels=(), **spec):
    container = core.Container(
        name="main",
        image=f"app:{owner.spec.size}",
        args=["serve"],
        env=[core.EnvVar(name=name, value="1") for name in owner.spec.text],
        ports=[core.ContainerPort(container_port=80)],
        resources=core.ResourceRequirements(requests={"cpu": "0.5"}),  # stored as 500m
    )
    pod = core.PodSpec(containers=[container], host_network=False)  # stored as nothing
    template = core.PodTemplateSpec(metadata=ObjectMeta(labels=LABELS), spec=pod)
    return Deployment(
        metadata=child_of(owner, labels=dict.fromkeys(labels, "yes")),
        spec=DeploymentSpec(selector=LabelSelector(match_labels=LABELS), template=template, **spec),
    )


def ensuring(make, kind, **options):
    async def reconcile(obj, ctx):
        await ctx.ensure(make(obj))

    return Controller(Gadget, reconcile, **({"owns": [kind]} | options))


def main_of(found):
    return next(each for each in found.spec.template.spec.containers if each.name == "main")


class HandSpec(Model):
    replicas: int = 0
    selector: Opaque
    template: Opaque


class HandDeployment(Resource, kind="Deployment", group="apps", version="v1"):
    spec: HandSpec


@pytest.mark.parametrize(("written", "stored"), [({"replicas": 0}, 0), ({}, 1)])
async def test_a_default_is_sent_only_if_it_was_written(env, written, stored):
    def make(obj):
        spec = deployment(obj).spec
        made = HandSpec(selector=spec.selector, template=spec.template, **written)
        return HandDeployment(metadata=child_of(obj), spec=made)

    await env.start(ensuring(make, HandDeployment))
    owner = await env.create(gadget())
    await env.create(make(owner).replace(metadata=ObjectMeta(name="created")))
    for name in ("g", "created"):
        assert (await env.until_exists(Deployment, name)).spec.replicas == stored


async def test_others_fields_stay_and_dropped_ones_go(env):
    await env.start(ensuring(lambda obj: deployment(obj, obj.spec.text), Deployment))
    owner = await env.create(gadget(text="ab"))
    child = await env.until_exists(Deployment, "g")
    await env.client.scale(child, 5)
    target = ("--namespace", env.namespace, "deployment/g")
    await env.cluster.kubectl("set", "resources", *target, "--limits=memory=1Gi")
    await env.cluster.kubectl("set", "env", *target, "THEIRS=1")
    await env.cluster.kubectl("rollout", "restart", *target)
    await env.cluster.kubectl("label", *target, "theirs=yes")
    await env.settled()
    assert writes(env) == ["PATCH deployments"]

    await env.patch(owner, {"spec": {"size": 2, "text": "b"}})
    child = await env.until(child, lambda found: main_of(found).image == "app:2")
    assert (child.spec.replicas, set(child.labels)) == (5, {"b", "theirs"})
    assert {variable.name for variable in main_of(child).env} == {"b", "THEIRS"}
    assert main_of(child).resources.limits == {"memory": "1Gi"}
    assert "kubectl.kubernetes.io/restartedAt" in child.spec.template.metadata.annotations


@pytest.mark.parametrize(
    "edit",
    [
        {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "theirs"},
        {"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--more"},
        {"op": "remove", "path": "/spec/template/spec/containers/0/env/0"},
        {"op": "remove", "path": "/spec/template/spec/containers/0/resources/requests"},
        {"op": "add", "path": "/spec/template/spec/hostNetwork", "value": True},
        {"op": "remove", "path": "/metadata/labels/a"},
        {"op": "remove", "path": "/metadata/annotations"},
    ],
    ids=lambda edit: edit["path"].removeprefix("/spec/template/spec"),
)
async def test_an_edit_to_our_own_field_is_undone_even_while_we_were_down(env, edit):
    controller = ensuring(lambda obj: deployment(obj, "a"), Deployment)
    manager = await env.start(controller)
    await env.create(gadget(text="ab"))
    before = await env.until_exists(Deployment, "g")
    await env.stop(manager)
    path = f"/apis/apps/v1/namespaces/{env.namespace}/deployments/g"
    await env.client.request("PATCH", path, [edit], content_type="application/json-patch+json")
    await env.start(controller)
    await env.settled()
    after = await env.get(before)
    assert (after.spec.template, after.labels) == (before.spec.template, before.labels)
    # An apply may lose a race with the Deployment controller's status.
    assert [call.code for call in env.proxy.writes if call.code != 409] == [201, 200]


async def test_a_key_that_is_added_to_a_selector_is_undone_since_that_is_one_field(env):
    def service(obj):
        spec = core.ServiceSpec(selector=LABELS, ports=[core.ServicePort(port=80)])
        return core.Service(metadata=child_of(obj), spec=spec)

    await env.start(ensuring(service, core.Service))
    await env.create(gadget())
    child = await env.until_exists(core.Service, "g")
    await env.patch(child, {"spec": {"selector": {"also": "this"}}})
    await env.until(child, lambda found: found.spec.selector == LABELS)


async def test_a_restart_and_a_busy_status_cause_no_write(env):
    async def reconcile(obj, ctx):
        await ctx.ensure(deployment(obj))
        await ctx.ensure(ConfigMap(metadata=child_of(obj), data={"a": "b"}))

    controller = Controller(Gadget, reconcile, owns=[Deployment, ConfigMap])
    manager = await env.start(controller)
    owner = await env.create(gadget())
    child = await env.until_exists(Deployment, "g")
    await env.until(child, lambda found: found.status.holds("Available"))
    await env.stop(manager)
    earlier = len(env.proxy.calls)
    await env.start(controller)
    for count in range(3):
        await env.patch(child, {"status": {"collisionCount": count}}, subresource="status")
        await env.patch(owner, {"metadata": {"labels": {"n": str(count)}}})
        await env.settled()
    assert writes(env) == ["PATCH deployments", "PATCH configmaps"]
    assert [str(call) for call in env.proxy.calls[earlier:] if call.name] == ["GET deployments"]


async def test_a_bound_claim_can_still_be_ensured(env):
    def claim(obj):
        size = core.VolumeResourceRequirements(requests={"storage": "1Gi"})
        spec = core.PersistentVolumeClaimSpec(access_modes=["ReadWriteOnce"], resources=size)
        metadata = child_of(obj, labels={"size": str(obj.spec.size)})
        return core.PersistentVolumeClaim(metadata=metadata, spec=spec)

    await env.start(ensuring(claim, core.PersistentVolumeClaim))
    owner = await env.create(gadget())
    child = await env.until_exists(core.PersistentVolumeClaim, "g")
    await env.patch(child, {"spec": {"volumeName": "disk"}})
    await env.patch(owner, {"spec": {"size": 2}})
    child = await env.until(child, lambda found: found.labels == {"size": "2"})
    assert child.spec.volume_name == "disk"


def loose_secret(obj):
    metadata = ObjectMeta(name=obj.name, namespace=obj.namespace)
    return Secret(metadata=metadata, data={"password": obj.spec.text.encode()})


@pytest.mark.parametrize("cached", [True, False])
async def test_a_strangers_object_is_refused_when_neither_has_an_owner(env, cached):
    theirs = Secret(metadata=ObjectMeta(name="g"), data={"password": b"theirs"})
    if cached:
        await env.create(theirs)
    else:
        env.proxy.inject(write_to(Secret, "PATCH"), faults.before(lambda: env.create(theirs)))
    await env.start(ensuring(loose_secret, Secret))
    refusal = await env.until_event(await env.create(gadget(text="ours")), "NameTaken")
    stored = await env.find(Secret, "g")
    assert stored.data == theirs.data
    mark, value = refusal.note.rpartition(" ")[2].split("=")
    await env.patch(stored, {"metadata": {"annotations": {mark: value}}})
    env.clock.advance(1000)
    await env.until(stored, lambda found: found.data == {"password": b"ours"})


async def test_to_have_patched_a_strangers_object_does_not_make_it_ours(env):
    theirs = await env.create(Secret(metadata=ObjectMeta(name="g"), data={"password": b"theirs"}))
    await env.client.patch(
        Secret, theirs.key, {"data": {"a": ""}}, field_manager="gadget-controller"
    )
    await env.start(ensuring(loose_secret, Secret))
    await env.until_event(await env.create(gadget()), "NameTaken")
    assert (await env.get(theirs)).data["password"] == b"theirs"


@pytest.mark.parametrize("labels", [{}, {"ours": "1"}])
async def test_an_earlier_child_that_is_only_metadata_is_still_ours(env, labels):
    def account(**labels):
        return core.ServiceAccount(
            metadata=ObjectMeta(name="g", namespace=env.namespace, labels=labels)
        )

    child = await env.client.create(account(**labels), field_manager="gadget-controller")
    if labels:
        await env.patch(child, {"metadata": {"labels": {"theirs": "1"}}})
    await env.start(ensuring(lambda obj: account(ours="2"), core.ServiceAccount))
    await env.create(gadget())
    await env.until(child, lambda found: found.labels.get("ours") == "2")


async def test_a_child_that_has_left_the_caches_selector_is_brought_back(env):
    manager = env.manager(selectors={ConfigMap: Selector.of(LABELS)})
    manager.add(ensuring(lambda obj: ConfigMap(metadata=child_of(obj, labels=LABELS)), ConfigMap))
    await env.run(manager)
    await env.create(gadget())
    child = await env.until_exists(ConfigMap, "g")
    await env.patch(child, {"metadata": {"labels": None}})
    await env.until(child, lambda found: found.labels == LABELS)


async def test_what_an_apply_cannot_hold_is_invalid_and_not_an_outage(env):
    twice = deployment(await env.create(gadget(text="aa")))
    with pytest.raises(Invalid, match="duplicate entries"):
        await env.client.apply(twice, field_manager="test")


async def test_our_own_ownerless_secret_follows_and_its_annotation_tells_nothing(env):
    controller = ensuring(loose_secret, Secret)
    manager = await env.start(controller)
    owner = await env.create(gadget(text="one"))
    first = await env.until_exists(Secret, "g")
    await env.stop(manager)
    await env.patch(owner, {"spec": {"text": "two"}})
    await env.start(controller)
    second = await env.until(first, lambda found: found.data == {"password": b"two"})
    assert second.annotations == first.annotations


@pytest.mark.parametrize("owned", [True, False])
async def test_a_child_from_before_server_side_apply_loses_only_what_is_dropped(env, owned):
    def config(obj, **data):
        loose = ObjectMeta(name="g", namespace=obj.namespace)
        return ConfigMap(metadata=child_of(obj) if owned else loose, data=data)

    owner = await env.create(gadget())
    more = {"metadata": {"labels": {"patched": "by-us"}}}
    made = config(owner, kept="1", dropped="1")
    child = await env.client.create(made, extra=more, field_manager="gadget-controller")
    theirs = {"theirs": "1"} if owned else {}  # with no owner, that would put it in doubt
    await env.patch(child, {"data": theirs})
    await env.start(ensuring(lambda obj: config(obj, kept="2"), ConfigMap))
    child = await env.until(child, lambda found: found.data["kept"] == "2")
    assert (child.data, child.labels) == ({"kept": "2", **theirs}, {"patched": "by-us"})


async def test_a_copy_in_another_namespace_keeps_its_type_and_goes_with_its_owner(env):
    there = await env.add_namespace("there")
    pair = {"tls.crt": b"c", "tls.key": b"k"}
    await env.create(Secret(metadata=ObjectMeta(name="tls"), type="kubernetes.io/tls", data=pair))

    async def reconcile(obj, ctx):
        source = ctx.cache.get(Secret, env.key("tls"))
        await ctx.ensure(source.replace(metadata=child_of(obj, namespace=there)))
        await ctx.ensure(ClusterRole(metadata=child_of(obj, env.namespace, namespace="")))

    controller = Controller(Gadget, reconcile, owns_elsewhere=[Secret, ClusterRole])
    manager = await env.start(controller)
    owner = await env.create(gadget())
    copy = await env.until_exists(Secret, "g", there)
    assert (copy.type, copy.data) == ("kubernetes.io/tls", pair)
    await env.delete(copy)
    [copy] = await env.eventually(lambda: env.owned_by(owner, Secret))
    assert [each.key for each in manager.cache.owned_by(owner, Secret)] == [copy.key]
    [role] = await env.eventually(lambda: env.owned_by(owner, ClusterRole))

    await env.delete(owner)
    await env.until_gone(copy)
    await env.until_gone(role)

    # One whose owner went while the controller was down.
    owner = await env.create(gadget())
    copy = await env.until_exists(Secret, "g", there)
    await env.stop(manager)
    await env.delete(owner)
    await env.start(controller)
    await env.until_gone(copy)


async def test_a_remote_child_follows_an_owner_that_the_cache_does_not_hold(env):
    there = await env.add_namespace("there")
    controller = ensuring(lambda obj: None, ConfigMap, owns_elsewhere=[ConfigMap])
    await env.start(
        Operator("op", controllers=[controller], selectors={Gadget: Selector.of(LABELS)})
    )
    owner = await env.create(gadget())
    child = await env.create(ConfigMap(metadata=child_of(owner, namespace=there)))
    await env.settled()
    assert await env.find(ConfigMap, "g", there) == child
    await env.delete(owner)
    env.clock.advance(60)
    await env.until_gone(child)


async def test_a_cluster_scoped_owner_has_children_in_any_namespace(env):
    async def reconcile(namespace, ctx):
        if namespace.labels.get("of") == env.namespace:
            await ctx.ensure(ConfigMap(metadata=child_of(namespace, "c", namespace=namespace.name)))

    await env.start(Controller(Namespace, reconcile, owns=[ConfigMap]))
    there = await env.add_namespace("there", {"of": env.namespace})
    child = await env.until_exists(ConfigMap, "c", there)
    assert (await whole(env, child))["metadata"]["ownerReferences"][0]["kind"] == "Namespace"
    await env.delete(child)
    assert (await env.until_exists(ConfigMap, "c", there)).uid != child.uid


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda obj: ConfigMap(metadata=child_of(obj, namespace="default")), "owns_elsewhere"),
        (lambda obj: ConfigMap(metadata=ObjectMeta(name="c", namespace="a")), "outside the cache"),
        (lambda obj: ClusterRole(metadata=child_of(obj)), 'namespace=""'),
    ],
)
async def test_a_child_that_nothing_would_delete_is_refused(env, make, hint):
    errors = []

    async def reconcile(obj, ctx):
        with pytest.raises(ValueError, match=hint) as caught:
            await ctx.ensure(make(obj))
        errors.append(caught)

    await env.start(Controller(Gadget, reconcile, watches=[Watch(ConfigMap), Watch(ClusterRole)]))
    await env.create(gadget())
    await until(env, lambda: errors)
    assert writes(env) == []
