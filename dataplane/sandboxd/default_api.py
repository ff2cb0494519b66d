"""The HTTP API that the SDKs speak by default."""

import base64
import codecs
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web

from api.sandboxd import TIMEOUT_HEADER
from dataplane.sandboxd.budget import FREE_BYTES
from dataplane.sandboxd.commands import SHELL, Command
from dataplane.sandboxd.core import Core
from dataplane.sandboxd.errors import CallError, Code, as_text, concerning, invalid
from dataplane.sandboxd.file_threads import in_thread
from dataplane.sandboxd.files import Entry, Files, is_folder
from dataplane.sandboxd.loopback import tunnel
from dataplane.sandboxd.root import Escape
from dataplane.sandboxd.transfers import (
    decode_path,
    download,
    file_part,
    json_body,
    json_response,
    streamed_json,
    upload,
)

TIMEOUT_VARIABLE = "SANDBOX_EXEC_TIMEOUT_SECONDS"

_PIECE_BYTES = 48 * 1024  # a multiple of 3, so that pieces of base64 join up
_ALSO_A_COMMON_FOLDER = "app"  # under the root /app, app/main.py is meant as it is
_RESPONSE_SECONDS = 1
_TIMED_OUT = 124  # as timeout(1) reports it, and the SDKs over gRPC
_FAILED = "Failed to execute command"


class _Execution(msgspec.Struct):
    command: str
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] | None = None


@dataclass(frozen=True)
class _Result:
    stdout: bytes
    stderr: bytes
    exit_code: int
    timed_out: bool = False


@dataclass(frozen=True)
class DefaultApi:
    core: Core
    longest_seconds: float

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except CallError as error:
            message = "Access denied" if isinstance(error, Escape) else error.message
            return json_response({"message": message}, error)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "CONNECT":
            with self.core.admitted(request.headers):
                return await tunnel(request, self.core.usage, self.core.services.is_starting)
        action, _, encoded = request.rel_url.raw_path.lstrip("/").partition("/")
        method = "GET" if request.method == "HEAD" else request.method
        match method, action:  # for the kubelet and the router, which have no token
            case "GET", "":
                self.core.processes.refuse_if_stopping()
                return json_response({"status": "ok"})
            case "GET", "jobs":
                return json_response({"running": self.core.processes.reap()})
            case "GET", "usage":
                with concerning("/proc"):
                    return json_response({"version": 1, "secondsSince": self.core.usage.ages()})
        with self.core.admitted(request.headers):
            return await self._serve(request, method, action, decode_path(encoded))

    async def _serve(
        self, request: web.BaseRequest, method: str, action: str, asked: str
    ) -> web.StreamResponse:
        files = self.core.files
        path = await _meant(files, asked)
        match method, action:
            case "POST", "execute":
                execution = await json_body(request, self.core.transfers, _Execution)
                with contextlib.ExitStack() as responding:
                    result = await self._execute(request, execution, responding)
                    return await _respond(request, result)
            case "POST", "upload":
                return await self._upload(request)
            case "GET", "download":
                status = await in_thread(files.stat, path)
                if status is None or is_folder(status):
                    raise CallError(Code.NOT_FOUND, "File not found")
                return await download(request, files, path, self.core.transfers)
            case "GET", "list":
                if not is_folder(await in_thread(files.stat, path)):
                    raise CallError(Code.NOT_FOUND, "Path is not a directory")
                return await self.core.listings.send(request, path, 1, _described)
            case "GET", "exists":
                exists = await in_thread(files.stat, path) is not None
                return json_response({"path": as_text(asked), "exists": exists})
        raise CallError(Code.NOT_FOUND, f"there is no {request.method} /{action} in this API")

    async def _execute(
        self, request: web.BaseRequest, execution: _Execution, responding: contextlib.ExitStack
    ) -> _Result:
        stdout, stderr = self.core.capture(responding), self.core.capture(responding)
        command = Command([SHELL, "-c", execution.command])
        asked = execution.timeout_seconds or _before_caller_leaves(request, command)
        seconds = min(asked or self.longest_seconds, self.longest_seconds)
        try:
            outcome = await self.core.run(command, seconds, (stdout, stderr), request.headers)
        except CallError as error:
            if error.code in (Code.TOO_MANY_REQUESTS, Code.UNAVAILABLE, Code.ABORTED):
                raise
            return _Result(b"", f"{_FAILED}: {error.message}".encode(), 1)
        exit_code, errors = outcome.exit_code, stderr.take()
        if outcome.timed_out and seconds == asked:
            exit_code = _TIMED_OUT
        elif outcome.timed_out:
            cause = f"{_FAILED}: it ran for longer than {TIMEOUT_VARIABLE}, {seconds:g}\n"
            exit_code, errors = 1, cause.encode() + errors
        return _Result(stdout.take(), errors, exit_code, outcome.timed_out)

    async def _upload(self, request: web.BaseRequest) -> web.Response:
        filename, content = await file_part(request)
        if not filename:
            raise invalid("the part called file has no filename")
        files = self.core.files
        into = files.writing(await _meant(files, filename, creating=True), mode=None)
        await upload(request, content, into, self.core.transfers)
        return json_response({"message": f"Stored {as_text(filename)}"})


