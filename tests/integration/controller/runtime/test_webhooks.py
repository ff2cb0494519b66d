"""Webhooks that the real API server calls."""

import asyncio
import base64
import ssl

import aiohttp
import pytest

from api import (
    ApiError,
    ConfigMap,
    Forbidden,
    LabelSelector,
    Lease,
    Model,
    ObjectMeta,
    Resource,
    Secret,
    SetupError,
)
from api.client.apply import apply, delete_manifest, find_manifest
from api.kinds import core_v1 as core
from controller import Converter, Defaulter, Denied, Election, Operator, Validator, WebhookOptions
from envtest import Env
from envtest.control_plane import free_ports
from tests.support import whole
from tests.support.gadgets import Gadget, gadget

pytestmark = pytest.mark.usefixtures("gadgets")


async def never_shrinks(obj, admission):
    if obj.spec.text == "crash":
        raise ZeroDivisionError("a password")
    if obj.spec.text == "false":
        return False
    if admission.old and obj.spec.size < admission.old.spec.size:
        raise Denied(f"{admission.user} may not shrink it")
    admission.warnings.append("checked")
    return None


async def test_a_validator_sees_the_old_object_and_fails_closed(env):
    manager = await env.start(Validator(Gadget, never_shrinks))
    made = await env.create(gadget(size=2))
    await env.patch(made, {"spec": {"size": 3}})
    with pytest.raises(Forbidden, match="admin may not shrink it"):
        await env.patch(made, {"spec": {"size": 1}})
    for text in ("crash", "false"):
        with pytest.raises(ApiError, match=r"it failed: see the operator's log$"):
            await env.create(gadget(text, text=text))
    async with Env(env.cluster) as other:
        await other.create(gadget(text="crash"))
    await env.stop(manager)
    await env.patch(made, {"spec": {"size": 1}})


async def test_an_object_that_a_rule_would_refuse_can_still_lose_its_finalizer(env):
    async def refuse(obj, admission):
        raise Denied(f"no {admission.operation}")

    held = ObjectMeta(name="g", finalizers=("example.com/x",))
    made = await env.create(Gadget(metadata=held))
    kept = await env.create(ConfigMap(metadata=ObjectMeta(name="c", labels={"kept": ""})))
    plain = await env.create(ConfigMap(metadata=ObjectMeta(name="plain")))
    labelled = LabelSelector(match_labels={"kept": ""})
    await env.start(
        Validator(Gadget, refuse),
        Validator(ConfigMap, refuse, operations=["DELETE"], selector=labelled),
    )
    with pytest.raises(Forbidden, match="no DELETE"):
        await env.delete(kept)
    await env.delete(plain)
    await env.delete(made)
    with pytest.raises(Forbidden, match="no UPDATE"):
        await env.patch(made, {"metadata": {"finalizers": None}, "spec": {"size": 5}})
    await env.patch(made, {"metadata": {"finalizers": None}})
    await env.until_gone(made)


class Box(Model):
    name: str
    image: str


class BoxesSpec(Model):
    containers: tuple[Box, ...]
    automount_service_account_token: bool = False


class NarrowPod(Resource, kind="Pod", group="", version="v1"):
    spec: BoxesSpec


async def test_a_defaulter_keeps_the_fields_that_its_class_lacks_even_inside_lists(env):
    async def add_a_sidecar(pod, admission):
        pinned = [each.replace(image=f"{each.image}:1") for each in pod.spec.containers]
        containers = (Box(name="sidecar", image="proxy"), *pinned)
        spec = pod.spec.replace(containers=containers, automount_service_account_token=False)
        return pod.replace(spec=spec, metadata=pod.metadata.replace(labels={"a/b": "d"}))

    await env.start(Defaulter(NarrowPod, add_a_sidecar, operations=["CREATE"]))
    mine = {"spec": {"hostname": "h", "containers": [{"name": "a", "image": "a", "args": ["x"]}]}}
    pod = NarrowPod(metadata=ObjectMeta(name="p"), spec=BoxesSpec(containers=()))
    stored = await whole(env, await env.create(pod, mine))
    spec = stored["spec"]
    assert [(c["image"], c.get("args")) for c in spec["containers"]] == [
        ("proxy", None),
        ("a:1", ["x"]),
    ]
    assert (spec["hostname"], spec["automountServiceAccountToken"]) == ("h", False)
    assert stored["metadata"]["labels"] == {"a/b": "d"}


class Seconds(Model):
    seconds: int


class Minutes(Model):
    minutes: int
    rings: bool = True


class Timer(Resource, group="test.example.com", version="v2"):
    spec: Seconds


class OldTimer(Resource, kind="Timer", group="test.example.com", version="v1"):
    spec: Minutes


