"""These fail if aiohttp changes a private member that we use, or no longer needs a correction."""

import asyncio

import pytest
from aiohttp import web

from dataplane.aiohttp_patches import RequestHandler

HEAD = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"


@pytest.mark.parametrize("handler_has_begun", [True, False])
@pytest.mark.parametrize(("kind", "fails"), [(RequestHandler, True), (web.RequestHandler, False)])
async def test_only_our_handler_fails_a_body_with_a_bad_chunk(kind, fails, handler_has_begun):
    loop, requests, protocols = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Queue()

    async def hold(request):
        requests.put_nowait(request)
        await asyncio.Event().wait()

    class Protocol(kind):
        def connection_made(self, transport):
            super().connection_made(transport)
            protocols.put_nowait(self)

    server = web.Server(hold, handler_cancellation=True)
    async with await loop.create_server(lambda: Protocol(server, loop=loop), "127.0.0.1") as tcp:
        client, _ = await loop.create_connection(asyncio.Protocol, *tcp.sockets[0].getsockname())
        try:
            (protocol := await protocols.get()).data_received(HEAD)
            request = await requests.get() if handler_has_begun else None
            protocol.data_received(b"not a size\r\n")
            body = (request or await requests.get()).content
            assert isinstance(body.exception(), web.RequestPayloadError) is fails
        finally:
            client.abort()
            protocol.force_close()
