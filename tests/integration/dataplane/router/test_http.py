"""HTTP through the router: what passes, its limits, and how it stops."""

import asyncio
import gzip
import hashlib
import json
import os
import signal
import socket
from pathlib import Path
from subprocess import PIPE

import aiohttp
import pytest
from aiohttp import web

from hack.bench.accounts import account_token
from tests.support import BIN, assert_one_line, http_get, run, sandbox
from tests.support.router import mirror
from tests.support.sandboxd import call, files_open_in_root, raw, until


async def status_from(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def test_the_target_passes_byte_for_byte(router):
    await router.start()
    for target in [
        "/a%2Fb/%2e%2E/../c//d",
        "//x/y",
        "/%zz%",
        "/p?",
        "/p?a=%20+b&a=%2f;?",
        "/|{}",
        "/p#f",
    ]:
        async with raw(router.port, router.head(f"GET {target} HTTP/1.1", connection="close")) as (
            reader,
            _,
        ):
            assert json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["target"] == target


async def test_a_target_that_names_another_host_is_not_followed(router):
    await router.start()
    for line in (f"CONNECT 127.0.0.2:{router.backend_port} HTTP/1.1", "OPTIONS * HTTP/1.1"):
        async with raw(router.port, router.head(line)) as (reader, _):
            assert await status_from(reader) == 400


async def test_headers_on_the_way_in(router):
    await router.start()
    kept = {"x_sandboxd_token": "t", "x_request_id": "r", "traceparent": "p", "cookie": "a=b"}
    token = await account_token(router.env.client, router.env.namespace, "someone", role=None)
    dropped = {
        "authorization": f"Bearer {token}",
        "connection": "close, x-hop",
        "x_hop": "1",
        "te": "trailers",
    }
    forged = {"x_forwarded_for": "1.2.3.4", "forwarded": "for=x", "x_forwarded_prefix": "/x"}
    async with raw(router.port, router.head(**kept, **dropped, **forged)) as (reader, _):
        seen = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["headers"]
    assert seen == router.headers(
        host=f"127.0.0.1:{router.backend_port}",
        x_forwarded_for="127.0.0.1",
        x_forwarded_host="router",
        x_forwarded_proto="http",
        **kept,
    )


async def test_a_response_passes_as_it_is(router):
    packed = gzip.compress(b"hello")

    async def handler(request):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        headers += [
            ("Location", "/next"),
            ("X-Sandbox-Error", "forged"),
            ("X-Got", request.headers.get("Cookie", "")),
        ]
        return web.Response(status=302, body=packed, headers=headers)

    await router.start(handler=handler)
    for method, body in (("GET", packed), ("HEAD", b""), ("GET", packed)):
        answer = await router.send(method)
        assert (answer.status, answer.body, answer.headers["Location"]) == (302, body, "/next")
        assert answer.headers["Content-Length"] == str(len(packed))
        assert answer.headers.getall("Set-Cookie") == ["a=1", "b=2"]
        assert (answer.headers["X-Got"], answer.headers.get("X-Sandbox-Error")) == ("", None)


async def test_bodies_pass_whole_or_in_chunks(router):
    content = os.urandom(5_000_000)

    async def pieces():
        for start in range(0, len(content), 700_000):
            yield content[start : start + 700_000]

    await router.start()
    for options in ({"data": content}, {"data": pieces()}, {"data": content, "expect100": True}):
        headers = router.headers(content_encoding="gzip")
        seen = (await call(router.port, "PUT", "/", headers=headers, **options)).json
        assert seen["sha256"] == hashlib.sha256(content).hexdigest()


async def test_both_bodies_stream_and_progress_outlives_the_timeout(router):
    async def echo(request):
        response = web.StreamResponse()
        await response.prepare(request)
        async for chunk in request.content.iter_any():
            await response.write(chunk)
        return response

    await router.start("--proxy-timeout=1s", handler=echo)
    async with raw(router.port, router.head("POST / HTTP/1.1", content_length=8)) as (
        reader,
        writer,
    ):
        for letter in (b"g", b"h", b"i", b"j", b"k", b"l", b"m", b"n"):
            writer.write(letter)
            await reader.readuntil(b"\r\n%s\r\n" % letter)
            await asyncio.sleep(0.2)
        assert await reader.readuntil(b"\r\n\r\n") == b"0\r\n\r\n"


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
async def test_a_request_that_may_have_arrived_is_never_sent_again(router, method):
    arrivals = []

    async def handler(request):
        arrivals.append(request.path)
        if request.path == "/fatal":
            request.transport.abort()
        return web.Response()

    await router.start(handler=handler)
    await router.send()  # so that the next goes over a kept connection
    answer = await router.send(method, "/fatal")
    assert (answer.status, answer.headers["X-Sandbox-Error"], arrivals) == (
        502,
        "Interrupted",
        ["/", "/fatal"],
    )


async def test_a_failed_dial_is_repeated_with_the_whole_body(router):
    await router.start()
    await router.ready_pod(await router.env.create(sandbox("late")), "127.0.0.2")
    asking = asyncio.create_task(router.send("POST", name="late", data=b"body"))
    await router.env.eventually(router.metrics, lambda text: "dial_failures_total 0.0" not in text)
    await router.serve(mirror, "127.0.0.2")
    assert (await asking).json["sha256"] == hashlib.sha256(b"body").hexdigest()


def speaking(*pieces):
    """A handler that writes these bytes, a moment apart, and then stays connected."""

    async def handler(request):
        for piece in pieces:
            request.transport.write(piece)
            await asyncio.sleep(0.05)
        await asyncio.Event().wait()

    return handler


@pytest.mark.parametrize("together", [True, False])
async def test_a_sandbox_that_responds_unasked_is_cut_off(router, together):
    real, unasked = (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n%d" % n for n in (1, 2))
    speak, cut_off = (
        speaking(real + unasked) if together else speaking(real, unasked),
        asyncio.Queue(),
    )

    async def handler(request):
        try:
            await speak(request)
        finally:
            cut_off.put_nowait(True)

    await router.start(handler=handler)
    for _ in range(2):
        answer = await router.send()
        assert (answer.body, answer.headers.get("Content-Type")) == (b"1", None)
        await asyncio.wait_for(cut_off.get(), 10)


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\nX: a\x01b",
        b"HTTP/1.1 200 OK\r\nContent-Length : 50",
        b"HTTP/1.1 099 Odd",
        b"HTTP/1.1 100 Continue\r\n\r\n" * 20 + b"HTTP/1.1 200 OK",
    ],
    ids=["control", "space", "status", "interim"],
)
async def test_a_malformed_response_is_not_passed_on(router, head):
    await router.start(handler=speaking(head + b"\r\n\r\n"))
    answer = await router.send()
    assert (answer.status, answer.headers["X-Sandbox-Error"]) == (502, "Interrupted")


