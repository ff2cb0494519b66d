"""Templates and their NetworkPolicies. Isolation fails closed."""

import math
from ipaddress import ip_address

import pytest

from api import NetworkPolicy, NetworkRules, ObjectMeta, Pod, SandboxTemplate, unpack
from api.sandboxes import names
from controller import Settings, controller_reference
from envtest import faults
from tests.support import (
    claim,
    pod_of,
    pod_template,
    pool,
    ready,
    ready_pool,
    sandbox_of,
    template,
    until_message,
    write_to,
    writes,
)

POLICY = "tpl-network-policy"
SELECTOR = {"matchLabels": {names.TEMPLATE_HASH: names.name_hash("tpl")}}


def successor_of(policy):
    return f"{POLICY}-kept-{names.name_hash(policy.uid)}"


async def watch_cover(env):
    """Returns the number of policies after each change to them, in the server's order."""
    counts, manager = [], env.manager()
    policies = manager.cache.track(NetworkPolicy)
    policies.subscribe(lambda _: counts.append(len(policies.store)))
    await env.run(manager)
    return counts


async def test_the_default_policy_admits_the_router_and_closes_private_ranges(env):
    await env.start_sandbox_controllers(Settings(blocked_cidrs=("203.0.113.0/24",)))
    tpl = await env.create(template())
    policy = await env.until_exists(NetworkPolicy, POLICY)
    router = {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": "agent-sandbox-system"}
        },
        "podSelector": {"matchLabels": {"app": "sandbox-router"}},
    }
    private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15"]
    metadata_services = ["192.0.0.0/24", "169.254.0.0/16", "168.63.129.16/32"]
    reserved = ["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3"]
    closed = [*private, *metadata_services, *reserved, "203.0.113.0/24"]
    closed_v6 = ["fc00::/7", "fec0::/10", "64:ff9b:1::/48", "2002::/16", "fe80::/10", "::/96"]
    through_nat64 = [
        f"{ip_address('64:ff9b::' + address)}/{96 + int(length)}"
        for address, length in (cidr.split("/") for cidr in closed)
    ]
    public = [
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": closed}},
        {"ipBlock": {"cidr": "::/0", "except": [*closed_v6, "ff00::/8", *through_nat64]}},
    ]
    assert unpack(policy.spec) == {
        "podSelector": SELECTOR,
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [router]}],
        "egress": [{"to": public}],
    }
    assert policy.metadata.owner_references == (controller_reference(tpl),)
    assert (policy.labels, policy.annotations) == ({}, {})
    assert (await env.get(tpl)).labels == SELECTOR["matchLabels"]


async def test_custom_rules_replace_the_default_and_settle(sandboxes):
    env = sandboxes
    rule = {
        "ports": [{"port": 53}],
        "to": [{"podSelector": {"matchLabels": {}, "matchExpressions": []}}],
    }
    await ready_pool(env, 1, template(network_policy=NetworkRules(egress=(rule, {"to": []}))))
    policy = await env.find(NetworkPolicy, POLICY)
    stored = {"ports": [{"port": 53, "protocol": "TCP"}], "to": [{"podSelector": {}}]}
    assert unpack(policy.spec)["egress"] == [stored, {}]
    assert "ingress" not in unpack(policy.spec)
    assert "PATCH networkpolicies" not in writes(env)

    await env.patch(
        await env.find(SandboxTemplate, "tpl"), {"spec": {"networkPolicy": {"egress": None}}}
    )
    deny_all = {"podSelector": SELECTOR, "policyTypes": ["Ingress", "Egress"]}
    await env.until(policy, lambda p: unpack(p.spec) == deny_all)
    await env.patch(policy, {"spec": {"ingress": [{}], "podSelector": {"matchLabels": {"x": "y"}}}})
    await env.until(policy, lambda p: unpack(p.spec) == deny_all)


async def test_unmanaged_removes_the_policy_and_pods_start_without_one(sandboxes):
    env = sandboxes
    await ready_pool(env)
    await env.patch(
        await env.find(SandboxTemplate, "tpl"), {"spec": {"networkPolicyManagement": "Unmanaged"}}
    )
    await env.eventually(lambda: env.list(NetworkPolicy), lambda policies: not policies)
    await env.create(pool("cold", replicas=0))
    box = await sandbox_of(env, await ready(env, claim(pool="cold")))
    assert "dnsPolicy" not in unpack(box.spec.pod_template.spec)


async def test_no_pod_starts_under_a_policy_that_was_refused(sandboxes):
    env = sandboxes
    bad = NetworkRules(egress=({"to": [{"ipBlock": {"cidr": "nonsense"}}]},))
    tpl = await env.create(template(network_policy=bad))
    await env.create(pool(replicas=0))
    waiting = await until_message(
        env, await env.create(claim()), f'waiting for NetworkPolicy "{POLICY}"'
    )
    assert waiting.status.reason("Ready") == "DependenciesNotReady"
    assert "nonsense" in (await env.until_event(tpl, "InvalidNetworkPolicy")).note
    await env.settled()
    assert await env.list(Pod) == []
    await env.patch(tpl, {"spec": {"networkPolicy": None}})
    await env.until(waiting, lambda c: c.ready)


