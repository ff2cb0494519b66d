"""WebSockets and gRPC through the router."""

import asyncio
import contextlib
import os
from socket import socketpair

import aiohttp
import grpc
import pytest
from aiohttp import web
from hpack import Encoder
from hyperframe.frame import HeadersFrame, PingFrame, SettingsFrame
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from dataplane.router.http2 import Http2Connection
from dataplane.router.settings import FLAGS
from hack.bench.accounts import account_token
from tests.support import is_alive
from tests.support.router import mirror
from tests.support.sandboxd import channel_to, pids_in, raw, shell, until


class Echo:
    def __init__(self):
        self.requests, self.close_codes = [], []

    async def __call__(self, request):
        self.requests.append(request)
        socket = web.WebSocketResponse(protocols=["second"], max_msg_size=0)
        await socket.prepare(request)
        try:
            async for message in socket:
                if message.data == "close":
                    await socket.close(code=4001, message=b"as asked")
                elif message.data == "crash":
                    request.transport.abort()
                elif message.data == "flood":
                    await socket.send_bytes(bytes(2000))
                else:
                    await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(
                        message.data
                    )
        finally:
            self.close_codes.append(socket.close_code)
        return socket


@contextlib.asynccontextmanager
async def websocket(router, name="box", **options):
    url = f"http://127.0.0.1:{router.port}/chat?a=%2F"
    async with (
        aiohttp.ClientSession(headers=router.headers(name)) as session,
        session.ws_connect(url, **options) as socket,
    ):
        yield socket


async def test_a_websocket_keeps_messages_subprotocol_and_close_codes(router):
    await router.start("--proxy-timeout=500ms", handler=(echo := Echo()))
    async with websocket(
        router, protocols=["first", "second"], origin="https://example.com"
    ) as socket:
        assert (socket.protocol, "Origin" in echo.requests[0].headers) == ("second", False)
        await socket.send_bytes(content := os.urandom(1_000_000))
        assert await socket.receive_bytes() == content
        await asyncio.sleep(0.7)  # past the timeout of requests
        await socket.send_str("é")
        assert await socket.receive_str() == "é"
        await socket.close(code=4002)
    assert await until(lambda: echo.close_codes) == [4002]
    async with websocket(router) as socket:
        await socket.send_str("close")
        assert tuple(await socket.receive())[1:] == (4001, "as asked")


@pytest.mark.parametrize(
    ("flag", "message", "code"),
    [
        ("--access-log", "crash", 1011),
        ("--max-message-bytes=1000", "x" * 1001, 1009),
        ("--max-message-bytes=1000", "flood", 1009),
        ("--stream-idle-timeout=300ms", "x", 1001),
        ("--stream-max-age=300ms", "x", 1001),
        ("--drain-timeout=10s", "stop", 1001),
    ],
    ids=["crash", "large in", "large out", "idle", "old", "drain"],
)
async def test_the_router_says_why_it_closes_a_websocket(router, flag, message, code):
    await router.start(flag, handler=Echo())
    async with websocket(router) as socket:
        await socket.send_str(message)
        if message == "stop":
            router.server.stop()
        async for _ in socket:
            pass
        assert socket.close_code == code


async def test_a_declined_handshake_is_passed_on_and_its_redirect_is_not_followed(router):
    followed = []

    async def redirect(request):
        return web.Response(
            status=307, headers={"Location": f"http://127.0.0.2:{router.backend_port}/"}
        )

    async def elsewhere(request):
        followed.append(request)
        return await mirror(request)

    await router.start(handler=redirect)
    await router.serve(elsewhere, "127.0.0.2")
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec_websocket_version": "13"}
    answer = await router.send(sec_websocket_key="AAAAAAAAAAAAAAAAAAAAAA==", **upgrade)
    assert (answer.status, followed) == (307, [])
    assert (await router.send(**upgrade)).status == 400
    with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
        async with websocket(router, "none"):
            pass


@pytest.fixture
async def channel(router):
    async with channel_to(router.port) as opened:
        yield opened


@pytest.fixture
async def routed(router, channel, daemon):
    """Calls a method of `sandboxd` through the router."""
    stub = process_pb2_grpc.ProcessServiceStub(channel)

    def invoke(method, script, timeout=30, **headers):
        metadata = [*router.headers(**{"port": daemon.grpc, **headers}).items()]
        request = getattr(pb, f"{method}Request")(config=shell(script))
        return getattr(stub, method)(request, metadata=metadata, timeout=timeout)

    return invoke


