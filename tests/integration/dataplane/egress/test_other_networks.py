"""The gateway where the cluster's addresses are public, or where only a proxy leads out."""

import asyncio

import pytest
import yaml

from api import Egress, SandboxPolicy
from api.client.apply import delete_manifest
from api.sandboxes import names
from dataplane.egress.main import Gateway
from dataplane.egress.origins import OriginResolver
from dataplane.egress.settings import read_settings
from envtest import Cluster, Env, control_plane
from envtest.pki import Authority
from sandboxctl.install.credential_guard import credential_guard
from tests.support import plain_pod, policy, says, serving_tls, under
from tests.support.forward_proxy import forward_proxy
from tests.support.gateway import API, BEARER, OTHER, TOKEN, GatewayHarness, refused_as, secret

PUBLIC = "93.184.216.34"


class Resolving(OriginResolver):
    """With the real address rules, and no DNS."""

    async def resolve(self, name):
        return [{API: PUBLIC, OTHER: "169.254.169.254"}[name]]


@pytest.mark.parametrize("version", [pytest.param("1.30", marks=pytest.mark.slow), "1.34"])
async def test_the_clusters_own_addresses_are_private_even_where_they_are_public(
    monkeypatch, tmp_path, version
):
    """It only asks the address rules. Nothing is sent."""
    monkeypatch.setattr(control_plane, "SERVICE_RANGE", "34.118.224.0/20")
    async with Cluster(kubernetes=version) as cluster, Env(cluster) as env:
        addresses = [{"type": "InternalIP", "address": "2600:1f14:0:1::5"}]
        node = {"metadata": {"name": "a"}, "status": {"addresses": addresses}}
        await env.client.request(
            "POST", "/api/v1/nodes", node | {"spec": {"podCIDRs": ["11.0.0.0/24"]}}
        )
        await env.apply(
            "{apiVersion: v1, kind: Service, metadata: {name: sandbox-egress},"
            " spec: {clusterIP: 34.118.230.7, ports: [{port: 3128}]}}"
        )
        async with env.node.hold():
            pod = await plain_pod(env, "sandbox", labels=under()["labels"])
            await env.node.make_ready(pod, address="2600:1f14:0:2::9")
        flags = {
            "kubeconfig": str(cluster.kubeconfig),
            "home-namespace": env.namespace,
            "bind-address": f"127.0.0.1:{control_plane.free_ports(1)[0]}",
            **dict.fromkeys(
                ("metrics-bind-address", "health-probe-bind-address", "shutdown-delay"), "0"
            ),
            "private-cidrs": "11.0.0.128/25",
        }
        gateway = Gateway(read_settings(flags))
        running = asyncio.create_task(gateway.run())
        await gateway.accepting.wait()
        permits = gateway._listener._services.resolver.permits
        own = ["34.118.224.1", "34.118.230.7", "64:ff9b::2276:e607", "11.0.0.9"]
        own += ["2600:1f14:0:1:abcd::1", "2600:1f14:0:2:abcd::1"]
        others = [PUBLIC, "34.118.240.1", "2600:1f14:0:3::1", "11.0.0.200"]
        verdicts = {address: permits(address) for address in own + others}
        gateway.stop()
        await running
    assert [address for address, permitted in verdicts.items() if permitted] == others


@pytest.mark.parametrize("scheme", ["http://me:hidden@", "socks5://"])
async def test_through_an_upstream_proxy_it_dials_the_address_that_it_checked(gateway, scheme):
    gateway.addresses = Resolving((), ())
    ports = (gateway.tls_port, gateway.plain_port)
    async with forward_proxy({f"{PUBLIC}:{port}": port for port in ports}) as proxy:
        flags = [f"--upstream-proxy={scheme}{proxy.address}", "--upstream-no-proxy=unused.test"]
        await gateway.start(gateway.rule(inspect=True), gateway.rule("other", OTHER), flags=flags)
        assert (await gateway.send()).status == 200
        assert (await gateway.send(url=gateway.url(scheme="http"))).status == 200
        assert refused_as(await gateway.send(url=gateway.url(host=OTHER))) == (
            403,
            "AddressRefused",
        )
        assert proxy.asked == [*proxy.routes]

        proxy.routes.clear()
        refused = await gateway.send()
    assert refused_as(refused) == (502, "Unreachable")
    assert b"--upstream-resolves" in refused.body
    assert b"hidden" not in refused.body
    assert set(proxy.logins) == ({"me:hidden"} if "@" in scheme else set())


async def test_a_proxy_that_is_trusted_to_resolve_gets_names(gateway, monkeypatch):
    target = f"{API}:{gateway.tls_port}"
    async with forward_proxy({target: gateway.tls_port}) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        monkeypatch.setenv("NO_PROXY", OTHER)
        await gateway.start(
            gateway.rule(), gateway.rule("other", OTHER), flags=["--upstream-resolves"]
        )
        for host in (API, OTHER):
            tunnelled = await gateway.send(
                url=gateway.url(host=host), caller={"trusting": gateway.origin_ca}
            )
            assert tunnelled.status == 200
    assert (proxy.asked, gateway.addresses.asked) == ([target], [OTHER])


async def test_a_ca_bundle_may_hold_only_an_intermediate(gateway, tmp_path):
    intermediate = Authority(tmp_path / "intermediate", Authority(tmp_path / "root"))
    serving_tls(intermediate, API)
    gateway.origin_tls.load_cert_chain(
        intermediate.certificate("server"), intermediate.key("server")
    )
    trusted = intermediate.certificate("ca").read_text()
    await gateway.start(gateway.rule(inspect=True), ca_bundle=trusted)
    assert (await gateway.send()).status == 200


async def test_a_secret_can_vouch_for_a_policy_that_came_in_one_apply_with_the_guard(tmp_path):
    async with (
        Cluster() as cluster,
        Env(cluster) as env,
        GatewayHarness.set_up(env, tmp_path) as gateway,
    ):
        await env.start_sandbox_controllers()
        await gateway.start(gateway.rule())
        egress = Egress(rules=(gateway.rule(),), credentials=(gateway.credential(),))
        vouching = secret().manifest()
        vouching["metadata"]["annotations"] = {names.TRUSTED_POLICIES: "another, tight"}
        policies = [policy(name, egress=egress).manifest() for name in ("tight", "stranger")]
        # The guard comes last, or on a busy machine it is in force in time to cover them.
        together = yaml.dump_all([vouching, *policies, *credential_guard()])
        await cluster.kubectl("apply", "-n", env.namespace, "-f", "-", stdin=together)

        await env.until(
            gateway.policy, lambda p: p.spec.egress.credentials and p.status.holds("Credentials")
        )
        await env.eventually(lambda: gateway.send(headers=BEARER), lambda got: got.status == 200)
        assert gateway.requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"
        stranger = await env.find(SandboxPolicy, "stranger")
        remedy = f"{names.TRUSTED_POLICIES}=stranger"
        await env.until(stranger, lambda p: remedy in str(says(p, "Credentials")))

        await delete_manifest(env.client, credential_guard()[1])
        await env.eventually(lambda: gateway.send(headers=BEARER), lambda got: got.status == 403)