async def test_a_bad_chunk_from_either_side_ends_the_exchange_at_once(router, daemon):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    await router.start(handler=speaking(head + b"1\r\na\r\n", b"zz\r\n"))
    with pytest.raises(aiohttp.ClientPayloadError):
        await asyncio.wait_for(router.send(), 10)
    start = router.head("PUT /v1/files/a HTTP/1.1", port=daemon.rest, transfer_encoding="chunked")
    for port in (router.port, daemon.rest):
        async with raw(port, start + b"1\r\na\r\n") as (reader, writer):
            await until(lambda: files_open_in_root(daemon))
            writer.write(b"zz\r\n")
            assert await asyncio.wait_for(status_from(reader), 10) == 400
        await until(lambda: not (files_open_in_root(daemon) or list(daemon.root.iterdir())))


async def test_a_connection_to_a_sandbox_that_never_reads_is_let_go(router):
    await router.start()
    with socket.create_server(("127.0.0.1", router.closed_port)) as deaf:
        head = router.head(
            "PUT / HTTP/1.1", port=router.closed_port, x_sandbox_timeout=1, content_length=2**25
        )
        async with raw(router.port, head + bytes(2**25)) as (reader, _):
            assert await status_from(reader) == 504
        established = f":{deaf.getsockname()[1]:04X} 01 "
        await until(lambda: established not in Path("/proc/net/tcp").read_text())


async def test_a_response_that_breaks_off_does_not_look_complete(router):
    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    await router.start(handler=handler)
    with pytest.raises(aiohttp.ClientPayloadError):
        await router.send()


async def test_timeouts_and_a_client_that_leaves_reach_the_sandbox(router):
    events = []

    async def handler(request):
        events.append("began")
        try:
            await asyncio.sleep(float(request.path[1:]))
        finally:
            events.append("ended")
        return web.Response()

    await router.start(handler=handler, environment={"PROXY_TIMEOUT_SECONDS": "3"})
    cases = [
        ("1", 2, 504),
        ("600", 600, 504),
        *((asked, 0.3, 200) for asked in ("-1", "0", "nan", "soon")),
    ]
    answers = await asyncio.gather(
        *(router.send(path=f"/{takes}", x_sandbox_timeout=asked) for asked, takes, _ in cases)
    )
    assert [answer.status for answer in answers] == [status for _, _, status in cases]
    assert answers[0].json == {"detail": "Timed out waiting for the backend sandbox: box"}
    await until(lambda: len(events) == 12)
    async with raw(router.port, router.head("GET /600 HTTP/1.1")):
        await until(lambda: len(events) == 13)
    await until(lambda: len(events) == 14)
    assert 'requests_total{code="499",protocol="http"} 1.0' in await router.metrics()


