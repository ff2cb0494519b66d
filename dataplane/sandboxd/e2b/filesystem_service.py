"""`filesystem.Filesystem` and `/files`. A path may lead wherever a command could go."""

import asyncio
import contextlib
import os
import posixpath
import secrets
import stat
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web
from msgspec import Struct

from dataplane.sandboxd.core import Core
from dataplane.sandboxd.e2b.connect import Call, Method
from dataplane.sandboxd.e2b.users import name_in
from dataplane.sandboxd.errors import CallError, Code, as_text, invalid
from dataplane.sandboxd.file_threads import in_thread
from dataplane.sandboxd.files import Entry, Files, is_folder
from dataplane.sandboxd.root import Root
from dataplane.sandboxd.transfers import download, file_parts, json_response, upload, whole_body
from dataplane.sandboxd.watcher import Kind, Watcher

# Their files have no size, and /proc/self would be sandboxd's own.
_KERNELS_OWN = ("proc", "sys")
_DEEPEST = 100
_MOST_WATCHERS, _MOST_EVENTS = 64, 10_000


class _Request(Struct, rename="camel"):
    """Every request of the service."""

    path: str = ""
    source: str = ""
    destination: str = ""
    depth: int = 1
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


@dataclass
class _Polled:
    """A watch whose caller fetches its events."""

    task: asyncio.Task[None] = field(init=False)
    events: list[object] = field(default_factory=list)
    failure: CallError | None = None