async def test_a_foreign_policy_is_left_alone_and_holds_the_pods_back(sandboxes):
    env = sandboxes
    foreign = await env.create(
        NetworkPolicy(metadata=ObjectMeta(name=POLICY), spec={"podSelector": {}})
    )
    tpl = await env.create(template())
    warm = await env.create(pool())
    await env.until_event(tpl, "NetworkPolicyNotOwned")
    await env.settled()
    assert await env.list(Pod) == []
    assert await env.get(foreign) == foreign
    await env.delete(foreign)
    await env.until(warm, lambda p: p.status.ready_replicas == 1)


async def test_a_deleted_policy_is_replaced_without_a_gap(sandboxes):
    env = sandboxes
    await ready_pool(env)
    first, cover = await env.find(NetworkPolicy, POLICY), await watch_cover(env)
    await env.delete(first)
    await env.until_gone(first)
    await env.settled()
    [second] = await env.list(NetworkPolicy)
    assert (second.name, second.spec) == (POLICY, first.spec)
    assert min(cover) == 1


@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
async def test_sandboxes_stay_confined_after_their_template_is_deleted(sandboxes, propagation):
    env = sandboxes
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    box, policy = await sandbox_of(env, bound), await env.find(NetworkPolicy, POLICY)
    tpl, cover = await env.find(SandboxTemplate, "tpl"), await watch_cover(env)

    await env.client.delete(tpl, propagation=propagation)
    await env.until_gone(tpl)
    await env.until_gone(policy)
    await env.patch(box, {"spec": {"operatingMode": "Suspended"}})
    await env.until(box, lambda b: b.status.holds("Suspended"))
    await env.patch(box, {"spec": {"operatingMode": "Running"}})
    await env.until(box, lambda b: b.ready)

    [successor] = await env.list(NetworkPolicy)
    assert successor.spec == policy.spec
    await env.delete(successor)
    await env.until_gone(successor)
    [last] = await env.list(NetworkPolicy)
    assert (last.spec, min(cover)) == (policy.spec, 1)
    await env.delete(bound)
    await env.until_gone(last)


async def test_a_recreated_template_takes_over_from_the_successor(sandboxes):
    env = sandboxes
    await ready_pool(env)
    first, cover = await env.find(NetworkPolicy, POLICY), await watch_cover(env)
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    successor = await env.until_exists(NetworkPolicy, successor_of(first))
    second = await env.create(template())
    await env.until_gone(successor)
    assert len(await env.owned_by(second, NetworkPolicy)) == min(cover) == 1


async def test_an_unused_template_takes_its_policy_with_it(sandboxes):
    tpl = await sandboxes.create(template())
    policy = await sandboxes.until_exists(NetworkPolicy, POLICY)
    await sandboxes.delete(tpl)
    await sandboxes.until_gone(policy)
    assert await sandboxes.list(NetworkPolicy) == []


async def test_a_running_pod_cannot_hop_to_another_policy(sandboxes):
    env = sandboxes
    warm = await ready_pool(env)
    bound = await ready(env, claim())
    box = await sandbox_of(env, bound)
    await env.create(template("open", network_policy_management="Unmanaged"))
    await env.create(pool("open", "open", replicas=0))
    await env.patch(warm, {"spec": {"sandboxTemplateRef": {"name": "open"}}})
    await env.patch(bound, {"spec": {"warmPoolRef": {"name": "open"}}})
    await env.settled()
    assert (await env.get(box)).labels[names.TEMPLATE_HASH] == names.name_hash("tpl")

    await env.client.delete(bound, propagation="Orphan")
    await env.until_gone(bound)
    await env.settled()
    pod = await pod_of(env, box)
    assert pod.labels[names.TEMPLATE_HASH] == names.name_hash("tpl")
    await env.delete(pod)
    await until_message(env, box, "applies only under a pool or claim")


async def test_colliding_name_hashes_do_not_merge_policies(sandboxes):
    env = sandboxes
    await ready_pool(env, 1, template("t-upmijn"))
    second = await env.create(template("t-tqowvp", network_policy=NetworkRules(ingress=({},))))
    await env.create(pool("second", "t-tqowvp", replicas=0))
    await until_message(env, await env.create(claim(pool="second")), 'rename "t-tqowvp"')
    await env.until_event(second, "NameHashCollision")
    await env.settled()
    assert [policy.name for policy in await env.list(NetworkPolicy)] == ["t-upmijn-network-policy"]
    assert len(await env.list(Pod)) == 1


