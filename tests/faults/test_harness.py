"""The harness itself: it reports each sort of violation, and serves anyone's controller."""

import sys

import pytest

from api import ConfigMap, NetworkPolicy, ObjectMeta, PersistentVolumeClaim, Pod, Sandbox
from controller import child_of
from envtest import Campaign, Trial, Workload, run_campaign
from tests.faults import invariants
from tests.faults.suite import CAMPAIGN, OBSERVED
from tests.support import claim, plain_pod, pool, sandbox, volume

# Copies a ConfigMap. Told to be careless, it names the copy at random, so a retry makes another.
COPIER = """
import secrets, sys, uvloop
from api import ConfigMap
from controller import Controller, Manager, child_of

kubeconfig, namespace, careless = sys.argv[1:]

async def reconcile(source, ctx):
    if source.name == "source" and not ctx.cache.owned_by(source, ConfigMap):
        name = f"copy-{secrets.token_hex(4)}" if careless else "copy"
        await ctx.create(ConfigMap(metadata=child_of(source, name).replace(generate_name="copy-")))

manager = Manager(kubeconfig, namespace=namespace)
manager.add(Controller(ConfigMap, reconcile, owns=[ConfigMap]))
uvloop.run(manager.run())
"""


def copier(careless):
    async def copy(env):
        source = await env.create(ConfigMap(metadata=ObjectMeta(name="source")))
        await env.eventually(lambda: env.owned_by(source, ConfigMap))

    def command(launch):
        return [sys.executable, "-c", COPIER, launch.kubeconfig, launch.namespace, careless]

    return Campaign(command, [ConfigMap], [Workload("copy", copy)], patience_seconds=6)


@pytest.mark.slow
async def test_a_sound_controller_of_another_kind_passes(cluster):
    outcome = await copier("").run(cluster, "copy/late@post-configmaps.1")
    assert (outcome.violations, outcome.struck) == ([], True)


@pytest.mark.slow
def test_the_command_prints_the_seed_of_a_leak_and_keeps_the_evidence(tmp_path, capsys):
    seed = "copy/late@post-configmaps.1"
    assert run_campaign(copier("careless"), [seed, f"--evidence={tmp_path}"], crds=()) == 1
    printed = capsys.readouterr().out
    assert f"Failed seed: {seed}" in printed
    assert "the end state is not a clean run's" in printed
    [evidence] = tmp_path.iterdir()
    assert evidence.read_text().count("POST configmaps") == 2
    assert "late@post-configmaps.1 struck controller-1" in evidence.read_text()


@pytest.mark.slow
def test_a_seed_that_never_strikes_does_not_pass(capsys):
    assert run_campaign(copier(""), ["copy/kill@post-pods.1"], crds=()) == 1
    assert (
        "did not strike. The run's last points were: post-configmaps.1" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("seed", "cause"),
    [
        ("fil/kill@post-pods.1", "no workload is called 'fil'"),
        ("fill/kil@post-pods.1", "no fault is called 'kil'"),
        ("fill/kill@post-pods", "is not FAULT@POINT.NUMBER"),
        ("fill/cut@post-pods.1", "cut strikes at an event"),
    ],
)
def test_a_mistyped_seed_is_refused(seed, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_campaign(CAMPAIGN, [seed])
    assert cause in capsys.readouterr().err


async def test_a_controller_that_exits_is_a_violation(cluster):
    campaign = Campaign(lambda _: ["sh", "-c", "echo broken; exit 3"], [], CAMPAIGN.workloads)
    outcome = await campaign.run(cluster, "fill")
    assert outcome.violations == ["did not finish: controller-1 exited with 3: broken"]


async def test_a_missing_program_and_a_workload_that_raises_are_violations_too(cluster):
    missing = Campaign(lambda _: ["/no/such/program"], [], CAMPAIGN.workloads)
    [violation] = (await missing.run(cluster, "fill")).violations
    assert violation == "did not finish: cannot run /no/such/program: No such file or directory"

    async def trip(env):
        raise KeyError("oops")

    tripping = Campaign(copier("").command, [ConfigMap], [Workload("trip", trip)])
    outcome = await tripping.run(cluster, "trip")
    assert outcome.violations[0] == "did not finish: KeyError('oops')"
    assert "Log of controller-1" in outcome.evidence


async def share_a_sandbox(env):
    box = await env.create(sandbox())
    for name in ("first", "second"):
        status = {"status": {"sandbox": {"name": box.name}}}
        await env.patch(await env.create(claim(name)), status, subresource="status")


async def delete_a_volume_in_use(env):
    box = await env.create(sandbox())
    data = PersistentVolumeClaim(metadata=child_of(box, "data"), spec=volume().spec)
    await env.client.delete(await env.create(data))


async def overfill_a_pool(env):
    warm = await env.create(pool(replicas=1))
    for name in ("first", "second"):
        await env.create(Sandbox(metadata=child_of(warm, name), spec=sandbox().spec))


async def take_a_pods_policy(env):
    spec = {"podSelector": {"matchLabels": invariants.CONFINED}}
    policy = await env.create(NetworkPolicy(metadata=ObjectMeta(name="policy"), spec=spec))
    await plain_pod(env, "pod", labels=invariants.CONFINED)
    await env.client.delete(policy)
    await env.until(await env.find(Pod, "pod"), lambda pod: pod.ready)


@pytest.mark.parametrize(
    ("misdeed", "invariant"),
    [
        (share_a_sandbox, invariants.no_sandbox_serves_two_claims),
        (delete_a_volume_in_use, invariants.no_volume_in_use_is_deleted),
        (overfill_a_pool, invariants.no_pool_creates_past_its_target),
        (take_a_pods_policy, invariants.no_pod_runs_without_its_policy),
    ],
)
async def test_each_misdeed_breaks_its_own_invariant(cluster, misdeed, invariant):
    async with Trial(cluster, None, OBSERVED) as env:
        await misdeed(env)
        await env.eventually(env.observer.is_current)
        history = env.history_so_far()
    assert [each for each in invariants.INVARIANTS if any(each(history))] == [invariant]
