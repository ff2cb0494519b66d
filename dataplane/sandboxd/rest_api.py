"""The REST API: files, health and metadata, under /v1."""

import itertools
import os
import re
import stat
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import hdrs, web

from dataplane.sandboxd.access import Access
from dataplane.sandboxd.archives import unpacking
from dataplane.sandboxd.errors import Code, Refused, as_text
from dataplane.sandboxd.files import DEFAULT_MODE, Disposition, Entry, Files
from dataplane.sandboxd.processes import Processes
from dataplane.sandboxd.staging import is_folder
from dataplane.sandboxd.threads import in_thread
from dataplane.sandboxd.transfers import (
    decode_path,
    download,
    file_headers,
    file_part,
    json_reply,
    upload,
    whole_body,
)

_FILES = re.compile(r"/v1/files(?:/(.*))?", re.DOTALL)
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|PASSWD|CRED|KEY|AUTH|BEARER|PRIVATE|CERT", re.I)
_PARAMETERS = {
    "append",
    "destination",
    "extract",
    "mode",
    "overwrite",
    "parents",
    "recursive",
    "type",
}
_MOST_ENTRIES = 200_000
_DEEPEST = 100
_LATEST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class RestApi:
    files: Files
    processes: Processes
    access: Access
    started: float = field(default_factory=time.monotonic)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Refused as refusal:
            return json_reply({"code": refusal.code.name, "message": refusal.message}, refusal)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        route, reading = request.rel_url.raw_path, request.method in ("GET", "HEAD")
        if reading and route == "/v1/health":
            return self._health()
        self.access.check(request.headers)
        if reading and route == "/v1/metadata":
            return json_reply({"env": _public({**os.environ, **self.processes.variables})})
        if not (matched := _FILES.fullmatch(route)):
            raise Refused(Code.NOT_FOUND, f"there is no {request.method} {route} in this API")
        encoded = matched[1] or ""
        if reading:
            return await self._get(request, self._path(encoded))
        if unknown := set(request.query) - _PARAMETERS:  # a newer client may mean something else
            raise Refused(Code.INVALID_ARGUMENT, f"unknown parameter {min(unknown)!r}")
        match request.method:
            case "PUT":
                await self._put(request, self._path(encoded))
            case "DELETE":
                await in_thread(self.files.delete, self._path(encoded), _flag(request, "recursive"))
            case "POST":
                await self._transfer(request, encoded)
            case other:
                raise Refused(Code.UNIMPLEMENTED, f"files do not take {other}")
        return web.Response(status=204)

    def _path(self, encoded: str) -> str:
        return self.files.root.interpret(decode_path(encoded))

    def _health(self) -> web.Response:
        self.processes.refuse_if_stopping()
        return json_reply({"status": "ok", "uptime_seconds": int(time.monotonic() - self.started)})

    async def _get(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if (status := await in_thread(self.files.stat, path)) is None:
            raise Refused(Code.NOT_FOUND, f"{path}: No such file or directory")
        if _flag(request, "stat"):
            name = os.path.basename(os.path.normpath(self.files.root.absolute(path)))
            return json_reply(_described(Entry(name, status, is_link=False)))
        if is_folder(status):
            if request.query.get("type") == "file":
                raise Refused(Code.INVALID_ARGUMENT, f"{path or '.'}: Is a directory")
            if request.method == "HEAD":
                return web.Response(content_type="application/json")
            return json_reply(await in_thread(self._list, path, _depth(request)))
        if request.method == "HEAD":  # it exists, even if it cannot be read
            response = web.StreamResponse(headers=file_headers(status))
            response.content_length = status.st_size
            return response
        return await download(request, self.files, path)

    def _list(self, path: str, depth: int) -> dict[str, object]:
        found = itertools.islice(self.files.entries_below(path, depth), _MOST_ENTRIES + 1)
        if len(entries := [_described(entry) for entry in found]) > _MOST_ENTRIES:
            raise Refused(Code.INVALID_ARGUMENT, f"{path or '.'}: over {_MOST_ENTRIES} entries")
        return {"path": as_text(self.files.root.absolute(path)), "entries": entries}

    async def _put(self, request: web.BaseRequest, path: str) -> None:
        mode, kind = _mode(request), request.query.get("type", "file")
        archive = request.query.get("extract")
        if archive is not None and (
            len(request.query) > 1 or hdrs.IF_NONE_MATCH in request.headers
        ):
            raise Refused(Code.INVALID_ARGUMENT, "extract goes with no other option")
        if kind == "directory":
            await in_thread(self.files.make_folder, path, _flag(request, "parents"), mode)
            return
        if kind != "file":
            raise Refused(Code.INVALID_ARGUMENT, f"type must be file or directory, not {kind!r}")
        if archive is None:
            into = self.files.writing(
                path, DEFAULT_MODE if mode is None else mode, _disposition(request)
            )
        elif archive == "tar":
            into = unpacking(self.files, path)
        else:
            raise Refused(Code.INVALID_ARGUMENT, f"extract must be tar, not {archive!r}")
        in_a_form = request.content_type == "multipart/form-data"
        await upload((await file_part(request))[1] if in_a_form else whole_body(request), into)

    async def _transfer(self, request: web.BaseRequest, encoded: str) -> None:
        source, _, action = encoded.rpartition(":")
        if action not in ("move", "copy"):
            raise Refused(Code.UNIMPLEMENTED, "a POST to a file must end in :move or :copy")
        if not (destination := request.query.get("destination")):
            raise Refused(Code.INVALID_ARGUMENT, f"{action} needs a destination")
        await in_thread(
            self.files.move if action == "move" else self.files.copy,
            self._path(source),
            self.files.root.interpret(destination),
            _flag(request, "overwrite"),
        )


def _flag(request: web.BaseRequest, name: str) -> bool:
    text = request.query.get(name, "false").lower()
    if text not in ("true", "1", "false", "0"):
        raise Refused(Code.INVALID_ARGUMENT, f"{name} must be true or false, not {text!r}")
    return text in ("true", "1")


def _depth(request: web.BaseRequest) -> int:
    text = request.query.get("max_depth", "0")
    if not re.fullmatch("[0-9]{1,9}", text):
        raise Refused(Code.INVALID_ARGUMENT, f"max_depth must be a whole number, not {text!r}")
    return min(int(text) or _DEEPEST, _DEEPEST) if _flag(request, "recursive") else 1


def _mode(request: web.BaseRequest) -> int | None:
    if (text := request.query.get("mode")) is None:
        return None
    if not re.fullmatch("0?[0-7]{1,3}", text):
        raise Refused(Code.INVALID_ARGUMENT, f"mode must be octal and at most 0777, not {text!r}")
    return int(text, 8)


def _disposition(request: web.BaseRequest) -> Disposition:
    only_new, append = request.headers.get(hdrs.IF_NONE_MATCH), _flag(request, "append")
    if only_new is None:
        return "append" if append else "replace"
    if only_new != "*" or append:
        raise Refused(Code.INVALID_ARGUMENT, "If-None-Match must be *, and cannot go with append")
    return "create"


def _described(entry: Entry) -> dict[str, object]:
    modified = datetime.fromtimestamp(min(max(entry.status.st_mtime, 0), _LATEST_TIME), UTC)
    return {
        "name": as_text(entry.name),
        "size": entry.status.st_size,
        "type": entry.type,
        "modified_at": modified,
        "mode": f"{stat.S_IMODE(entry.status.st_mode):04o}",
        **({"link": True} if entry.is_link else {}),
    }


def _public(variables: dict[str, str]) -> dict[str, str]:
    return {
        as_text(name): as_text(value)
        for name, value in variables.items()
        if name.startswith("SANDBOX_") and not _SECRET.search(name)
    }
