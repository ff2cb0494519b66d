"""Templates and pools under a SandboxPolicy, and claims that choose one."""

import asyncio
import math

import pytest

from api import (
    EnvVar,
    FilesystemRules,
    Peer,
    Pod,
    PodMetadata,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
)
from api.sandboxes import names
from controller import Settings
from controller.allowed_domains import MetadataDomains
from envtest import faults
from tests.support import (
    claim,
    members,
    pod_of,
    policy,
    ready,
    ready_pool,
    sandbox_of,
    says,
    template,
    under,
    until_message,
    until_reason,
    whole,
    write_to,
)


@pytest.fixture
async def stocked(sandboxes):
    await sandboxes.create(policy("tight"))
    await sandboxes.create(policy("loose", network="internet"))
    await sandboxes.create(policy("files", filesystem=FilesystemRules()))
    await sandboxes.create(policy("unlisted", network="internet"))
    tpl = template(meta=under("tight", "loose, files,later"), env_vars_injection_policy="Allowed")
    return await ready_pool(sandboxes, 1, tpl)


async def pod_serving(env, bound):
    return await pod_of(env, await sandbox_of(env, bound))


async def test_the_policy_takes_the_place_of_the_templates_rules(env, stocked):
    pod = await pod_serving(env, await ready(env, claim()))
    assert pod.labels[names.POLICY] == "tight"
    assert names.TEMPLATE_HASH not in pod.labels
    assert (await whole(env, pod))["spec"]["dnsPolicy"] == "ClusterFirst"


async def test_a_choice_binds_to_the_warm_pod_before_ready(env, stocked):
    [warm] = await env.list(Pod)
    to_the_pod = lambda call: write_to(Pod, "PATCH")(call) and b"loose" in call.body  # noqa: E731
    rule = env.proxy.inject(to_the_pod, faults.refuse(500), math.inf)
    made = await env.until(await env.create(claim(meta=under("loose"))), lambda c: c.sandbox_key)
    await env.eventually(lambda: env.get(made), lambda c: says(c)[1] == "ReconcilerError")
    assert (await env.get(warm)).labels[names.POLICY] == "tight"

    rule.cancel()
    pod = await pod_serving(env, await env.until(made, lambda c: c.ready))
    assert (pod.uid, pod.labels[names.POLICY]) == (warm.uid, "loose")


async def test_a_claim_is_never_ready_on_the_strength_of_the_members_old_status(env, stocked):
    async with env.history(SandboxClaim) as versions:
        await ready(env, claim(meta=under("loose")))
    first = next(version for version in versions if version.sandbox_key)
    assert says(first) == ("False", "SandboxNotReady", 'SandboxPolicy "loose" is being applied')


async def test_a_choice_with_other_filesystem_rules_starts_cold(env, stocked):
    bound = await ready(env, claim(meta={"annotations": {names.POLICY: "files"}}))
    assert (await sandbox_of(env, bound)).launch_type == "cold"
    [container] = (await whole(env, await pod_serving(env, bound)))["spec"]["containers"]
    assert container["command"][1].startswith("--filesystem=")


@pytest.mark.parametrize("chosen", ["unlisted", "", "tigh"])
async def test_any_other_choice_is_refused(env, stocked, chosen):
    made = await until_reason(env, await env.create(claim(meta=under(chosen))), "InvalidMetadata")
    assert "allows only tight, loose, files, later" in says(made)[2]
    assert await env.owned_by(made, Sandbox) == []


async def test_a_bound_claim_may_change_its_choice_but_only_within_the_list(env, stocked):
    pod = await pod_serving(env, bound := await ready(env, claim()))
    for chosen, why in (("unlisted", "allows only"), ("files", "same process, filesystem")):
        await env.patch(bound, {"metadata": under(chosen)})
        await until_message(env, bound, why)
        assert (await env.get(pod)).labels[names.POLICY] == "tight"
    await env.patch(bound, {"metadata": under("loose")})
    await env.until(bound, lambda c: c.ready)
    assert (await env.get(pod)).labels[names.POLICY] == "loose"


async def test_a_claim_waits_for_a_policy_that_is_allowed_but_missing(env, stocked):
    made = await until_reason(env, await env.create(claim(meta=under("later"))), "PolicyNotFound")
    await env.create(policy("later"))
    assert (await sandbox_of(env, await env.until(made, lambda c: c.ready))).launch_type == "warm"


async def test_a_claims_variables_cannot_get_ahead_of_the_filesystem_rules(env, stocked):
    variables = tuple(EnvVar(name=name, value="x") for name in ("LD_PRELOAD", "ON_NO_LIST"))
    made = await ready(env, claim(meta=under("files"), env=variables))
    [container] = (await whole(env, await pod_serving(env, made)))["spec"]["containers"]

    prefix = "SANDBOXD_COMMAND_ENV_"
    assert [each["name"] for each in container["env"]] == [prefix + v.name for v in variables]
    assert container["command"][2:] == [f"--command-env-prefix={prefix}"]


