"""Who ran what: a log line for each command, file transfer and other change.

It is read from the request, outside the sandbox. So sandbox code can neither forge a record nor
hide one. No record has a variable, a file's content or a command's output.
"""

import contextlib
import hashlib
import re
import shlex
from collections.abc import Callable, Mapping
from urllib.parse import parse_qs, unquote

import msgspec
import structlog
from aiohttp.helpers import parse_mimetype
from google.protobuf.message import DecodeError

from api.model import Json
from api.sandboxes.images import SANDBOXD_PORTS
from dataplane.decompression import ENCODINGS, BadCompression, Inflater
from dataplane.proxy.http import bad_request
from dataplane.router.metrics import RouterMetrics
from dataplane.router.targets import Target

# The first that matches `METHOD PATH`. They are as lenient as sandboxd is.
_ACTIONS = {
    "command": r"POST (/+execute(/.*)?|/v1/jobs/*|/e2b/process\.Process/Start"
    r"|/process\.v1\.ProcessService/(Execute|ExecuteWithLimits|Start))|PUT /v1/services/.*",
    "cell": r"POST /v1/interpreter/+execute/*",
    "upload": r"POST (/+upload(/.*)?|/e2b/files)|PUT /v1/files.*",
    "download": r"GET (/+download(/.*)?|/v1/files.*|/e2b/files)",
    "tunnel": r"\w+ /v1/ports/.*",
    "": r"(GET|HEAD) .*|POST /e2b/\w+\.\w+/(Stat|ListDir|GetWatcherEvents|List)",
    "change": r".*",
}
_PATTERNS = {action: re.compile(pattern, re.DOTALL) for action, pattern in _ACTIONS.items()}
_IN_PATH = re.compile(r"/+(?:download|v1/files)/(.*)", re.DOTALL)
_PREFIX_BYTES = 5  # of a message, in gRPC and in Connect
_LARGEST_REQUEST_BYTES = 2**20 + _PREFIX_BYTES  # sandboxd refuses any larger
_LARGEST_PART_HEAD_BYTES, _MOST_PARTS = 16 * 1024, 1000
_LONGEST_TEXT, _MOST_FILES = 4096, 100


class AuditLog:
    def __init__(self, metrics: RouterMetrics) -> None:
        self._written, self._log = metrics.audited, structlog.get_logger().bind()

    def write(self, action: str, namespace: str, **facts: object) -> None:
        self._written.labels(namespace, action).inc()
        known = {name: value for name, value in facts.items() if value not in (None, "", [])}
        self._log.info("audit", action=action, namespace=namespace, **known)


def action_of(method: str, target: Target) -> str:
    """Empty for a request that is not recorded."""
    if target.port not in SANDBOXD_PORTS:
        return ""
    line = f"{method} {re.split('[?#]', target.path, maxsplit=1)[0]}"
    return next(action for action, pattern in _PATTERNS.items() if pattern.fullmatch(line))


