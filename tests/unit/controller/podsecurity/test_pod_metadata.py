"""What a claim may ask for, with the exact texts that clients see."""

import pytest

from api import EnvVar, PodMetadata
from controller import WaitingError
from controller.allowed_domains import MetadataDomains
from controller.claim.desired import pod_metadata_for
from controller.claim.injection import inject_env, merge_volumes
from controller.podsecurity.pod_metadata import check_pod_metadata
from tests.support import claim, volume


def asking(**metadata):
    return claim(additional_pod_metadata=PodMetadata(**metadata))


def rejection(action, *arguments):
    with pytest.raises(WaitingError) as caught:
        action(*arguments)
    return caught.value.reason, str(caught.value)


@pytest.mark.parametrize(
    ("sort", "key", "value", "fault"),
    [
        ("label", "a b", "", 'invalid label key: "a b": '),
        (
            "label",
            "App",
            "Sandbox-Router",
            'restricted system label value: "App"="Sandbox-Router" is not',
        ),
        (
            "label",
            "team",
            "",
            "label \"team\" must have a domain prefix (e.g. 'sandbox.users.io/my-label')",
        ),
        (
            "label",
            "evilsandbox.users.io/a",
            "",
            'label domain "evilsandbox.users.io" is not in the allowlist',
        ),
        (
            "label",
            "sandbox.users.io/a",
            "-",
            'invalid label value: "-" does not match allowed pattern: ',
        ),
        ("annotation", "/", "", 'invalid annotation key: "/": '),
        (
            "annotation",
            "node.kubernetes.io/a",
            "",
            'restricted system domain: "node.kubernetes.io/a" is',
        ),
        ("annotation", "agents.x-k8s.io/a", "", "restricted system domain: "),
        ("annotation", "k8s.v1.cni.cncf.io/networks", "", 'annotation domain "k8s.v1.cni.cncf.io"'),
        ("annotation", "consul.hashicorp.com/connect-inject", "", "annotation domain "),
        ("annotation", "evilsandbox.users.io/a", "", "annotation domain "),
        ("annotation", "note", "", 'annotation "note" must have a domain prefix'),
        (
            "annotation",
            "io.katacontainers.config.hypervisor.path",
            "",
            'annotation "io.katacontainers.config.hypervisor.path" must have a domain prefix',
        ),
    ],
)
def test_refused_metadata(sort, key, value, fault):
    reason, message = rejection(
        check_pod_metadata, asking(**{f"{sort}s": {key: value}}), MetadataDomains()
    )
    assert reason == "InvalidMetadata"
    assert message.startswith(
        f'invalid additionalPodMetadata: failed to validate {sort} "{key}": {fault}'
    )


def test_allowed_metadata_is_merged_with_the_templates():
    notes = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "sandbox.users.io/a": "",
    }
    wanted = asking(labels={"sub.sandbox.users.io/a": "same"}, annotations=notes)
    check_pod_metadata(wanted, MetadataDomains())
    result = pod_metadata_for(
        wanted, PodMetadata(labels={"sub.sandbox.users.io/a": "same", "app": "x"}), ""
    )
    assert result == PodMetadata(
        labels={"sub.sandbox.users.io/a": "same", "app": "x"}, annotations=notes
    )


def test_overriding_the_templates_metadata_is_a_permanent_error():
    assert rejection(
        pod_metadata_for, asking(labels={"k": "new"}), PodMetadata(labels={"k": "old"}), ""
    ) == (
        "InvalidMetadata",
        'metadata override conflict: label "k" is defined in template with value "old",'
        ' but claim requests "new"',
    )


def test_the_operators_lists_replace_the_defaults_and_are_reread(tmp_path, monkeypatch):
    monkeypatch.setattr("controller.allowed_domains._REREAD_SECONDS", -1)
    (tmp_path / "allowed-label-domains").write_bytes(
        b"\xef\xbb\xbfExample.com, b.io\r\n\r\nc.io\r\n"
    )
    domains = MetadataDomains(tmp_path)
    assert domains.labels == ("example.com", "b.io", "c.io")
    (tmp_path / "allowed-annotation-domains").write_text("istio.io")
    check_pod_metadata(asking(annotations={"sidecar.istio.io/inject": "true"}), domains)
    assert (
        "not in the allowlist"
        in rejection(check_pod_metadata, asking(annotations={"b.io/a": ""}), domains)[1]
    )


def pod():
    secret = {"name": "OLD", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    return {
        "initContainers": [{"name": "init", "envFrom": [{"secretRef": {"name": "s"}}]}],
        "containers": [{"name": "main", "env": [secret, {"name": "LAST", "value": "1"}]}],
    }


def variable(name, container=""):
    return EnvVar(name=name, value="v", container_name=container)


def test_variables_are_appended_or_replaced_in_place():
    spec = pod()
    inject_env(
        spec,
        [variable("A"), variable("B", "main"), variable("OLD"), variable("C", "init")],
        "Overrides",
    )
    assert [entry["name"] for entry in spec["containers"][0]["env"]] == ["OLD", "LAST", "B", "A"]
    assert spec["containers"][0]["env"][0] == {"name": "OLD", "value": "v"}
    assert spec["initContainers"][0]["env"] == [{"name": "C", "value": "v"}]


@pytest.mark.parametrize(
    ("policy", "variables", "text"),
    [
        ("Disallowed", [variable("A")], "injection is not allowed by the template policy"),
        (
            "Overrides",
            [variable("A", "x")],
            'target container "x" not found in template for environment variable "A"',
        ),
        ("Allowed", [variable("A", "init")], 'container "init" uses EnvFrom sources'),
        (
            "Allowed",
            [variable("OLD")],
            'override is not allowed by the template policy for variable "OLD"',
        ),
        ("Allowed", [variable("A"), variable("A")], 'for variable "A"'),
    ],
)
def test_refused_variables(policy, variables, text):
    reason, message = rejection(inject_env, pod(), variables, policy)
    assert reason == "EnvVarsInjectionRejected"
    assert text in message


def test_volumes_are_appended_or_replaced_in_place():
    larger = volume("a", "9Gi")
    result = merge_volumes([volume("a"), volume("b")], [volume("c"), larger], "Overrides")
    assert result == (larger, volume("b"), volume("c"))


@pytest.mark.parametrize(
    ("own", "asked", "policy", "text"),
    [
        (
            ["a", "a"],
            [],
            "Allowed",
            "invalid volume claim templates in template: "
            'invalid volume claim templates: duplicate name "a"',
        ),
        (
            [""],
            ["b"],
            "Allowed",
            "failed to merge volume claim templates: template:"
            " invalid volume claim templates: name at index 0 is empty",
        ),
        ([], ["b", "b"], "Disallowed", 'claim: invalid volume claim templates: duplicate name "b"'),
        ([], ["b"], "Disallowed", "volume claim templates are disallowed by the template"),
        (["a"], ["a"], "Allowed", 'forbidden by the template: cannot override template volume "a"'),
    ],
)
def test_refused_volumes(own, asked, policy, text):
    reason, message = rejection(
        merge_volumes, list(map(volume, own)), list(map(volume, asked)), policy
    )
    assert reason == "VolumeClaimTemplatesError"
    assert message.endswith(text)
