"""`sandbox-dns` on a real API server, with addresses on loopback as pods."""

import asyncio
import contextlib
from dataclasses import replace

import dns.asyncquery
import dns.exception
import dns.message
import dns.rcode
import dns.rrset
import pytest

from api import NetworkPolicy, Peer, Pod, SandboxPolicy, unpack
from api.sandboxes import names
from controller import Settings
from controller.networkrules.conflicts import opens
from controller.networkrules.network_policy import CLUSTER_DNS
from dataplane.dns.main import FLAGS, DnsServer
from dataplane.proxy.server import ServerSettings
from envtest.control_plane import free_ports
from tests.support import (
    pod_of,
    pod_template,
    policy,
    ready,
    ready_policy,
    sandbox,
    says,
    under,
    whole,
)

ADDRESSES = {"agent": "127.0.0.11", "database": "127.0.0.12", "other": "127.0.0.13"}
ELSEWHERE = "192.0.2.1"
INSTALLED = Settings(policies=True, sandbox_dns_address=lambda: "10.96.0.53")


class ClusterDns(asyncio.DatagramProtocol):
    def __init__(self):
        self.asked = []

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        [question] = (query := dns.message.from_wire(data)).question
        self.asked.append(str(question.name))
        response = dns.message.make_response(query)
        response.answer.append(dns.rrset.from_text(question.name, 1, "IN", "A", ELSEWHERE))
        self.transport.sendto(response.to_wire(), address)


class DnsHarness:
    def __init__(self, env, port, cluster_dns):
        self.env, self.port, self.cluster_dns = env, port, cluster_dns

    async def ask(self, name, source=ADDRESSES["agent"], rdtype="A", how=dns.asyncquery.udp):
        """The addresses, or the error's name, or None if there is no reply."""
        name = name if "." in name else f"{name}.{self.env.namespace}.svc.cluster.local"
        query = dns.message.make_query(name, rdtype)
        with contextlib.suppress(dns.exception.Timeout):
            response = await how(query, "127.0.0.1", 1, self.port, source)
            if response.rcode():
                return dns.rcode.to_text(response.rcode())
            return [str(record) for records in response.answer for record in records]
        return None

    async def comes_to_say(self, name, expected):
        await self.env.eventually(lambda: self.ask(name), lambda found: found == expected)


async def start_at(env, box, address):
    pod = await env.until(await pod_of(env, box), lambda p: not p.spec.scheduling_gates)
    return await env.node.make_ready(pod, address=address)


@pytest.fixture
async def resolver(sandboxes):
    env, [port] = sandboxes, free_ports(1)
    await env.create(policy("agent", allow_to=(Peer(sandbox="database"),)))
    await env.create(policy())
    async with env.node.hold():
        for name, address in ADDRESSES.items():
            box = sandbox(name, meta=under("agent" if name == "agent" else "tight"))
            await start_at(env, await env.create(box), address)
    upstream, cluster_dns = await asyncio.get_running_loop().create_datagram_endpoint(
        ClusterDns, local_addr=("127.0.0.1", 0)
    )
    given = {
        "kubeconfig": str(env.cluster.kubeconfig),
        "namespace": env.namespace,
        "bind-address": f"127.0.0.1:{port}",
        **dict.fromkeys(("health-probe-bind-address", "metrics-bind-address"), "0"),
    }
    settings = replace(ServerSettings.of(FLAGS.read(given)), shutdown_delay=0)
    server = DnsServer(settings, [upstream.get_extra_info("sockname")])
    running = asyncio.create_task(server.run())
    await server.accepting.wait()
    yield DnsHarness(env, port, cluster_dns)
    server.stop()
    await running
    upstream.close()


async def test_only_a_peer_resolves_and_no_question_leaves(resolver):
    env, database = resolver.env, [ADDRESSES["database"]]
    assert await resolver.ask("database") == await resolver.ask("DataBase") == database
    assert await resolver.ask("database", how=dns.asyncquery.tcp) == database
    assert await resolver.ask("database", rdtype="AAAA") == []
    for name in ("other", "secret.example.com", "database.default.svc.cluster.local", "."):
        assert await resolver.ask(name) == "NXDOMAIN"
    assert await resolver.ask("database", source=ADDRESSES["other"]) == "NXDOMAIN"
    assert await resolver.ask("database", source="127.0.0.99") is None
    assert resolver.cluster_dns.asked == []

    async with env.node.hold():
        await env.delete(old := await env.find(Pod, "database"))
        await env.until_gone(old)
        await start_at(env, old, "127.0.0.22")
    await resolver.comes_to_say("database", ["127.0.0.22"])


