"""The CRDs, through the real kubectl."""

import pytest

from api import Pod, unpack
from envtest import Cluster, CommandFailed
from tests.support import (
    ROOT,
    claim,
    pod_template,
    policy,
    ready,
    ready_pool,
    sandbox,
    says,
    template,
    under,
    until_reason,
)

SAMPLE = ROOT / "config/samples/python-pool.yaml"


async def test_they_fit_a_client_side_apply_and_kubectl_explains_them():
    async with Cluster(crds=()) as cluster:
        await cluster.kubectl("apply", "-k", ROOT / "config/crd")

        async def explained():
            try:
                return await cluster.kubectl("explain", "sandbox.spec.podTemplate.spec.containers")
            except CommandFailed:
                return None

        await cluster.wait_for("the OpenAPI document", explained)
        assert "Container image name." in await explained()
        assert "Suspended deletes the pod" in await cluster.kubectl("explain", "sandbox.spec")


@pytest.mark.parametrize(
    ("good", "bad", "named"),
    [
        ("volumeMounts", "volumeMount", "volumeMount"),
        ("1Gi", "1GB", "storage"),
        ("replicas: 2", "replicas: -1", "replicas"),
    ],
)
async def test_a_typo_is_refused(env, good, bad, named):
    with pytest.raises(CommandFailed) as caught:
        await env.cluster.kubectl(
            "apply", "-n", env.namespace, "-f", "-", stdin=SAMPLE.read_text().replace(good, bad)
        )
    assert named in caught.value.stderr


async def test_defaults_are_filled_in(env):
    stored, _ = await env.apply(SAMPLE.read_text())
    assert {key: value for key, value in stored["spec"].items() if isinstance(value, str)} == {
        "envVarsInjectionPolicy": "Disallowed",
        "failedPodPolicy": "Retain",
        "networkPolicyManagement": "Managed",
        "volumeClaimTemplatesPolicy": "Disallowed",
    }


async def test_printer_columns(sandboxes):
    await ready_pool(sandboxes, 0)
    await ready(sandboxes, claim())
    table = await sandboxes.cluster.kubectl(
        "get", "sandboxclaim", "-o", "wide", "-n", sandboxes.namespace
    )
    heading, row = (line.split() for line in table.splitlines())
    assert heading == ["NAME", "READY", "SANDBOX", "REASON", "AGE", "POOL", "MESSAGE"]
    assert row[:4] == ["claim", "True", "claim", "DependenciesReady"]


NEWER = [
    {"futureIsolation": True},
    {"securityContext": {"futureIsolation": True}},
    {"container": {"securityContext": {"futureIsolation": True}}},
    {"volumes": [{"name": "v", "emptyDir": {"futureIsolation": True}}]},
]


@pytest.mark.parametrize("spec", NEWER)
async def test_a_field_of_a_newer_kubernetes_is_kept_and_no_pod_starts_without_it(sandboxes, spec):
    env, written = sandboxes, pod_template(**spec)
    tpl = await env.create(template(pod_template=written))
    assert unpack(tpl.spec.pod_template.spec) == unpack(written.spec)
    box = await env.create(sandbox(pod_template=written))
    assert "futureIsolation" in says(await until_reason(env, box, "InvalidConfiguration"))[2]
    assert await env.list(Pod) == []


async def test_a_policy_refuses_a_field_that_it_cannot_check(sandboxes):
    await sandboxes.create(policy())
    box = await sandboxes.create(sandbox(meta=under(), pod_template=pod_template(**NEWER[2])))
    refused = await until_reason(sandboxes, box, "PolicyViolated")
    assert "containers[0].securityContext.futureIsolation is unknown" in says(refused)[2]


async def test_the_defaults_of_a_pod_spec_are_filled_in(env):
    probe, disk = {"grpc": {"port": 1}}, {"diskName": "a", "diskURI": "b"}
    written = pod_template(
        container={"envFrom": [{"secretRef": {}}], "livenessProbe": probe},
        volumes=[{"name": "v", "azureDisk": disk}],
    )
    stored = unpack((await env.create(sandbox(pod_template=written))).spec.pod_template.spec)
    [container] = stored["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": ""}}]
    assert container["livenessProbe"] == {"grpc": {"port": 1, "service": ""}}
    assert stored["volumes"][0]["azureDisk"] == disk | {"fsType": "ext4", "readOnly": False}
