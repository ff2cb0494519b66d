"""What would open a sandbox without its author having said so."""

import asyncio
import math

import pytest

from api import NetworkPolicy, NetworkRules, ObjectMeta, Peer, Pod, PodMetadata, unpack
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET
from controller import Election, add_sandbox_controllers
from dataplane import ports
from envtest import faults
from tests.support import (
    claim,
    members,
    pod_of,
    pod_template,
    policy,
    pool,
    ready,
    ready_policy,
    ready_pool,
    said,
    sandbox,
    sandbox_of,
    says,
    template,
    under,
    until_message,
    until_reason,
    write_to,
)

CONFLICT = "NetworkPolicyConflict"
KEYS = {"name": ARCHIVE_SECRET}


def foreign(name="theirs", selector=None, **rules):
    spec = {"podSelector": selector or {}, "policyTypes": ["Ingress", "Egress"], **rules}
    return NetworkPolicy(metadata=ObjectMeta(name=name), spec=spec)


def closed_tcp_ports(rule):
    spans = [p for p in rule.get("ports") or [{"protocol": "TCP"}] if p["protocol"] == "TCP"]
    closed = set(range(1, 65536))
    for span in spans:
        closed -= set(range(span.get("port", 1), span.get("endPort", span.get("port", 65535)) + 1))
    return closed


async def test_a_peer_reaches_sandboxd_only_if_it_lists_those_ports(sandboxes):
    peers = (
        Peer(sandbox="any"),
        Peer(cidr="192.0.2.0/24", protocol="TCP"),
        Peer(policy="datagrams", protocol="UDP"),
        Peer(sandbox="driver", ports=(ports.SANDBOXD_HTTP,)),
    )
    await ready_policy(sandboxes, policy(allow_from=peers))
    [carrier] = await sandboxes.list(NetworkPolicy)
    _router, anything, tcp, udp, driver = unpack(carrier.spec)["ingress"]
    sandboxd = {ports.SANDBOXD_HTTP, ports.SANDBOXD_REST, ports.SANDBOXD_GRPC}
    assert closed_tcp_ports(anything) == closed_tcp_ports(tcp) == sandboxd
    assert {port["protocol"] for port in anything["ports"]} == {"TCP", "UDP", "SCTP"}
    assert {port["protocol"] for port in tcp["ports"]} == {"TCP"}
    assert udp["ports"] == [{"protocol": "UDP"}]
    assert driver["ports"] == [{"protocol": "TCP", "port": ports.SANDBOXD_HTTP}]


@pytest.mark.parametrize(
    "spec",
    [
        {"volumes": [{"name": "v", "secret": {"secretName": ARCHIVE_SECRET}}]},
        {"volumes": [{"name": "v", "flexVolume": {"driver": "a/b", "secretRef": KEYS}}]},
        {"container": {"envFrom": [{"secretRef": KEYS}]}},
    ],
)
async def test_no_sandbox_gets_the_archives_secret_even_with_no_policy(sandboxes, spec):
    env = sandboxes
    await ready_pool(env, 0, template(pod_template=pod_template(**spec)))
    for each in (sandbox(pod_template=pod_template(**spec)), claim()):
        refused = await until_reason(env, await env.create(each), "InvalidConfiguration")
        assert ARCHIVE_SECRET in says(refused)[2]
    assert await env.list(Pod) == []


async def test_a_managed_template_starts_no_pod_on_the_hosts_network(sandboxes):
    env = sandboxes
    await ready_pool(env, 0, tpl := template(pod_template=pod_template(hostNetwork=True)))
    waiting = await until_message(env, await env.create(claim()), "hostNetwork")
    assert await env.list(Pod) == []
    unmanaged = {"spec": {"networkPolicyManagement": "Unmanaged"}}
    await env.patch(await env.find(type(tpl), "tpl"), unmanaged)
    await env.until(waiting, lambda c: c.ready)


