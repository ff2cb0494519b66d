"""config/kyverno, in Kyverno's CLI, against config/admission in the real API server.

The CLI takes every object as newly created. So each case is put to both as a creation.
"""

import functools
import json
import os
import subprocess

import pytest

from api import Client
from api.mergepatch import merge
from envtest import Cluster
from envtest.plugin import running
from tests.integration.config import test_admission as admission
from tests.integration.config.test_admission import GROUPS, binding, container, ours, workload
from tests.support import ROOT

pytestmark = pytest.mark.kyverno

PULLERS = {"roleRef": {"name": "system:image-puller"}}
BINDINGS = ("RoleBinding", "ClusterRoleBinding")
CASES = [
    *(("guarded", workload(kind, pod)) for pod, _ in admission.WORKLOADS for kind in GROUPS),
    *(("guarded", ours(kind, **spec)) for kind, spec, _ in admission.OURS),
    *(("guarded", ours("SandboxPolicy", allowTo=[peer])) for peer, _ in admission.PEERS),
    *(("default", binding(kind, **who)) for who, _ in admission.SUBJECTS for kind in BINDINGS),
    *(
        ("default", merge(binding(kind, kind="Group", name="system:serviceaccounts:a"), PULLERS))
        for kind in BINDINGS
    ),
    ("guarded", workload("Sandbox", None, labels={})),
    ("default", workload("Sandbox", container(image="old"), labels={})),
]
# The CLI fetches nothing for the version "*". This policy passes everything, and names versions.
FETCHED = {
    "agents.x-k8s.io/v1beta1": ["sandboxes"],
    "extensions.agents.x-k8s.io/v1beta1": ["sandboxtemplates"],
    "sandbox.k8s.io/v1alpha1": ["sandboxes", "sandboxpolicies"],
    "rbac.authorization.k8s.io/v1": ["rolebindings", "clusterrolebindings"],
}
RULES = [
    {"apiGroups": [group], "apiVersions": [version], "resources": kinds, "operations": ["CREATE"]}
    for api, kinds in FETCHED.items()
    for group, version in [api.split("/")]
]
FETCH = {
    "apiVersion": "policies.kyverno.io/v1alpha1",
    "kind": "ValidatingPolicy",
    "metadata": {"name": "fetch"},
    "spec": {"matchConstraints": {"resourceRules": RULES}, "validations": [{"expression": "true"}]},
}
USER = {"apiVersion": "cli.kyverno.io/v1alpha1", "kind": "UserInfo", "userInfo": {"username": "a"}}
VALUES = {
    "apiVersion": "cli.kyverno.io/v1alpha1",
    "kind": "Values",
    "namespaces": [
        {"metadata": {"name": "guarded", "labels": admission.GUARDED}},
        {"metadata": {"name": "default"}},
    ],
}


def named(manifest, name):
    return merge(manifest, {"metadata": {"name": name}})


@pytest.fixture(scope="module")
def guarded():
    """Each case is stored before there is a policy, for the CLI to find."""
    earlier = [(where, named(case, f"case-{n}")) for n, (where, case) in enumerate(CASES)]
    with running(Cluster(), functools.partial(admission.set_up, earlier=earlier)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def report(guarded):
    policies = [p for p in (ROOT / "config/kyverno").iterdir() if p.name != "kustomization.yaml"]
    for name, content in {"fetch.yaml": FETCH, "values.yaml": VALUES, "user.yaml": USER}.items():
        (guarded.scratch / name).write_text(json.dumps(content))
    command = [os.environ["KYVERNO"], "apply", *policies, guarded.scratch / "fetch.yaml"]
    command += ["--cluster", "--policy-report", f"--values-file={guarded.scratch}/values.yaml"]
    command += [f"--userinfo={guarded.scratch}/user.yaml"]
    command += ["--output-format=json", f"--kubeconfig={guarded.kubeconfig}"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "{" in ran.stdout, ran.stdout + ran.stderr
    return json.loads(ran.stdout[ran.stdout.index("{") :])["results"]


@pytest.mark.parametrize("number", range(len(CASES)))
async def test_kyverno_gives_the_same_verdict(guarded, report, number):
    namespace, manifest = CASES[number]
    async with Client(guarded.kubeconfig) as client:
        verdict = await admission.verdict(client, named(manifest, f"again-{number}"), namespace)
    results = [each for each in report if each["resources"][0]["name"] == f"case-{number}"]
    assert "fetch" in {each["policy"] for each in results}
    faults = [each for each in results if each["result"] not in ("pass", "skip")]
    assert {each["result"] for each in faults} == (set() if verdict == "admitted" else {"fail"}), [
        each["message"] for each in faults
    ]
    assert verdict == "admitted" or any(each["message"] in verdict for each in faults)