async def test_any_grpc_service_passes_with_its_metadata_streams_and_trailers(router, channel):
    seen = {}

    async def chat(requests, context):
        seen.update(context.invocation_metadata(), remaining=context.time_remaining())
        await context.send_initial_metadata([("first", "1")])
        async for request in requests:
            yield request[::-1]
        trailers = (("last-bin", b"\xff"), ("x-sandbox-error", "Unreachable"))
        await context.abort(grpc.StatusCode.DATA_LOSS, "100% gone", trailers)

    handlers = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("a.B", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    await router.start()
    try:
        token = await account_token(router.env.client, router.env.namespace, "someone", role=None)
        metadata = router.headers(port=port, authorization=f"Bearer {token}", x_sandboxd_token="t")
        stream = channel.stream_stream("/a.B/Chat")(metadata=[*metadata.items()], timeout=100)
        for size in (1, 3_000_000, 0):
            await stream.write(content := os.urandom(size))
            assert await stream.read() == content[::-1]
            if size == 1:  # its farewell must not cut the call
                stopping = asyncio.create_task(server.stop(30))
        await stream.done_writing()
        assert (await stream.code(), await stream.details()) == (
            grpc.StatusCode.DATA_LOSS,
            "100% gone",
        )
        assert (await stream.initial_metadata())["first"] == "1"
        assert list(await stream.trailing_metadata()) == [("last-bin", b"\xff")]
        await stopping
        assert (
            seen["x-sandboxd-token"],
            "authorization" in seen,
            50 < seen["remaining"] < 102,
        ) == ("t", False, True)
    finally:
        await server.stop(None)


async def test_the_routers_errors_are_grpc_statuses(router, routed):
    await router.start()
    for headers, code, detail in [
        ({"name": "A"}, "INVALID_ARGUMENT", "Invalid sandbox ID format."),
        ({"name": "none"}, "NOT_FOUND", "There is no such sandbox: none"),
        (
            {"port": router.backend_port},
            "UNAVAILABLE",
            "The backend sandbox broke off its response: box",
        ),
    ]:
        refused = routed("Execute", "true", **headers)
        assert ((await refused.code()).name, await refused.details()) == (code, detail)
    replies = await asyncio.gather(*(routed("Execute", f"echo {n}") for n in range(120)))
    assert [int(reply.stdout) for reply in replies] == list(range(120))


@pytest.mark.parametrize("ending", ["cancel", "deadline", "idle"])
async def test_the_end_of_a_call_ends_its_command(router, routed, daemon, ending):
    await router.start(*(["--stream-idle-timeout=1s"] if ending == "idle" else []))
    running = routed(
        "Start", "echo $$ > pids; exec sleep 600", timeout=1 if ending == "deadline" else 30
    )
    [pid] = await pids_in(daemon.root / "pids")
    if ending == "cancel":
        running.cancel()
    await until(lambda: not is_alive(pid))
    if ending == "idle":
        with pytest.raises(grpc.RpcError, match="Timed out waiting"):
            _ = [event async for event in running]


async def test_a_stream_that_is_not_read_holds_up_no_other_on_its_connection(
    router, routed, daemon
):
    await router.start()
    stalled = routed("Start", "head -c 200000000 /dev/zero; touch all-sent")
    await stalled.read()
    flowing = routed("Start", "head -c 20000000 /dev/zero")
    assert sum([len(event.stdout) async for event in flowing]) == 20_000_000
    assert not (daemon.root / "all-sent").exists()
    stalled.cancel()


def interim_answers(count):
    head = HeadersFrame(1, Encoder().encode([(":status", "103")]), flags=["END_HEADERS"])
    return head.serialize() * count


@pytest.mark.parametrize(
    "misdeed", [interim_answers(13), b"\xff\xff\xff\0\0\0\0\0\1"], ids=["interim", "huge frame"]
)
async def test_a_server_that_would_swamp_the_router_is_cut_off(router, routed, misdeed):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.read(1)
            writer.write(SettingsFrame().serialize() + misdeed)
            await reader.read()

    await router.start()
    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", router.closed_port)):
        refused = routed("Execute", "true", port=router.closed_port, timeout=10)
        assert await refused.details() == "The backend sandbox broke off its response: box"


async def test_a_flood_of_frames_is_taken_in_turns():
    ours, theirs = socketpair()
    transport, link = await asyncio.get_running_loop().create_connection(Http2Connection, sock=ours)
    reader, writer = await asyncio.open_connection(sock=theirs, limit=2**20)
    with contextlib.closing(transport), contextlib.closing(writer):
        pings = [PingFrame(opaque_data=b"%8d" % n).serialize() for n in range(15_000)]
        link.data_received(SettingsFrame().serialize() + b"".join(pings))
        assert not transport.is_reading()
        assert b"   14999" not in await reader.read(2**20)
        await reader.readuntil(b"   14999")
        await until(transport.is_reading)


async def test_a_drain_lets_a_call_finish(router, routed, daemon):
    await router.start(f"--drain-timeout={FLAGS['drain-timeout'].default}")
    running = routed("Execute", "echo $$ > pids; until [ -e go ]; do sleep 0.01; done; echo done")
    await pids_in(daemon.root / "pids")
    router.server.stop()

    async with raw(router.port) as (idle, _):
        assert await idle.read() == b""  # so the drain has begun
    assert (await routed("Execute", "echo new")).stdout == b"new\n"
    (daemon.root / "go").touch()
    assert (await running).stdout == b"done\n"
    await asyncio.wait_for(router.running, 10)