async def test_nor_can_they_reach_a_container_that_the_rules_do_not_bind(env, stocked):
    first = {"name": "first", "image": "any"}
    edit = {"spec": {"podTemplate": {"spec": {"initContainers": [first]}}}}
    await env.patch(await env.find(SandboxTemplate, "tpl"), edit)
    preload = EnvVar(name="LD_PRELOAD", value="x", container_name="first")
    made = await env.create(claim(meta=under("files"), env=(preload,)))
    await until_message(env, made, 'may set variables only in "main"')


async def test_a_member_of_an_earlier_release_is_replaced_and_never_served(env, stocked):
    [old] = await env.owned_by(stocked, Sandbox)
    rule = env.proxy.inject(write_to(Sandbox, "DELETE"), faults.refuse(500), math.inf)
    await env.patch(await pod_of(env, old), {"metadata": {"labels": {names.DNS_RULES: None}}})
    await env.patch(stocked, {"metadata": {"labels": {"look": "again"}}})  # as a restart would
    await env.eventually(
        lambda: asyncio.sleep(0, env.proxy.calls),
        lambda calls: any(map(write_to(Sandbox, "DELETE"), calls)),
    )
    assert (await sandbox_of(env, await ready(env, claim()))).name != old.name
    rule.cancel()
    await env.until_gone(old)


async def test_a_claim_cannot_choose_through_pod_labels_or_where_no_choice_is_offered(
    env, tmp_path
):
    (tmp_path / "allowed-label-domains").write_text("k8s.io")
    await env.start_sandbox_controllers(
        Settings(policies=True, metadata_domains=MetadataDomains(tmp_path))
    )
    await env.create(policy("loose"))
    await ready_pool(env)
    sly = claim("sly", additional_pod_metadata=PodMetadata(labels={names.POLICY: "loose"}))
    await until_message(env, await env.create(sly), "restricted system domain")
    await until_message(env, await env.create(claim(meta=under("loose"))), "allows no choice")


async def test_members_that_started_under_other_rules_are_replaced_and_never_served(env, stocked):
    [old] = await env.owned_by(stocked, Sandbox)
    rule = env.proxy.inject(write_to(Sandbox, "DELETE"), faults.refuse(500), math.inf)
    await env.patch(await env.find(SandboxPolicy, "tight"), {"spec": {"process": {"runAsUser": 9}}})
    await env.until(
        await env.find(SandboxPolicy, "tight"),
        lambda p: p.status.conditions[0].observed_generation == 2,
    )
    assert (await sandbox_of(env, await ready(env, claim()))).launch_type == "cold"
    rule.cancel()
    await members(
        env, stocked, lambda found: [m.ready and m.uid != old.uid for m in found] == [True]
    )


async def test_a_template_that_gains_a_policy_gets_new_members(sandboxes):
    env = sandboxes
    await env.create(policy())
    warm = await ready_pool(env, 2)
    earlier = await pod_serving(env, await ready(env, claim()))
    await env.patch(await env.find(SandboxTemplate, "tpl"), {"metadata": under()})
    await members(
        env,
        warm,
        lambda found: [m.ready and m.labels.get(names.POLICY) for m in found] == ["tight"] * 2,
    )
    assert names.TEMPLATE_HASH in (await env.get(earlier)).labels


async def test_a_cold_claim_has_cluster_dns_and_cannot_pose_as_a_peer(sandboxes):
    env = sandboxes
    await env.create(policy())
    await ready_pool(env, 0, template(meta={"annotations": {names.ALLOWED_POLICIES: "tight"}}))
    pod = await pod_serving(env, await ready(env, claim("database", meta=under())))
    assert (pod.name, names.PEER_NAME in pod.labels) == ("database", False)
    assert (await whole(env, pod))["spec"]["dnsPolicy"] == "ClusterFirst"


@pytest.mark.parametrize(
    ("own", "chosen", "start"),
    [
        ({"network": "internet"}, {}, "cold"),
        ({"allow_to": (Peer(sandbox="database"),)}, {"network": "internet"}, "cold"),
        ({"allow_to": (Peer(cidr="151.101.0.0/16"),)}, {"network": "internet"}, "warm"),
    ],
)
async def test_a_choice_that_closes_something_starts_cold(sandboxes, own, chosen, start):
    env = sandboxes
    await env.create(policy("own", **own))
    await env.create(policy("chosen", **chosen))
    await ready_pool(env, 1, template(meta=under("own", "chosen")))
    bound = await ready(env, claim(meta=under("chosen")))
    assert (await sandbox_of(env, bound)).launch_type == start
