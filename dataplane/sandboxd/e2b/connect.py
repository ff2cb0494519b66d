"""The Connect RPC protocol over HTTP/1.1, with its JSON codec: calls, streams and errors."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeAlias, TypeVar

import msgspec
from aiohttp import web

from dataplane.sandboxd.budget import Budget
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.transfers import json_response, small_body

T = TypeVar("T")
Method: TypeAlias = Callable[["Call"], Awaitable[object]]

_STREAM = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_LARGEST_MESSAGE_BYTES = 2**20
LARGEST_INPUT_BYTES = 6 * 2**20  # 4 MiB and more, in base64
_KEEPALIVE_SECONDS = 30  # load balancers cut a stream after a minute's silence
_ERRORS = {
    Code.CONFLICT: ("already_exists", 409),
    Code.ABORTED: ("unavailable", 503),
    Code.UNIMPLEMENTED: ("unimplemented", 501),
    Code.TOO_MANY_REQUESTS: ("resource_exhausted", 429),
    Code.FAILED_PRECONDITION: ("failed_precondition", 400),
    Code.RESOURCE_EXHAUSTED: ("failed_precondition", 400),  # or a full disk reads as a rate limit
}


class Call:
    """One RPC. A method returns its response message, or sends several and returns None."""

    def __init__(self, request: web.BaseRequest, budget: Budget) -> None:
        self.request, self._budget = request, budget
        self._is_stream = request.content_type == _STREAM
        self._stream = web.StreamResponse(headers={"Content-Type": _STREAM})

    @property
    def timeout_seconds(self) -> float | None:
        text = self.request.headers.get("Connect-Timeout-Ms", "")
        return int(text) / 1000 if text.isascii() and text.isdecimal() and len(text) < 16 else None

    async def serve(self, method: Method) -> web.StreamResponse:
        ending: dict[str, object] = {}
        try:
            if not (self._is_stream or self.request.content_type == "application/json"):
                raise CallError(Code.UNIMPLEMENTED, "only Connect's JSON codec is served")
            response = await method(self)
            if isinstance(response, web.StreamResponse):
                return response
            if not self._is_stream:
                return json_response(response)
            if response is not None:
                await self.send(response)
        except ConnectionError:
            return self._stream
        except CallError as error:
            code, status = _ERRORS.get(error.code, (error.code.name.lower(), error.code))
            ending["error"] = {"code": code, "message": error.message}
            if not self._is_stream:
                (refusal := json_response(ending["error"])).set_status(status)
                return refusal
        with contextlib.suppress(ConnectionError):
            await self.send(ending, _END_OF_STREAM)
        return self._stream

    async def receive(self, shape: type[T], most: int = _LARGEST_MESSAGE_BYTES) -> T:
        if (body := await small_body(self.request, self._budget, most)) is None:
            raise _too_large(most)
        return _decoded(body[_ENVELOPE.size :] if self._is_stream else body, shape)

    async def receive_all(self, shape: type[T]) -> AsyncIterator[T]:
        content = self.request.content
        try:
            while first := await content.read(1):
                _, size = _ENVELOPE.unpack(first + await content.readexactly(_ENVELOPE.size - 1))
                if size > LARGEST_INPUT_BYTES:
                    raise _too_large(LARGEST_INPUT_BYTES)
                with contextlib.ExitStack() as held:
                    await self._budget.hold(size, held)
                    message = _decoded(await content.readexactly(size), shape)
                yield message
        except (asyncio.IncompleteReadError, web.RequestPayloadError):
            raise invalid("the stream of messages broke off") from None

    async def send(self, message: object, flags: int = 0) -> None:
        encoded = msgspec.json.encode(message)
        await self._stream.prepare(self.request)
        await self._stream.write(_ENVELOPE.pack(flags, len(encoded)) + encoded)

    @contextlib.contextmanager
    def kept_alive(self, message: object) -> Iterator[None]:
        async def keep() -> None:
            with contextlib.suppress(ConnectionError):
                while True:
                    await asyncio.sleep(_KEEPALIVE_SECONDS)
                    await self.send(message)

        keeping = asyncio.create_task(keep())
        try:
            yield
        finally:
            keeping.cancel()


def _decoded(encoded: bytes | bytearray, shape: type[T]) -> T:
    try:  # protobuf's JSON may have a number as a string
        return msgspec.json.decode(encoded or b"{}", type=shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise invalid(f"cannot read the request: {error}") from None


def _too_large(most: int) -> CallError:
    return invalid(f"this message may have {most >> 20} MiB at most; upload a file instead")
