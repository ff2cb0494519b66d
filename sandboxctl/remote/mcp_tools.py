"""The tools of `sandboxctl mcp`. An assistant reads their docstrings."""

import asyncio
import base64
import contextlib
import posixpath
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from urllib.parse import quote

import anyio
import msgspec
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from api import ApiError, SetupError
from api.sandboxd import INTERPRETER_PREFIX
from api.sandboxes.images import WORKSPACE
from api.version import VERSION
from sandboxctl.remote.client import RefusedBySandboxd, SandboxdClient
from sandboxctl.remote.jobs import Job

_INSTRUCTIONS = (
    "These tools work in an isolated Linux sandbox, and not on the user's machine. Its files and"
    f" processes stay from one call to the next. Commands start in its workspace, {WORKSPACE}."
)
_LONGEST_TEXT = 50_000  # characters, of which a model must read every one
_LARGEST_FILE_BYTES = 2**20
_LARGEST_CELL_OUTPUT_BYTES = 16 * 2**20
_ENDED = 412


class _Entry(msgspec.Struct):
    name: str
    type: str
    size: int


class _Listing(msgspec.Struct):
    entries: list[_Entry]


class _Output(msgspec.Struct):
    type: str
    text: str | None = None
    png: str | None = None
    name: str = ""
    value: str = ""
    traceback: str = ""


@dataclass(frozen=True)
class _Tools:
    connected: Callable[[], AbstractAsyncContextManager[SandboxdClient]]

    async def run_command(
        self, command: str, timeout_seconds: float = 120, background: bool = False
    ) -> str:
        """Run a shell command, and return its output and its exit code.

        It is killed at the timeout. For a server, set background, and read it with job_output.
        """
        async with self._sandboxd() as sandboxd:
            job = await sandboxd.json("POST", "/v1/jobs", Job, json={"command": command})
            await _tell(sandboxd, f"/v1/jobs/{job.id}/stdin?close=true")
            if background:
                return f"It runs as job {job.id}."
            log = bytearray()
            try:
                async with asyncio.timeout(timeout_seconds):
                    await _read_log(sandboxd, job.id, log, follow=True)
            except (TimeoutError, asyncio.CancelledError) as error:
                killing = _tell(sandboxd, f"/v1/jobs/{job.id}/signal", json={"signal": "KILL"})
                with anyio.CancelScope(shield=True):
                    await killing
                if not isinstance(error, TimeoutError):
                    raise
                return f"{_clipped(log)}[Killed after {timeout_seconds:g} s]"
            return (
                f"{_clipped(log)}[{(await sandboxd.json('GET', f'/v1/jobs/{job.id}', Job)).state}]"
            )

    async def job_output(self, job: str) -> str:
        """Return a background job's output so far, and whether it still runs."""
        async with self._sandboxd() as sandboxd:
            found = await sandboxd.json("GET", f"/v1/jobs/{quote(job, safe='') or '-'}", Job)
            await _read_log(sandboxd, found.id, log := bytearray(), follow=False)
            return f"{_clipped(log)}[{found.state}]"

    async def run_code(self, code: str, timeout_seconds: float = 120) -> list[str | Image]:
        """Run a cell of Python in a Jupyter kernel, whose variables stay. Charts come as images.

        It needs ipykernel in the sandbox. It is interrupted at the timeout.
        """
        body, ending = bytearray(), ""
        async with self._sandboxd() as sandboxd:
            try:
                async with (
                    asyncio.timeout(timeout_seconds),
                    sandboxd.request(
                        "POST", f"{INTERPRETER_PREFIX}/execute", json={"code": code}
                    ) as response,
                ):
                    async for chunk in response.content.iter_any():
                        body += chunk
                        if len(body) > _LARGEST_CELL_OUTPUT_BYTES:
                            ending = "[Interrupted, since its output is too large]"
                            break
            except TimeoutError:
                ending = f"[Interrupted after {timeout_seconds:g} s]"
        outputs = [msgspec.json.decode(line, type=_Output) for line in body.split(b"\n")[:-1]]
        text = _clipped("".join(map(_text_of, outputs)).encode()) + ending
        images = (base64.b64decode(each.png) for each in outputs if each.png)
        return [text or "[No output]", *(Image(data=each, format="png") for each in images)]

    async def read_file(self, path: str) -> str:
        """Return a text file of the workspace, of up to 1 MiB."""
        async with (
            self._sandboxd() as sandboxd,
            sandboxd.request("GET", f"{_url(path)}?type=file") as response,
        ):
            if (response.content_length or 0) > _LARGEST_FILE_BYTES:
                raise ToolError(f"{path} is over 1 MiB. Read a part of it with a command.")
            content = await response.content.readexactly(response.content_length or 0)
        try:
            return content.decode()
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8. Look at it with a command.") from None

    async def write_file(self, path: str, content: str) -> str:
        """Create or replace a text file of the workspace, and the folders above it."""
        async with self._sandboxd() as sandboxd:
            mode = "0644"
            with contextlib.suppress(RefusedBySandboxd):  # a script stays executable
                mode = (await sandboxd.json("GET", f"{_url(path)}?stat=true", _Stat)).mode[-3:]
            async with sandboxd.request(
                "PUT", f"{_url(path)}?mode={quote(mode)}", data=content.encode()
            ):
                return f"Wrote {path}."

    async def list_files(self, path: str = ".") -> str:
        """List a folder of the workspace, with each file's size in bytes."""
        async with self._sandboxd() as sandboxd:
            if (await sandboxd.json("GET", f"{_url(path)}?stat=true", _Stat)).type != "directory":
                raise ToolError(f"{path} is not a folder.")
            listing = await sandboxd.json("GET", _url(path), _Listing)
        lines = (
            f"{e.name}/\n" if e.type == "directory" else f"{e.name} {e.size}\n"
            for e in listing.entries
        )
        return _clipped("".join(lines).encode()) or "[Empty]"

    @contextlib.asynccontextmanager
    async def _sandboxd(self) -> AsyncIterator[SandboxdClient]:
        try:
            async with self.connected() as sandboxd:
                yield sandboxd
        except (SetupError, ApiError) as error:
            raise ToolError(str(error)) from None


