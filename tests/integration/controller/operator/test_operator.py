"""An author's program: its flags, its manifests, and its own permissions in tests."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import aiohttp
import pytest
import structlog
import yaml
from banner import Banner, BannerSpec, operator

from api import ConfigMap, Forbidden, Lease, Namespace, ObjectMeta, Resource, Secret
from api.client.apply import apply
from api.kinds.apps_v1 import Deployment
from controller import Controller, Defaulter, Operator, Permission, Validator, child_of
from envtest import Campaign, Cluster, Env, Workload
from envtest.control_plane import free_ports
from tests.support import restricted_kubeconfig
from tests.support.gadgets import Gadget, gadget, until
from tests.support.mirrors import MIRRORS

BANNER = Path(__file__).parents[4] / "examples/banner/banner.py"


def printed(operator, capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        operator.main(arguments)
    structlog.reset_defaults()
    out, err = capsys.readouterr()
    return ended.value.code, [*yaml.safe_load_all(out)], err


@pytest.fixture
async def alone():
    """An operator that watches every namespace would meet what other tests have left."""
    async with Cluster(crds=[Banner]) as cluster, Env(cluster) as env:
        yield env


@pytest.mark.parametrize("namespaced", [False, True])
async def test_it_runs_under_the_rbac_that_it_prints(alone, tmp_path, capsys, namespaced):
    env = alone
    capsys.readouterr()
    flags = ["--image=localhost/b:1", f"--namespace={env.namespace}", f"--namespaced={namespaced}"]
    _, objects, _ = printed(operator, capsys, "manifests", *flags, "--env=A=$(B),c,B=2")
    for each in objects:
        await apply(env.client, each)
    [container] = (await env.find(Deployment, "banner")).spec.template.spec.containers
    assert [(each.name, each.value) for each in container.env] == [("A", "$$(B),c"), ("B", "2")]
    assert any(each["kind"] == "ClusterRole" for each in objects) != namespaced

    kubeconfig, (metrics, probes) = (
        await restricted_kubeconfig(env, tmp_path, "banner"),
        free_ports(2),
    )
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, BANNER, *container.args, f"--kubeconfig={kubeconfig}"),
        f"--leader-election-namespace={env.namespace}",
        f"--metrics-bind-address=127.0.0.1:{metrics}",
        f"--health-probe-bind-address=127.0.0.1:{probes}",
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        made = await env.create(Banner(metadata=ObjectMeta(name="b"), spec=BannerSpec(text="x")))
        await env.until(made, lambda found: found.status.holds("Ready"))
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            await http.get(f"http://127.0.0.1:{probes}/readyz")
            text = await (await http.get(f"http://127.0.0.1:{metrics}/metrics")).text()
        assert 'leader_election_master_status{name="banner"} 1.0' in text
    finally:
        process.send_signal(signal.SIGTERM)
        _, log = await process.communicate()
    assert process.returncode == 0
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}, log.decode()
    assert (await env.find(Lease, "banner")).spec.holder_identity == ""


async def nothing(obj, ctx):
    return obj


def test_its_rbac_and_webhooks_reach_no_further_than_they_must(capsys):
    operator = Operator(
        "op",
        crds=[Gadget],
        permissions=[Permission(ConfigMap, "get", names=["settings"])],
        controllers=[Controller(Deployment, nothing, writes_status=False)],
        webhooks=[Validator(Gadget, nothing), Defaulter(ConfigMap, nothing)],
    )
    _, objects, _ = printed(operator, capsys, "manifests", "--image=i")
    found = {each["kind"]: each for each in objects}
    granted = {
        (kind, *rule["resources"], *rule["verbs"], *rule.get("resourceNames", ()))
        for kind in ("Role", "ClusterRole")
        for rule in found[kind]["rules"]
    }
    configurations = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")
    assert granted == {
        ("Role", "leases", "create"),
        ("Role", "leases", "get", "patch", "op"),
        ("Role", "leases", "get", "patch", "op-shards"),
        ("ClusterRole", "leases", "get", "list", "watch"),
        ("Role", "secrets", "create"),
        ("Role", "secrets", "get", "patch", "op-webhook-ca"),
        ("ClusterRole", "deployments", "get", "list", "watch"),
        ("ClusterRole", "configmaps", "get", "settings"),
        ("ClusterRole", "events", "create", "patch"),
        ("ClusterRole", *configurations, "get", "patch", "op.op-system"),
    }
    [own], [built_in] = (
        found[f"{k}WebhookConfiguration"]["webhooks"] for k in ("Validating", "Mutating")
    )
    assert (own["namespaceSelector"], own["failurePolicy"]) == ({}, "Fail")
    assert built_in["namespaceSelector"]["matchExpressions"][0]["values"] == [
        "op-system",
        "kube-system",
    ]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["manifests"], 2, "--image"),
        (["manifests", "--image=i", "--sharding"], 2, "sharded=True"),
        (["manifest"], 2, "unexpected argument"),
        (["rbac", "--namespace=A"], 1, "the name of one namespace"),
        (
            ["--kubeconfig=/none", "--metrics-bind-address=0", "--health-probe-bind-address=0"],
            1,
            "/none",
        ),
    ],
)
def test_a_bad_command_line_is_one_line(capsys, arguments, code, cause):
    ran, objects, err = printed(Operator("op"), capsys, *arguments)
    assert (ran, objects, len(err.splitlines())) == (code, [], 1)
    assert cause in err


@pytest.mark.parametrize("declared", [False, True])
async def test_in_a_test_it_has_only_the_permissions_that_it_declares(env, declared):
    outcomes = []

    async def reconcile(obj, ctx):
        try:
            outcomes.append(await ctx.fetch(Secret, obj.key))
        except Forbidden:
            outcomes.append("forbidden")

    needs = [Permission(Secret, "get", names=["g"])] if declared else []
    controller = Controller(Gadget, reconcile, permissions=needs)
    await env.start(Operator("op", crds=[Gadget], controllers=[controller]))
    await env.create(gadget())
    await until(env, lambda: outcomes)
    assert outcomes == [None if declared else "forbidden"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["late@patch-secrets.1", "kill@delete-secrets.1"])
async def test_a_campaign_follows_children_into_other_namespaces(cluster, fault):
    async def come_and_go(env):
        there = await env.add_namespace("there", {"mirror": env.namespace})
        going, _ = await env.create(gadget("going")), await env.create(gadget("staying"))
        copy = await env.until_exists(Secret, "going", there)
        await env.delete(going)
        await env.until_gone(copy)

    campaign = Campaign.of(MIRRORS, Workload("w", come_and_go))
    outcome = await campaign.run(cluster, f"w/{fault}")
    assert (outcome.struck, outcome.violations) == (True, []), outcome.evidence
    assert [text.partition(" {")[0] for text in outcome.end_state] == [
        "Gadget staying",
        "Secret staying",
    ]
    assert '"namespace": "<namespace>-there"' in outcome.end_state[1]


async def test_what_setup_adds_decides_the_scope_of_a_test_too(env):
    def setup(manager):
        manager.add(Controller(Namespace, nothing_at_all, writes_status=False))

    async def nothing_at_all(obj, ctx):
        pass

    assert (await env.start(Operator("op", setup=setup))).namespace is None


@pytest.mark.slow  # the API server takes up to 30 s
async def test_an_operator_can_own_children_right_after_its_crd_is_installed(env):
    class Earlier(Resource, group="owners.example.com", version="v1"):
        pass

    class Later(Resource, group="owners.example.com", version="v1"):
        pass

    refused = []

    async def reconcile(owner, ctx):
        try:
            await ctx.ensure(ConfigMap(metadata=child_of(owner)))
        except Forbidden as error:
            refused.append(error)

    for kind in (Earlier, Later):  # the first child makes admission list the kinds
        controller = Controller(kind, reconcile, owns=[ConfigMap])
        await env.start(Operator("owners", crds=[kind], controllers=[controller]))
        owner = await env.create(kind(metadata=ObjectMeta(name=kind.info.plural)))
        await env.settled()
        assert refused == []
        assert await env.owned_by(owner, ConfigMap)
