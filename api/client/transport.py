"""HTTP to the API server: authentication, deadlines, and the few retries that are safe."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp
import aiohttp_socks
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError
from yarl import URL

from api.client.credentials import Credentials
from api.client.direct import DirectSender, Response
from api.client.kubeconfig import Login
from api.errors import Unavailable, error_from
from api.version import VERSION

_MOST_IN_FLIGHT = 64
_MOST_RETRIES = 10
_LONGEST_RETRY_AFTER_SECONDS = 60
_CONNECT_SECONDS = 10.0
# Under the server's 90 s, so that we never write to a connection it is closing.
_KEEPALIVE_SECONDS = 75.0
# Bookmarks come once a minute; longer silence suggests a half-open socket.
_WATCH_IDLE_SECONDS = 70.0
_PROXY_ERRORS = (
    aiohttp.ClientProxyConnectionError,
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)


@dataclass(frozen=True)
class Hooks:
    """Where the manager plugs in its rate limit, leadership check and metrics."""

    throttle: Callable[[], Awaitable[object]] | None = None
    before_write: Callable[[], None] | None = None
    on_response: Callable[[str, str, str], None] | None = None  # code, method, host


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    params: Mapping[str, str] | None = None
    body: bytes | None = None
    content_type: str = "application/json"
    retry: bool = True
    """Whether to wait and send it again when the response has a Retry-After."""
    headers: Mapping[str, str] | None = None


class _CheckedBody(aiohttp.BytesPayload):
    """Connecting can take seconds, so the check runs once more just before the bytes leave."""

    def __init__(self, body: bytes, check: Callable[[], None]) -> None:
        super().__init__(body)
        self._check = check

    async def write_with_length(self, writer: AbstractStreamWriter, length: int | None) -> None:
        self._check()
        await super().write_with_length(writer, length)


class Transport:
    """Sends requests over a pool of connections, each within a deadline.

    It repeats only what the server has said that it did not do: after a 401, or a Retry-After.
    Any other failure raises, and Unavailable means that a write may or may not have landed.
    """

    def __init__(self, credentials: Credentials, hooks: Hooks, timeout: float) -> None:
        self._credentials = credentials
        self._hooks = hooks
        self._deadline = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS)
        # Watches take no slot, so they can never starve requests.
        self._slots = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._session: aiohttp.ClientSession | None = None
        self._direct: DirectSender | None = None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = self._direct = None

    async def send(self, request: Request) -> bytes:
        retries, relogged = _MOST_RETRIES if request.retry else 0, False
        while True:
            if self._hooks.throttle is not None:
                await self._hooks.throttle()
            async with self._slots:
                response = await self._exchange(request)
            if response.status < 300:
                return response.body
            if response.status == 401 and not relogged:
                relogged = True
            elif (wait := _retry_after(response)) is not None and retries:
                retries -= 1
                await asyncio.sleep(wait)
            else:
                raise error_from(response.body, response.status)

    async def stream(self, request: Request) -> AsyncGenerator[bytes]:
        """Yield the body as it arrives. It just ends if the server goes silent."""
        timeout = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_SECONDS, sock_read=_WATCH_IDLE_SECONDS
        )
        response = await self._start(request, timeout)
        try:
            with _as_unavailable(), contextlib.suppress(aiohttp.SocketTimeoutError):
                if response.status >= 300:
                    raise error_from(await response.read(), response.status)
                async for chunk in response.content.iter_any():
                    yield chunk
        finally:
            response.close()

    async def websocket(self, request: Request, protocol: str) -> aiohttp.ClientWebSocketResponse:
        login = await self._credentials.current()
        with _as_unavailable():
            try:
                return await self._open_session(login).ws_connect(
                    _url(request, login),
                    protocols=[protocol],
                    headers=[*_headers(request, login), ("Accept", "*/*")],
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    heartbeat=_WATCH_IDLE_SECONDS,
                    ssl=login.tls,
                    server_hostname=login.tls_server_name,
                )
            except aiohttp.WSServerHandshakeError as error:
                raise error_from(b"", error.status) from None

    async def _exchange(self, request: Request) -> Response:
        login = await self._credentials.current()
        # The session speaks to proxies, and sends a read again if a kept connection has broken.
        if login.proxy or request.method in ("GET", "HEAD"):
            started = await self._start(request, self._deadline)
            with _as_unavailable():
                return Response(started.status, started.headers, await started.read())
        if self._direct is None or self._direct.login is not login:
            self._direct = DirectSender(self._open_session(login), login)
        direct, check, status = self._direct, self._hooks.before_write, None
        if check:
            check()
        try:
            with _as_unavailable():
                target, headers, body = (
                    _target(request),
                    _headers(request, login),
                    request.body or b"",
                )
                response = await direct.send(
                    request.method, target, headers, body, self._deadline, check
                )
            status = response.status
        finally:
            self._note_outcome(request, login, direct.url, status)
        return response

    async def _start(
        self, request: Request, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        login = await self._credentials.current()
        body: bytes | _CheckedBody | None = request.body
        if request.method != "GET" and (check := self._hooks.before_write):
            check()
            body = request.body and _CheckedBody(request.body, check)
        url, status = _url(request, login), None
        try:
            with _as_unavailable():
                response = await self._open_session(login).request(
                    request.method,
                    url,
                    data=body,
                    headers=_headers(request, login),
                    timeout=timeout,
                    ssl=login.tls,
                    server_hostname=login.tls_server_name,
                    allow_redirects=False,
                    middlewares=(_never_replay,) if request.method in ("DELETE", "PUT") else (),
                )
            status = response.status
        finally:
            self._note_outcome(request, login, url, status)
        return response

    def _note_outcome(self, request: Request, login: Login, url: URL, status: int | None) -> None:
        if self._hooks.on_response is not None:
            self._hooks.on_response(str(status or "<error>"), request.method, url.raw_authority)
        if status == 401:
            self._credentials.refused(login)
        elif status:
            self._credentials.accepted()

    def _open_session(self, login: Login) -> aiohttp.ClientSession:
        if self._session is None:
            socks = login.proxy if login.proxy and login.proxy.startswith("socks5:") else None
            self._session = aiohttp.ClientSession(
                connector=_connector(socks),
                proxy=None if socks else login.proxy,
                headers={
                    "Accept": "application/json",
                    "Accept-Encoding": "identity",  # gzip costs more than it saves here
                    "User-Agent": f"agent-sandbox-py/{VERSION}",
                },
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session


def _connector(socks: str | None) -> aiohttp.BaseConnector:
    if socks:
        return aiohttp_socks.ProxyConnector.from_url(
            socks, rdns=True, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS
        )
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)


def _url(request: Request, login: Login) -> URL:
    return URL(login.server + _target(request), encoded=True)


def _target(request: Request) -> str:
    return request.path + _query(*request.params.items()) if request.params else request.path


@functools.lru_cache(maxsize=64)
def _query(*params: tuple[str, str]) -> str:
    return f"?{urlencode(params)}"


def _headers(request: Request, login: Login) -> list[tuple[str, str]]:
    headers = {"Content-Type": request.content_type} if request.body is not None else {}
    headers.update(request.headers or {})
    if login.authorization:
        headers["Authorization"] = login.authorization
    return [*headers.items(), *login.impersonation]


def _retry_after(response: Response) -> float | None:
    told = response.headers.get("Retry-After", "")
    if (response.status == 429 or response.status >= 500) and told.isdecimal():
        return min(int(told), _LONGEST_RETRY_AFTER_SECONDS)
    return None


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise Unavailable("the API server did not respond in time") from error
    except aiohttp.ClientConnectorCertificateError as error:
        raise Unavailable(f"its certificate is not trusted: {error.certificate_error}") from error
    except aiohttp.ClientHttpProxyError as error:  # whose own text has the proxy's password
        raise Unavailable(f"the proxy responded with {error.status} {error.message}") from None
    except (
        aiohttp.ClientResponseError,
        HttpProcessingError,
    ) as error:  # likewise, if it was the proxy's
        raise Unavailable(f"the response is malformed: {' '.join(error.message.split())}") from None
    except _PROXY_ERRORS as error:
        raise Unavailable(f"cannot connect through the proxy: {error}") from error
    except aiohttp.ClientConnectorError as error:
        raise Unavailable(f"cannot connect: {error.os_error}") from error
    except (aiohttp.ClientError, aiohttp.EofStream, OSError) as error:
        raise Unavailable(f"the connection broke: {error}") from error


async def _never_replay(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would resend these methods on a broken connection; hide the break from it."""
    with _as_unavailable():
        return await send(request)
