import json

import pytest
import yaml
from click.testing import CliRunner

from api import SetupError
from sandboxctl.main import cli

OLD = """\
# What the team runs.
apiVersion: extensions.agents.x-k8s.io/v1alpha1
kind: SandboxTemplate
metadata:
  name: python
  annotations:
    api.agents.x-k8s.io/v1beta1-volume-claim-templates-policy: Allowed
spec:
  podTemplate:
    spec:
      containers:
        - name: main  # the only one
          image: "python:3"
          args: ["yes", "n", "0644", "1e3", "café"]
---
apiVersion: extensions.agents.x-k8s.io/v1alpha1
kind: SandboxClaim
metadata: {name: any}
spec:
  sandboxTemplateRef:
    name: python
---
apiVersion: extensions.agents.x-k8s.io/v1alpha1
kind: SandboxClaim
metadata: {name: cold}
spec:
  warmpool: none  # must start fresh
  sandboxTemplateRef: {name: python}
---
apiVersion: extensions.agents.x-k8s.io/v1alpha1
kind: SandboxClaim
metadata: {name: named}
spec: {sandboxTemplateRef: {name: python}, warmpool: elsewhere}
---
apiVersion: extensions.agents.x-k8s.io/v1alpha1
kind: SandboxWarmPool
metadata: {name: warm}
spec: {replicas: 2, sandboxTemplateRef: {name: python}}
---
apiVersion: agents.x-k8s.io/v1alpha1
kind: Sandbox
metadata: {name: paused}
spec:
  replicas: 0  # until Monday
  shutdownTime: "2040-01-01T00:00:00Z"
  podTemplate: {spec: {containers: [{name: main, image: python}]}}
---
apiVersion: v1
kind:   ConfigMap   # oddly spaced
metadata: {name: unrelated}
"""
OBJECTS = list(yaml.safe_load_all(OLD))
AS_LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}


def convert(content):
    return CliRunner().invoke(cli, ["convert", "-"], input=content)


def objects(content):
    result = convert(content)
    assert result.exit_code == 0, result.exception
    return [obj for obj in yaml.safe_load_all(result.stdout) if obj]


def test_each_kind_is_converted():
    converted = {obj["metadata"]["name"]: obj for obj in objects(OLD)}
    assert not [obj for obj in converted.values() if "alpha" in obj["apiVersion"]]
    assert converted["python"]["spec"] == OBJECTS[0]["spec"] | {
        "volumeClaimTemplatesPolicy": "Allowed"
    }
    assert converted["python"]["metadata"] == {"name": "python"}
    pools = {"any": "warm", "cold": "shadow-pool-python", "named": "elsewhere"}
    for claim, pool in pools.items():
        assert converted[claim]["spec"] == {"warmPoolRef": {"name": pool}}
    assert converted["warm"]["spec"] == OBJECTS[4]["spec"]
    assert converted["shadow-pool-python"]["spec"] == {
        "replicas": 0,
        "sandboxTemplateRef": {"name": "python"},
    }
    assert converted["shadow-pool-python"]["metadata"]["annotations"] == {
        "agents.x-k8s.io/migration-shadow": "true",
        "agents.x-k8s.io/migration-source-template": "python",
    }
    assert converted["paused"]["spec"]["operatingMode"] == "Suspended"
    assert "replicas" not in converted["paused"]["spec"]


def test_comments_and_unrelated_documents_are_kept_and_a_second_run_changes_nothing():
    text = convert(OLD).stdout
    for kept in (
        "# What the team runs.",
        "        - name: main  # the only one",
        "# must start fresh",
        "# until Monday",
    ):
        assert kept in text
    assert text.endswith(OLD.rpartition("---\n")[2])
    assert convert(text).stdout == text


