"""A Sandbox's Service and volumes, and what it does about objects that hold its names."""

import pytest

from api import (
    ConfigMap,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    Selector,
    Service,
    ServicePort,
    ServiceSpec,
    VolumeRetention,
)
from api.sandboxes import names
from controller import add_sandbox_controllers, controller_reference
from tests.support import (
    in_seconds,
    plain_pod,
    pod_of,
    pod_template,
    ready,
    sandbox,
    says,
    until_message,
    until_reason,
    volume,
    whole,
    writes,
)

ADOPTABLE = {names.ADOPTABLE: "true"}
HTTP = {"ports": [{"name": "http", "containerPort": 80}]}


async def other_owner(env):
    return controller_reference(await env.create(ConfigMap(metadata=ObjectMeta(name="other"))))


async def plain_service(env, cluster_ip="None", **metadata):
    spec = ServiceSpec(cluster_ip=cluster_ip, selector={"x": "y"}, ports=(ServicePort(port=1),))
    return await env.create(Service(metadata=ObjectMeta(name="box", **metadata), spec=spec))


async def test_a_service_is_headless_named_in_status_and_repaired(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True, pod_template=pod_template(container=HTTP)))
    [service] = await env.owned_by(box, Service)
    wanted = ServiceSpec(
        cluster_ip="None",
        selector={names.NAME_HASH: names.name_hash("box"), names.SANDBOX_UID: box.uid},
        ports=(ServicePort(name="http", port=80, target_port=80),),
    )
    assert service.spec == wanted
    assert service.labels == {names.NAME_HASH: names.name_hash("box")}
    assert says(box)[2] == "Pod is Ready; Service Exists"
    assert box.status.service_fqdn == f"box.{env.namespace}.svc.cluster.local"

    await env.patch(service, {"spec": {"selector": {"x": "y"}, "ports": [{"port": 1}]}})
    await env.until(service, lambda s: s.spec == wanted)

    extra = {"name": "http", "port": 80, "targetPort": 80, "appProtocol": "h2c"}
    await env.patch(service, {"spec": {"ports": [extra]}})
    await env.settled()
    assert (await whole(env, service))["spec"]["ports"][0]["appProtocol"] == "h2c"


async def test_an_unset_service_field_keeps_the_service_and_false_deletes_it(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True))
    [service] = await env.list(Service)
    await env.patch(box, {"spec": {"service": None}})
    await env.settled()
    await env.patch(service, {"spec": {"ports": [{"port": 1}]}})
    await env.settled()
    assert [port.port for port in (await env.get(service)).spec.ports] == [1]

    await env.patch(box, {"spec": {"service": False}})
    await env.until_gone(service)
    assert (await env.until(box, lambda b: not b.status.service)).status.service_fqdn == ""


async def test_colliding_name_hashes_do_not_merge_services(sandboxes):
    env = sandboxes
    for name in ("sb-149599", "sb-312382"):
        await ready(env, sandbox(name, service=True))
    services = await env.list(Service)
    assert {service.labels[names.NAME_HASH] for service in services} == {"fd016002"}
    for service in services:
        selected = await env.client.list(Pod, env.namespace, Selector.of(service.spec.selector))
        assert [pod.name for pod in selected] == [service.name]


@pytest.mark.parametrize(
    ("wanted", "holder", "error"),
    [
        (
            True,
            "unowned",
            'cannot adopt unowned service "box": missing required pool authorization',
        ),
        (True, "foreign", 'service "box" is owned by ConfigMap/other (UID: '),
        (True, "addressed", 'cannot adopt service "box": ClusterIP is "10.96.'),
        (None, "foreign", 'service "box" is owned by ConfigMap/other (UID: '),
        (None, "unowned", None),
        (False, "unowned", None),
        (False, "foreign", None),
    ],
)
async def test_someone_elses_service_is_never_touched(sandboxes, wanted, holder, error):
    env = sandboxes
    options = {
        "unowned": {},
        "foreign": {"owner_references": (await other_owner(env),)},
        "addressed": {"cluster_ip": "", "labels": ADOPTABLE},
    }
    service = await plain_service(env, **options[holder])
    await env.settled()
    box = await env.create(sandbox(service=wanted))
    box = await (until_message(env, box, error) if error else env.until(box, lambda b: b.ready))
    assert box.status.service == ""
    assert await env.get(service) == service


