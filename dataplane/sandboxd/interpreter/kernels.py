"""Contexts: each is a Jupyter kernel, whose cells share their variables.

The image's own Python runs the kernel, and beside it scripts/bridge.py, which speaks Jupyter's
protocol. So sandboxd needs none of those libraries, and never holds a cell's whole output.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import msgspec

from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.process import Process, notice
from dataplane.sandboxd.processes import Processes

Send: TypeAlias = Callable[[bytes], Awaitable[None]]

SCRIPTS = Path(__file__).with_name("scripts")

_DONE, _INTERRUPT = b"\0", b"\n"
_MOST_CONTEXTS = 32
_KEPT_ERROR_BYTES = 500
_LOST = "the kernel has ended since the last cell, and its variables with it"


class Cell(msgspec.Struct):
    code: str
    env: dict[str, str]


class _Ended(Exception):
    """The kernel's process has. The message says why."""


class Kernel:
    """It starts when it is first needed, and again after it has died. Cells run in turn."""

    def __init__(self, processes: Processes, cwd: str, imports: Sequence[str]) -> None:
        self.id, self.cwd = str(uuid.uuid4()), cwd
        self._processes = processes
        bridge = ["python3", str(SCRIPTS / "bridge.py"), *imports]
        self._command = Command(bridge, cwd=cwd, anywhere=True)
        self._process: Process | None = None
        self._running = contextlib.ExitStack()
        self._turn = asyncio.Lock()
        self._has_state = self._is_closed = False

    @property
    def unused_session(self) -> int | None:
        """Until its first cell it holds nothing, and so is no reason to keep the sandbox up."""
        return self._process.pid if self._process and not self._has_state else None

    async def start(self) -> None:
        await self._in_turn(self._ensure_started)

    async def run(self, cell: Cell, send: Send) -> None:
        """Sends lines of JSON. If the caller leaves, the cell is interrupted."""
        left = asyncio.Event()

        async def send_unless_left(chunk: bytes) -> None:
            if not left.is_set():
                with contextlib.suppress(ConnectionError):
                    await send(chunk)

        try:
            await self._in_turn(lambda: self._run(cell, send_unless_left, left))
        finally:
            left.set()

    async def restart(self) -> None:
        self._kill("the context was restarted")
        await self._in_turn(self._start_anew)

    def close(self) -> None:
        self._is_closed = True
        self._kill("the context was removed")
        if not self._turn.locked():
            self._running.close()

    def _kill(self, why: str) -> None:
        self._has_state = False
        if self._process:
            self._process.why_killed = why
            self._process.kill()

    async def _in_turn(self, work: Callable[[], Awaitable[object]]) -> None:
        """Once begun, it ends even if its caller leaves, so that the next finds the pipes clean."""

        def ended(task: asyncio.Future[object]) -> None:
            self._turn.release()
            if self._is_closed:
                self._running.close()
            if not task.cancelled():
                task.exception()  # or, with the caller gone, it would be logged

        await self._turn.acquire()
        self._work = asyncio.ensure_future(work())
        self._work.add_done_callback(ended)
        await asyncio.shield(self._work)

    async def _ensure_started(self) -> Process:
        is_up = self._process and self._process.exit_code is None and not self._process.why_killed
        return self._process if self._process and is_up else await self._start_anew()

    async def _start_anew(self) -> Process:
        self._running.close()
        self._process, self._has_state = None, False
        if self._is_closed:
            raise CallError(Code.NOT_FOUND, "the context was removed")
        try:
            started = self._processes.started(self._command, interactive=True)
            self._process = self._running.enter_context(started)
            await _relay(self._process, lambda chunk: asyncio.sleep(0))
        except (_Ended, CallError) as error:
            cause = f"cannot start a kernel ({error}). Use a pool whose python3 has ipykernel"
            raise CallError(Code.FAILED_PRECONDITION, cause) from None
        return self._process

    async def _run(self, cell: Cell, send: Send, left: asyncio.Event) -> None:
        had_state, process = self._has_state, await self._ensure_started()
        if left.is_set():
            return
        if had_state and not self._has_state:
            await send(stderr_line(notice(_LOST)))
        self._has_state = True
        with contextlib.suppress(CallError):  # it has just died, as its output will show
            await process.write(msgspec.json.encode(cell) + b"\n")
        interrupting = asyncio.create_task(_interrupt_when(left, process))
        try:
            await _relay(process, send)
        except _Ended as ended:
            self._has_state = False
            value = f"the kernel died, and its variables with it: {ended}"
            await send(_line(type="error", name="DeadKernelError", value=value, traceback=""))
        finally:
            interrupting.cancel()


async def _relay(process: Process, send: Send) -> None:
    """Until the bridge says that it is done. Raises _Ended."""
    errors = b""
    async with contextlib.aclosing(process.output()) as output:
        async for channel, chunk in output:
            if channel == "stderr":
                errors = (errors + chunk)[-_KEPT_ERROR_BYTES:]
                continue
            if lines := chunk.removesuffix(_DONE):
                await send(lines)
            if lines != chunk:
                return
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    raise _Ended(process.why_killed or last_line or f"it ended with {process.exit_code}")


async def _interrupt_when(left: asyncio.Event, process: Process) -> None:
    await left.wait()
    with contextlib.suppress(CallError):
        await process.write(_INTERRUPT)


def stderr_line(text: bytes) -> bytes:
    return _line(type="stderr", text=text.decode(), timestamp=time.time_ns())


def _line(**fields: object) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


class Kernels:
    """The default context, and those that callers have added."""

    def __init__(self, processes: Processes, workspace: str, imports: Sequence[str]) -> None:
        self._processes, self._imports = processes, imports
        self.default = Kernel(processes, workspace, imports)
        self._contexts = {self.default.id: self.default}

    def all(self) -> list[Kernel]:
        return list(self._contexts.values())

    def unused_sessions(self) -> set[int]:
        return {session for each in self._contexts.values() if (session := each.unused_session)}

    def find(self, context_id: str) -> Kernel:
        if context_id not in self._contexts:
            cause = f"there is no context {context_id[:64]}, and none outlives its container"
            raise CallError(Code.NOT_FOUND, cause)
        return self._contexts[context_id]

    async def add(self, cwd: str) -> Kernel:
        if len(self._contexts) >= _MOST_CONTEXTS:
            cause = f"a sandbox has {_MOST_CONTEXTS} contexts at most; remove one"
            raise CallError(Code.FAILED_PRECONDITION, cause)
        kernel = Kernel(self._processes, cwd, self._imports)
        self._contexts[kernel.id] = kernel
        try:
            await kernel.start()
        except BaseException:
            self._contexts.pop(kernel.id, kernel).close()
            raise
        return kernel

    def remove(self, context_id: str) -> None:
        (kernel := self.find(context_id)).close()
        del self._contexts[context_id]
        if kernel is self.default:
            self.default = Kernel(self._processes, kernel.cwd, self._imports)
            self._contexts[self.default.id] = self.default

    def close(self) -> None:
        for kernel in self._contexts.values():
            kernel.close()
