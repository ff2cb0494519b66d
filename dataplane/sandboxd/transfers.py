"""Stream a file into or out of an HTTP message, in constant memory."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager
from email.utils import formatdate
from urllib.parse import unquote

import msgspec
from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http import HttpProcessingError

from dataplane.aiohttp_patches import send_continue
from dataplane.decompression import ENCODINGS, BadCompression, Inflater
from dataplane.sandboxd.budget import FREE_BYTES, Budget
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.files import Files, entered_in_thread, in_thread

_CHUNK_BYTES = 512 * 1024
_TRANSFER_BYTES = 3 * _CHUNK_BYTES  # a chunk in hand, and the connection's buffer
_FILENAME = re.compile(r';\s*filename="(.*?)"\s*(?:;\s*[\w*-]+=|;?$)', re.DOTALL | re.IGNORECASE)
# How aiohttp reports a body that is cut short or badly framed.
_BAD_BODY = (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError)


def json_response(body: object, error: CallError | None = None) -> web.Response:
    status, headers = (error.code, error.headers) if error else (200, None)
    return web.Response(
        status=status,
        headers=headers,
        body=msgspec.json.encode(body),
        content_type="application/json",
    )


async def streamed_json(request: web.BaseRequest, pieces: Iterable[bytes]) -> web.StreamResponse:
    """Returns once the caller has taken nearly all of it."""
    response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: "application/json"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for piece in pieces if request.method != "HEAD" else ():
            await response.write(piece)
    return response


def decode_path(encoded: str) -> str:
    return unquote(encoded, errors="surrogateescape")


async def download(
    request: web.BaseRequest, files: Files, path: str, budget: Budget
) -> web.StreamResponse:
    with budget.held_if_free(_TRANSFER_BYTES) as held:
        return await _download(request, files, path, _CHUNK_BYTES if held else FREE_BYTES)


async def _download(
    request: web.BaseRequest, files: Files, path: str, chunk_bytes: int
) -> web.StreamResponse:
    async with entered_in_thread(files.reading(path)) as file:
        status = os.fstat(file.fileno())
        response = web.StreamResponse(headers=file_headers(status))
        span = range(status.st_size)
        if (asked := _asked_range(request, status.st_size)) is not None:
            span = asked
            response.set_status(206)
            response.headers[hdrs.CONTENT_RANGE] = f"bytes {span[0]}-{span[-1]}/{status.st_size}"
        response.content_length = len(span)
        try:
            await response.prepare(request)
            while span and request.method != "HEAD":
                size = min(len(span), chunk_bytes)
                if not (chunk := await in_thread(os.pread, file.fileno(), size, span.start)):
                    raise EOFError
                await response.write(chunk)
                span = span[len(chunk) :]
        except (OSError, EOFError):
            if request.transport:  # too late for an error; a short body says it
                request.transport.close()
        return response


def file_headers(status: os.stat_result) -> dict[str, str]:
    return {
        hdrs.ACCEPT_RANGES: "bytes",
        hdrs.CONTENT_TYPE: "application/octet-stream",
        hdrs.LAST_MODIFIED: formatdate(status.st_mtime, usegmt=True),
    }


async def upload(
    request: web.BaseRequest,
    body: AsyncIterator[bytes],
    into: AbstractContextManager[Callable[[bytes], object]],
    budget: Budget,
) -> None:
    with contextlib.ExitStack() as receiving:
        chunks = _within(budget, request, body, receiving)
        async with entered_in_thread(into) as write:
            async for chunk in chunks:
                await in_thread(write, chunk)


async def small_body(request: web.BaseRequest, budget: Budget, most: int) -> bytearray | None:
    """None if it is longer than that."""
    body = bytearray()
    with contextlib.ExitStack() as receiving:
        async for chunk in _within(budget, request, whole_body(request), receiving):
            body += chunk
            if len(body) > most:
                return None
    return body


async def whole_body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """Inflated here, because aiohttp takes a gzip stream that breaks off for a whole one."""
    inflater = Inflater(encoding) if (encoding := _encoding(request)) else None
    send_continue(request)
    async for chunk in request.content.iter_any():
        for piece in inflater.feed(chunk) if inflater else (chunk,):
            yield piece
    if inflater:
        inflater.finish()


async def _within(
    budget: Budget,
    request: web.BaseRequest,
    body: AsyncIterator[bytes],
    until: contextlib.ExitStack,
) -> AsyncIterator[bytes]:
    """A body goes on past its first few bytes only once the budget has room for it."""
    size, held = 0, False
    known = None if _encoding(request) else request.content_length
    try:
        async for chunk in body:
            if (size := size + len(chunk)) > FREE_BYTES and not held:
                await budget.hold(min(known or _TRANSFER_BYTES, _TRANSFER_BYTES), until)
                held = True
            yield chunk
    except BadCompression as fault:
        raise CallError(Code.INVALID_ARGUMENT, f"the compressed body {fault}") from None
    except _BAD_BODY as error:
        raise _malformed(error) from None


async def file_part(request: web.BaseRequest) -> tuple[str, AsyncIterator[bytes]]:
    """The filename and the content of the form's part called `file`."""
    if _encoding(request):
        raise CallError(Code.INVALID_ARGUMENT, "a form cannot have a Content-Encoding")
    send_continue(request)
    try:
        if request.content_type == "multipart/form-data":
            async for part in await request.multipart():
                if isinstance(part, BodyPartReader) and _is_file(part):
                    return _filename(part), _content(part)
    except _BAD_BODY as error:
        raise _malformed(error) from None
    raise CallError(Code.INVALID_ARGUMENT, "expected multipart/form-data with a part called file")


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_CHUNK_BYTES)


def _encoding(request: web.BaseRequest) -> str:
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        raise CallError(Code.INVALID_ARGUMENT, f"Content-Encoding {encoding!r} is not supported")
    return "" if encoding == "identity" else encoding


def _is_file(part: BodyPartReader) -> bool:
    # aiohttp's own parser drops the whole header for some filenames that clients do send.
    disposition = part.headers.get(hdrs.CONTENT_DISPOSITION, "")
    return bool(re.search(r';\s*name=("file"|file\s*(;|$))', disposition))


def _filename(part: BodyPartReader) -> str:
    if not (quoted := _FILENAME.search(part.headers.get(hdrs.CONTENT_DISPOSITION, ""))):
        return part.filename or ""
    # Go escapes with backslashes; Python and browsers write a quote as %22.
    return re.sub(r'\\([\\"])', r"\1", quoted[1]).replace("%22", '"')


def _asked_range(request: web.BaseRequest, size: int) -> range | None:
    if hdrs.RANGE not in request.headers or hdrs.IF_RANGE in request.headers:
        return None
    try:
        span = range(size)[request.http_range]
    except ValueError:  # several ranges, or another unit: the whole file is a valid answer
        return None
    if not span:
        message = f"the range is outside the file's {size} bytes"
        raise CallError(Code.OUT_OF_RANGE, message, {hdrs.CONTENT_RANGE: f"bytes */{size}"})
    return span


def _malformed(error: Exception) -> CallError:
    return CallError(Code.INVALID_ARGUMENT, f"the body is incomplete or malformed: {error}")
