"""Streams a file or a folder's listing into or out of an HTTP message, in bounded memory."""

import asyncio
import contextlib
import copy
import itertools
import os
import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from email.utils import formatdate
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

import msgspec
from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http import HttpProcessingError

from dataplane.aiohttp_patches import send_continue
from dataplane.decompression import ENCODINGS, BadCompression, Inflater
from dataplane.sandboxd.budget import FREE_BYTES, Budget
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.file_threads import entered_in_thread, in_thread
from dataplane.sandboxd.files import Entry, Files, is_folder

T = TypeVar("T")

_CHUNK_BYTES = 512 * 1024
_LARGEST_JSON_BYTES = 2**20
_TRANSFER_BYTES = 3 * _CHUNK_BYTES  # a chunk in hand, and the connection's buffer
_FILENAME = re.compile(r';\s*filename="(.*?)"\s*(?:;\s*[\w*-]+=|;?$)', re.DOTALL | re.IGNORECASE)
# How aiohttp reports a body that is cut short or badly framed.
_BAD_BODY = (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError)
Describe: TypeAlias = Callable[[Entry], object]

MOST_ENTRIES = 200_000
MOST_BYTES = 32 * 2**20

_BATCH = 200
_LEAST_ENTRY_BYTES = 60  # of JSON, beside its name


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


def flag(request: web.BaseRequest, name: str) -> bool:
    text = request.query.get(name, "false").lower()
    if text not in ("true", "1", "false", "0"):
        raise invalid(f"{name} must be true or false, not {text!r}")
    return text in ("true", "1")


def decode_path(encoded: str) -> str:
    return unquote(encoded, errors="surrogateescape")


async def download(
    request: web.BaseRequest, files: Files, path: str, budget: Budget
) -> web.StreamResponse:
    async with contextlib.AsyncExitStack() as sending:
        held = sending.enter_context(budget.held_if_free(_TRANSFER_BYTES))
        file = await sending.enter_async_context(entered_in_thread(files.reading(path)))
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
                size = min(len(span), _CHUNK_BYTES if held else FREE_BYTES)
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


async def json_body(request: web.BaseRequest, budget: Budget, shape: type[T]) -> T:
    if (body := await small_body(request, budget, _LARGEST_JSON_BYTES)) is None:
        raise invalid("the request is over 1 MiB; upload a script instead")
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"cannot read the request: {error}") from None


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
        raise invalid(f"the compressed body {fault}") from None
    except _BAD_BODY as error:
        raise _malformed(error) from None


async def file_part(request: web.BaseRequest) -> tuple[str, AsyncIterator[bytes]]:
    """The filename and the content of the form's first part called `file`."""
    async with contextlib.aclosing(file_parts(request)) as parts:
        return await anext(parts)


async def file_parts(
    request: web.BaseRequest,
) -> AsyncGenerator[tuple[str, AsyncIterator[bytes]], None]:
    """The same for each such part. There is at least one."""
    if _encoding(request):
        raise invalid("a form cannot have a Content-Encoding")
    send_continue(request)
    is_empty = True
    try:
        if request.content_type == "multipart/form-data":
            async for part in await request.multipart():
                if isinstance(part, BodyPartReader) and _is_file(part):
                    is_empty = False
                    yield _filename(part), _content(part)
    except _BAD_BODY as error:
        raise _malformed(error) from None
    if is_empty:
        raise invalid("expected multipart/form-data with a part called file")


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_CHUNK_BYTES)


def _encoding(request: web.BaseRequest) -> str:
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        raise invalid(f"Content-Encoding {encoding!r} is not supported")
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
    return invalid(f"the body is incomplete or malformed: {error}")


class _TooLarge(Exception):
    pass


class Listings:
    """Large ones are built in turn, and each counts against the budget until it has been sent."""

    def __init__(self, files: Files, budget: Budget) -> None:
        self._files, self._budget = files, budget
        self._building = asyncio.Lock()

    def of(self, files: Files) -> "Listings":
        """For another root, under the same limits."""
        other = copy.copy(self)
        other._files = files
        return other

    async def send(
        self,
        request: web.BaseRequest,
        path: str,
        depth: int,
        describe: Describe,
        around: tuple[bytes, bytes] = (b"", b""),
    ) -> web.StreamResponse:
        """The response is an array, between the two parts of `around`."""
        with contextlib.ExitStack() as sending:
            pieces = await in_thread(self._encoded, path, depth, describe, FREE_BYTES)
            if pieces is None:
                async with self._building:
                    pieces = await in_thread(self._encoded, path, depth, describe, MOST_BYTES)
                    if pieces is None:
                        limits = f"over {MOST_ENTRIES} entries, or {MOST_BYTES >> 20} MiB"
                        raise invalid(f"{path or '.'}: {limits}; list a part of it")
                    await self._budget.hold(sum(map(len, pieces)), sending)
            return await streamed_json(request, [around[0] + b"[", *pieces, b"]" + around[1]])

    def _encoded(self, path: str, depth: int, describe: Describe, most: int) -> list[bytes] | None:
        """None if it has over `most` bytes."""
        pieces: list[bytes] = []
        entries, size = map(describe, _Walk(self._files, most).entries(path, depth)), 0
        try:
            while batch := list(itertools.islice(entries, _BATCH)):
                pieces.append(b"," * bool(pieces) + msgspec.json.encode(batch)[1:-1])
                if (size := size + len(pieces[-1])) > most:
                    raise _TooLarge
        except _TooLarge:
            return None
        return pieces


class _Walk:
    def __init__(self, files: Files, most_bytes: int) -> None:
        self._files, self._most_bytes = files, most_bytes
        self._count = self._bytes = 0

    def entries(self, path: str, depth: int) -> Iterator[Entry]:
        """Sorted, and named from `path` on. Links to folders are listed, but not entered."""
        with self._files.root.locate(path) as place, place.entered() as folder:
            for name in sorted(self._names(folder)):
                if (entry := self._files.entry(place.child(folder, name))) is None:
                    continue
                yield entry
                if depth > 1 and is_folder(entry.status) and not entry.is_link:
                    with contextlib.suppress(CallError):  # closed to us, or gone since
                        for inner in self.entries(posixpath.join(path, name), depth - 1):
                            yield inner._replace(name=f"{name}/{inner.name}")

    def _names(self, folder: int) -> Iterator[str]:
        with os.scandir(folder) as found:
            for each in found:
                self._count += 1
                self._bytes += len(each.name) + _LEAST_ENTRY_BYTES
                if self._count > MOST_ENTRIES or self._bytes > self._most_bytes:
                    raise _TooLarge
                yield each.name
