"""Forwards one HTTP/1.1 request to its sandbox, and the response back."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from typing import cast

import aiohttp
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from api.sandboxd import TIMEOUT_HEADER
from dataplane.aiohttp_patches import send_continue
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.router.auth import Credentials, Peer
from dataplane.router.browsers import (
    OPAQUE_ORIGIN,
    Sessions,
    for_public_address,
    require_own_page,
    with_origin_as_host,
)
from dataplane.router.dispatcher import Dispatcher, RequestState
from dataplane.router.errors import error_body, error_headers, interrupted, timed_out
from dataplane.router.headers import Headers, for_client, for_sandbox
from dataplane.router.http_client import (
    Interrupted,
    NotUpgraded,
    ResponseWriter,
    is_utf8,
    url_of,
    valid_headers,
)
from dataplane.router.resolver import Backend
from dataplane.router.settings import Settings
from dataplane.router.targets import Target, target_of
from dataplane.router.timeouts import IdleTimeout, request_timeout
from dataplane.router.websocket import WebSocketRelay

_BROKEN_BODY = (aiohttp.ClientError, HttpProcessingError, OSError)


@dataclass
class HttpProxy:
    """Handles every HTTP/1.1 request. Bodies are streamed, and no request is delivered twice."""

    settings: Settings
    dispatcher: Dispatcher
    session: aiohttp.ClientSession
    stopping: asyncio.Event
    """From SIGTERM on, clients are asked to take their next request elsewhere."""
    draining: asyncio.Event

    async def handle(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        """The response has been sent by the time that it is returned."""
        if request.raw_path == "/healthz" and request.method in ("GET", "HEAD"):
            return await self.send(request, web.json_response({"status": "ok"}))
        with self.dispatcher.track(protocol_of(request), request.method, peer) as state:
            try:
                target = target_of(request.headers, request.raw_path, self.settings)
                return await self._admit_and_forward(request, state, target)
            except ProxyError as error:
                if (error.status, request.method) == (404, "HEAD"):
                    error.status = 410  # the SDKs take a 404 to HEAD for "no such file"
                state.fail(error)
                return await self.send(request, error_response(error))

    async def _admit_and_forward(
        self, request: web.BaseRequest, state: RequestState, target: Target
    ) -> web.StreamResponse:
        settings, credentials = self.settings, Credentials.of(request.headers)
        cookie, parameter = settings.authz_cookie_name, settings.authz_cookie_query_param
        sessions = (
            Sessions(cookie, parameter, not settings.authz_cookie_insecure) if cookie else None
        )
        if sessions and target.is_in_address and not credentials.own_token:
            token, location = sessions.offered_token(target)
            if token:
                await self.dispatcher.admit(state, target, Credentials("", token))
                return await self.redirect(
                    request, state, sessions.opening_headers(token, target, location)
                )
            credentials = credentials._replace(cookie_token=sessions.token(request.headers))
        # An ingress may have added a token to what a page under the path has sent.
        is_unasked = credentials.cookie_token or not credentials.token
        if target.is_in_address and (is_unasked or request.headers.get(hdrs.ORIGIN) == "null"):
            require_own_page(request.headers, request.method)
        await self.dispatcher.admit(state, target, credentials)
        return await Exchange(self, request, state, sessions).forward()

    async def redirect(
        self, request: web.BaseRequest, state: RequestState, headers: Mapping[str, str]
    ) -> web.Response:
        state.status = 307
        return await self.send(request, web.Response(status=307, headers=headers))

    async def send(self, request: web.BaseRequest, response: web.Response) -> web.Response:
        await self.begin(request, response)
        await response.write_eof()
        return response

    async def begin(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        if self.stopping.is_set() or not request.content.is_eof():
            response.force_close()
        await response.prepare(request)


def protocol_of(request: web.BaseRequest) -> str:
    return "websocket" if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket" else "http"


def error_response(error: ProxyError) -> web.Response:
    return web.Response(status=error.status, body=error_body(error), headers=error_headers(error))


class Exchange:
    """One request that has been admitted, and its response."""

    def __init__(
        self,
        proxy: HttpProxy,
        request: web.BaseRequest,
        state: RequestState,
        sessions: Sessions | None,
        withheld: Collection[str] = (),
    ) -> None:
        """`withheld` has the lower-case names of more headers that the sandbox must not see."""
        assert state.target
        self._proxy, self._settings = proxy, proxy.settings
        self._request, self._state, self._target = request, state, state.target
        self._sessions, self._withheld = sessions, withheld
        self._timeout = request_timeout(request.headers, self._settings.proxy_timeout)
        self._idle_timeout = IdleTimeout(self._timeout)
        self._client_error: ProxyError | None = None
        self._began = time.monotonic()

    async def forward(self) -> web.StreamResponse:
        request, target = self._request, self._target
        self._check_size(request.content_length or 0)
        if request.raw_path == target.mount and self._state.protocol == "http":
            # A page's relative links need the slash.
            return await self._proxy.redirect(
                request, self._state, {hdrs.LOCATION: f"{target.mount}/"}
            )
        if not all(map(is_utf8, request.headers.values())):
            raise bad_request("Headers must be UTF-8.")
        self._proxy.dispatcher.audit(self._state, request.headers.items())
        await self._proxy.dispatcher.wake(self._state, self._timeout)
        try:
            if self._state.protocol == "websocket":
                return await self._relay_websocket()
            async with self._idle_timeout:
                upstream = await self._proxy.dispatcher.deliver(self._state, self._send_request)
        except NotUpgraded as declined:
            upstream = declined.response
        except TimeoutError:
            raise self._client_error or timed_out(target.key.name) from None
        except (Interrupted, aiohttp.ClientError):
            raise self._client_error or interrupted(target.key.name) from None
        async with upstream:
            return await self._relay_response(upstream)

    async def _relay_websocket(self) -> web.StreamResponse:
        relay = WebSocketRelay(self._request, self._settings)

        async def connect(backend: Backend) -> aiohttp.ClientWebSocketResponse:
            url = url_of(backend, self._target)
            return await relay.connect(self._proxy.session, url, self._headers_for(backend))

        async with self._idle_timeout:
            backend_socket = await self._proxy.dispatcher.deliver(self._state, connect)
        self._state.status = 101
        return await relay.run(backend_socket, self._proxy.draining)

    async def _send_request(self, backend: Backend) -> aiohttp.ClientResponse:
        return await self._proxy.session.request(
            self._request.method,
            url_of(backend, self._target),
            headers=self._headers_for(backend),
            data=self._body() if self._request.body_exists else None,
            allow_redirects=False,
        )

    def _headers_for(self, backend: Backend) -> Headers:
        request, peer, mount = self._request, self._state.peer.address, self._target.mount
        host = request.headers.get(hdrs.HOST, "")
        received = [
            each for each in request.headers.items() if each[0].lower() not in self._withheld
        ]
        headers = for_sandbox(received, peer, host, request.scheme, mount)
        if self._sessions:
            headers = self._sessions.hidden(headers)
        if TIMEOUT_HEADER in request.headers:  # less what a wake has taken of it
            left = f"{self._timeout - (time.monotonic() - self._began):.3f}"
            headers = [(n, left if n.lower() == TIMEOUT_HEADER else v) for n, v in headers]
        if backend.on_loopback:
            headers = with_origin_as_host(headers, host, backend.authority(self._target.port))
        return [
            (hdrs.HOST, backend.authority(self._target.port)),
            *headers,
            *self._state.added_headers(),
        ]

    async def _body(self) -> AsyncIterator[bytes]:
        """It starts only once there is a connection, so a failed dial consumes none of it."""
        send_continue(self._request)
        size, audit = 0, self._state.audit
        try:
            while chunk := await self._next_chunk():
                self._check_size(size := size + len(chunk))
                self._idle_timeout.reset()
                if audit:
                    audit.note_body(chunk, is_last=self._request.content.at_eof())
                yield chunk
            if audit:
                audit.note_body(b"", is_last=True)
        except ProxyError as error:
            self._client_error = error
            raise

    async def _next_chunk(self) -> bytes:
        content = self._request.content
        try:
            if content.is_eof():
                return content.read_nowait()
            async with asyncio.timeout(self._settings.client_timeout):
                return await content.readany()
        except TimeoutError:
            raise ProxyError(408, "ClientTimeout", "The request's body stopped arriving.") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise bad_request("The request's body is malformed.") from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_body_bytes):
            raise ProxyError(
                413, "BodyTooLarge", f"A request's body may have {most} bytes at most."
            )

    async def _relay_response(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        request, headers = self._request, self._headers_from(upstream)
        self._state.status = upstream.status
        if self._state.audit:
            self._state.audit.response_bytes = upstream.content_length
        untyped = all(name.lower() != "content-type" for name, _ in headers)
        cast(ResponseWriter, request.writer).untyped = untyped
        if upstream.content.is_eof() and request.method != "HEAD":
            body = upstream.content.read_nowait()
            whole = web.Response(status=upstream.status, headers=headers, body=body)
            return await self._proxy.send(request, whole)
        response = web.StreamResponse(status=upstream.status, headers=headers)
        await self._proxy.begin(request, response)
        while True:
            try:
                async with self._idle_timeout:
                    chunk = await upstream.content.readany()
            except _BROKEN_BODY as error:
                self._state.reason = "Timeout" if isinstance(error, TimeoutError) else "Interrupted"
                if request.transport:  # too late for an error, and it must not look complete
                    request.transport.close()
                return response
            if not chunk:
                await response.write_eof()
                return response
            await response.write(chunk)

    def _headers_from(self, upstream: aiohttp.ClientResponse) -> Headers:
        backend, target = self._state.backend, self._target
        if (headers := valid_headers(upstream)) is None:
            detail = f"The sandbox's response is malformed: {target.key.name}"
            raise ProxyError(502, "Interrupted", detail)
        headers = for_client(headers)
        if self._sessions:
            headers = self._sessions.hidden(headers)
        if backend and (self._settings.path_routing_rewrite_responses or not target.mount):
            headers = for_public_address(headers, target, backend.authority(target.port))
        if target.mount and not self._settings.path_routing_shared_origin:
            headers.append(OPAQUE_ORIGIN)
        return headers
