import copy
import json
import pickle
from collections.abc import Sequence
from datetime import UTC, datetime

import pytest

from api import (
    NO_ITEMS,
    Condition,
    LabelSelector,
    LabelSelectorRequirement,
    MalformedObject,
    Model,
    ObjectMeta,
    Pod,
    Resource,
    Sandbox,
    Status,
    unpack,
)
from api.mergepatch import diff, merge
from api.model import to_wire
from api.sandboxes.names import name_hash
from tests.support import sandbox


class Nested(Model):
    table: dict[str, list[int]]


def test_objects_are_read_only_all_the_way_down():
    pod = Pod.decode(b'{"metadata": {"name": "a", "labels": {"k": "v"}}}')
    nested = Nested(table={"a": [1]})
    with pytest.raises(AttributeError):
        pod.metadata.name = "b"
    with pytest.raises(TypeError, match="read-only"):
        pod.labels["k"] = "w"
    with pytest.raises(TypeError, match="read-only"):
        nested.table["a"].append(2)
    writable = copy.deepcopy(nested.table)
    writable["a"].append(2)
    assert (writable, nested.table) == ({"a": [1, 2]}, {"a": [1]})


def test_pod_specs_pass_through_and_are_stored_once():
    manifest = sandbox().manifest()
    manifest["spec"]["podTemplate"]["spec"]["fromTheFuture"] = {"x": [1]}
    first, second = (Sandbox.decode(json.dumps(manifest).encode()) for _ in range(2))
    assert first.manifest() == manifest
    assert first.spec.pod_template.spec is second.spec.pod_template.spec
    unpack(first.spec.pod_template.spec).clear()
    assert unpack(first.spec.pod_template.spec)["fromTheFuture"] == {"x": [1]}


def test_a_malformed_object_names_the_field():
    with pytest.raises(MalformedObject, match=r"\$\.status\.phase"):
        Pod.decode(b'{"metadata": {}, "status": {"phase": 3}}')


@pytest.mark.parametrize(
    ("kind", "plural"),
    [("Box", "boxes"), ("Policy", "policies"), ("Gateway", "gateways"), ("Class", "classes")],
)
def test_plurals(kind, plural):
    class Declared(Resource, group="example.com", version="v1", kind=kind):
        pass

    assert Declared.info.qualified_name == f"{plural}.example.com"
    assert Declared(metadata=ObjectMeta(name="a")).manifest()["kind"] == kind


def test_a_transition_time_moves_only_on_a_flip():
    times = [datetime(2030, 1, day, tzinfo=UTC) for day in (1, 2, 3)]
    status = Status().with_conditions(
        [Condition.false("Ready", "A"), Condition.true("Other", "A")], 1, times[0]
    )
    status = status.with_conditions([Condition.false("Ready", "B")], 2, times[1])
    assert (status.since("Ready"), status.condition("Ready").observed_generation) == (times[0], 2)
    status = status.with_conditions([Condition.true("Ready", "C", "x" * 40000)], 2, times[2])
    assert (status.since("Ready"), status.since("Other")) == (times[2], times[0])
    assert len(status.condition("Ready").message) == 32768


def test_a_diff_is_the_patch_that_gives_the_new_value():
    old = {"same": 1, "gone": 1, "deep": {"a": 1, "b": 2}, "list": [1, 2]}
    new = {"same": 1, "deep": {"a": 1, "c": {}}, "list": [1], "added": False}
    assert diff(old, new) == {
        "gone": None,
        "deep": {"b": None, "c": {}},
        "list": [1],
        "added": False,
    }
    assert merge(old, diff(old, new)) == new


@pytest.mark.parametrize(
    ("name", "digest"),
    [("my-sandbox", "374de8f5"), ("sandbox-633", "004575dd"), ("test-warmpool", "abdcc27b")],
)
def test_name_hashes_match_those_in_live_clusters(name, digest):
    assert name_hash(name) == digest


class Counts(Model):
    replicas: int = 0
    on: bool = False
    note: str | None = None
    names: Sequence[str] = NO_ITEMS
    limit: int | None = 1


def test_a_default_is_sent_if_it_was_written_and_only_then():
    assert to_wire(Counts()) == to_wire(Counts(limit=None)) == {}
    assert to_wire(pickle.loads(pickle.dumps(Counts(on=False)))) == {"on": False}
    assert to_wire(Counts(replicas=0, note=None, names=())) == {"replicas": 0, "names": []}
    assert to_wire({"in": [Counts(on=False).replace(note="a")]}) == {
        "in": [{"on": False, "note": "a"}]
    }
    assert to_wire(copy.deepcopy(Counts(on=False))) == {"on": False}
    assert Counts(on=False, names=("a",)) == Counts(names=["a"])


@pytest.mark.parametrize(
    ("operator", "values", "chosen"),
    [("In", ["x"], "x"), ("NotIn", ["x"], "y-"), ("Exists", [], "xy"), ("DoesNotExist", [], "-")],
)
def test_a_label_selector_chooses_as_kubernetes_does(operator, values, chosen):
    rule = LabelSelectorRequirement(key="k", operator=operator, values=values)
    selector = LabelSelector(match_labels={"a": "b"}, match_expressions=[rule]).selector()
    labels = {"x": {"k": "x"}, "y": {"k": "y"}, "-": {}}
    assert "".join(n for n, each in labels.items() if selector.matches(each | {"a": "b"})) == chosen
    assert not any(map(selector.matches, labels.values()))
    with pytest.raises(ValueError, match="values"):  # or In with none would choose everything
        LabelSelector(match_expressions=[rule.replace(values=[] if values else ["x"])]).selector()


def test_a_sandbox_is_never_stored_with_an_empty_list_of_volumes():
    spec = sandbox(volume_claim_templates=(), operating_mode="Running").manifest()["spec"]
    assert spec.keys() == {"podTemplate", "operatingMode"}