async def test_it_follows_edits_and_forwards_only_while_dns_is_open(resolver):
    env = resolver.env
    made = await env.find(SandboxPolicy, "agent")
    await env.patch(made, {"spec": {"allowTo": [{"policy": "tight"}]}})
    await resolver.comes_to_say("other", [ADDRESSES["other"]])
    await env.patch(made, {"spec": {"network": "internet"}})
    await resolver.comes_to_say("example.com", [ELSEWHERE])
    assert (
        await resolver.ask("example.com", how=dns.asyncquery.tcp) == "SERVFAIL"
    )  # ours has no TCP
    await env.patch(made, {"spec": {"dns": False}})
    await resolver.comes_to_say("example.com", "NXDOMAIN")


async def test_bad_input_and_idle_connections_cost_other_pods_nothing(resolver):
    source, loop = (ADDRESSES["other"], 0), asyncio.get_running_loop()
    sender, _ = await loop.create_datagram_endpoint(asyncio.DatagramProtocol, local_addr=source)
    valid = dns.message.make_query("a.example", "A").to_wire()
    for data in (b"x", bytes(12), valid[:-3], valid + bytes(5000), valid[:12] + b"\xc0\x0c" * 9):
        sender.sendto(data, ("127.0.0.1", resolver.port))
    sender.close()
    idle = [
        await asyncio.open_connection("127.0.0.1", resolver.port, local_addr=source)
        for _ in range(65)
    ]
    assert await idle[-1][0].read() == b"", "one more than a pod may have open"
    assert await resolver.ask("database") == [ADDRESSES["database"]]
    for _, writer in idle:
        writer.close()


def opens_cluster_dns(network_policy):
    return any(CLUSTER_DNS in rule["to"] for rule in unpack(network_policy.spec).get("egress", ()))


async def test_a_peer_does_not_open_the_clusters_dns(sandboxes):
    made = await ready_policy(sandboxes, policy(allow_to=(Peer(sandbox="database"),)))
    assert not any(map(opens_cluster_dns, await sandboxes.list(NetworkPolicy)))
    assert "sandbox-dns is not installed" in says(made)[2]


async def test_which_servers_a_pod_gets(env):
    await env.start_sandbox_controllers(INSTALLED)
    await env.create(policy())
    await env.create(policy("open", network="internet"))

    async def settings_of(name, named, **spec):
        box = await ready(env, sandbox(name, meta=under(named), pod_template=pod_template(**spec)))
        stored = (await whole(env, await pod_of(env, box)))["spec"]
        return stored["dnsPolicy"], stored.get("dnsConfig")

    ours, theirs = {"nameservers": ["10.96.0.53"]}, {"nameservers": [ELSEWHERE]}
    searches = [f"{env.namespace}.svc.cluster.local", "svc.cluster.local", "cluster.local", "corp"]
    assert await settings_of("closed", "tight", dnsConfig={"searches": ["corp"]}) == (
        "None",
        ours | {"searches": searches, "options": [{"name": "ndots", "value": "5"}]},
    )
    assert await settings_of("open", "open") == ("ClusterFirst", ours)
    assert await settings_of("own", "tight", dnsPolicy="None", dnsConfig=theirs) == ("None", theirs)


async def test_a_pod_of_an_earlier_release_keeps_the_clusters_dns_until_it_goes(env):
    manager = await env.start_sandbox_controllers(INSTALLED)
    await env.create(policy(allow_to=(Peer(sandbox="database"),)))
    old = await pod_of(env, box := await ready(env, sandbox(meta=under())))
    await env.stop(manager)
    await env.patch(old, {"metadata": {"labels": {names.DNS_RULES: None}}})

    await env.start_sandbox_controllers(INSTALLED)
    kept = await env.until_exists(NetworkPolicy, "tight-older-pods-dns")
    new = await pod_of(env, await ready(env, sandbox("new", meta=under())))
    assert opens_cluster_dns(kept)
    assert [opens(kept, (await env.get(p)).labels, "Egress") for p in (old, new)] == [True, False]
    assert ((await env.get(box)).ready, (await env.get(old)).uid) == (True, old.uid)

    await env.create(policy("next", allow_to=(Peer(sandbox="cache"),)))
    await env.patch(box, {"metadata": under("next")})
    await env.until_gone(kept)
    kept = await env.until_exists(NetworkPolicy, "next-older-pods-dns")
    await env.delete(old)
    await env.until_gone(kept)
