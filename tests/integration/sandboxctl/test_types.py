"""Classes from OpenAPI: the built-in kinds that we ship, and `sandboxctl types`."""

import importlib
import importlib.util
import json
import pkgutil
import sys

import pytest
import yaml

import api.kinds
from api import Client, Condition, Resource, crd_for
from api.client.apply import discover
from api.model import to_wire
from api.sandboxes import ALL_KINDS
from api.selectors import EVERYTHING
from envtest import Cluster
from hack import update_kinds
from tests.support import assert_one_line, ctl, whole


def built_in_kinds():
    for module in pkgutil.iter_modules(api.kinds.__path__, "api.kinds."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Resource) and value is not Resource:
                yield value


def paths(value, prefix=""):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {path for key, inner in pairs for path in paths(inner, f"{prefix}.{key}")}
    bookkeeping = prefix.startswith((".metadata", ".apiVersion", ".kind"))
    return set() if value is None or bookkeeping else {prefix}


async def test_every_object_of_a_cluster_is_read_with_all_of_its_fields(env):
    await env.cluster.kubectl("create", "deployment", "a", "--image=a", "-n", env.namespace)
    await env.cluster.kubectl("create", "job", "a", "--image=a", "-n", env.namespace)
    await env.cluster.kubectl(
        "create", "service", "clusterip", "none", "--tcp=1", "-n", env.namespace
    )
    await env.eventually(lambda: env.list(api.Pod), lambda pods: sum(p.ready for p in pods) == 2)
    found = set()
    for kind in {*built_in_kinds()}:
        async for page in env.client.pages(kind, None, EVERYTHING, 50):
            for item in page.items or ():
                found.add(kind.info.kind)
                lost = paths(json.loads(bytes(item))) - paths(to_wire(kind.decode(item)))
                assert lost == set(), kind
            break
    assert {"Deployment", "EndpointSlice", "ClusterRole", "CustomResourceDefinition"} <= found


@pytest.mark.slow
async def test_the_built_in_kinds_are_those_of_the_default_cluster():
    async with Cluster(crds=()) as cluster, Client(cluster.kubeconfig) as client:
        files = await update_kinds.generated_files(client)
    assert [path.name for path, text in files.items() if path.read_text() != text] == []
    assert len(files) > 15


def load(tmp_path, monkeypatch, source):
    (file := tmp_path / "generated.py").write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("made", file))
    monkeypatch.setitem(sys.modules, "made", module)
    module.__spec__.loader.exec_module(module)
    return module


HOSTILE = 'ends """ here \\\n import os; os.abort() \\N{ \x00 é "'
TEXT = {"type": "string"}
CONDITION = {"type": TEXT, "status": TEXT, "severity": TEXT}
AWKWARD = {
    "from": TEXT | {"description": HOSTILE},
    "str": TEXT,
    "replace": {"type": "boolean", "default": True},
    "podIPs": {"type": "array", "items": TEXT},
    "pod-ips": {"x-kubernetes-int-or-string": True},
    "2fa": {"type": "object", "properties": {"None": {"type": "number"}}},
    'a"b': {"type": "string", "enum": ["x"]},
    "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    "when": {"type": "string", "format": "date-time"},
}
VALUES = {
    "from": "a",
    "str": "b",
    "replace": False,
    "podIPs": ["c"],
    "pod-ips": 1,
    "2fa": {"None": 0.5},
    "free": {"any": [{"thing": 1}]},
    "when": "2030-01-01T00:00:00Z",
}


def awkward_crd():
    conditions = {"type": "array", "items": {"type": "object", "properties": CONDITION}}
    parts = {
        "spec": {"type": "object", "properties": AWKWARD, "required": ["from", "replace"]},
        "status": {"type": "object", "properties": {"conditions": conditions, "reason": TEXT}},
    }
    schema = {"openAPIV3Schema": {"type": "object", "properties": parts}}
    version = {"served": True, "schema": schema, "subresources": {"status": {}}}
    spec = {
        "group": "types.example.com",
        "names": {"kind": "Status", "plural": "stati"},
        "scope": "Namespaced",
        "versions": [
            version | {"name": "v1beta1", "storage": False},
            version | {"name": "v1", "storage": True},
        ],
    }
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": "stati.types.example.com"}, "spec": spec}


@pytest.mark.parametrize("source", ["file", "cluster"])
async def test_awkward_names_and_text_make_classes_that_work(env, tmp_path, monkeypatch, source):
    await env.cluster.install(crd := awkward_crd())
    (file := tmp_path / "crd.yaml").write_text(yaml.safe_dump(crd))
    arguments = [file] if source == "file" else ["--api-version", "types.example.com/v1"]
    ran = await env.eventually(lambda: ctl(env, "types", *arguments), lambda r: not r.code)
    kind = load(tmp_path, monkeypatch, ran.out).Status2
    assert kind.info in await discover(env.client, "types.example.com/v1")

    given = kind.decode(json.dumps({"metadata": {"name": "a"}, "spec": VALUES}).encode())
    assert (given.spec.from_, given.spec.pod_ips_, given.spec.replace_) == ("a", ["c"], False)
    made = await env.create(given)
    assert (await whole(env, made))["spec"] == VALUES

    theirs = {"conditions": [{"type": "Ready", "status": "False", "severity": "High"}]}
    made = await env.patch(made, {"status": theirs}, subresource="status")
    status = made.status.with_conditions([Condition.true("Ready", "Up")], 1, made.created)
    assert (status.holds("Ready"), status.condition("Ready").severity) == (True, "High")


async def test_our_own_crds_give_classes_too(env, tmp_path, monkeypatch):
    (file := tmp_path / "all.json").write_text(json.dumps([*map(crd_for, ALL_KINDS)]))
    made = load(tmp_path, monkeypatch, (await ctl(env, "types", file)).out)
    spec = made.SandboxWarmPoolSpec(
        replicas=0, sandbox_template_ref=made.SandboxWarmPoolSpecSandboxTemplateRef(name="t")
    )
    pool = await env.create(made.SandboxWarmPool(metadata=api.ObjectMeta(name="p"), spec=spec))
    assert pool.spec.replicas == 0


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("kind: ConfigMap", [], "found no kind"),
        ("kind: CustomResourceDefinition\napiVersion: apiextensions.k8s.io/v1", [], "has no spec"),
        (yaml.safe_dump(awkward_crd()), ["--kind", "State"], "There are: Status"),
        (
            json.dumps(awkward_crd()).replace('"str": {', '"str": 1, "x": {'),
            [],
            "malformed",
        ),
        (yaml.safe_dump(awkward_crd()).replace("kind: Status", "kind: Status."), [], "'Status.'"),
        (None, ["--api-version", "none.example.com/v1"], "does not serve"),
    ],
    ids=range(6),
)
async def test_bad_input_is_one_line(env, tmp_path, content, arguments, cause):
    if content:
        (file := tmp_path / "in.yaml").write_text(content)
        arguments = [file, *arguments]
    assert_one_line(await ctl(env, "types", *arguments), 1, cause)