class FilesystemService:
    def __init__(self, core: Core) -> None:
        self._core, self._files = core, Files(Root("/"))
        self._listings = core.listings.of(self._files)
        self._polled: dict[str, _Polled] = {}
        self.methods: dict[str, Method] = {
            "Stat": self._stat,
            "MakeDir": self._make_dir,
            "Move": self._move,
            "ListDir": self._list_dir,
            "Remove": self._remove,
            "WatchDir": self._watch_dir,
            "CreateWatcher": self._create_watcher,
            "GetWatcherEvents": self._get_watcher_events,
            "RemoveWatcher": self._remove_watcher,
        }

    async def download(self, request: web.BaseRequest) -> web.StreamResponse:
        path = self._path(request.query.get("path", ""))
        await in_thread(self._require_ordinary, path)
        return await download(request, self._files, path, self._core.transfers)

    async def upload(self, request: web.BaseRequest) -> web.StreamResponse:
        if any(name.lower().startswith("x-metadata-") for name in request.headers):
            raise invalid("a file's metadata cannot be stored here; leave `metadata` out")
        named, written = request.query.get("path", ""), []
        if request.content_type == "multipart/form-data":
            async for filename, content in file_parts(request):
                written.append(await self._write(request, named or filename, content))
        else:
            written.append(await self._write(request, named, whole_body(request)))
        return json_response(written)

    async def _write(
        self, request: web.BaseRequest, asked: str, content: AsyncIterator[bytes]
    ) -> object:
        into = self._files.writing(path := self._path(asked), mode=None)
        await upload(request, content, into, self._core.transfers)
        return {"name": as_text(posixpath.basename(path)), "type": "file", "path": as_text(path)}

    async def _stat(self, call: Call) -> object:
        return await self._entry_at(self._path((await call.receive(_Request)).path))

    async def _make_dir(self, call: Call) -> object:
        path = self._path((await call.receive(_Request)).path)
        if there := await in_thread(self._files.stat, path):
            code = Code.CONFLICT if is_folder(there) else Code.INVALID_ARGUMENT
            raise CallError(code, f"{path}: exists already")
        await in_thread(self._files.make_folder, path, True, None)
        return await self._entry_at(path)

    async def _move(self, call: Call) -> object:
        asked = await call.receive(_Request)
        source, destination = self._path(asked.source), self._path(asked.destination)
        async with self._core.trees:
            await in_thread(self._files.move, source, destination.lstrip("/"), True)
        return await self._entry_at(destination)

    async def _remove(self, call: Call) -> object:
        asked = (await call.receive(_Request)).path
        if not asked or posixpath.normpath(path := self._path(asked)).strip("/") == "":
            raise invalid("name what is to be removed; it cannot be /")
        try:
            async with self._core.trees:
                await in_thread(self._files.delete, path, True)
        except CallError as error:
            if error.code is not Code.NOT_FOUND:
                raise
        return {}

    async def _list_dir(self, call: Call) -> object:
        asked = await call.receive(_Request)
        await self._require_folder(path := self._path(asked.path))
        depth = min(max(asked.depth, 1), _DEEPEST)
        return await self._listings.send(
            call.request,
            path,
            depth,
            lambda entry: _described(entry, posixpath.join(path, entry.name)),
            (b'{"entries":', b"}"),
        )

    async def _watch_dir(self, call: Call) -> None:
        asked = await call.receive(_Request)
        with contextlib.closing(await self._begin(asked)) as watcher:
            await call.send({"start": {}})
            with call.kept_alive({"keepalive": {}}):
                async for event in self._events(watcher, asked):
                    await call.send({"filesystem": event})

    async def _create_watcher(self, call: Call) -> object:
        asked = await call.receive(_Request)
        if len(self._polled) >= _MOST_WATCHERS:
            raise CallError(Code.FAILED_PRECONDITION, f"{_MOST_WATCHERS} watches are open already")
        watcher, polled = await self._begin(asked), _Polled()
        polled.task = asyncio.create_task(self._collect(watcher, asked, polled))
        polled.task.add_done_callback(lambda _: watcher.close())
        self._polled[name := secrets.token_hex(8)] = polled
        return {"watcherId": name}

    async def _collect(self, watcher: Watcher, asked: _Request, polled: _Polled) -> None:
        try:
            async for event in self._events(watcher, asked):
                if len(polled.events) >= _MOST_EVENTS:
                    cause = f"the watch has ended, since {_MOST_EVENTS} events went unfetched"
                    raise CallError(Code.FAILED_PRECONDITION, cause)
                polled.events.append(event)
        except CallError as error:
            polled.failure = error

    async def _get_watcher_events(self, call: Call) -> object:
        polled = self._find((await call.receive(_Request)).watcher_id)
        if polled.failure and not polled.events:
            raise polled.failure
        events, polled.events = polled.events, []
        return {"events": events}

    async def _remove_watcher(self, call: Call) -> object:
        self._find(name := (await call.receive(_Request)).watcher_id).task.cancel()
        del self._polled[name]
        return {}

    def _find(self, watcher_id: str) -> _Polled:
        if watcher_id not in self._polled:
            raise CallError(Code.NOT_FOUND, f"there is no watch {watcher_id[:64]}")
        return self._polled[watcher_id]

    async def _begin(self, asked: _Request) -> Watcher:
        await self._require_folder(path := self._path(asked.path))
        with contextlib.ExitStack() as unless_begun:
            watcher = Watcher(self._files.root, asked.recursive)
            unless_begun.callback(watcher.close)
            await in_thread(watcher.begin, path)
            unless_begun.pop_all()
        return watcher

    async def _events(self, watcher: Watcher, asked: _Request) -> AsyncIterator[object]:
        async for change in watcher.changes():
            if change.kind is Kind.ERROR:  # the protocol has no event for it
                raise CallError(Code.FAILED_PRECONDITION, f"/{change.path}: {change.error}")
            name = posixpath.relpath(f"/{change.path}", f"/{watcher.top}")
            entry: dict[str, object] = {}
            if asked.include_entry:
                with contextlib.suppress(CallError):
                    entry = await self._entry_at(posixpath.join(self._path(asked.path), name))
            for kind in (change.kind, *[Kind.WRITE] * change.is_upload):
                yield {"name": as_text(name), "type": f"EVENT_TYPE_{kind.name}", **entry}

    def _path(self, asked: str) -> str:
        return self._core.files.root.as_home(asked)

    async def _require_folder(self, path: str) -> None:
        if (status := await in_thread(self._files.stat, path)) is None:
            raise _absent(path)
        if not is_folder(status):
            raise invalid(f"{path}: not a directory")

    def _require_ordinary(self, path: str) -> None:
        with self._files.root.locate(path) as place:
            if place.path.partition("/")[0] in _KERNELS_OWN:
                raise invalid(f"{path}: read the kernel's files with a command, such as cat")
            if is_folder(place.stat()):
                raise invalid(f"{path}: a directory, and not a regular file")

    async def _entry_at(self, path: str) -> dict[str, object]:
        def find() -> object:
            with self._files.root.locate(path, follow=False) as place:
                if (status := place.stat()) is None:
                    raise _absent(path)
                broken_link = Entry(place.name, status, is_link=True)
                return _described(self._files.entry(place) or broken_link, path)

        return {"entry": await in_thread(find)}


def _absent(path: str) -> CallError:
    return CallError(Code.NOT_FOUND, f"{path}: No such file or directory")


def _described(entry: Entry, path: str) -> dict[str, object]:
    status = entry.status
    return {
        "name": as_text(posixpath.basename(path)),
        "type": "FILE_TYPE_DIRECTORY" if is_folder(status) else "FILE_TYPE_FILE",
        "path": as_text(path),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "permissions": stat.filemode(status.st_mode),
        "owner": name_in("/etc/passwd", status.st_uid),
        "group": name_in("/etc/group", status.st_gid),
        "modifiedTime": entry.modified,
        **(
            {"isSymlink": True, "symlinkTarget": as_text(os.path.realpath(path))}
            if entry.is_link
            else {}
        ),
    }