@pytest.mark.parametrize(
    "saved",
    [
        OLD.encode("utf-8-sig"),
        OLD.encode("utf-16"),
        OLD.replace("\n", "\r\n").encode(),
        "---\n\n---\n" + OLD + "...\n---\n",
        json.dumps(AS_LIST, indent="\t"),
        json.dumps(OBJECTS),
        "\n".join(map(json.dumps, OBJECTS)),
        yaml.safe_dump(AS_LIST),
    ],
    ids=[
        "bom",
        "utf-16",
        "crlf",
        "empty-documents",
        "json-list",
        "json-array",
        "json-stream",
        "list",
    ],
)
def test_files_as_people_save_them_give_the_same_objects(saved):
    assert objects(saved) == objects(OLD)


def test_text_from_json_is_quoted_where_kubernetes_would_misread_it():
    text = convert(json.dumps(OBJECTS[0])).stdout
    assert all(f"'{value}'" in text for value in ("yes", "n", "0644", "1e3"))


def test_a_claim_with_no_pool_in_the_input_gets_one_and_a_note():
    result = convert(json.dumps([OBJECTS[1], OBJECTS[1]]))
    assert [obj["kind"] for obj in yaml.safe_load_all(result.stdout)] == [
        "SandboxWarmPool",
        "SandboxClaim",
        "SandboxClaim",
    ]
    assert "will start cold" in result.stderr


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ("replicas: 0 ", "replicas: 3 ", "-:44: spec.replicas is 3"),
        ("policy: Allowed", "policy: Sure", "-:7: 'Sure' is not Allowed"),
        ("    name: python\n---", "    nom: python\n---", "-:21: sandboxTemplateRef needs a name"),
        ("  warmpool: none", "\twarmpool: none", "-:27: "),
        ("  replicas: 0 ", "  replicas: 1\n  replicas: 0 ", '-:45: found duplicate key "replicas"'),
        (
            "apiVersion: v1\nkind:   ConfigMap   # oddly spaced\nmetadata: {name: unrelated}",
            "prose",
            "-:48: expected a Kubernetes object",
        ),
        ("café", "x" * (4 << 20), "over the limit of 4 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_its_line_and_cause_and_no_output(good, bad, error):
    result = convert(OLD.replace(good, bad))
    assert isinstance(result.exception, SetupError)
    assert error in str(result.exception)
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            json.dumps(OBJECTS[5], indent=1).replace('"replicas": 0', '"replicas": 2'),
            "-:8: spec.replicas",
        ),
        ('{\n "kind": "Sandbox",\n // note: old\n "spec": {}\n}', "-:3: Expecting property name"),
        (" \n", "-:1: the file is empty"),
    ],
)
def test_json_and_empty_files_get_their_line_too(text, error):
    assert error in str(convert(text).exception)


MERGED = """\
kind: List
items:
# first
- apiVersion: extensions.agents.x-k8s.io/v1alpha1
  kind: SandboxClaim
  metadata: {name: a}
  spec: &shared
    sandboxTemplateRef: {name: t}
    warmpool: p
    # about the lifecycle
    lifecycle: {shutdownPolicy: Delete}
# second
- apiVersion: extensions.agents.x-k8s.io/v1alpha1
  kind: SandboxClaim
  metadata: {name: b}
  spec: {<<: *shared, warmpool: q}
"""


def test_merge_keys_are_resolved_and_comments_stay_by_what_they_describe():
    lifecycle = {"lifecycle": {"shutdownPolicy": "Delete"}}
    assert [obj["spec"] for obj in objects(MERGED)] == [
        {"warmPoolRef": {"name": pool}, **lifecycle} for pool in "pq"
    ]
    text = convert(MERGED).stdout
    assert text.startswith("# first\napiVersion")
    assert "# about the lifecycle\n  lifecycle:" in text
    assert "---\n# second\napiVersion" in text


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ("warmpool: p", "warmPool: p", "-:9: a claim has no field spec.warmPool"),
        ("extensions.agents", "agents", "-:4: agents.x-k8s.io/v1alpha1 has no kind SandboxClaim"),
    ],
)
def test_a_typo_that_would_change_the_result_is_refused(good, bad, error):
    assert error in str(convert(MERGED.replace(good, bad)).exception)


def test_a_partial_pool_passes_through():
    patch = "apiVersion: extensions.agents.x-k8s.io/v1beta1\nkind: SandboxWarmPool\nspec: {}\n"
    assert convert(patch).stdout == patch
