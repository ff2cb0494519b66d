"""The cluster's own addresses never open by CIDR."""

import asyncio
import contextlib
import ipaddress
import math

import pytest

from api import NetworkPolicy, Peer, unpack
from api.client.apply import delete_manifest
from controller.networkrules.addresses import WORLD
from controller.networkrules.reserved import NEVER, PRIVATE, with_nat64
from dataplane.egress.origins import OriginResolver
from envtest import faults
from envtest.control_plane import SERVICE_RANGE
from tests.support import (
    claim,
    plain_pod,
    policy,
    pool,
    ready,
    ready_policy,
    sandbox,
    says,
    template,
    under,
    until_reason,
    write_to,
)


def lets_out(network_policy, address):
    """Whether a range of its egress rules holds the address."""
    rules = unpack(network_policy.spec).get("egress", ())
    blocks = [peer["ipBlock"] for rule in rules for peer in rule["to"] if "ipBlock" in peer]

    def among(*cidrs):
        return any(ipaddress.ip_address(address) in ipaddress.ip_network(c) for c in cidrs)

    return any(among(b["cidr"]) and not among(*b.get("except", ())) for b in blocks)


@contextlib.asynccontextmanager
async def public_node(env):
    addresses = [
        {"type": "ExternalIP", "address": "203.0.113.7"},
        {"type": "InternalIP", "address": "10.8.0.2"},
        {"type": "Hostname", "address": "node.example"},
    ]
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": env.namespace}}
    spec = {"podCIDR": "10.7.0.0/22", "podCIDRs": ["10.7.0.0/22", "2001:db8:7::/64"]}
    await env.client.request(
        "POST", "/api/v1/nodes", node | {"spec": spec, "status": {"addresses": addresses}}
    )
    try:
        yield
    finally:
        await delete_manifest(env.client, node)


async def pod_at(env, name, address):
    async with env.node.hold():
        return await env.node.make_ready(await plain_pod(env, name), address=address)


async def test_the_ranges_of_nodes_and_services_stay_closed(env, launch):
    await launch()
    await env.create(template())
    listed = (Peer(cidr="10.0.0.0/8"), Peer(cidr="10.7.1.0/24"), Peer(cidr="64:ff9b::a07:100/120"))
    made = await ready_policy(env, policy(network="internet", allow_to=listed))
    carrier = await env.find(NetworkPolicy, "tight-sandbox-policy")
    default = await env.until_exists(NetworkPolicy, "tpl-network-policy")
    assert not lets_out(carrier, str(ipaddress.ip_network(SERVICE_RANGE)[1]))

    public = ["203.0.113.7", "64:ff9b::203.0.113.7", "2001:db8:7::5"]
    private = ["10.7.1.1", "64:ff9b::10.7.1.1", "10.7.3.9", "10.8.0.2"]
    assert all(lets_out(carrier, address) for address in (*public, *private))
    async with public_node(env):
        for each in (carrier, default):
            now = await env.until(each, lambda p: not any(lets_out(p, a) for a in public + private))
            assert lets_out(now, "203.0.113.8")
            assert lets_out(now, "2001:db8:8::5")
        assert lets_out(await env.get(carrier), "10.8.0.3")
        assert "without 10.7.1.0/24" in says(await until_reason(env, made, "RangesLeftClosed"))[2]
    await env.until(carrier, lambda p: lets_out(p, "10.8.0.2"))


async def test_pods_show_the_ranges_that_no_node_declares(sandboxes):
    env = sandboxes
    listed = {"wide": "172.16.0.0/12", "pod": "172.20.3.4/32", "server": "172.20.3.5/32"}
    for name, cidr in listed.items():
        await ready_policy(env, policy(name, allow_to=(Peer(cidr=cidr),)))
    wide, narrow, server = [await env.find(NetworkPolicy, f"{n}-sandbox-policy") for n in listed]
    await pod_at(env, "first", "172.20.3.1")
    wide = await env.until(wide, lambda p: not lets_out(p, "172.20.3.4"))
    assert lets_out(wide, "172.20.4.4")

    second = await pod_at(env, "second", "172.20.3.4")
    await env.until(narrow, lambda p: not lets_out(p, "172.20.3.4"))
    assert lets_out(await env.get(server), "172.20.3.5"), "a server may share a subnet with pods"
    await env.delete(second)
    await env.until(narrow, lambda p: lets_out(p, "172.20.3.4"))


async def test_no_pod_waits_while_a_new_range_is_added_to_the_policies(sandboxes):
    env = sandboxes
    await ready_policy(env, policy(network="internet"))
    await env.create(template())
    await env.create(pool(replicas=0))
    await env.until_exists(NetworkPolicy, "tpl-network-policy")
    late = env.proxy.inject(write_to(NetworkPolicy, "PATCH"), faults.refuse(500), math.inf)
    await pod_at(env, "public", "203.0.113.9")
    await late.fired.wait()
    await asyncio.gather(ready(env, sandbox(meta=under())), ready(env, claim()))


@pytest.mark.parametrize("address", ["168.63.129.16", "100.100.100.200", "fd00:ec2::254"])
async def test_no_metadata_service_opens(sandboxes, address):
    listed = (str(ipaddress.ip_network(address)), "100.64.0.0/10", "fc00::/7")
    made = policy(network="internet", allow_to=tuple(Peer(cidr=cidr) for cidr in listed))
    await ready_policy(sandboxes, made)
    [carrier] = await sandboxes.list(NetworkPolicy)
    assert not lets_out(carrier, address)
    assert lets_out(carrier, "100.64.0.1")


async def test_policies_and_the_gateway_close_the_same_addresses(sandboxes):
    """Each range by its first and last address, and through NAT64."""
    env = sandboxes
    await env.create(template())
    await ready_policy(env, policy(network="internet"))
    everything = tuple(Peer(cidr=str(each)) for each in with_nat64(*PRIVATE))
    await ready_policy(env, policy("listing", network="internet", allow_to=everything))
    default, internet, listing = [
        await env.until_exists(NetworkPolicy, name)
        for name in ("tpl-network-policy", "tight-sandbox-policy", "listing-sandbox-policy")
    ]
    by_default, all_listed = OriginResolver((), ()), OriginResolver(WORLD, ())
    for network in with_nat64(*PRIVATE, *NEVER):
        for address in map(str, (network[0], network[-1])):
            assert not lets_out(default, address), address
            assert not lets_out(internet, address), address
            assert not by_default.permits(address), address
            if network in with_nat64(*NEVER):
                assert not lets_out(listing, address), address
                assert not all_listed.permits(address), address
    assert {"168.63.129.16/32", "64:ff9b::a9fe:0/112"} <= {*map(str, with_nat64(*NEVER))}
    for address in ("93.184.216.34", "64:ff9b::5db8:d822"):
        assert lets_out(internet, address)
        assert by_default.permits(address)


async def test_an_ipv6_range_with_host_bits_opens_nothing_and_says_so(sandboxes):
    made = await ready_policy(sandboxes, policy(allow_to=(Peer(cidr="2001:db8::5/64"),)))
    assert says(made)[1] == "RangesLeftClosed"
    assert "host bits" in says(made)[2]
    assert not lets_out(*await sandboxes.list(NetworkPolicy), "2001:db8::5")
