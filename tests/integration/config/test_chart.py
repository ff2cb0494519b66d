"""The three ways to install give the same objects."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml

from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from envtest import CommandFailed
from hack import chart
from sandboxctl.install.components import Component
from sandboxctl.install.credential_guard import credential_guard
from sandboxctl.install.manifests import NAME, NAMESPACE, Install, crds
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
        values += ",image.pullSecrets[0].name=a,image.pullSecrets[1].name=b"
        install = replace(install, pull_secrets=("a", "b"))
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


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ("audit.enabled=true", "--audit"),
        ("api.enabled=true,namespaced=true", "--api --namespaced"),
        (
            "api.enabled=true,api.domain=a.test,api.ingress.className=c,api.gateway.name=g",
            "--api --api-domain=a.test --api-ingress-class=c --api-gateway=team/g",
        ),
    ],
)
async def test_helm_installs_the_api_as_sandboxctl_does(cluster, values, flags):
    rendered = await helm(cluster, "template", "x", CHART, "-n", "team", "--set", values)
    printed = json.loads(
        (await run("sandboxctl", "manifests", "-n", "team", "-o", "json", *flags.split())).out
    )
    expected = [
        each
        for each in printed["items"]
        if each["kind"] not in ("Namespace", "CustomResourceDefinition")
    ]
    assert by_identity(read(rendered)) == by_identity(expected)
    for ingress in (each for each in expected if each["kind"] == "Ingress"):
        ingress["metadata"]["namespace"] = "default"
        await cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(ingress))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("api.enabled=true,api.gateway.name=g", "need api.domain"),
        ("router.auth=open", "router.auth must be one of: allow-all, port-forward-or-token"),
        # As --reuse-values gives them after a chart whose router was open by default.
        ("dns=null,router.auth=allow-all", ".Values.dns.enabled"),
    ],
)
async def test_the_chart_refuses(cluster, values, message):
    with pytest.raises(CommandFailed) as refused:
        await helm(cluster, "template", "x", CHART, "--set", values)
    assert message in refused.value.stderr


async def render(cluster, folder, values, chart_folder=CHART):
    (folder / "given.json").write_text(json.dumps(values))
    given = ("-n", NAMESPACE, "--values", folder / "given.json")
    return by_identity(read(await helm(cluster, "template", "x", chart_folder, *given)))


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


async def test_the_defaults_are_those_of_sandboxctl(cluster, tmp_path):
    expected = (each for each in Install().without_crds() if each["kind"] != "Namespace")
    assert await render(cluster, tmp_path, {}) == by_identity(expected)


async def test_each_value_reaches_its_deployments_and_text_stays_text(cluster, tmp_path):
    awkward = ["--a=b: #c", '--d="e"\n- f', "{{ .Values }}", 7]

    def section(number):
        return {
            "replicas": number,
            "resources": {"limits": {"memory": f"{number + 2}Gi"}},
            "extraArgs": [*awkward, f"--number={number}"],
            "env": [{"name": "NUMBER", "value": str(number)}],
        }

    placement = {"nodeSelector": {"spot": "true"}, "tolerations": [{"operator": "Exists"}]}
    values = {
        **section(0),
        **placement,
        "router": section(1),
        "dns": section(2),
        "podLabels": {"team": 7},
        "podAnnotations": {"example.com/note": awkward[0]},
        "egress": section(3) | {"enabled": True},
        "priorityClassName": 123,
        "image": {"repository": "example.com/c", "tag": "1.10", "pullSecrets": [{"name": "no"}]},
    }
    objects = await render(cluster, tmp_path, values)
    for number, name in enumerate([NAME, "sandbox-router", "sandbox-dns", "sandbox-egress"]):
        pod, given = pod_of(objects, name), section(number)
        [container] = pod["containers"]
        assert objects["Deployment", name]["spec"]["replicas"] == number
        assert container["image"] == "example.com/c:1.10"
        assert container["resources"]["limits"] == given["resources"]["limits"]
        assert container.get("env") == given["env"]
        metadata = objects["Deployment", name]["spec"]["template"]["metadata"]
        assert {"team": "7", "app": name}.items() <= metadata["labels"].items()
        assert metadata["annotations"]["example.com/note"] == awkward[0]
        extra = [] if name == "sandbox-dns" else [*map(str, given["extraArgs"])]
        assert container["args"][-5:] == extra
        assert pod["imagePullSecrets"] == [{"name": "no"}]
        assert pod["priorityClassName"] == "123"
        assert {key: pod[key] for key in placement} == placement


async def test_dns_and_the_gateways_guard_can_be_left_out(cluster, tmp_path):
    values = {"dns": {"enabled": False}, "egress": {"enabled": True, "guard": False}}
    install = Install(egress_flags=())
    left_out = [install.own_namespace(), *install.dns(), *credential_guard()]
    expected = (each for each in install.without_crds() if each not in left_out)
    assert await render(cluster, tmp_path, values) == by_identity(expected)


async def test_a_change_to_the_install_reaches_the_chart(cluster, tmp_path, monkeypatch):
    def changed(self, container, *volumes):
        pod = original(self, {**container, "env": [{"name": "OURS"}]}, *volumes)
        return pod | {"nodeSelector": {"kubernetes.io/os": "linux"}, "enableServiceLinks": False}

    original = Component._pod
    monkeypatch.setattr(Component, "_pod", changed)
    copied = shutil.copytree(CHART, tmp_path / "chart")
    for name, text in chart.templates().items():
        (copied / "templates" / name).write_text(text)
    values = {"env": [{"name": "THEIRS"}], "nodeSelector": {"spot": "true"}}
    pod = pod_of(await render(cluster, tmp_path, values, copied), NAME)
    assert pod["enableServiceLinks"] is False
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux", "spot": "true"}
    assert pod["containers"][0]["env"] == [{"name": "OURS"}, {"name": "THEIRS"}]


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
    annotations = objects["Deployment", NAME]["spec"]["template"]["metadata"]["annotations"]
    assert len(annotations["checksum/config"]) == 64
    assert ("ClusterRole", "agent-sandbox-controller-extensions") not in objects
    router = objects["Deployment", "sandbox-router"]["spec"]["template"]["spec"]["containers"][0]
    assert router["args"][-1] == "--trust-cache"


async def test_sandboxctl_passes_flags_on_to_the_router_once_it_has_checked_them():
    printed = await run("sandboxctl", "manifests", "--router-flag=--trust-cache")
    router = by_identity(read(printed.out))["Deployment", "sandbox-router"]
    assert router["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "--trust-cache"
    mistyped = await run("sandboxctl", "manifests", "--router-flag=--trust-cach")
    assert_one_line(mistyped, 2, "did you mean --trust-cache")
