"""A sandbox's HTTP/1.1 server is untrusted code, so each request gets one well-formed response."""

import re
from typing import Any

import aiohttp
from aiohttp import StreamReader, hdrs
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import RawResponseMessage, StreamWriter
from multidict import CIMultiDict

from dataplane.proxy.headers import MAX_INTERIM_RESPONSES
from dataplane.router.headers import Headers

_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_RAW_BYTE = re.compile("[\udc80-\udcff]")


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
        body = self._unfinished_body()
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
