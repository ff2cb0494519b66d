"""Stream a file into or out of an HTTP message, in constant memory."""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from email.utils import formatdate
from urllib.parse import unquote

import msgspec
from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http import HttpProcessingError

from dataplane.request_handler import invite_body
from dataplane.sandboxd.errors import Code, Refused
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.threads import entered_in_thread, in_thread

_CHUNK_BYTES = 512 * 1024
_FILENAME = re.compile(r';\s*filename="(.*?)"\s*(?:;\s*[\w*-]+=|;?$)', re.DOTALL | re.IGNORECASE)
# How aiohttp reports a body that is cut short or badly framed.
_BAD_BODY = (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError)


def json_reply(body: object, refusal: Refused | None = None) -> web.Response:
    status, headers = (refusal.code, refusal.headers) if refusal else (200, None)
    return web.Response(
        status=status,
        headers=headers,
        body=msgspec.json.encode(body),
        content_type="application/json",
    )


def decode_path(encoded: str) -> str:
    return unquote(encoded, errors="surrogateescape")


async def download(request: web.BaseRequest, files: Files, path: str) -> web.StreamResponse:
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
                size = min(len(span), _CHUNK_BYTES)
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
    body: AsyncIterator[bytes], into: AbstractContextManager[Callable[[bytes], object]]
) -> None:
    async with entered_in_thread(into) as write:
        try:
            async for chunk in body:
                await in_thread(write, chunk)
        except _BAD_BODY as error:
            raise _malformed(error) from None


async def whole_body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    invite_body(request)
    async for chunk in request.content.iter_any():
        yield chunk


async def file_part(request: web.BaseRequest) -> tuple[str, AsyncIterator[bytes]]:
    """The filename and the content of the form's part called `file`."""
    invite_body(request)
    try:
        if request.content_type == "multipart/form-data":
            async for part in await request.multipart():
                if isinstance(part, BodyPartReader) and _is_file(part):
                    return _filename(part), _content(part)
    except _BAD_BODY as error:
        raise _malformed(error) from None
    raise Refused(Code.INVALID_ARGUMENT, "expected multipart/form-data with a part called file")


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_CHUNK_BYTES)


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
        raise Refused(Code.OUT_OF_RANGE, message, {hdrs.CONTENT_RANGE: f"bytes */{size}"})
    return span


def _malformed(error: Exception) -> Refused:
    return Refused(Code.INVALID_ARGUMENT, f"the body is incomplete or malformed: {error}")
