"""One sandbox cannot take the gateway from the others, and a stop loses no answer."""

import asyncio
import time

from aiohttp import web
from structlog.testing import capture_logs

from api import ConfigMap, Service, ServicePort, ServiceSpec
from envtest.control_plane import free_ports
from tests.support import sandbox, under
from tests.support.gateway import API
from tests.support.sandboxd import until


async def test_a_flood_on_one_connection_gives_way_and_fills_no_log(gateway):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    with capture_logs() as log:
        await gateway.start(gateway.rule())
        head = (
            f"PUT {gateway.url(scheme='http')} HTTP/1.1",
            f"Host: {API}",
            "Transfer-Encoding: chunked",
        )
        counting = asyncio.create_task(count_turns())
        async with gateway.raw(*head, body="1\r\na\r\n" * 20_000 + "0\r\n\r\n") as (reader, _):
            await reader.readuntil(b"ok 20000")
        counting.cancel()
        assert turns > 20_000 / 32

        began, floods = (
            time.monotonic(),
            [await asyncio.open_connection("127.0.0.1", gateway.port) for _ in range(20)],
        )
        for _, writer in floods:
            writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n" * 5000)
        for reader, writer in floods:
            for _ in range(3):
                await reader.readuntil(b"Unauthenticated\r\n")
            writer.transport.abort()
        assert len([line for line in log if line.get("status") == 407]) <= 10 + 10 * (
            time.monotonic() - began
        )


async def test_who_has_the_most_stalled_connections_loses_some(gateway):
    ended = []

    async def endless(request):
        await (stream := web.StreamResponse()).prepare(request)
        try:
            while True:
                await stream.write(bytes(2**20))
        finally:
            ended.append(request.path)

    await gateway.start(gateway.rule(inspect=True), flags=["--max-stalled-connections=3"])
    gateway.handler = endless
    modest = await gateway.running(
        await gateway.env.create(sandbox("modest", meta=under())), "127.0.0.3"
    )
    async with gateway.session(modest) as one, gateway.session() as many:
        answers = [
            await one.get(gateway.url("/modest")),
            *[await many.get(gateway.url("/greedy")) for _ in range(5)],
        ]
        await until(lambda: len(ended) >= 3)
        assert ended == ["/greedy"] * 3
        assert len(await answers[0].content.readexactly(30 * 2**20)) == 30 * 2**20


async def test_a_stop_lets_responses_finish_and_says_that_each_is_the_last(gateway):
    go_on = asyncio.Event()

    async def large(request):
        await go_on.wait()
        return web.Response(body=bytes(20 * 2**20))

    await gateway.start(gateway.rule(inspect=True), flags=["--drain-timeout=20s"])
    async with gateway.session() as idle, gateway.session() as busy:
        await (await idle.get(gateway.url())).read()
        gateway.handler = large
        asking = asyncio.ensure_future(busy.get(gateway.url()))
        await until(lambda: len(gateway.requests) == 2)
        gateway.server.stop()
        await until(lambda: gateway.requests[0].transport is None)  # the idle one has been closed
        go_on.set()
        answer = await asking
        assert (answer.headers["Connection"], len(await answer.read())) == ("close", 20 * 2**20)


async def test_old_and_hasty_clients(gateway):
    async def early(request):
        return web.Response(status=401)

    await gateway.start(gateway.rule(methods=("GET", "PUT")))
    plain = gateway.url("/@scope%2Fname", scheme="http")
    async with gateway.raw(f"GET {plain} HTTP/1.0") as (reader, writer):
        writer.write_eof()
        assert (await reader.read()).endswith(b"ok 0")
    assert (gateway.requests[0].host, gateway.requests[0].raw_path) == (
        plain.raw_authority,
        "/@scope%2Fname",
    )
    gateway.handler = early
    async with gateway.raw(f"PUT {plain} HTTP/1.1", f"Host: {API}", "Content-Length: 9") as (
        reader,
        _,
    ):
        assert b"Connection: close" in await reader.readuntil(b"\r\n\r\n")


async def test_replicas_do_not_undo_each_others_news(gateway):
    env = gateway.env
    await gateway.start()
    await env.delete(service := await env.find(Service, "sandbox-egress"))
    moved = Service(
        metadata=service.metadata.replace(uid="", resource_version=""),
        spec=ServiceSpec(ports=(ServicePort(port=80),)),
    )
    await env.create(moved)
    async with env.history(ConfigMap) as versions:
        await gateway.start_gateway(free_ports(1)[0])
        await env.until(
            await env.find(ConfigMap, "sandbox-egress"), lambda c: c.data["address"].endswith(":80")
        )
        await until(
            lambda: (
                sum(
                    call.is_for(Service) and call.name == "sandbox-egress"
                    for call in env.proxy.calls
                )
                >= 4
            )
        )
        await env.settled()
    assert [
        each.data["address"].rpartition(":")[2]
        for each in versions
        if each.name == "sandbox-egress"
    ] == ["3128", "80"]