@pytest.mark.parametrize(
    "opening",
    [
        foreign(egress=[{}]),
        foreign(selector={"matchLabels": {names.POLICY: "tight"}}, ingress=[{}]),
        foreign(
            selector={"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]},
            ingress=[{"from": [{"podSelector": {}}]}],
        ),
    ],
)
async def test_someone_elses_opening_policy_stops_new_pods_until_it_goes(sandboxes, opening):
    env = sandboxes
    await env.create(policy(network="none"))
    running = await ready(env, sandbox("running", meta=under()))
    opening = await env.create(opening)
    assert '"theirs"' in (await env.until_event(running, CONFLICT)).note
    box = await until_reason(env, await env.create(sandbox(meta=under())), CONFLICT)
    assert all(part in says(box)[2] for part in ('"theirs"', "acceptNetworkPolicies"))
    assert [pod.name for pod in await env.list(Pod)] == ["running"]
    assert (await env.get(running)).ready
    await env.delete(opening)
    await env.until(box, lambda b: b.ready)


async def test_explain_names_a_policy_that_has_opened_a_running_pod(sandboxes):
    env = sandboxes
    await env.create(policy())
    await ready_pool(env)
    await asyncio.gather(ready(env, sandbox(meta=under())), ready(env, claim()))
    for name in ("box", "claim"):
        assert (await said(env, "explain", name)).endswith("Nothing is wrong.\n")
    await env.create(foreign(ingress=[{}]))
    for name in ("box", "claim"):
        assert '"theirs" also selects its pod' in " ".join(
            (await said(env, "explain", name)).split()
        )


async def test_policies_that_open_nothing_of_the_pod_are_no_obstacle(sandboxes):
    env = sandboxes
    await env.create(foreign("deny-all"))
    await env.create(foreign("others", {"matchLabels": {"app": "web"}}, ingress=[{}]))
    await env.create(foreign("inert", egress=[{}], policyTypes=["Ingress"]))
    await env.create(policy())
    await ready(env, sandbox(meta=under()))


async def test_a_gated_pod_waits_until_its_policy_accepts_the_other(sandboxes):
    env = sandboxes
    rule = env.proxy.inject(write_to(NetworkPolicy, "POST"), faults.refuse(403), math.inf)
    made = await env.create(policy())
    pod = await pod_of(env, box := await env.create(sandbox(meta=under())))
    await env.create(foreign(ingress=[{}]))
    await env.settled()
    rule.cancel()
    await until_reason(env, box, CONFLICT)
    assert (await env.get(pod)).spec.scheduling_gates
    await env.patch(made, {"spec": {"acceptNetworkPolicies": ["theirs"]}})
    await env.until(box, lambda b: b.ready)


async def test_a_warm_pod_that_has_been_opened_is_not_handed_out(sandboxes):
    env = sandboxes
    made = await env.create(policy())
    warm = await ready_pool(env, 1, template(meta=under()))
    [pod] = await env.list(Pod)
    await env.create(foreign(egress=[{}]))
    await members(env, warm, lambda found: says(found[0])[1] == CONFLICT)
    await until_reason(env, await env.create(claim("early")), CONFLICT)
    await env.patch(made, {"spec": {"acceptNetworkPolicies": ["theirs"]}})
    await members(env, warm, lambda found: found[0].ready)
    assert (await pod_of(env, await sandbox_of(env, await ready(env, claim())))).uid == pod.uid


async def test_a_claim_is_not_ready_under_a_choice_that_another_policy_opens(sandboxes):
    env = sandboxes
    for name in ("tight", "chosen"):
        await env.create(policy(name))
    await env.create(foreign(selector={"matchLabels": {names.POLICY: "chosen"}}, egress=[{}]))
    await ready_pool(env, 1, template(meta=under("tight", "chosen")))
    waiting = await until_reason(env, await env.create(claim(meta=under("chosen"))), CONFLICT)
    await env.delete(await env.find(NetworkPolicy, "theirs"))
    await env.until(waiting, lambda c: c.ready)


async def test_a_claims_label_cannot_bring_its_pod_under_another_policy(sandboxes):
    env, labels = sandboxes, {"sandbox.users.io/tier": "open"}
    await env.create(policy())
    await env.create(foreign(selector={"matchLabels": labels}, egress=[{}]))
    await ready_pool(env, 1, template(meta=under()))
    sly = await env.create(claim(additional_pod_metadata=PodMetadata(labels=labels)))
    box = await sandbox_of(env, await until_reason(env, sly, CONFLICT))
    assert box.launch_type == "warm"
    assert labels.keys().isdisjoint((await pod_of(env, box)).labels)


@pytest.mark.parametrize("finalizers", [(names.POLICY_FINALIZER,), ()])
async def test_an_outdated_successor_does_not_hold_the_policy_for_ever(env, finalizers):
    """As a controller that stopped before deleting it leaves it, and as an uninstall does."""
    manager = await env.start_sandbox_controllers()
    await ready_pool(env, 0, template(network_policy=NetworkRules()))
    await ready(env, claim())
    [original] = await env.list(NetworkPolicy)
    await env.stop(manager)
    metadata = ObjectMeta(name=f"{original.name}-kept", finalizers=finalizers)
    looser = unpack(original.spec) | {"egress": [{}]}
    await env.create(NetworkPolicy(metadata=metadata, spec=looser))
    await env.delete(original)

    await env.start_sandbox_controllers()
    await env.until_gone(original)
    await env.create(pool("next", replicas=0))
    await ready(env, claim("next", "next"))
    await env.settled()
    assert [each.spec for each in await env.list(NetworkPolicy)] == [original.spec]


async def test_a_standby_does_not_announce_old_edits_when_it_takes_over(env):
    leader, standby = (env.manager(lease=Election("lease", env.namespace)) for _ in range(2))
    for manager in (leader, standby):
        add_sandbox_controllers(manager)
    await env.run(leader)
    taking_over = asyncio.create_task(env.run(standby))
    box = await ready(env, sandbox())
    await standby.informers.wait_until_synced()
    await env.patch(box, {"spec": {"podTemplate": {"spec": {"hostname": "next"}}}})
    await env.until_event(box, "PodSpecPending")
    await env.delete(first := await pod_of(env, box))
    await env.until_gone(first)
    await env.until(await pod_of(env, box), lambda p: p.ready)
    await env.settled()

    await env.stop(leader)
    await taking_over
    await env.settled()
    assert [e.reason for e in await env.events(box)].count("PodSpecPending") == 1
