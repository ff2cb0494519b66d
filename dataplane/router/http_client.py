"""HTTP/1.1 to pods. Their servers are untrusted, so each request gets one well-formed response."""

import asyncio
import re
from typing import Any

import aiohttp
from aiohttp import StreamReader, hdrs
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from dataplane.proxy.http import MAX_INTERIM_RESPONSES
from dataplane.router.dialer import dial
from dataplane.router.headers import Headers
from dataplane.router.resolver import Backend, BackendResolver
from dataplane.router.targets import Target
from dataplane.router.timeouts import KEEPALIVE_SECONDS

BUFFER_BYTES = 128 * 1024
MAX_LINE_BYTES = 16 * 1024
_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_RAW_BYTE = re.compile("[\udc80-\udcff]")


class Interrupted(Exception):
    """The connection broke, and the request may have been delivered."""


class NotUpgraded(Exception):
    """The sandbox declined a WebSocket with this ordinary response."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response


def new_session(resolver: BackendResolver) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_PodConnector(resolver),
        timeout=aiohttp.ClientTimeout(),
        middlewares=(_once_and_nowhere_else,),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
        auto_decompress=False,
        read_bufsize=BUFFER_BYTES,
        max_line_size=MAX_LINE_BYTES,
        max_field_size=MAX_LINE_BYTES,
    )


def url_of(backend: Backend, target: Target) -> URL:
    """The host is the pod's UID, so that a kept connection is never another pod's.

    The query goes in as part of the path, where nothing normalises it.
    """
    where = "passive" if backend.passive else "loopback" if backend.on_loopback else "pod"
    host = f"{backend.pod_uid}.{'unready' if backend.unready else where}"
    return URL.build(scheme="http", host=host, port=target.port, path=target.path, encoded=True)


class _PodConnector(aiohttp.BaseConnector):
    """Each new connection gets the live pod check."""

    def __init__(self, resolver: BackendResolver) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
        self._backends = resolver

    async def _create_connection(
        self, req: aiohttp.ClientRequest, *_: Any, **__: Any
    ) -> ResponseHandler:
        """The method that aiohttp documents for a connector to override."""
        pod_uid, _dot, where = str(req.url.raw_host).rpartition(".")
        address = await self._backends.address_to_dial(pod_uid, unready=where == "unready")
        handler = StrictResponseHandler(asyncio.get_running_loop())
        port, passive = req.url.port or 0, where == "passive"
        seconds = self._backends.dial_seconds(pod_uid)
        on_loopback = where in ("passive", "loopback")
        await dial(handler, address, port, seconds, on_loopback=on_loopback, passive=passive)
        return handler


async def _once_and_nowhere_else(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Left alone, aiohttp resends on a broken connection, and follows a WebSocket's redirect."""
    try:
        response = await send(request)
    except (aiohttp.ClientError, OSError):
        raise Interrupted from None
    upgrading = hdrs.UPGRADE in request.headers
    if upgrading and response.status != 101:
        raise NotUpgraded(response)
    if response.status == 101 and not upgrading:
        response.close()
        raise Interrupted
    return response


class StrictResponseHandler(ResponseHandler):
    """Hangs up on a response that nobody asked for. aiohttp would give it to a later request."""

    _responses_allowed = 0
    _body: StreamReader | None = None

    def set_response_params(self, **params: Any) -> None:
        self._responses_allowed = 1 + MAX_INTERIM_RESPONSES
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        awaited = self._responses_allowed or self.upgraded or self._unfinished_body()
        if data and not awaited:
            self._hang_up()
        else:
            super().data_received(data)

    def feed_data(self, data: tuple[RawResponseMessage, StreamReader], size: int = 0) -> None:
        if not self._responses_allowed:
            self._hang_up()
            return
        code, self._body = data[0].code, data[1]
        interim = 100 <= code < 200 and code != 101
        self._responses_allowed = self._responses_allowed - 1 if interim else 0
        super().feed_data(data, size)

    def connection_lost(self, exc: BaseException | None) -> None:
        body, self._body = self._unfinished_body(), None  # it points back here, and holds buffers
        super().connection_lost(exc)
        if body and not (body.is_eof() or body.exception()):  # as after a badly framed chunk
            body.set_exception(aiohttp.ClientPayloadError("the body broke off"))

    def close(self) -> None:
        self.abort()  # closing would wait for a sandbox that may never read

    def _unfinished_body(self) -> StreamReader | None:
        return self._body if self._body and not self._body.is_eof() else None

    def _hang_up(self) -> None:
        self.force_close()
        if self.transport:
            self.transport.abort()


class ResponseWriter(StreamWriter):
    """Can leave out the Content-Type that aiohttp invents, which stops a browser from guessing."""

    untyped = False

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        if self.untyped:
            headers.pop(hdrs.CONTENT_TYPE, None)
        await super().write_headers(status_line, headers)


def valid_headers(response: aiohttp.ClientResponse) -> Headers | None:
    """None if a proxy in front of us might read the head in another way than we did."""
    headers = list(response.headers.items())
    valid = all(_NAME.fullmatch(name) and not _CONTROL.search(value) for name, value in headers)
    if not (valid and 200 <= response.status <= 999):
        return None
    return [(name, value if is_utf8(value) else _from_latin_1(value)) for name, value in headers]


def is_utf8(value: str) -> bool:
    """aiohttp would silently leave out any other bytes."""
    return value.isascii() or not _RAW_BYTE.search(value)


def _from_latin_1(value: str) -> str:
    return value.encode(errors="surrogateescape").decode("latin-1")