async def test_settings_that_defeat_the_policy_get_a_warning(sandboxes):
    risky = pod_template(hostNetwork=True, dnsPolicy="ClusterFirst")
    tpl = await sandboxes.create(template(pod_template=risky))
    for reason in ("HostNetwork", "ClusterDNSBlocked"):
        assert (await sandboxes.until_event(tpl, reason)).type == "Warning"


async def test_a_templates_own_label_is_restored(sandboxes):
    tpl = await sandboxes.create(template(network_policy_management="Unmanaged"))
    await sandboxes.until(tpl, lambda t: t.labels)
    await sandboxes.patch(tpl, {"metadata": {"labels": {names.TEMPLATE_HASH: "altered"}}})
    await sandboxes.until(tpl, lambda t: t.labels == SELECTOR["matchLabels"])


async def test_a_terminating_successor_is_never_relied_on(env):
    await env.start_sandbox_controllers()
    await ready_pool(env, 0)
    await ready(env, claim())
    late = faults.Delayed()
    release = env.proxy.inject(
        lambda call: "-kept" in call.name and b'"finalizers":[]' in call.body, late, math.inf
    )
    await env.delete(first := await env.find(NetworkPolicy, POLICY))
    await release.fired.wait()
    second = await env.find(NetworkPolicy, POLICY)
    doomed = await env.find(NetworkPolicy, successor_of(first))
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until_gone(second)
    lasting = [policy for policy in await env.list(NetworkPolicy) if not policy.deleting]
    assert lasting, "its release could have crossed the terminating successor's"

    release.cancel()
    await late.deliver()
    await env.until_gone(doomed)
    [kept] = await env.eventually(lambda: env.list(NetworkPolicy), lambda found: len(found) == 1)
    assert (kept.spec, kept.deleting) == (second.spec, False)


async def test_a_late_delete_of_the_successor_fails_once_it_is_needed_again(env):
    await env.start_sandbox_controllers()
    await ready_pool(env, 0)
    await ready(env, claim())
    late = faults.Delayed()
    deletion = env.proxy.inject(write_to(NetworkPolicy, "DELETE"), late, math.inf)
    await env.delete(first := await env.find(NetworkPolicy, POLICY))
    await deletion.fired.wait()
    second = await env.find(NetworkPolicy, POLICY)
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until_gone(second)
    assert set(await late.deliver()) == {409}
    [kept] = await env.list(NetworkPolicy)
    assert (kept.name, kept.deleting) == (successor_of(first), False)


async def test_a_stored_kept_copy_isolates_new_pods_and_goes_with_the_last(env):
    manager = await env.start_sandbox_controllers()
    await ready_pool(env, 0)
    bound = await ready(env, claim())
    box, [original] = await sandbox_of(env, bound), await env.list(NetworkPolicy)
    await env.stop(manager)
    metadata = ObjectMeta(name=f"{POLICY}-kept", finalizers=(names.POLICY_FINALIZER,))
    stored = await env.create(NetworkPolicy(metadata=metadata, spec=original.spec))
    await env.patch(original, {"metadata": {"finalizers": []}})
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until_gone(original)
    await env.delete(pod := await pod_of(env, box))
    await env.until_gone(pod)

    await env.start_sandbox_controllers()
    await env.until_exists(Pod, pod.name)
    await env.settled()
    assert await env.list(NetworkPolicy) == [stored]
    await env.delete(bound)
    await env.until_gone(stored)
    assert await env.list(NetworkPolicy) == []


async def test_a_strangers_policy_with_a_successors_name_is_left_alone(sandboxes):
    env, metadata = sandboxes, ObjectMeta(name=f"{POLICY}-kept")
    foreign = await env.create(NetworkPolicy(metadata=metadata, spec={"podSelector": {}}))
    await ready_pool(env)
    original = await env.find(NetworkPolicy, POLICY)
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until_gone(original)
    await env.settled()
    assert await env.get(foreign) == foreign
    assert (await env.find(NetworkPolicy, successor_of(original))).spec == original.spec


async def test_a_long_name_leaves_room_for_a_successor(sandboxes):
    env, name = sandboxes, "t" * 233
    await ready_pool(env, 1, template(name))
    [original] = await env.list(NetworkPolicy)
    await env.delete(await env.find(SandboxTemplate, name))
    await env.until_gone(original)
    assert [each.name for each in await env.list(NetworkPolicy)] == [f"{original.name}-kept"]


async def test_a_stale_template_gets_no_new_policy(env):
    await env.start_sandbox_controllers()
    tpl = await env.create(template())
    policy = await env.until_exists(NetworkPolicy, POLICY)
    await env.settled()
    async with env.proxy.hold_events(SandboxTemplate):
        await env.delete(tpl)
        await env.until_gone(policy)
        await env.settled()
    assert writes(env).count("POST networkpolicies") == 1
