"""Whatever the API server admits is served, shown and deleted, and nothing raises."""

import contextlib

import pytest
import structlog
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from api import AlreadyExists, Invalid, Key, Namespace, SandboxWarmPool
from api.client.client import collection_path
from controller import Manager, Settings, add_sandbox_controllers
from envtest import Cluster, Env
from envtest.simulated import SimulatedNode
from tests.support import (
    claim,
    ctl,
    pod_of,
    pool,
    ready,
    ready_pool,
    said,
    sandbox,
    short_form,
    template,
)
from tests.support.schema_values import INT64, integers, names, quantities, times


def drawn(count, *strategies):
    """Seeded, as the other property tests are. Hypothesis cannot drive a test that has fixtures."""
    found = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(st.tuples(*strategies))
    def draw(values):
        found.append(values)

    draw()
    return found


async def create(env, obj, spec):
    """None if it is refused. The reply is not decoded, as that is under test."""
    obj = obj.replace(metadata=obj.metadata.replace(namespace=env.namespace))
    manifest = obj.manifest()
    manifest["spec"] = manifest.get("spec", {}) | spec
    with contextlib.suppress(Invalid):
        await env.client.request("POST", collection_path(obj.info, env.namespace), manifest)
        return await env.get(obj)
    return None


@pytest.fixture
def crashes():
    with structlog.testing.capture_logs() as logs:
        yield lambda: [line for line in logs if "exception" in line or "malformed" in line["event"]]


async def test_admitted_times_integers_quantities_and_names(sandboxes, crashes):
    env, made = sandboxes, []
    await ready_pool(env, 0, template(service=True))
    values = drawn(25, names, times, integers(0), quantities)
    for number, (name, time, count, amount) in enumerate(values):
        lifecycle = {"shutdownTime": time, "ttlSecondsAfterFinished": count}
        resources = {"cpu": amount, "ephemeralStorage": amount}
        with contextlib.suppress(AlreadyExists):
            made.append(await create(env, claim(name), {"lifecycle": lifecycle}))
            made.append(await create(env, pool(name), {"readinessGracePeriodSeconds": count}))
        made.append(await create(env, sandbox(f"box-{number}"), {"shutdownTime": time}))
        made.append(await create(env, short_form(f"timed-{number}"), {"shutdownTime": time}))
        made.append(await create(env, short_form(f"sized-{number}"), {"resources": resources}))
    made = [obj for obj in made if obj]
    assert len(made) > 3 * len(values)

    for obj in made:
        if isinstance(obj, SandboxWarmPool):
            await env.until(obj, lambda p: p.status.ready_replicas == 1)
        else:
            await env.until(
                obj,
                lambda o: (
                    o.ready
                    or "Expired" in o.status.reason("Ready")
                    or ("sized" in o.name and o.status.conditions)
                ),
            )
    ran = await ctl(env, "status")
    assert (ran.code, ran.err) == (0, "")
    assert crashes() == []


async def test_the_longest_ttl_and_grace_period_mean_never(sandboxes, crashes):
    env = sandboxes
    await ready_pool(env, 0)
    kept = await create(env, claim(), {"lifecycle": {"ttlSecondsAfterFinished": INT64}})
    await env.until(kept, lambda c: c.ready)
    await env.node.succeed(await pod_of(env, kept))
    await env.until(kept, lambda c: c.status.holds("Finished"))
    patient = await create(env, pool("patient"), {"readinessGracePeriodSeconds": INT64})
    await env.until(patient, lambda p: p.status.ready_replicas == 1)
    await env.settled()
    assert "PodSucceeded" in await said(env, "status")
    assert crashes() == []


@pytest.mark.slow
async def test_a_short_form_with_the_year_zero_can_be_deleted():
    async with Cluster(controller_manager=True) as cluster, Env(cluster) as env:
        env.timeout = 40  # a namespace takes 5 s or more to go
        manager = Manager(cluster.kubeconfig)
        add_sandbox_controllers(manager, Settings(policies=True, dedicated_namespaces=True))
        manager.add(SimulatedNode(manager.client).controller())
        await env.run(manager)
        short = await ready(env, short_form(dedicated_namespace=True))
        edit = '{"spec": {"shutdownTime": "0000-01-01T00:00:00Z"}}'
        where = ("-n", env.namespace, "sbx", short.name)
        await cluster.kubectl("patch", *where, "--type=merge", "-p", edit)
        await cluster.kubectl("delete", *where, "--timeout=40s")
        assert await env.client.find(Namespace, Key("", short.status.namespace)) is None
