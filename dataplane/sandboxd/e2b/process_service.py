"""`process.Process`. Each command is a job, since a caller may leave it and come back."""

import asyncio
import contextlib
import signal
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.core import Core, with_claim_variables
from dataplane.sandboxd.e2b.connect import LARGEST_INPUT_BYTES, Call, Method
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.jobs import Job
from dataplane.sandboxd.process import Size

_Side = Annotated[int, Meta(ge=0, le=65535)]


class _Config(Struct, omit_defaults=True):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(Struct, frozen=True):
    cols: _Side = 80
    rows: _Side = 24


class _Pty(Struct, frozen=True):
    size: _Size = _Size()

    @property
    def terminal(self) -> Size:
        return Size(self.size.rows, self.size.cols)


class _Start(Struct):
    process: _Config
    pty: _Pty | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Struct):
    pid: int = 0
    tag: str | None = None


class _Input(Struct, frozen=True):
    stdin: bytes = b""
    pty: bytes = b""


class _About(Struct):
    """Every request about a process that runs."""

    process: _Selector
    input: _Input = _Input()
    pty: _Pty | None = None
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"] = "SIGNAL_SIGTERM"


class _Data(Struct):
    input: _Input = _Input()


class _InputEvent(Struct):
    start: _About | None = None
    data: _Data | None = None


class _Running(NamedTuple):
    job: Job
    asked: _Start


class ProcessService:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._running: dict[int, _Running] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.methods: dict[str, Method] = {
            "Start": self._start,
            "Connect": self._connect,
            "List": self._list,
            "Update": self._update,
            "SendInput": self._send_input,
            "StreamInput": self._stream_input,
            "SendSignal": self._send_signal,
            "CloseStdin": self._close_stdin,
        }

    async def _start(self, call: Call) -> None:
        asked, headers = await call.receive(_Start), call.request.headers
        config = asked.process
        folder = config.cwd and self._core.files.root.as_home(config.cwd)
        command = Command([config.cmd, *config.args], config.envs, folder or "", anywhere=True)
        job = self._core.jobs.start(
            with_claim_variables(command, headers),
            interactive=asked.stdin,
            terminal=asked.pty.terminal if asked.pty else None,
        )
        running = self._running[job.process.pid] = _Running(job, asked)
        self._tasks.add(task := asyncio.create_task(self._limit(job, call.timeout_seconds)))
        task.add_done_callback(self._tasks.discard)
        await _relay(call, running, 0, self._core.restart_notice(headers))

    async def _limit(self, job: Job, seconds: float | None) -> None:
        """As on E2B, the deadline of the call that started it holds after its caller has left."""
        try:
            await asyncio.wait_for(job.ended(), seconds or None)
        except TimeoutError:
            job.timed_out = job.process.exit_code is None
            job.process.kill()
        finally:
            del self._running[job.process.pid]

    async def _connect(self, call: Call) -> None:
        running = self._find(await call.receive(_About))
        await _relay(call, running, running.job.log.end)

    async def _list(self, call: Call) -> object:
        described = [
            {"pid": pid, "config": asked.process, "tag": asked.tag}
            for pid, (job, asked) in self._running.items()
            if job.process.exit_code is None
        ]
        return {"processes": described}

    async def _update(self, call: Call) -> object:
        if (asked := await call.receive(_About)).pty:
            self._find(asked).job.process.resize(asked.pty.terminal)
        return {}

    async def _send_input(self, call: Call) -> object:
        asked = await call.receive(_About, LARGEST_INPUT_BYTES)
        await self._write(self._find(asked), asked.input)
        return {}

    async def _stream_input(self, call: Call) -> object:
        running = None
        async for event in call.receive_all(_InputEvent):
            running = self._find(event.start) if event.start else running
            if event.data and running:
                await self._write(running, event.data.input)
        return {}

    async def _write(self, running: _Running, given: _Input) -> None:
        with contextlib.ExitStack() as waiting:
            await self._core.inputs.hold(len(data := given.stdin or given.pty), waiting)
            await running.job.process.write(data)

    async def _send_signal(self, call: Call) -> object:
        process = self._find(asked := await call.receive(_About)).job.process
        if asked.signal == "SIGNAL_SIGKILL":
            process.kill()
        else:
            process.signal(signal.SIGTERM)
        return {}

    async def _close_stdin(self, call: Call) -> object:
        await self._find(await call.receive(_About)).job.process.end_input()
        return {}

    def _find(self, about: _About) -> _Running:
        wanted = about.process
        for pid, running in self._running.items():
            is_named = pid == wanted.pid or (wanted.tag and running.asked.tag == wanted.tag)
            if is_named and running.job.process.exit_code is None:
                return running
        raise CallError(Code.NOT_FOUND, f"no command is running as {wanted.tag or wanted.pid}")


async def _relay(call: Call, running: _Running, offset: int, notice: bytes = b"") -> None:
    job, has_terminal = running.job, running.asked.pty is not None

    async def send(channel: str, chunk: bytes) -> None:
        await call.send({"event": {"data": {"pty" if has_terminal else channel: chunk}}})

    with job.paced_by_reader(offset) as output, call.kept_alive({"event": {"keepalive": {}}}):
        await call.send({"event": {"start": {"pid": job.process.pid}}})
        if notice:
            await send("stderr", notice)
        async for channel, chunk in output:
            await send(channel, chunk)
    if job.timed_out:
        raise CallError(Code.DEADLINE_EXCEEDED, "the command was killed at its timeout")
    code = job.process.result()
    status = f"exit status {code}" if code >= 0 else f"signal: {signal.strsignal(-code)}".lower()
    end = {"exitCode": max(-1, code), "exited": code >= 0, "status": status}
    await call.send({"event": {"end": {**end, "error": status if code else None}}})