async def test_what_is_too_large_or_malformed_is_refused_at_once(router):
    await router.start("--max-body-bytes=10", "--client-timeout=300ms")
    chunked = router.head("PUT / HTTP/1.1", transfer_encoding="chunked")
    for request, status in [
        (router.head(big="x" * 17_000), 431),
        (router.head(f"GET /{'x' * 17_000} HTTP/1.1"), 431),
        (router.head(**{f"h{n}": "x" for n in range(100)}), 431),
        (router.head("PUT / HTTP/1.1", content_length=11), 413),
        (chunked + b"b\r\n12345678901\r\n", 413),
        (router.head("PUT / HTTP/1.1", content_length=5) + b"123", 408),
        (router.head("PUT / HTTP/1.1", content_length=5, transfer_encoding="chunked"), 400),
        (router.head().replace(b"host: router", b"host: caf\xe9"), 400),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
    ]:
        async with raw(router.port, request) as (reader, _):
            assert await status_from(reader) == status, request[:200]
    assert (await router.send("PUT", data=b"1234567890")).status == 200


async def test_connections_that_stall_or_idle_are_closed(router):
    await router.start("--header-timeout=300ms", "--idle-timeout=2s")
    loop = asyncio.get_running_loop()

    async def lifetime(first, then=b""):
        async with raw(router.port, first) as (reader, writer):
            began = loop.time()
            if then:
                await reader.readuntil(b'"}')
                await router.send()
                writer.write(then)
            await reader.read()
            return loop.time() - began

    health = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
    *dawdlers, idler = await asyncio.gather(
        lifetime(b""), lifetime(b"GET / HT"), lifetime(health, b"GET / HT"), lifetime(health)
    )
    assert max(dawdlers) < 2 <= idler


async def test_past_a_limit_on_numbers_others_are_turned_away_until_there_is_room(router):
    held, release = [], asyncio.Event()

    async def handler(request):
        if request.path == "/hold":
            held.append(request)
            await release.wait()
        return web.Response()

    await router.start("--max-connections=4", "--max-requests-per-sandbox=2", handler=handler)
    await router.ready_pod(await router.env.create(sandbox("other")))
    holders = [asyncio.create_task(router.send(path="/hold")) for _ in range(2)]
    await until(lambda: len(held) == 2)
    assert [(await router.send(name=name)).status for name in ("box", "other")] == [429, 200]
    await router.env.eventually(router.metrics, lambda text: "router_connections 2.0" in text)
    async with raw(router.port), raw(router.port):
        await router.env.eventually(router.metrics, lambda text: "router_connections 4.0" in text)
        refused = await router.send(name="other")
        assert (refused.status, refused.headers["X-Sandbox-Error"]) == (503, "TooManyConnections")
    release.set()
    await asyncio.gather(*holders)
    assert (await router.send()).status == 200


async def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(router):
    sent, dropped = [], asyncio.Event()

    async def handler(request):
        if request.path != "/flood":
            return web.Response()
        await (response := web.StreamResponse()).prepare(request)
        try:
            for _ in range(1000):
                await response.write(bytes(2**20))
                sent.append(1)
        finally:
            dropped.set()

    await router.start("--client-timeout=1s", handler=handler)
    async with raw(router.port, router.head("GET /flood HTTP/1.1")), asyncio.timeout(20):
        await until(lambda: sent)
        assert (await router.send()).status == 200
        await dropped.wait()
    assert len(sent) < 100


async def test_on_sigterm_it_finishes_what_it_began_and_logs_no_secret(router):
    await router.serve(mirror)
    await router.ready_pod(await router.env.create(sandbox()))
    process = await asyncio.create_subprocess_exec(
        BIN / "sandbox-router", *router.flags(), "--shutdown-delay=1s", stderr=PIPE
    )

    async def readiness_is(status):
        url = f"http://127.0.0.1:{router.probe_port}/readyz"
        await router.env.eventually(lambda: http_get(url), lambda answer: answer[0] == status)

    try:
        await readiness_is(200)
        upload = router.head("PUT /?hush HTTP/1.1", content_length=4, authorization="Bearer hush")
        async with (
            raw(router.port, upload + b"be") as (reader, writer),
            raw(router.port) as (idle, _),
        ):
            process.send_signal(signal.SIGTERM)
            await readiness_is(503)
            assert (await router.send()).headers["Connection"] == "close"
            assert await idle.read() == b""
            assert (await router.send()).status == 200  # as over a port-forward that is in use
            writer.write(b"gu")
            assert hashlib.sha256(b"begu").hexdigest().encode() in await reader.read()
        log = (await process.communicate())[1].decode()
    finally:
        if process.returncode is None:
            process.kill()
    assert (process.returncode, "hush" in log) == (0, False)
    *_, last, stopped = map(json.loads, log.splitlines())
    assert (last["sandbox"], last["status"]) == (f"{router.env.namespace}/box", 200)
    assert stopped["connections_cut"] == 0


async def test_a_bad_start_is_one_line(router):
    assert_one_line(await run("sandbox-router", "--authz-mod=x"), 2, "did you mean --authz-mode")
    ran = await run("sandbox-router", *router.flags(), "--bind-address=nowhere")
    assert_one_line(ran, 1, "'nowhere' is not [host]:port")
