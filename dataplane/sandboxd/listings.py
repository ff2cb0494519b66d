"""A folder's entries as JSON, in bounded memory."""

import asyncio
import contextlib
import itertools
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import TypeAlias

import msgspec
from aiohttp import web

from dataplane.sandboxd.budget import FREE_BYTES, Budget
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.files import Entry, Files, in_thread
from dataplane.sandboxd.staging import is_folder
from dataplane.sandboxd.transfers import streamed_json

Describe: TypeAlias = Callable[[Entry], object]

MOST_ENTRIES = 200_000
MOST_BYTES = 32 * 2**20

_BATCH = 200
_LEAST_ENTRY_BYTES = 60  # of JSON, beside its name


class _TooLarge(Exception):
    pass


class Listings:
    """Large ones are built in turn, and each counts against the budget until it has been sent."""

    def __init__(self, files: Files, budget: Budget) -> None:
        self._files, self._budget = files, budget
        self._building = asyncio.Lock()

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
            if (
                pieces := await in_thread(self._encoded, path, depth, describe, FREE_BYTES)
            ) is None:
                async with self._building:
                    pieces = await in_thread(self._encoded, path, depth, describe, MOST_BYTES)
                    if pieces is None:
                        limits = f"over {MOST_ENTRIES} entries, or {MOST_BYTES >> 20} MiB"
                        message = f"{path or '.'}: {limits}; list a part of it"
                        raise CallError(Code.INVALID_ARGUMENT, message)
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