async def test_offered_children_are_adopted_with_their_other_owners(sandboxes):
    env = sandboxes
    bystander = (await other_owner(env)).replace(controller=False)
    offered = {"labels": ADOPTABLE, "owner_references": (bystander,)}
    metadata = ObjectMeta(name="data-box", **offered)
    children = [
        await plain_pod(env, "box", **offered),
        await plain_service(env, **offered),
        await env.create(PersistentVolumeClaim(metadata=metadata, spec=volume(size="5Gi").spec)),
    ]
    box = await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    for child in children:
        adopted = await env.get(child)
        assert adopted.uid == child.uid
        assert adopted.metadata.owner_references == (bystander, controller_reference(box))
        assert adopted.labels[names.ADOPTABLE] == "true"
        assert adopted.labels[names.NAME_HASH] == names.name_hash("box")
    assert (await whole(env, children[2]))["spec"]["resources"]["requests"]["storage"] == "5Gi"


async def test_a_strangers_pod_blocks_the_name_until_it_goes(sandboxes):
    env = sandboxes
    stranger = await plain_pod(env, "box")
    box = await until_reason(env, await env.create(sandbox()), "ReconcilerError")
    assert says(box)[2] == (
        'Error seen: cannot adopt unowned pod "box": missing required pool authorization label'
        ' ("agents.x-k8s.io/adoptable") or sandbox tracking label'
        ' ("agents.x-k8s.io/sandbox-name-hash")'
    )
    assert (await env.get(stranger)).controller_ref is None
    await env.delete(stranger)
    await env.until(box, lambda b: b.ready)


async def test_a_pod_outside_the_label_filter_is_still_adopted(env):
    manager = env.manager(selectors={Pod: Selector.parse(names.NAME_HASH)})
    add_sandbox_controllers(manager)
    await env.run(manager)
    offered = await plain_pod(env, "box", labels=ADOPTABLE)
    box = await ready(env, sandbox())
    assert (await env.get(offered)).controlled_by(box)


async def test_an_old_pod_name_annotation_is_honoured_until_its_pod_goes(sandboxes):
    env = sandboxes
    old = await plain_pod(env, "elsewhere", labels=ADOPTABLE)
    await env.settled()
    box = await ready(env, sandbox(meta={"annotations": {names.POD_NAME: "elsewhere"}}))
    assert [pod.uid for pod in await env.list(Pod)] == [old.uid]
    await env.delete(old)
    await pod_of(env, box)
    assert (await env.get(box)).annotations == {}


async def test_a_successor_adopts_what_an_orphaning_delete_left(sandboxes):
    env = sandboxes
    wanted = sandbox(service=True, volume_claim_templates=(volume(),))
    first = await ready(env, wanted)
    pod = await pod_of(env, first)
    await env.client.delete(first, propagation="Orphan")
    await env.until_gone(first)
    second = await ready(env, wanted)
    assert [p.uid for p in await env.owned_by(second, Pod)] == [pod.uid]
    [service] = await env.owned_by(second, Service)
    assert service.spec.selector.items() <= (await env.get(pod)).labels.items()


