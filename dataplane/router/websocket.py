"""Relays a WebSocket message by message, so that it can limit them and say why it closes."""

import asyncio
import contextlib
from typing import NamedTuple, TypeAlias

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from yarl import URL

from dataplane.proxy.http import bad_request
from dataplane.router.headers import Headers
from dataplane.router.settings import Settings
from dataplane.router.timeouts import IdleTimeout

Socket: TypeAlias = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_CLOSE_SECONDS = 2
_RELAYED = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)


class _Ending(NamedTuple):
    code: int
    reason: str = ""


_CLIENT_LEFT = _Ending(WSCloseCode.GOING_AWAY, "the client has gone")
_SANDBOX_LEFT = _Ending(WSCloseCode.INTERNAL_ERROR, "the sandbox has gone")


class WebSocketRelay:
    """One WebSocket. Both ends always get a close code, and no message passes the size limit."""

    def __init__(self, request: web.BaseRequest, settings: Settings) -> None:
        self._request = request
        self._size_limit = settings.max_message_bytes + 1  # aiohttp's limit is exclusive
        self._idle_timeout = IdleTimeout(settings.stream_idle_timeout, settings.stream_max_age)
        offered = ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ()))
        self._protocols = [name.strip() for name in offered.split(",") if name.strip()]
        if request.method != "GET" or not self._clients_end(self._protocols).can_prepare(request):
            raise bad_request("This is not a valid WebSocket handshake.")

    async def connect(
        self, session: aiohttp.ClientSession, url: URL, headers: Headers
    ) -> aiohttp.ClientWebSocketResponse:
        # Servers compare Origin with Host, which is now the pod's.
        own = ("origin", "sec-websocket-", "content-length")
        return await session.ws_connect(
            url,
            headers=[(name, value) for name, value in headers if not name.lower().startswith(own)],
            protocols=self._protocols,
            autoclose=False,
            autoping=False,
            max_msg_size=self._size_limit,
        )

    async def run(
        self, sandbox: aiohttp.ClientWebSocketResponse, draining: asyncio.Event
    ) -> web.WebSocketResponse:
        client = self._clients_end([sandbox.protocol] if sandbox.protocol else [])
        ending = _CLIENT_LEFT
        try:
            await client.prepare(self._request)
            ending = await self._until_ended(client, sandbox, draining)
        finally:
            await asyncio.gather(_close(sandbox, ending), _close(client, ending))
        return client

    def _clients_end(self, protocols: list[str]) -> web.WebSocketResponse:
        return web.WebSocketResponse(
            protocols=protocols,
            autoclose=False,
            autoping=False,
            compress=False,
            max_msg_size=self._size_limit,
        )

    async def _until_ended(
        self, client: Socket, sandbox: Socket, draining: asyncio.Event
    ) -> _Ending:
        endings = [
            asyncio.create_task(self._copy(client, sandbox, _CLIENT_LEFT, _SANDBOX_LEFT)),
            asyncio.create_task(self._copy(sandbox, client, _SANDBOX_LEFT, _CLIENT_LEFT)),
            asyncio.create_task(_when_draining(draining)),
        ]
        try:
            async with self._idle_timeout:
                done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except TimeoutError:
            return _Ending(WSCloseCode.GOING_AWAY, "idle or open for too long")
        finally:
            for task in endings:
                task.cancel()
            await asyncio.wait(endings)

    async def _copy(
        self, source: Socket, sink: Socket, source_left: _Ending, sink_left: _Ending
    ) -> _Ending:
        while True:
            message = await source.receive()
            self._idle_timeout.reset()
            if message.type is WSMsgType.CLOSE:
                return _Ending(message.data or WSCloseCode.OK, message.extra or "")
            if isinstance(message.data, aiohttp.WebSocketError):
                return _Ending(message.data.code)
            if message.type not in _RELAYED:
                return source_left
            try:
                is_text = message.type is WSMsgType.TEXT
                await sink.send_frame(
                    message.data.encode() if is_text else message.data, message.type
                )
            except ConnectionError:
                return sink_left


async def _when_draining(draining: asyncio.Event) -> _Ending:
    await draining.wait()
    return _Ending(WSCloseCode.GOING_AWAY, "the router is stopping")


async def _close(socket: Socket, ending: _Ending) -> None:
    with contextlib.suppress(TimeoutError, RuntimeError):  # the second: it was never opened
        async with asyncio.timeout(_CLOSE_SECONDS):
            await socket.close(code=ending.code, message=ending.reason.encode())