class _Stat(msgspec.Struct):
    type: str
    mode: str


async def serve_tools(connected: Callable[[], AbstractAsyncContextManager[SandboxdClient]]) -> None:
    server = MCPServer("sandbox", instructions=_INSTRUCTIONS, version=VERSION, log_level="WARNING")
    tools = _Tools(connected)
    for changing in (tools.run_command, tools.run_code, tools.write_file):
        server.add_tool(changing, structured_output=False)
    for reading in (tools.job_output, tools.read_file, tools.list_files):
        server.add_tool(
            reading, annotations=ToolAnnotations(read_only_hint=True), structured_output=False
        )
    await server.run_stdio_async()


async def _tell(sandboxd: SandboxdClient, path: str, **options: object) -> None:
    """It may have ended already."""
    try:
        async with sandboxd.request("POST", path, **options):
            pass
    except RefusedBySandboxd as refused:
        if refused.status != _ENDED:
            raise


async def _read_log(sandboxd: SandboxdClient, job: str, log: bytearray, *, follow: bool) -> None:
    async with sandboxd.request("GET", f"/v1/jobs/{job}/log?follow={follow}") as response:
        async for chunk in response.content.iter_any():
            log += chunk
            del log[4 * _LONGEST_TEXT : -4 * _LONGEST_TEXT]


def _text_of(output: _Output) -> str:
    if output.type == "error":
        return f"{output.traceback or f'{output.name}: {output.value}'}\n"
    return f"{output.text}\n" if output.type == "result" and output.text else output.text or ""


def _clipped(output: bytes | bytearray) -> str:
    text, half = output.decode(errors="replace"), _LONGEST_TEXT // 2
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:half]}\n[The middle is left out]\n{text[-half:]}"
    return text if text.endswith("\n") or not text else f"{text}\n"


def _url(path: str) -> str:
    """sandboxd would take /tmp/a for tmp/a in the workspace."""
    path = re.sub("^(~|/home/user)(?=/|$)", WORKSPACE, path)
    if path.startswith("/") and not f"{posixpath.normpath(path)}/".startswith(f"{WORKSPACE}/"):
        raise ToolError(f"{path} is outside the workspace. Reach it with a command.")
    return f"/v1/files/{quote('' if path == '.' else path, safe='')}"
