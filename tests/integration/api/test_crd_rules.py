"""What a kind's markers have the real API server do, and the client's subresources."""

import re
from collections.abc import Sequence
from typing import Annotated

import pytest
from msgspec import Meta

from api import (
    NO_ITEMS,
    Invalid,
    LabelSelector,
    Model,
    ObjectMeta,
    Resource,
    TooManyRequests,
    crd_for,
    immutable,
    keyed_by,
    validation,
)
from api.kinds import core_v1 as core
from api.kinds.policy_v1 import PodDisruptionBudget, PodDisruptionBudgetSpec
from tests.support import ROOT, whole


class Port(Model):
    name: str
    number: Annotated[int, immutable()] | None = None


class Disk(Model):
    namespace: Annotated[str, immutable("a disk cannot move")] = ""


class Limits(Model):
    low: int = 0
    high: int = 5


Ordered = Annotated[Limits, validation("self.low <= self.high", "low is over high")]


class FleetSpec(Model):
    replicas: int = 0
    weight: Annotated[int, Meta(ge=1)] = 0
    bounds: Annotated[Ordered, validation("self.high < 10", "too high")] = Limits()
    ports: Annotated[Sequence[Port], keyed_by("name"), Meta(max_length=8)] = NO_ITEMS
    disk: Disk | None = None
    selector: LabelSelector = LabelSelector()


class FleetStatus(Model):
    replicas: int = 0


class Fleet(Resource, group="test.example.com", version="v1", scalable=True):
    spec: FleetSpec = FleetSpec()
    status: FleetStatus = FleetStatus()


class BetaFleet(Fleet, kind="Fleet", group="test.example.com", version="v1beta1"):
    pass


@pytest.fixture(autouse=True)
async def fleets(env):
    await env.cluster.install(crd_for(Fleet, BetaFleet))


def fleet(**spec):
    return Fleet(metadata=ObjectMeta(name="f"), spec=FleetSpec(**spec))


async def test_the_server_fills_in_defaults_and_serves_each_version(env):
    made = await env.create(Fleet(metadata=ObjectMeta(name="f")))
    stored = await whole(env, made)
    assert stored["spec"] == {"replicas": 0, "bounds": {"low": 0, "high": 5}}
    assert "status" not in stored
    assert (await env.find(BetaFleet, "f")).uid == made.uid
    assert (await env.client.scale(await env.find(BetaFleet, "f"), 2)).spec.replicas == 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"bounds": {"low": 6}}, "low is over high"),
        ({"bounds": {"high": 10}}, "too high"),
        ({"ports": [{"name": "a", "number": 1}, {"name": "a", "number": 1}]}, "Duplicate"),
        ({"ports": [{"name": "a", "number": 2}]}, "cannot be changed"),
        ({"ports": [{"name": "a"}]}, "number: it cannot be changed"),
        ({"disk": {"namespace": "b"}}, "a disk cannot move"),
        ({"disk": {"namespace": None}}, "spec.disk.namespace: a disk cannot move"),
        ({"disk": None}, "a disk cannot move"),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}, "Unsupported"),
    ],
)
async def test_a_rule_refuses_an_edit(env, spec, message):
    made = await env.create(fleet(ports=[Port(name="a", number=1)], disk=Disk(namespace="a")))
    with pytest.raises(Invalid, match=message):
        await env.patch(made, {"spec": spec})
    await env.patch(made, {"spec": {"ports": [{"name": "b", "number": 2}]}})


async def test_a_scalable_kind_scales(env):
    made = await env.create(fleet(replicas=2))
    await env.patch(made, {"status": {"replicas": 1}}, subresource="status")
    scale = await env.client.get_scale(made)
    assert (scale.spec.replicas, scale.status.replicas) == (2, 1)
    await env.client.scale(made, 0)
    assert (await whole(env, made))["spec"]["replicas"] == 0


async def test_an_eviction_obeys_a_budget(env):
    spec = core.PodSpec(containers=[core.Container(name="a", image="a")])
    pod = await env.create(core.Pod(metadata=ObjectMeta(name="p"), spec=spec))
    await env.until(pod, lambda found: found.status.holds("Ready"))
    everything = PodDisruptionBudgetSpec(min_available=1, selector=LabelSelector())
    budget = await env.create(PodDisruptionBudget(metadata=ObjectMeta(name="b"), spec=everything))
    with pytest.raises(TooManyRequests, match="disruption budget"):
        await env.client.evict(pod)
    await env.delete(budget)
    await env.client.evict(pod)
    await env.until_gone(pod)


async def test_the_examples_of_the_page_on_kinds_are_admitted(env):
    blocks, names = (
        re.findall("```python\n(.*?)```", (ROOT / "docs/kinds.md").read_text(), re.S),
        {},
    )
    for block in blocks[:2]:
        exec(block, names)
    await env.create(names["web"])
    await env.cluster.install(kind := names["KeyCache"])
    spec = names["CacheSpec"](engine="redis", replicas=2)
    with pytest.raises(Invalid, match="needs a disk"):
        await env.create(kind(metadata=ObjectMeta(name="c"), spec=spec))
