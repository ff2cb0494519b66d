"""The HTTP API that the SDKs speak by default."""

import base64
from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web

from dataplane.sandboxd.access import Access
from dataplane.sandboxd.capture import Capture
from dataplane.sandboxd.errors import Code, Refused, as_text
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.launch import SHELL, Command
from dataplane.sandboxd.processes import Processes
from dataplane.sandboxd.root import Escape
from dataplane.sandboxd.staging import is_folder
from dataplane.sandboxd.threads import in_thread
from dataplane.sandboxd.transfers import (
    decode_path,
    download,
    file_part,
    json_reply,
    upload,
    whole_body,
)

TIMEOUT_VARIABLE = "SANDBOX_EXEC_TIMEOUT_SECONDS"

_LARGEST_REQUEST_BYTES = 1024 * 1024
_TIMED_OUT = 124  # as timeout(1) reports it, and the SDKs over gRPC
_FAILED = "Failed to execute command"


class _Execution(msgspec.Struct):
    command: str
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] | None = None


@dataclass(frozen=True)
class DefaultApi:
    files: Files
    processes: Processes
    access: Access
    output_limit: int
    longest_seconds: float

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Refused as refusal:
            message = "Access denied" if isinstance(refusal, Escape) else refusal.message
            return json_reply({"message": message}, refusal)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        action, _, encoded = request.rel_url.raw_path.lstrip("/").partition("/")
        method = "GET" if request.method == "HEAD" else request.method
        if (method, action) == ("GET", ""):
            return self._health()
        if (method, action) == ("GET", "jobs"):  # for the router, which has no token
            return json_reply({"running": self.processes.are_running()})
        self.access.check(request.headers)
        asked = decode_path(encoded)
        path = asked.lstrip("/")
        match method, action:
            case "POST", "execute":
                return json_reply(await self._execute(await _read_execution(request)))
            case "POST", "upload":
                return await self._upload(request)
            case "GET", "download":
                status = await in_thread(self.files.stat, path)
                if status is None or is_folder(status):
                    raise Refused(Code.NOT_FOUND, "File not found")
                return await download(request, self.files, path)
            case "GET", "list":
                return json_reply(await in_thread(self._list, path))
            case "GET", "exists":
                exists = await in_thread(self.files.stat, path) is not None
                return json_reply({"path": as_text(asked), "exists": exists})
        raise Refused(Code.NOT_FOUND, f"there is no {request.method} /{action} in this API")

    def _health(self) -> web.Response:
        self.processes.refuse_if_stopping()
        return json_reply({"status": "ok"})

    async def _execute(self, execution: _Execution) -> dict[str, object]:
        stdout, stderr = Capture(self.output_limit), Capture(self.output_limit)
        seconds = min(execution.timeout_seconds or self.longest_seconds, self.longest_seconds)
        command = Command([SHELL, "-c", execution.command])
        try:
            outcome = await self.processes.run(command, seconds, stdout, stderr)
        except Refused as refusal:
            if refusal.code in (Code.TOO_MANY_REQUESTS, Code.UNAVAILABLE):
                raise
            return _result(b"", f"{_FAILED}: {refusal.message}".encode(), 1, timed_out=False)
        exit_code, errors = outcome.exit_code, bytes(stderr)
        if outcome.timed_out and seconds == execution.timeout_seconds:
            exit_code = _TIMED_OUT
        elif outcome.timed_out:
            cause = f"{_FAILED}: it ran for longer than {TIMEOUT_VARIABLE}, {seconds:g}\n"
            exit_code, errors = 1, cause.encode() + errors
        return _result(bytes(stdout), errors, exit_code, outcome.timed_out)

    async def _upload(self, request: web.BaseRequest) -> web.Response:
        filename, content = await file_part(request)
        if not filename:
            raise Refused(Code.INVALID_ARGUMENT, "the part called file has no filename")
        await upload(content, self.files.writing(filename.lstrip("/"), mode=None))
        return json_reply({"message": f"Stored {as_text(filename)}"})

    def _list(self, path: str) -> list[dict[str, object]]:
        if not is_folder(self.files.stat(path)):
            raise Refused(Code.NOT_FOUND, "Path is not a directory")
        return [
            {
                "name": as_text(entry.name),
                "size": entry.status.st_size,
                "type": entry.type,
                "mod_time": entry.status.st_mtime,
            }
            for entry in self.files.entries(path)
        ]


async def _read_execution(request: web.BaseRequest) -> _Execution:
    body = bytearray()
    async for chunk in whole_body(request):
        body += chunk
        if len(body) > _LARGEST_REQUEST_BYTES:
            raise Refused(
                Code.INVALID_ARGUMENT, "the request is over 1 MiB; upload a script instead"
            )
    try:
        return msgspec.json.decode(body, type=_Execution)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(Code.INVALID_ARGUMENT, f"cannot read the request: {error}") from None


def _result(stdout: bytes, stderr: bytes, exit_code: int, timed_out: bool) -> dict[str, object]:
    result: dict[str, object] = {"exit_code": exit_code, "timed_out": timed_out}
    for name, output in (("stdout", stdout), ("stderr", stderr)):
        try:
            result[name] = output.decode()
        except UnicodeDecodeError:  # JSON has no way to say these bytes
            result[name] = output.decode(errors="replace")
            result[f"{name}_base64"] = base64.b64encode(output).decode()
    return result
