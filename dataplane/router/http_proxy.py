"""Carries one HTTP/1.1 request to its sandbox, and the answer back."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import aiohttp
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from dataplane.request_handler import invite_body
from dataplane.router import browsers
from dataplane.router.addressing import Target, patience, target_of
from dataplane.router.answers import PassedOn, PassedOnWhole, is_utf8, sound_headers
from dataplane.router.auth import Peer, bearer_token
from dataplane.router.gate import Gate, Visit
from dataplane.router.headers import Headers, Origin, for_client, for_sandbox
from dataplane.router.http_client import Broke, NotUpgraded, url_of
from dataplane.router.refusal import Refusal, bad_request, interrupted, timed_out
from dataplane.router.routes import Backend
from dataplane.router.settings import Settings
from dataplane.router.watchdog import Watchdog
from dataplane.router.websocket import WebSocketRelay

_BROKEN_BODY = (aiohttp.ClientError, HttpProcessingError, OSError)


@dataclass
class HttpProxy:
    settings: Settings
    gate: Gate
    session: aiohttp.ClientSession
    stopping: asyncio.Event
    """From SIGTERM on, clients are asked to take their next request elsewhere."""
    draining: asyncio.Event

    async def handle(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        """The response has been sent by the time that it is returned."""
        if request.raw_path == "/healthz" and request.method in ("GET", "HEAD"):
            return await self.send(request, web.json_response({"status": "ok"}))
        upgrading = request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"
        protocol = "websocket" if upgrading else "http"
        with self.gate.visit(protocol, request.method, peer) as visit:
            try:
                target = target_of(request.headers, request.raw_path, self.settings)
                return await _Exchange(self, request, visit, target).run()
            except Refusal as refusal:
                if (refusal.status, request.method) == (404, "HEAD"):
                    refusal.status = 410  # the SDKs take a 404 to HEAD for "no such file"
                visit.refused(refusal)
                return await self.send(request, refusal_response(refusal))

    async def send(self, request: web.BaseRequest, response: web.Response) -> web.Response:
        await self.begin(request, response)
        await response.write_eof()
        return response

    async def begin(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        if self.stopping.is_set() or not request.content.is_eof():
            response.force_close()
        await response.prepare(request)


def refusal_response(refusal: Refusal) -> web.Response:
    return web.Response(status=refusal.status, body=refusal.body, headers=refusal.headers)


class _Exchange:
    def __init__(
        self, proxy: HttpProxy, request: web.BaseRequest, visit: Visit, target: Target
    ) -> None:
        self._proxy, self._settings = proxy, proxy.settings
        self._request, self._visit, self._target = request, visit, target
        self._sessions = (
            browsers.Sessions(self._settings) if self._settings.authz_cookie_name else None
        )
        self._patience = patience(request.headers, self._settings.proxy_timeout)
        self._watchdog = Watchdog(self._patience)
        self._clients_fault: Refusal | None = None

    async def run(self) -> web.StreamResponse:
        request, target = self._request, self._target
        token = bearer_token(request.headers.get(hdrs.AUTHORIZATION, ""))
        if self._sessions and target.mount and not token:
            token, location = self._sessions.offered_token(target)
            if token:
                await self._proxy.gate.admit(self._visit, target, token)
                return await self._redirect(self._sessions.opening_headers(token, target, location))
            token = self._sessions.token(request.headers)
        await self._proxy.gate.admit(self._visit, target, token)
        self._check_size(request.content_length or 0)
        if request.raw_path == target.mount and self._visit.protocol == "http":
            # A page's relative links need the slash.
            return await self._redirect({hdrs.LOCATION: f"{target.mount}/"})
        if not all(map(is_utf8, request.headers.values())):
            raise bad_request("Headers must be UTF-8.")
        await self._proxy.gate.awaken(self._visit, self._patience)
        try:
            if self._visit.protocol == "websocket":
                return await self._relay_websocket()
            async with self._watchdog:
                answer = await self._proxy.gate.deliver(self._visit, self._ask)
        except NotUpgraded as declined:
            answer = declined.answer
        except TimeoutError:
            raise self._clients_fault or timed_out(target.key.name) from None
        except (Broke, aiohttp.ClientError):
            raise self._clients_fault or interrupted(target.key.name) from None
        async with answer:
            return await self._pass_back(answer)

    async def _redirect(self, headers: Mapping[str, str]) -> web.Response:
        self._visit.status = 307
        return await self._proxy.send(self._request, web.Response(status=307, headers=headers))

    async def _relay_websocket(self) -> web.StreamResponse:
        relay = WebSocketRelay(self._request, self._settings)

        async def connect(backend: Backend) -> aiohttp.ClientWebSocketResponse:
            url = url_of(backend, self._target)
            return await relay.connect(self._proxy.session, url, self._headers_for(backend))

        async with self._watchdog:
            backend_socket = await self._proxy.gate.deliver(self._visit, connect)
        self._visit.status = 101
        return await relay.run(backend_socket, self._proxy.draining)

    async def _ask(self, backend: Backend) -> aiohttp.ClientResponse:
        return await self._proxy.session.request(
            self._request.method,
            url_of(backend, self._target),
            headers=self._headers_for(backend),
            data=self._body() if self._request.body_exists else None,
            allow_redirects=False,
        )

    def _headers_for(self, backend: Backend) -> Headers:
        request = self._request
        origin = Origin(
            self._visit.peer.address, request.headers.get(hdrs.HOST, ""), request.scheme
        )
        headers = for_sandbox(request.headers.items(), origin, self._target.mount)
        if self._sessions:
            headers = self._sessions.hidden(headers)
        return [(hdrs.HOST, backend.authority(self._target.port)), *headers]

    async def _body(self) -> AsyncIterator[bytes]:
        """It starts only once there is a connection, so a failed dial consumes none of it."""
        invite_body(self._request)
        size = 0
        try:
            while chunk := await self._next_chunk():
                self._check_size(size := size + len(chunk))
                self._watchdog.feed()
                yield chunk
        except Refusal as refusal:
            self._clients_fault = refusal
            raise

    async def _next_chunk(self) -> bytes:
        content = self._request.content
        try:
            if content.is_eof():
                return content.read_nowait()
            async with asyncio.timeout(self._settings.client_timeout):
                return await content.readany()
        except TimeoutError:
            raise Refusal(408, "ClientTimeout", "The request's body stopped arriving.") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise bad_request("The request's body is malformed.") from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_body_bytes):
            raise Refusal(413, "BodyTooLarge", f"A request's body may have {most} bytes at most.")

    async def _pass_back(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        request, headers = self._request, self._headers_from(answer)
        self._visit.status = answer.status
        if answer.content.is_eof() and request.method != "HEAD":
            body = answer.content.read_nowait()
            whole = PassedOnWhole(status=answer.status, headers=headers, body=body)
            return await self._proxy.send(request, whole)
        response = PassedOn(status=answer.status, headers=headers)
        await self._proxy.begin(request, response)
        while (chunk := await self._next_of(answer)) is not None:
            if not chunk:
                await response.write_eof()
                return response
            await response.write(chunk)
        if request.transport:  # too late for an error, and it must not look complete
            request.transport.close()
        return response

    async def _next_of(self, answer: aiohttp.ClientResponse) -> bytes | None:
        """None if the answer broke off."""
        try:
            async with self._watchdog:
                return await answer.content.readany()
        except _BROKEN_BODY as error:
            self._visit.reason = "Timeout" if isinstance(error, TimeoutError) else "Interrupted"
            return None

    def _headers_from(self, answer: aiohttp.ClientResponse) -> Headers:
        backend, target = self._visit.backend, self._target
        if (headers := sound_headers(answer)) is None:
            raise Refusal(
                502, "Interrupted", f"The sandbox's answer is malformed: {target.key.name}"
            )
        headers = for_client(headers)
        if self._sessions:
            headers = self._sessions.hidden(headers)
        if target.mount and backend and self._settings.path_routing_rewrite_responses:
            headers = browsers.under_mount(headers, target.mount, backend.authority(target.port))
        return headers
