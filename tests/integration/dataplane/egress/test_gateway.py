"""Rules, identity, soundness and limits, through real connections."""

import asyncio
import math
import ssl
import time

import aiohttp
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from api import ConfigMap, Egress, Invalid, NetworkPolicy, Pod, Secret, unpack
from envtest import faults
from envtest.control_plane import free_ports
from tests.support import assert_one_line, pod_of, policy, run, sandbox, under, until_message, whole
from tests.support.gateway import API, OTHER, refused_as
from tests.support.sandboxd import call, until


async def head_of(reader):
    return (await reader.readuntil(b"\r\n\r\n")).decode()


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ("network: internet, egress: {}", "spec.egress"),
        ("allowTo: [{sandbox: a}], egress: {}", "spec.egress"),
        ("egress: {rules: [{name: a, hosts: ['https://a.test']}]}", "rules[0].hosts[0]"),
        ("egress: {rules: [{name: a, hosts: [a.test], methods: [GTE]}]}", "rules[0].methods[0]"),
        *(
            (f"egress: {{rules: [{{name: a, hosts: [a.test], paths: ['{path}']}}]}}", "paths[0]")
            for path in ("a", "", "/a/**/b", "/a**", "/a?b=c", "/a%2Fb", "/a//b")
        ),
        (
            "egress: {credentials: [{variable: A, hosts: ['*'], secret: s}]}",
            "credentials[0].hosts[0]",
        ),
        ("egress: {credentials: [{variable: A, hosts: [a.test]}]}", "credentials[0]"),
    ],
)
async def test_invalid_rules_are_refused_with_the_field_named(env, spec, field):
    head = "apiVersion: sandbox.k8s.io/v1alpha1, kind: SandboxPolicy, metadata: {name: p}"
    with pytest.raises(Invalid) as refusal:
        await env.apply(f"{{{head}, spec: {{{spec}}}}}")
    assert field in str(refusal.value)