async def test_volumes_are_made_from_their_templates_and_mounted(sandboxes):
    env = sandboxes
    spec = pod_template(volumes=[{"name": "data", "emptyDir": {}}, {"name": "tmp", "emptyDir": {}}])
    volumes = (volume(labels={"a": "1"}, annotations={"b": "2"}),)
    box = await ready(env, sandbox(pod_template=spec, volume_claim_templates=volumes))
    [pvc] = await env.owned_by(box, PersistentVolumeClaim)
    assert pvc.name == "data-box"
    assert pvc.labels == {"a": "1", names.NAME_HASH: names.name_hash("box")}
    assert pvc.annotations["b"] == "2"
    assert (await whole(env, await pod_of(env, box)))["spec"]["volumes"] == [
        {"name": "tmp", "emptyDir": {}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data-box"}},
    ]


async def test_a_deleted_volume_is_recreated(sandboxes):
    env = sandboxes
    await env.create(sandbox(operating_mode="Suspended", volume_claim_templates=(volume(),)))
    first = await env.until_exists(PersistentVolumeClaim, "data-box")
    await env.delete(first)
    await env.until_gone(first)
    assert (await env.until_exists(PersistentVolumeClaim, "data-box")).uid != first.uid


@pytest.mark.parametrize("when_deleted", ["Delete", "Retain"])
async def test_a_refused_volume_is_never_mounted(sandboxes, when_deleted):
    env = sandboxes
    retention = {
        "persistent_volume_claim_retention_policy": VolumeRetention(when_deleted=when_deleted)
    }
    await ready(env, sandbox("c", volume_claim_templates=(volume("a-b"),), **retention))
    clash = await env.create(sandbox("b-c", volume_claim_templates=(volume("a"),), service=True))
    clash = await until_message(env, clash, 'PVC "a-b-c"')
    await env.settled()
    assert await env.find(Pod, "b-c") is None
    assert clash.status.service == "b-c"


async def test_retained_volumes_outlive_the_sandbox(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(volume_claim_templates=(volume(),)))
    [pvc], pod = await env.list(PersistentVolumeClaim), await pod_of(env, box)
    await env.patch(
        box, {"spec": {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}}}
    )
    await env.until(pvc, lambda v: not v.metadata.owner_references)
    await env.delete(box)
    await env.until_gone(pod)

    successor = await ready(env, sandbox(volume_claim_templates=(volume(),)))
    assert [v.uid for v in await env.owned_by(successor, PersistentVolumeClaim)] == [pvc.uid]


async def test_the_first_volume_that_fails_stops_the_later_ones(sandboxes):
    env = sandboxes
    box = await env.create(sandbox(volume_claim_templates=(volume("Bad Name"), volume("good"))))
    assert "Bad Name-box" in says(await until_reason(env, box, "InvalidConfiguration"))[2]
    assert await env.list(PersistentVolumeClaim) == []


async def test_the_one_owned_pod_is_used_whatever_its_name(env):
    box = await env.create(sandbox(meta={"annotations": {names.POD_NAME: "gone"}}))
    pod = await plain_pod(env, "elsewhere", owner_references=(controller_reference(box),))
    await env.start_sandbox_controllers()
    assert (await env.until(box, lambda b: b.ready)).annotations == {names.POD_NAME: "elsewhere"}
    assert [p.uid for p in await env.list(Pod)] == [pod.uid]


async def test_a_lagging_cache_does_not_take_back_what_an_orphaning_delete_freed(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(service=True, volume_claim_templates=(volume(),)))
    await env.settled()
    async with env.proxy.hold_events(Sandbox):
        mark = len(env.proxy.calls)
        await env.client.delete(box, propagation="Orphan")
        await env.until_gone(box)
        await env.settled()
    assert writes(env, mark) == []
    assert (await env.find(PersistentVolumeClaim, "data-box")).metadata.owner_references == ()


async def test_retain_is_honoured_in_the_edit_that_expires_the_sandbox(sandboxes):
    env = sandboxes
    box = await ready(env, sandbox(volume_claim_templates=(volume(),)))
    expiry = {"shutdownTime": in_seconds(-1), "shutdownPolicy": "Delete"}
    await env.patch(
        box, {"spec": {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}, **expiry}}
    )
    await env.until_gone(box)
    pvc = await env.find(PersistentVolumeClaim, "data-box")
    assert (pvc.deleting, pvc.metadata.owner_references) == (False, ())