class AuditedRequest:
    """A command is written down before the sandbox has all of it. The rest is when it ends."""

    def __init__(
        self,
        action: str,
        target: Target,
        headers: Mapping[str, str],
        write: Callable[[str, Json], None],
    ) -> None:
        self._action, self._write = action, write
        self._route, _, query = target.path.partition("?")
        in_path = _IN_PATH.fullmatch(self._route)
        self._paths = [unquote(in_path[1])] if in_path else parse_qs(query).get("path", [])[:1]
        self._content_type = headers.get("content-type", "").lower()
        self._encoding = headers.get("content-encoding", "").strip().lower()
        boundary = parse_mimetype(headers.get("content-type", "")).parameters.get("boundary")
        self._delimiter = f"--{boundary}".encode() if boundary and not self._paths else b""
        self._parts = 0
        self._body, self._size, self._is_written = bytearray(), 0, False
        self.response_bytes: int | None = None

    def note_body(self, chunk: bytes, *, is_last: bool) -> None:
        """Call it before the chunk is passed on. Raises ProxyError."""
        self._size += len(chunk)
        if self._action in ("command", "cell"):
            self._body += chunk[: _LARGEST_REQUEST_BYTES + 1 - len(self._body)]
            if is_last and not self._write_text(self._text_in_json):
                raise bad_request("The audit log cannot read this command, so it may not run.")
        elif self._delimiter and len(self._paths) < _MOST_FILES and self._parts < _MOST_PARTS:
            self._body += chunk
            self._note_filenames()

    def _note_filenames(self) -> None:
        """Only from the headers of a form's parts, never from their content."""
        body = self._body
        while self._parts < _MOST_PARTS and (start := body.find(self._delimiter)) >= 0:
            del body[:start]
            end = body.find(b"\r\n\r\n", 0, _LARGEST_PART_HEAD_BYTES)
            if end < 0 and len(body) < _LARGEST_PART_HEAD_BYTES:
                return
            name = body[: max(end, 0)].partition(b"filename")[2].partition(b"\r\n")[0]
            if name and len(self._paths) < _MOST_FILES:
                self._paths.append(name.partition(b"=")[2].strip(b'"').decode(errors="replace"))
            self._parts += 1
            del body[: max(end, len(self._delimiter))]
        del body[: -len(self._delimiter)]

    def note_message(self, data: bytes) -> None:
        """For gRPC, whose server needs no more than the first message."""
        if self._action == "command" and not self._is_written:
            self._body += data
            size = _PREFIX_BYTES + int.from_bytes(self._body[1:_PREFIX_BYTES])
            if len(self._body) >= min(size, _LARGEST_REQUEST_BYTES):
                del self._body[size:]
                self._write_text(self._text_in_protobuf)

    def end(self, status: int) -> None:
        if not self._is_written:
            size = self.response_bytes if self._action == "download" else self._size
            route = "" if self._paths and self._action != "change" else self._route[:_LONGEST_TEXT]
            facts = {"paths": self._paths, "route": route, "bytes": size, "status": status}
            self._write(self._action, facts)

    def _write_text(self, read: Callable[[], str]) -> bool:
        if self._is_written:
            return True
        facts: Json = {"unreadable": True}
        with contextlib.suppress(ValueError, RecursionError, DecodeError, BadCompression):
            text = read()
            facts = {"text": text[:_LONGEST_TEXT]}
            if len(text) > _LONGEST_TEXT:
                facts |= {"length": len(text), "sha256": hashlib.sha256(text.encode()).hexdigest()}
        self._is_written, self._body = True, bytearray()
        self._write(self._action, facts)
        return "text" in facts

    def _text_in_json(self) -> str:
        body = self._inflated() if self._encoding in ENCODINGS else self._body
        is_stream = self._route.startswith("/e2b/") and "connect+json" in self._content_type
        encoded = body[_PREFIX_BYTES:] if is_stream else body
        if self._action == "cell":
            return msgspec.json.decode(encoded, type=_Cell).code
        if self._route.startswith("/e2b/"):
            process = msgspec.json.decode(encoded, type=_Start).process
            return shlex.join([process.cmd, *process.args])
        command = msgspec.json.decode(encoded, type=_Command).command
        return command if isinstance(command, str) else shlex.join(command)

    def _inflated(self) -> bytearray:
        body = bytearray()
        for piece in Inflater(self._encoding).feed(bytes(self._body)):
            body += piece
            if len(body) > _LARGEST_REQUEST_BYTES:
                raise ValueError
        return body

    def _text_in_protobuf(self) -> str:
        from dataplane.messages import CommandOnly  # seldom needed, and it costs memory

        request = CommandOnly.FromString(bytes(self._body[_PREFIX_BYTES:]))
        return shlex.join(request.config.command)


# Each reads only the field that sandboxd runs, so that no other can stand in for it.
class _Cell(msgspec.Struct):
    code: str


class _Command(msgspec.Struct):
    command: str | list[str]


class _Process(msgspec.Struct):
    cmd: str = ""
    args: list[str] = []


class _Start(msgspec.Struct):
    process: _Process