def _before_caller_leaves(request: web.BaseRequest, command: Command) -> float | None:
    """langchain-k8s, which wraps its commands, gives their timeout only as that of the request.

    If that passes, it deletes the sandbox and runs the command again in a new one.
    """
    with contextlib.suppress(ValueError):
        seconds = float(request.headers.get(TIMEOUT_HEADER, ""))
        if seconds > 0 and command.inner_script is not None:
            return seconds - min(seconds / 4, _RESPONSE_SECONDS)
    return None


async def _meant(files: Files, asked: str, *, creating: bool = False) -> str:
    """From the root on. The Python SDK sends /workspace/a as workspace/a, so those are one file.

    If the root has a folder of its own name, the file that exists decides.
    """
    literal, own_name = asked.lstrip("/"), files.root.path.lstrip("/")
    if own_name == _ALSO_A_COMMON_FOLDER or not f"{literal}/".startswith(f"{own_name}/"):
        return literal
    inner = literal.removeprefix(own_name).lstrip("/")
    named_twice = f"{inner}/".startswith(f"{own_name}/")
    if named_twice or not is_folder(await in_thread(files.stat, own_name)):
        return inner
    is_absolute = asked.startswith("/")
    found = [path for path in (inner, literal) if await in_thread(files.stat, path)]
    if len(found) == 1:
        return found[0]
    if is_absolute or not (found or creating):
        return inner
    if not inner:
        return literal
    remedy = f"write {inner} for the first, or {own_name}/{literal} for the second"
    both = f"{files.root.absolute(inner)} or {files.root.absolute(literal)}"
    raise CallError(Code.CONFLICT, f"{asked} could be {both}: {remedy}")


def _described(entry: Entry) -> dict[str, object]:
    return {
        "name": as_text(entry.name),
        "size": entry.status.st_size,
        "type": entry.type,
        "mod_time": entry.status.st_mtime,
    }


async def _respond(request: web.BaseRequest, result: _Result) -> web.StreamResponse:
    if len(result.stdout) + len(result.stderr) > FREE_BYTES:
        return await streamed_json(request, _encoded(result))
    return web.Response(body=b"".join(_encoded(result)), content_type="application/json")


def _encoded(result: _Result) -> Iterator[bytes]:
    """In pieces, because JSON can take seven times the output's size."""
    yield msgspec.json.encode({"exit_code": result.exit_code, "timed_out": result.timed_out})[:-1]
    for name, output in ((b"stdout", result.stdout), (b"stderr", result.stderr)):
        yield b',"%s":"' % name
        for text in codecs.iterdecode(_pieces(output), "utf-8", errors="replace"):
            yield msgspec.json.encode(text)[1:-1]
        if not _is_text(output):  # JSON has no way to say these bytes
            yield b'","%s_base64":"' % name
            yield from map(base64.b64encode, _pieces(output))
        yield b'"'
    yield b"}"


def _pieces(output: bytes) -> Iterator[bytes]:
    return (output[start : start + _PIECE_BYTES] for start in range(0, len(output), _PIECE_BYTES))


def _is_text(output: bytes) -> bool:
    try:
        output.decode()
    except UnicodeDecodeError:
        return False
    return True
