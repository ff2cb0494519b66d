"""A sandbox's side of HTTP/1.1 is untrusted code. This holds it to one sound answer a request."""

import re
from typing import Any

import aiohttp
from aiohttp import StreamReader, hdrs, web
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import RawResponseMessage

from dataplane.router.headers import Headers

MOST_INTERIM_ANSWERS = 10

_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_RAW_BYTE = re.compile("[\udc80-\udcff]")


class OneAnswerEach(ResponseHandler):
    """aiohttp would queue unasked answers without limit, and give them to later requests."""

    _answers_allowed = 0

    def set_response_params(self, **params: Any) -> None:
        self._answers_allowed = 1 + MOST_INTERIM_ANSWERS
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        awaited = self._answers_allowed or self.upgraded or self._unfinished_body()
        if data and not awaited:
            self._hang_up()
        else:
            super().data_received(data)

    def feed_data(self, data: tuple[RawResponseMessage, StreamReader], size: int = 0) -> None:
        if not self._answers_allowed:
            self._hang_up()
            return
        code = data[0].code
        interim = 100 <= code < 200 and code != 101
        self._answers_allowed = self._answers_allowed - 1 if interim else 0
        super().feed_data(data, size)

    def connection_lost(self, exc: BaseException | None) -> None:
        body = self._unfinished_body()
        super().connection_lost(exc)
        if body and not (body.is_eof() or body.exception()):  # as after a badly framed chunk
            body.set_exception(aiohttp.ClientPayloadError("the body broke off"))

    def close(self) -> None:
        self.abort()  # closing would wait for a sandbox that may never read

    def _unfinished_body(self) -> StreamReader | None:
        body = self._payload
        return body if isinstance(body, StreamReader) and not body.is_eof() else None

    def _hang_up(self) -> None:
        self.force_close()
        if self.transport:
            self.transport.abort()


class PassedOn(web.StreamResponse):
    """Without the Content-Type that aiohttp invents, which would stop a browser from guessing."""

    async def _prepare_headers(self) -> None:
        untyped = hdrs.CONTENT_TYPE not in self.headers
        await super()._prepare_headers()
        if untyped:
            self.headers.pop(hdrs.CONTENT_TYPE, None)


class PassedOnWhole(PassedOn, web.Response):
    pass


def sound_headers(answer: aiohttp.ClientResponse) -> Headers | None:
    """None if a proxy in front of us might read the head in another way than we did."""
    headers = list(answer.headers.items())
    sound = all(_NAME.fullmatch(name) and not _CONTROL.search(value) for name, value in headers)
    if not (sound and 200 <= answer.status <= 999):
        return None
    return [(name, value if is_utf8(value) else _from_latin_1(value)) for name, value in headers]


def is_utf8(value: str) -> bool:
    """aiohttp would silently leave out any other bytes."""
    return value.isascii() or not _RAW_BYTE.search(value)


def _from_latin_1(value: str) -> str:
    return value.encode(errors="surrogateescape").decode("latin-1")