TIMERS = Converter(
    OldTimer,
    Timer,
    to_stored=lambda old: Timer(metadata=old.metadata, spec=Seconds(seconds=old.spec.minutes * 60)),
    from_stored=lambda new: OldTimer(
        metadata=new.metadata, spec=Minutes(minutes=new.spec.seconds // 60)
    ),
)


async def test_versions_with_other_fields_are_converted_both_ways(env):
    with pytest.raises(TypeError, match=r"differs from Timer in spec\.minutes"):
        Operator("timers", crds=[Timer, OldTimer]).definitions()
    await env.start(Operator("timers", crds=[Timer, OldTimer], webhooks=[TIMERS]))
    metadata = ObjectMeta(name="tea", labels={"a": "b"})
    old = await env.create(OldTimer(metadata=metadata, spec=Minutes(minutes=3)))
    new = await env.find(Timer, "tea")
    assert (new.spec.seconds, new.labels, new.uid) == (180, {"a": "b"}, old.uid)
    await env.patch(new, {"spec": {"seconds": 300}})
    assert [each.spec.minutes for each in await env.list(OldTimer)] == [5]
    assert (await whole(env, old))["spec"] == {"minutes": 5, "rings": True}
    await env.delete(new)


async def test_replicas_share_one_authority_and_publish_it(env):
    managers, ports = [], free_ports(2)
    for port in ports:
        options = WebhookOptions("op", env.namespace, address=f"127.0.0.1:{port}")
        managers.append(manager := env.manager(webhook_options=options))
        manager.add(Validator(Gadget, never_shrinks))
    service = {"service": {"name": "op", "namespace": env.namespace}}
    nowhere = {"matchLabels": {"no": "namespace"}}
    [configuration] = manager.webhooks.configurations(
        options.configuration, lambda path: service, lambda kind: nowhere
    )
    await apply(env.client, configuration)
    try:
        for manager in managers:
            await env.run(manager)
        [hook] = (await find_manifest(env.client, configuration))["webhooks"]
    finally:
        await delete_manifest(env.client, configuration)
    assert len((await env.find(Secret, "op-webhook-ca")).data) == 1
    tls = ssl.create_default_context(
        cadata=base64.b64decode(hook["clientConfig"]["caBundle"]).decode()
    )
    async with aiohttp.ClientSession() as http:
        for port in ports:
            url, host = f"https://127.0.0.1:{port}/validate-gadgets", f"op.{env.namespace}.svc"
            response = await http.post(url, data="{", ssl=tls, server_hostname=host)
            assert response.status == 400


async def test_a_missing_certificate_stops_the_start_with_its_cause(env, tmp_path):
    [port] = free_ports(1)
    options = WebhookOptions("op", env.namespace, address=f"127.0.0.1:{port}", cert_dir=tmp_path)
    manager = env.manager(webhook_options=options)
    manager.add(Validator(Gadget, never_shrinks))
    with pytest.raises(SetupError, match=r"cannot load tls\.crt"):
        await manager.run(handle_signals=False)


async def test_a_validator_of_pods_sees_an_ephemeral_container(env):
    async def one_image(pod, admission):
        if any(each.image != "good" for each in pod.spec.ephemeral_containers):
            raise Denied("not that image")

    await env.start(Validator(core.Pod, one_image))
    spec = core.PodSpec(containers=[core.Container(name="a", image="good")])
    pod = await env.create(core.Pod(metadata=ObjectMeta(name="p"), spec=spec))
    debug = {"spec": {"ephemeralContainers": [{"name": "b", "image": "bad"}]}}
    with pytest.raises(Forbidden, match="not that image"):
        await env.patch(pod, debug, subresource="ephemeralcontainers")


class StrictSpec(Model):
    size: int
    text: str


class StrictGadget(Resource, kind="Gadget", group="test.example.com", version="v1"):
    spec: StrictSpec


async def test_a_stored_object_that_does_not_fit_is_not_taken_for_a_create(env):
    made = await env.create(gadget(size=10))
    await env.start(Validator(StrictGadget, never_shrinks))
    with pytest.raises(Forbidden, match="cannot read this StrictGadget"):
        await env.patch(made, {"spec": {"size": 1, "text": "now it fits"}})


async def test_a_standbys_webhook_may_ask_the_server_for_a_dry_run(env):
    async def try_it(obj, admission):
        await admission.client.dry_run(ConfigMap(metadata=obj.metadata.replace(uid="")))

    other = {"spec": {"holderIdentity": "other", "leaseDurationSeconds": 600}}
    await env.create(Lease(metadata=ObjectMeta(name="leader")), other)
    lease = Election("leader", env.namespace)
    manager = env.manager(lease=lease, webhook_options=env.webhook_options())
    manager.add(Validator(Gadget, try_it))
    starting = asyncio.create_task(env.run(manager))
    try:
        await env.eventually(
            lambda: env.client.dry_run(
                gadget().replace(metadata=ObjectMeta(name="g", namespace=env.namespace))
            ),
            lambda _: any(call.is_for(ConfigMap) for call in env.proxy.calls),
        )
    finally:
        starting.cancel()
