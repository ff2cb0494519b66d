"""NVIDIA OpenShell drives Sandboxes directly. This replays what its Kubernetes driver does."""

from api import ObjectMeta, PersistentVolumeClaim, Pod, Sandbox, Service, ServiceSpec
from controller import controller_reference
from tests.support import plain_pod, pod_of, pod_template, sandbox, volume, whole, writes

GATE = [{"name": "openshell.ai/bootstrap"}]
REASONS_IT_TOLERATES = {"", "DependenciesReady", "DependenciesNotReady", "SandboxSuspended"}


def secret_volume(generation):
    return [{"name": "bootstrap", "secret": {"secretName": f"bootstrap-{generation}"}}]


async def set_mode(env, box, mode, **spec):
    await env.settled()
    version = (await env.get(box)).metadata.resource_version
    patch = {"spec": {"operatingMode": mode, **spec}}
    return await env.client.patch(Sandbox, box.key, patch, if_version=version)


async def bootstrap(env, box, generation):
    pod = await pod_of(env, box)
    spec = (await whole(env, pod))["spec"]
    assert pod.metadata.owner_references == (controller_reference(box),)
    assert pod.labels["openshell.ai/boundary-role"] == "workload"
    assert pod.annotations["openshell.io/sandbox-id"] == "42"
    assert (spec["schedulingGates"], spec["restartPolicy"], spec["dnsPolicy"]) == (
        GATE,
        "Never",
        "Default",
    )
    assert spec["volumes"][0]["secret"]["secretName"] == f"bootstrap-{generation}"
    assert "automountServiceAccountToken" not in spec
    await env.patch(pod, {"spec": {"schedulingGates": None}})
    running = await env.until(box, lambda b: b.ready)
    assert not running.status.is_true("Suspended")
    await env.settled()
    after = await env.get(pod)
    assert (after.uid, after.spec.scheduling_gates) == (pod.uid, ())


async def test_create_start_stop_restart_and_delete(sandboxes):
    env = sandboxes
    pod = pod_template(
        {"openshell.ai/boundary-role": "workload"},
        {"openshell.io/sandbox-id": "42"},
        restartPolicy="Never",
        dnsPolicy="Default",
        schedulingGates=GATE,
        volumes=secret_volume(1),
    )
    wanted = sandbox(
        "team--agent",
        pod_template=pod,
        operating_mode="Suspended",
        volume_claim_templates=(volume("workspace"),),
    )
    async with env.history(Sandbox) as versions:
        box = await env.create(wanted, {"spec": {"agentSocket": "/not/in/the/schema"}})
        dependent = {"owner_references": (controller_reference(box).replace(controller=False),)}
        supervisor = await plain_pod(env, "supervisor", **dependent)
        service = Service(
            metadata=ObjectMeta(name=box.name, **dependent), spec=ServiceSpec(cluster_ip="None")
        )
        service = await env.create(service)

        await set_mode(env, box, "Running")
        await bootstrap(env, box, 1)
        volumes = await env.list(PersistentVolumeClaim)

        await set_mode(env, box, "Suspended")
        await env.until(box, lambda b: b.status.holds("Suspended"))
        assert [p.name for p in await env.list(Pod)] == ["supervisor"]

        await set_mode(env, box, "Running", podTemplate={"spec": {"volumes": secret_volume(2)}})
        await bootstrap(env, box, 2)

    assert {b.status.reason("Ready") for b in versions} <= REASONS_IT_TOLERATES
    assert await env.list(PersistentVolumeClaim) == volumes
    assert await env.get(service) == service
    assert (await env.get(supervisor)).labels == {}
    assert not {"PATCH pods", "PATCH sandboxes", "PATCH services"} & set(writes(env))
    await env.client.delete(await env.get(box), if_unchanged=True)
    await env.until_gone(supervisor)
