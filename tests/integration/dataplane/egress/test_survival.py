"""No one object, no fault in a background task and no busy API server stops a proxy."""

import asyncio
import json
import math

import aiohttp
import pytest
from aiohttp import web

from api import SandboxPolicy, Secret
from dataplane.egress.session import Session
from dataplane.proxy import server
from dataplane.router.listener import Listener
from envtest import faults
from envtest.control_plane import free_ports
from envtest.proxy import Delivery
from tests.support import says
from tests.support.gateway import BEARER, refused_as, secret
from tests.support.router import RouterHarness
from tests.support.sandboxd import raw


@pytest.fixture
async def stream(gateway):
    """A response that has begun, and never ends."""

    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"begun\n")
        await asyncio.Event().wait()

    await gateway.start(gateway.rule(inspect=True))
    gateway.handler = endless
    async with gateway.session() as session, session.get(gateway.url()) as response:
        assert await response.content.readline() == b"begun\n"
        gateway.handler = gateway.ok
        yield response


async def test_a_policy_that_cannot_be_decoded_cuts_only_its_own_streams(gateway, stream):
    async def spoil(event):
        decoded = json.loads(event)
        decoded["object"]["spec"]["egress"]["rules"] = "of a later release"
        return Delivery(json.dumps(decoded).encode() + b"\n")

    gateway.env.proxy.inject_event(lambda event: event.is_for(SandboxPolicy), spoil, times=math.inf)
    await gateway.edit(requestsPerSecond=50)
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    refused = await gateway.send()
    assert (refused_as(refused), b"cannot read" in refused.body) == ((403, "NoPolicy"), True)


async def test_a_stream_that_cannot_be_authorized_is_cut(gateway, stream, monkeypatch):
    with monkeypatch.context() as broken:  # or the edit's status could cut the next request too
        broken.setattr(Session, "is_still_allowed", lambda session: 1 / 0)
        await gateway.edit(requestsPerSecond=50)
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
    assert (await gateway.send()).status == 200


async def test_without_access_to_secrets_it_says_so_and_masks_by_refusing(gateway):
    allowed = asyncio.Event()
    gateway.env.proxy.inject(
        lambda call: (
            call.is_for(Secret)
            and call.url.path.endswith("/secrets")
            and call.method == "GET"
            and not allowed.is_set()
        ),
        faults.refuse(403),
        times=math.inf,
    )
    await gateway.env.create(secret())
    await gateway.start(gateway.rule())
    await gateway.edit(credentials=[gateway.credential()])
    await gateway.env.until(gateway.policy, lambda p: "ClusterRole" in str(says(p, "Credentials")))
    assert refused_as(await gateway.send()) == (403, "CredentialUnavailable")

    allowed.set()
    await gateway.env.until(gateway.policy, lambda p: p.status.holds("Credentials"))
    assert (await gateway.send(headers=BEARER)).status == 200


async def test_a_replica_that_is_starting_reports_no_credential_as_missing(gateway):
    await gateway.start_with_a_credential()
    await gateway.env.until(gateway.policy, lambda p: p.status.holds("Credentials"))
    gateway.env.proxy.inject(
        lambda call: call.is_for(Secret) and call.url.path.endswith("/secrets"),
        faults.refuse(403),
        times=4,  # as until the controller has made its RoleBinding
    )
    async with gateway.env.history(SandboxPolicy) as versions:
        await gateway.start_gateway(*free_ports(1))
    assert [p for p in versions if not p.status.is_true("Credentials")] == []


@pytest.mark.parametrize("code", [429, 500])
async def test_the_proxies_wait_for_a_busy_api_server(gateway, code):
    for path in ("selfsubjectaccessreviews", "/services/sandbox-egress"):
        gateway.env.proxy.inject(
            lambda call, p=path: call.url.path.endswith(p), faults.refuse(code)
        )
    router = RouterHarness(gateway.env, gateway._stack)
    await router.start_router()
    assert (await router.send(name="none")).status == 404
    await gateway.start(gateway.rule(inspect=True))
    assert (await gateway.send()).status == 200


async def test_the_routers_background_tasks_start_again(env, monkeypatch):
    monkeypatch.setattr(server, "_RESTART_SECONDS", 0)
    sweep, faulty = Listener.sweep, [True]

    async def sweep_after_a_fault(listener):
        if faulty and faulty.pop():
            raise RuntimeError
        await sweep(listener)

    monkeypatch.setattr(Listener, "sweep", sweep_after_a_fault)
    async with RouterHarness.set_up(env) as router:
        await router.start_router("--header-timeout=100ms")
        async with raw(router.port) as (silent, _), asyncio.timeout(10):
            assert await silent.read() == b""
