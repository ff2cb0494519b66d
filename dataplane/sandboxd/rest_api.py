"""The REST API: files, jobs, services, cells, ports, health and metadata, under /v1."""

import asyncio
import contextlib
import os
import re
import stat
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec
from aiohttp import hdrs, web

from api.sandboxd import E2B_PREFIX, INTERPRETER_PREFIX
from api.supervision import RECORD_PATH, THAW_PATH
from dataplane.sandboxd.archives import unpack
from dataplane.sandboxd.core import Core
from dataplane.sandboxd.e2b.api import E2bApi
from dataplane.sandboxd.errors import CallError, Code, as_text, invalid
from dataplane.sandboxd.file_threads import entered_in_thread, in_thread
from dataplane.sandboxd.files import DEFAULT_MODE, Disposition, Entry, Files, is_folder
from dataplane.sandboxd.interpreter.api import InterpreterApi
from dataplane.sandboxd.jobs_api import JobsApi
from dataplane.sandboxd.loopback import over_websocket
from dataplane.sandboxd.router_api import RouterApi
from dataplane.sandboxd.services import Service
from dataplane.sandboxd.transfers import (
    decode_path,
    download,
    file_headers,
    file_part,
    flag,
    json_body,
    json_response,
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
# The router keeps these open, so they do not count as use.
_STANDING = {
    "/v1/freeze": RouterApi.freeze,
    "/v1/pause": RouterApi.pause,
    RECORD_PATH: RouterApi.record,
}
_DEEPEST = 100


@dataclass(frozen=True)
class RestApi:
    core: Core
    e2b: E2bApi
    started: float = field(default_factory=time.monotonic)
    archives: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def files(self) -> Files:
        return self.core.files

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route, reading = request.rel_url.raw_path, request.method in ("GET", "HEAD")
        try:
            if reading and route == "/v1/health":
                self.core.processes.refuse_if_stopping()
                uptime = int(time.monotonic() - self.started)
                return json_response({"status": "ok", "uptime_seconds": uptime})
            if request.method == "POST" and route in _STANDING:
                self.core.require_token(request.headers)
                return await _STANDING[route](RouterApi(self.core), request)
            with self.core.admitted(request.headers):
                return await self._serve(request, route, reading)
        except CallError as error:
            return json_response({"code": error.code.name, "message": error.message}, error)

    async def _serve(
        self, request: web.BaseRequest, route: str, reading: bool
    ) -> web.StreamResponse:
        if route.startswith(f"{E2B_PREFIX}/"):
            return await self.e2b.serve(request, route.removeprefix(E2B_PREFIX))
        if route.startswith(f"{INTERPRETER_PREFIX}/"):
            path = route.removeprefix(INTERPRETER_PREFIX)
            return await InterpreterApi(self.core).serve(request, path)
        if (request.method, route) == ("POST", THAW_PATH):
            return RouterApi(self.core).end_detections_freeze(request)
        return await self._serve_own(request, route, reading)

    async def _serve_own(
        self, request: web.BaseRequest, route: str, reading: bool
    ) -> web.StreamResponse:
        if reading and route == "/v1/metadata":
            return json_response({"env": _public({**os.environ, **self.core.processes.variables})})
        if route == "/v1/jobs" or route.startswith("/v1/jobs/"):
            return await JobsApi(self.core).serve(request, route.removeprefix("/v1/jobs"))
        if route.startswith("/v1/ports/"):
            port = route.removeprefix("/v1/ports/")
            return await over_websocket(request, port, self.core.services.is_starting)
        if route == "/v1/services" or route.startswith("/v1/services/"):
            return await self._serve_services(request, route.removeprefix("/v1/services")[1:])
        if route.startswith("/v1/copies/"):
            return await RouterApi(self.core).copy(request, route.removeprefix("/v1/copies/"))
        if (request.method, route) == ("POST", "/v1/thaw"):  # as every request does
            return web.Response(status=204)
        return await self._serve_files(request, route, reading)

    async def _serve_services(self, request: web.BaseRequest, name: str) -> web.StreamResponse:
        services = self.core.services
        match request.method, bool(name):
            case "GET", False:
                return json_response({"services": await services.describe()})
            case "PUT", True:
                asked = await json_body(request, self.core.transfers, Service)
                await services.put(msgspec.structs.replace(asked, name=decode_path(name)))
            case "DELETE", True:
                await services.remove(decode_path(name))
            case _:
                raise CallError(Code.NOT_FOUND, f"there is no {request.method} {request.path}")
        return web.Response(status=204)

    async def _serve_files(
        self, request: web.BaseRequest, route: str, reading: bool
    ) -> web.StreamResponse:
        if not (matched := _FILES.fullmatch(route)):
            raise CallError(Code.NOT_FOUND, f"there is no {request.method} {route} in this API")
        encoded = matched[1] or ""
        if reading:
            return await self._get(request, self._path(encoded))
        if unknown := set(request.query) - _PARAMETERS:  # a newer client may mean something else
            raise invalid(f"unknown parameter {min(unknown)!r}")
        match request.method:
            case "PUT":
                await self._put(request, self._path(encoded))
            case "DELETE":
                path, recursive = self._path(encoded), flag(request, "recursive")
                async with await self._turn_for(path):
                    await in_thread(self.files.delete, path, recursive)
            case "POST":
                await self._transfer(request, encoded)
            case other:
                raise CallError(Code.UNIMPLEMENTED, f"files do not take {other}")
        return web.Response(status=204)

    def _path(self, encoded: str) -> str:
        return self.files.root.interpret(decode_path(encoded))

    async def _turn_for(self, path: str) -> contextlib.AbstractAsyncContextManager[None]:
        with contextlib.suppress(CallError):  # a link that leads outside can still be deleted
            if is_folder(await in_thread(self.files.stat, path)):
                return self.core.trees
        return contextlib.nullcontext()

    async def _get(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if (status := await in_thread(self.files.stat, path)) is None:
            raise CallError(Code.NOT_FOUND, f"{path}: No such file or directory")
        if flag(request, "stat"):
            name = os.path.basename(os.path.normpath(self.files.root.absolute(path)))
            return json_response(_described(Entry(name, status, is_link=False)))
        if is_folder(status):
            if request.query.get("type") == "file":
                raise invalid(f"{path or '.'}: Is a directory")
            if request.method == "HEAD":
                return web.Response(content_type="application/json")
            folder = msgspec.json.encode(as_text(self.files.root.absolute(path)))
            around = (b'{"path":%s,"entries":' % folder, b"}")
            listings = self.core.listings
            return await listings.send(request, path, _depth(request), _described, around)
        if request.method == "HEAD":  # it exists, even if it cannot be read
            response = web.StreamResponse(headers=file_headers(status))
            response.content_length = status.st_size
            return response
        return await download(request, self.files, path, self.core.transfers)

    async def _put(self, request: web.BaseRequest, path: str) -> None:
        mode, kind = _mode(request), request.query.get("type", "file")
        archive = request.query.get("extract")
        if archive is not None and (
            len(request.query) > 1 or hdrs.IF_NONE_MATCH in request.headers
        ):
            raise invalid("extract goes with no other option")
        if kind == "directory":
            await in_thread(self.files.make_folder, path, flag(request, "parents"), mode)
            return
        if kind != "file":
            raise invalid(f"type must be file or directory, not {kind!r}")
        if archive not in (None, "tar"):
            raise invalid(f"extract must be tar, not {archive!r}")
        if archive is None:
            mode = DEFAULT_MODE if mode is None else mode
            into = self.files.writing(path, mode, _disposition(request))
            await upload(request, await _body_of(request), into, self.core.transfers)
            return
        async with entered_in_thread(self.files.scratch()) as stored:
            scratch = contextlib.nullcontext(stored.write)
            await upload(request, await _body_of(request), scratch, self.core.transfers)
            async with self.archives:
                await in_thread(unpack, stored, self.files, path)

    async def _transfer(self, request: web.BaseRequest, encoded: str) -> None:
        source, _, action = encoded.rpartition(":")
        if action not in ("move", "copy"):
            raise CallError(Code.UNIMPLEMENTED, "a POST to a file must end in :move or :copy")
        if not (destination := request.query.get("destination")):
            raise invalid(f"{action} needs a destination")
        async with await self._turn_for(self._path(source)):
            await in_thread(
                self.files.move if action == "move" else self.files.copy,
                self._path(source),
                self.files.root.interpret(destination),
                flag(request, "overwrite"),
            )


async def _body_of(request: web.BaseRequest) -> AsyncIterator[bytes]:
    in_a_form = request.content_type == "multipart/form-data"
    return (await file_part(request))[1] if in_a_form else whole_body(request)


def _depth(request: web.BaseRequest) -> int:
    text = request.query.get("max_depth", "0")
    if not re.fullmatch("[0-9]{1,9}", text):
        raise invalid(f"max_depth must be a whole number, not {text!r}")
    return min(int(text) or _DEEPEST, _DEEPEST) if flag(request, "recursive") else 1


def _mode(request: web.BaseRequest) -> int | None:
    if (text := request.query.get("mode")) is None:
        return None
    if not re.fullmatch("0?[0-7]{1,3}", text):
        raise invalid(f"mode must be octal and at most 0777, not {text!r}")
    return int(text, 8)


def _disposition(request: web.BaseRequest) -> Disposition:
    only_new, append = request.headers.get(hdrs.IF_NONE_MATCH), flag(request, "append")
    if only_new is None:
        return "append" if append else "replace"
    if only_new != "*" or append:
        raise invalid("If-None-Match must be *, and cannot go with append")
    return "create"


def _described(entry: Entry) -> dict[str, object]:
    return {
        "name": as_text(entry.name),
        "size": entry.status.st_size,
        "type": entry.type,
        "modified_at": entry.modified,
        "mode": f"{stat.S_IMODE(entry.status.st_mode):04o}",
        **({"link": True} if entry.is_link else {}),
    }


def _public(variables: dict[str, str]) -> dict[str, str]:
    return {
        as_text(name): as_text(value)
        for name, value in variables.items()
        if name.startswith("SANDBOX_") and not _SECRET.search(name)
    }
