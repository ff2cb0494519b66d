"""The CRDs, through the real kubectl."""

import pytest

from envtest import Cluster, CommandFailed
from tests.support import ROOT, claim, ready, ready_pool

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
