"""The three ways to install give the same objects."""

from dataclasses import replace

import pytest
import yaml

from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from envtest import CommandFailed
from sandboxctl.install.manifests import NAMESPACE, Install, crds
from tests.support import CHART, ROOT, assert_one_line, helm, run


def read(text):
    """By libyaml where it is there: the CRDs take seconds without."""
    return yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def by_identity(objects):
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects if obj}


async def test_kustomize_equals_sandboxctl(cluster):
    printed = await run("sandboxctl", "manifests")
    built = await cluster.kubectl("kustomize", ROOT / "config")
    assert by_identity(read(built)) == by_identity(read(printed.out))


@pytest.mark.parametrize(
    ("namespace", "namespaced", "auth"),
    [
        (NAMESPACE, False, DEFAULT_AUTHZ_MODE),
        ("a", True, DEFAULT_AUTHZ_MODE),
        ("a", False, "allow-all"),
        ("123", True, "tokenreview"),
        ("a", False, "scoped-token"),
        ("a", True, None),
    ],
)
async def test_helm_equals_sandboxctl(cluster, namespace, namespaced, auth):
    values = f"namespaced={str(namespaced).lower()},image.repository=example.com/c,image.tag=7"
    if auth != DEFAULT_AUTHZ_MODE:
        values += f",router.auth={auth}" if auth else ",router.enabled=false"
    install = Install(namespace, "example.com/c:7", namespaced, auth)
    if auth == "scoped-token":
        values += ",runtimeImage=example.com/r:7,dedicatedNamespaces=true"
        install = replace(install, runtime_image="example.com/r:7", dedicated_namespaces=True)
    if namespace != NAMESPACE:
        flags = () if auth else ("--idle-timeout=1m",)
        values += ",egress.enabled=true" + "".join(f",egress.extraArgs={{{f}}}" for f in flags)
        install = replace(install, egress_flags=flags)
    rendered = await helm(
        cluster, "template", "x", CHART, "-n", namespace, "--include-crds", "--set", values
    )
    expected = (each for each in install.everything() if each["kind"] != "Namespace")
    assert by_identity(read(rendered)) == by_identity([*crds(), *expected])


async def test_an_earlier_charts_default_does_not_keep_the_router_open(cluster):
    with pytest.raises(CommandFailed) as refused:
        await helm(cluster, "template", "x", CHART, "--set", "dns=null,router.auth=allow-all")
    assert "--reset-then-reuse-values" in refused.value.stderr


async def test_the_charts_options(cluster):
    values = "extensions=false,extraArgs={--zap-devel},"
    values += "router.extraArgs={--trust-cache},"
    values += "config.allowed-label-domains={a.io,b.io},config.kube-api-burst=5"
    await helm(cluster, "lint", "--strict", CHART, "--set", values)
    objects = by_identity(
        read(await helm(cluster, "template", "x", CHART, "-n", NAMESPACE, "--set", values))
    )
    assert objects["ConfigMap", "agent-sandbox-config"]["data"] == {
        "allowed-label-domains": "a.io,b.io",
        "kube-api-burst": "5",
    }
    [container] = objects["Deployment", "agent-sandbox-controller"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["args"] == ["--leader-elect=true", "--zap-devel"]
    assert ("ClusterRole", "agent-sandbox-controller-extensions") not in objects
    router = objects["Deployment", "sandbox-router"]["spec"]["template"]["spec"]["containers"][0]
    assert router["args"][-1] == "--trust-cache"


async def test_sandboxctl_passes_flags_on_to_the_router_once_it_has_checked_them():
    printed = await run("sandboxctl", "manifests", "--router-flag=--trust-cache")
    router = by_identity(read(printed.out))["Deployment", "sandbox-router"]
    assert router["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "--trust-cache"
    mistyped = await run("sandboxctl", "manifests", "--router-flag=--trust-cach")
    assert_one_line(mistyped, 2, "did you mean --trust-cache")