async def test_a_pod_waits_for_the_gateway_and_can_then_reach_nothing_else(gateway):
    env = gateway.env
    await env.create(policy(egress=Egress()))
    box = await until_message(
        env, await env.create(sandbox(meta=under())), "waiting for the egress gateway"
    )
    await gateway.start_gateway(gateway.port)
    pod = await env.until(await pod_of(env, box), lambda p: not p.spec.scheduling_gates)
    [carrier] = await env.list(NetworkPolicy)
    [out] = unpack(carrier.spec)["egress"]
    assert (out["to"][0]["podSelector"], out["ports"][0]["port"]) == (
        {"matchLabels": {"app": "sandbox-egress"}},
        3128,
    )
    variables = {each["name"] for each in (await whole(env, pod))["spec"]["containers"][0]["env"]}
    assert {"HTTPS_PROXY", "https_proxy", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"} <= variables
    published = (await env.find(ConfigMap, "sandbox-egress")).data
    assert published["address"].endswith(":3128")
    assert published["ca.crt"].count("BEGIN") > 50  # the public roots, for what is tunnelled


async def test_rules_decide_and_an_error_names_its_rule(gateway):
    reads = gateway.rule("reads", methods=("GET",), paths=("/issues/**",))
    with capture_logs() as log:
        await gateway.start(reads, gateway.rule("private", action="deny", paths=("/issues/9",)))
        assert (await gateway.send(url=gateway.url("/issues/7?key=hush"))).body == b"ok 0"
        denied = await gateway.send(url=gateway.url("/issues/9"))
        posted = await gateway.send("POST", gateway.url("/issues"), data=bytes(300_000))
        unlisted = await gateway.send(url=gateway.url(host=OTHER))
    assert (denied.status, denied.json["rule"], denied.headers["X-Sandbox-Egress-Rule"]) == (
        403,
        "private",
        "private",
    )
    assert '"reads" allows GET on /issues/**' in posted.json["detail"]
    assert (unlisted.status, b'no rule of SandboxPolicy "tight" allows' in unlisted.body) == (
        403,
        True,
    )
    assert ([each.path_qs for each in gateway.requests], gateway.addresses.asked) == (
        ["/issues/7?key=hush"],
        [API],
    )
    lines = [line for line in log if line["event"] == "request"]
    assert [(line["decision"], line["rule"]) for line in lines] == [
        ("allowed", "reads"),
        ("refused", "private"),
        *[("refused", "(default deny)")] * 2,
    ]
    assert (lines[0]["sandbox"], lines[0]["path"]) == (f"{gateway.env.namespace}/box", "/issues/7")
    metrics = (await call(gateway.metrics_port, "GET", "/metrics")).body.decode()
    assert 'sandbox_egress_decisions_total{decision="refused",reason="Denied"} 3.0' in metrics


async def test_audit_mode_lets_it_through_and_says_so(gateway):
    with capture_logs() as log:
        await gateway.start(gateway.rule(methods=("GET",)), mode="audit")
        assert (await gateway.send("POST", data=b"abc")).body == b"ok 3"
    assert [line["decision"] for line in log if line["event"] == "request"] == ["audited"]


async def test_a_whole_host_is_tunnelled_with_its_own_certificate(gateway):
    await gateway.start(gateway.rule())
    assert (await gateway.send(caller={"trusting": gateway.origin_ca})).status == 200
    assert (await gateway.send("PUT", gateway.url(scheme="http"), data=b"ab")).body == b"ok 2"
    assert "Proxy-Authorization" not in gateway.requests[-1].headers


@pytest.mark.parametrize("inspect", [False, True])
async def test_connect_and_sni_must_agree(gateway, inspect):
    await gateway.start(gateway.rule(inspect=inspect))
    for name in (OTHER, "127.0.0.1"):  # for the second, no name is sent
        async with gateway.raw(f"CONNECT {API}:{gateway.tls_port} HTTP/1.0") as (reader, writer):
            assert " 200 " in await head_of(reader)
            trusting_anyone = ssl.create_default_context()
            trusting_anyone.check_hostname, trusting_anyone.verify_mode = False, ssl.CERT_NONE
            with pytest.raises(ConnectionError):
                await writer.start_tls(trusting_anyone, server_hostname=name)
    assert gateway.requests == []


async def test_what_an_origin_could_read_otherwise_is_refused(gateway):
    await gateway.start(gateway.rule(methods=("GET", "POST"), paths=("/a/**",)))
    assert refused_as(await gateway.send(url=gateway.url("/a"), headers={"Host": OTHER})) == (
        403,
        "HostMismatch",
    )
    for path, options in (
        ("/a/../b", {}),
        ("/a/%2e%2e/b", {}),
        ("/a?_method=DELETE", {}),
        ("/a", {"headers": {"X-HTTP-Method-Override": "DELETE"}}),
        ("/a", {"headers": {"X_Forwarded_Host": OTHER}}),
        ("/a", {"data": b"DELETE /b HTTP/1.1\r\n\r\n"}),
    ):
        assert refused_as(await gateway.send(url=gateway.url(path), **options)) == (
            403,
            "Ambiguous",
        )
    smuggling = (f"Host: {API}", "Content-Length: 3", "Transfer-Encoding: chunked")
    async with gateway.raw(
        f"POST {gateway.url('/a', scheme='http')} HTTP/1.1", *smuggling, body="0\r\n\r\n"
    ) as (reader, _):
        assert "Ambiguous" in await head_of(reader)
    async with gateway.raw(f"CONNECT {API}:{gateway.plain_port} HTTP/1.0") as (reader, writer):
        await head_of(reader)
        writer.write(f"DELETE /a HTTP/1.1\r\nHost: {API}\r\n\r\n".encode())
        assert "Denied" in await head_of(reader)
    assert gateway.requests == []


async def test_only_the_pod_itself_can_use_its_login(gateway):
    env = gateway.env
    await gateway.start(gateway.rule(inspect=True))
    thief = await gateway.running(await env.create(sandbox("thief", meta=under())), "127.0.0.3")
    assert refused_as(await gateway.send(caller={"address": "127.0.0.3"})) == (
        403,
        "UnknownSandbox",
    )
    guess = gateway.pod.replace(metadata=gateway.pod.metadata.replace(uid=thief.uid))
    assert refused_as(await gateway.send(caller={"pod": guess})) == (403, "UnknownSandbox")
    assert (await call(gateway.port, "GET", "/")).status == 407

    # The next holder of its address, even with its login, and before the watch has told.
    async with env.proxy.hold_events(Pod):
        await env.client.delete(gateway.pod, grace_seconds=0)
        assert refused_as(await gateway.send()) == (403, "UnknownSandbox")
    assert gateway.requests == []


async def test_it_is_served_while_its_address_is_still_being_reported(gateway):
    await gateway.start(gateway.rule(inspect=True))
    box = await gateway.env.create(sandbox("young", meta=under()))
    pod = await gateway.env.until(
        await pod_of(gateway.env, box), lambda p: not p.spec.scheduling_gates
    )
    before = len(gateway.env.proxy.calls)
    asking = asyncio.create_task(gateway.send(caller={"pod": pod, "address": "127.0.0.4"}))
    await until(
        lambda: (
            sum(c.method == "GET" and c.name == "young" for c in gateway.env.proxy.calls[before:])
            > 1
        )
    )
    await gateway.running(box, "127.0.0.4")
    assert (await asking).status == 200


async def test_nothing_gets_out_when_it_is_unsure_or_the_policy_has_gone(gateway):
    await gateway.start(gateway.rule(inspect=True))
    rule = gateway.env.proxy.inject(
        lambda c: c.is_for(Pod) and c.method == "GET", faults.refuse(403), math.inf
    )
    assert refused_as(await gateway.send()) == (503, "Unverified")
    rule.cancel()
    await gateway.env.delete(gateway.policy)
    await gateway.env.eventually(
        gateway.send, lambda answer: refused_as(answer) == (403, "NoPolicy")
    )


@pytest.mark.parametrize("inspect", [False, True])
async def test_events_flow_unbuffered_until_an_edit_cuts_them_off(gateway, inspect):
    told = asyncio.Queue()

    async def events(request):
        await (stream := web.StreamResponse()).prepare(request)
        while True:
            await stream.write(await told.get())

    await gateway.start(gateway.rule(inspect=inspect))
    gateway.handler = events
    async with (
        gateway.session(trusting=None if inspect else gateway.origin_ca) as session,
        session.get(gateway.url()) as got,
    ):
        await gateway.edit(rules=[gateway.rule(inspect=inspect), gateway.rule("more", OTHER)])
        for event in (b"data: 1\n\n", b"data: 2\n\n"):
            told.put_nowait(event)
            assert await got.content.readexactly(len(event)) == event
        await gateway.edit(rules=[])
        edited = time.monotonic()
        with pytest.raises(aiohttp.ClientPayloadError):
            await got.read()
        assert time.monotonic() - edited < 1
    assert (await gateway.send()).status == 403


async def test_one_connection_carries_many_requests_and_bodies_of_any_framing(gateway):
    async def chunks():
        for _ in range(8):
            yield bytes(100_000)

    await gateway.start(gateway.rule(methods=("GET", "HEAD", "PUT")))
    async with gateway.session() as session:
        for method, options, status, body in (
            ("PUT", {"data": chunks()}, 200, b"ok 800000"),
            ("DELETE", {}, 403, None),
            ("HEAD", {}, 200, b""),
            ("PUT", {"data": b"abc"}, 200, b"ok 3"),
        ):
            async with session.request(method, gateway.url(), **options) as got:
                assert (got.status, await got.read()) == (
                    status,
                    await got.read() if body is None else body,
                )
    assert (len({each.protocol for each in gateway.requests}), gateway.addresses.asked) == (
        1,
        [API],
    )


async def test_a_caller_that_hangs_up_takes_its_request_with_it(gateway):
    cancelled = asyncio.Event()

    async def slow(request):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    await gateway.start(gateway.rule(inspect=True))
    gateway.handler = slow
    asking = asyncio.create_task(gateway.send())
    await until(lambda: gateway.requests)
    asking.cancel()
    await asyncio.wait_for(cancelled.wait(), 5)


async def test_an_origin_that_is_down_or_untrusted_is_a_502(gateway):
    [closed] = free_ports(1)
    await gateway.start(
        gateway.rule(inspect=True, ports=(gateway.tls_port, closed)), ca_bundle=None
    )
    assert refused_as(await gateway.send()) == (502, "UntrustedOrigin")
    assert refused_as(await gateway.send(url=f"https://{API}:{closed}/")) == (502, "Unreachable")
    assert gateway.requests == []


async def test_the_limits_on_requests_and_headers(gateway):
    await gateway.start(gateway.rule(), requests_per_second=1)
    plain = gateway.url(scheme="http")
    answers = await asyncio.gather(*(gateway.send(url=plain) for _ in range(8)))
    assert {refused_as(answer) for answer in answers} == {(200, None), (429, "TooManyRequests")}
    for headers in ([f"X-{n}: a" for n in range(101)], ["X: " + "a" * 70_000]):
        async with gateway.raw(f"GET {plain} HTTP/1.1", f"Host: {API}", *headers) as (reader, _):
            assert " 431 " in await head_of(reader)


async def test_the_limits_on_connections(gateway):
    await gateway.start(
        gateway.rule(), flags=("--max-connections-per-sandbox=3", "--header-timeout=2s")
    )
    idle = [
        await asyncio.open_connection("127.0.0.1", gateway.port, local_addr=("127.0.0.2", 0))
        for _ in range(3)
    ]
    assert refused_as(await gateway.send(url=gateway.url(scheme="http"))) == (
        429,
        "TooManyConnections",
    )
    for reader, writer in idle:
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


@pytest.mark.slow
async def test_replicas_share_authorities_and_renew_them_ahead_of_use(gateway):
    await gateway.start(gateway.rule(inspect=True), flags=["--ca-lifetime=15s"])
    await gateway.start_gateway(free_ports(1)[0], "--ca-lifetime=15s")
    first = (await gateway.env.find(Secret, "sandbox-egress-ca")).data.keys()

    async def first_is_gone():
        bundle = (await gateway.env.find(ConfigMap, "sandbox-egress")).data["ca.crt"]
        ours = "".join(
            each + "-----END CERTIFICATE-----"
            for each in bundle.split("-----END CERTIFICATE-----")[:3]
        )
        assert (await gateway.send(caller={"trusting": ours})).status == 200
        return first.isdisjoint((await gateway.env.find(Secret, "sandbox-egress-ca")).data)

    gateway.env.timeout = 40
    await gateway.env.eventually(first_is_gone)


async def test_a_start_that_cannot_work_is_one_line(env):
    flags = (
        f"--kubeconfig={env.cluster.kubeconfig}",
        "--health-probe-bind-address=0",
        "--metrics-bind-address=0",
    )
    assert_one_line(await run("sandbox-egress", *flags), 1, "--home-namespace")
    assert_one_line(
        await run("sandbox-egress", *flags, f"--home-namespace={env.namespace}"),
        1,
        "service/sandbox-egress",
    )
    assert_one_line(await run("sandbox-egress", "--private-cidrs=10.0.0.1/8"), 2, "private-cidrs")
