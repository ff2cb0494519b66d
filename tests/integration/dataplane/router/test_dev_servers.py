"""A server of the user's own, behind the router, works as it would without it."""

import asyncio
import os

import aiohttp
import pytest
from aiohttp import web

from hack.bench.accounts import account_token
from tests.support.router import mirror
from tests.support.sandboxd import running_sandboxd

PORTS = (8888, 0, 0)


def own_address():
    """For a `sandboxd` on its usual port. The test's server is on 127.0.0.1, as its loopback."""
    return "127.{}.{}.{}".format(*(1 + byte % 250 for byte in os.urandom(3)))


async def dev_server(request):
    if request.path == "/old":
        raise web.HTTPFound(f"http://{request.host}/{request.query.get('to', 'new?a=b')}")
    if request.path != "/socket":
        return await mirror(request)
    await (socket := web.WebSocketResponse(autoping=False)).prepare(request)
    await socket.ping(b"there?")
    async for message in socket:
        await socket.send_str(f"{message.type.name} {message.data.decode()}")
    return socket


@pytest.mark.parametrize("on_loopback", [True, False])
async def test_it_is_reached_redirects_and_pings(router, tmp_path, on_loopback):
    address = own_address()
    with running_sandboxd(tmp_path, f"--listen-host={address}", ports=PORTS):
        await router.start(handler=dev_server, address=address if on_loopback else "127.0.0.1")
        own_page = f"http://127.0.0.1:{router.port}"
        seen = (await router.send("POST", data=b"x" * 2**20, origin=own_page)).json["headers"]
        if on_loopback:
            assert (
                seen["origin"]
                == f"http://{seen['host']}"
                == f"http://localhost:{router.backend_port}"
            )
        assert (await router.send(origin="http://other")).json["headers"][
            "origin"
        ] == "http://other"
        assert (await router.send(path="/old")).headers["Location"] == "/new?a=b"
        assert (await router.send(path="/old?to=/other.test")).headers["Location"] == "/other.test"
        async with (
            aiohttp.ClientSession(headers=router.headers()) as session,
            session.ws_connect(f"{own_page}/socket", autoping=False) as socket,
        ):
            assert (await socket.receive())[:2] == (aiohttp.WSMsgType.PING, b"there?")
            await socket.pong(b"yes")
            assert await socket.receive_str() == "PONG yes"
        assert (await router.send(port=router.closed_port)).status == 502


async def test_a_token_of_sandboxds_guards_its_loopback_too(router, tmp_path):
    address = own_address()
    flags = (f"--listen-host={address}", f"--auth-token-sha256={'0' * 64}")
    with running_sandboxd(tmp_path, *flags, ports=PORTS):
        await router.start(address=address)
        assert (await router.send()).status == 502


async def test_the_first_request_waits_for_a_sandboxd_that_has_no_probe(router, tmp_path):
    await router.start(address=(address := own_address()))
    first = asyncio.create_task(router.send(port=8888))
    await asyncio.sleep(2)  # past the usual redials
    with running_sandboxd(tmp_path, f"--listen-host={address}", ports=PORTS):
        assert (await first).status == 200


async def arriving(router, **headers):
    seen = (await router.send(**headers)).json["headers"]
    assert "x-sandbox-authorization" not in seen
    return seen.get("authorization")


async def test_through_a_port_forward_it_gets_any_token_but_the_clusters(router):
    token = await account_token(router.env.client, router.env.namespace, "someone", role=None)
    await router.start("--authz-tokenreview-audiences=router")
    assert await arriving(router, authorization="Bearer its-own") == "Bearer its-own"
    assert await arriving(router, authorization="Basic YTpi") == "Basic YTpi"
    assert await arriving(router, authorization=f"Bearer {token}") is None
    damaged = f"Bearer {token[:-8]}AAAAAAAA"  # an authenticator knows it, and fails on it
    assert await arriving(router, authorization=damaged) is None
    meant = await arriving(router, authorization=damaged, x_sandbox_authorization="Bearer any")
    assert meant == damaged


async def test_the_routers_own_header_frees_authorization_for_it(router):
    await router.start(environment={"ROUTER_AUTH_TOKEN": "sesame"})
    ours = {"x_sandbox_authorization": "Bearer sesame"}
    assert await arriving(router, authorization="Bearer its-own", **ours) == "Bearer its-own"
    assert await arriving(router, authorization="Bearer sesame", **ours) is None
    assert await arriving(router, authorization="Bearer sesame") is None
    wrong = await router.send(authorization="Bearer sesame", x_sandbox_authorization="Bearer no")
    assert wrong.status == 401
