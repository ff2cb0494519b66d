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
from tests.support.router import Stage
from tests.support.sandboxd import raw


@pytest.fixture
async def stream(rig):
    """An answer that has begun, and never ends."""

    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"begun\n")
        await asyncio.Event().wait()

    await rig.start(rig.rule(inspect=True))
    rig.handler = endless
    async with rig.session() as session, session.get(rig.url()) as response:
        assert await response.content.readline() == b"begun\n"
        rig.handler = rig.ok
        yield response


async def test_a_policy_that_cannot_be_decoded_cuts_only_its_own_streams(rig, stream):
    async def spoil(event):
        decoded = json.loads(event)
        decoded["object"]["spec"]["egress"]["rules"] = "of a later release"
        return Delivery(json.dumps(decoded).encode() + b"\n")

    rig.env.proxy.inject_event(lambda event: event.is_for(SandboxPolicy), spoil, times=math.inf)
    await rig.edit(requestsPerSecond=50)
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    refused = await rig.ask()
    assert (refused_as(refused), b"cannot read" in refused.body) == ((403, "NoPolicy"), True)


async def test_a_stream_that_cannot_be_judged_is_cut(rig, stream, monkeypatch):
    monkeypatch.setattr(Session, "is_still_allowed", lambda session: 1 / 0)
    await rig.edit(requestsPerSecond=50)
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    assert (await rig.ask()).status == 200


async def test_without_access_to_secrets_it_says_so_and_masks_by_refusing(rig):
    allowed = asyncio.Event()
    rig.env.proxy.inject(
        lambda call: (
            call.is_for(Secret)
            and call.url.path.endswith("/secrets")
            and call.method == "GET"
            and not allowed.is_set()
        ),
        faults.refuse(403),
        times=math.inf,
    )
    await rig.env.create(secret())
    await rig.start(rig.rule())
    await rig.edit(credentials=[rig.credential()])
    await rig.env.until(rig.policy, lambda p: "ClusterRole" in str(says(p, "Credentials")))
    assert refused_as(await rig.ask()) == (403, "CredentialUnavailable")

    allowed.set()
    await rig.env.until(rig.policy, lambda p: p.status.holds("Credentials"))
    assert (await rig.ask(headers=BEARER)).status == 200


async def test_a_replica_that_is_starting_reports_no_credential_as_missing(rig):
    await rig.start_with_a_credential()
    await rig.env.until(rig.policy, lambda p: p.status.holds("Credentials"))
    rig.env.proxy.inject(
        lambda call: call.is_for(Secret) and call.url.path.endswith("/secrets"),
        faults.refuse(403),
        times=4,  # as until the controller has made its RoleBinding
    )
    async with rig.env.history(SandboxPolicy) as versions:
        await rig.start_gateway(*free_ports(1))
    assert [p for p in versions if not p.status.holds("Credentials")] == []


@pytest.mark.parametrize("code", [429, 500])
async def test_the_proxies_wait_for_a_busy_api_server(rig, code):
    for path in ("selfsubjectaccessreviews", "/services/sandbox-egress"):
        rig.env.proxy.inject(lambda call, p=path: call.url.path.endswith(p), faults.refuse(code))
    stage = Stage(rig.env, rig._stack)
    await stage.start_router()
    assert (await stage.ask(name="none")).status == 404
    await rig.start(rig.rule(inspect=True))
    assert (await rig.ask()).status == 200


async def test_the_routers_background_tasks_start_again(env, monkeypatch):
    monkeypatch.setattr(server, "_RESTART_SECONDS", 0)
    sweep, faulty = Listener.sweep, [True]

    async def sweep_after_a_fault(listener):
        if faulty and faulty.pop():
            raise RuntimeError
        await sweep(listener)

    monkeypatch.setattr(Listener, "sweep", sweep_after_a_fault)
    async with Stage.set_up(env) as stage:
        await stage.start_router("--header-timeout=100ms")
        async with raw(stage.port) as (silent, _), asyncio.timeout(10):
            assert await silent.read() == b""
