"""The gRPC API: processes, attaching to jobs, and watching files."""

import contextlib
import signal
import struct
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeAlias

from google.protobuf.message import DecodeError
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Stream

from dataplane import messages
from dataplane.messages import JOB_SERVICE, PROCESS_SERVICE, WATCHER_SERVICE, Message
from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.core import Core, with_claim_variables
from dataplane.sandboxd.errors import CallError, Code, as_text, invalid
from dataplane.sandboxd.file_threads import in_thread
from dataplane.sandboxd.process import Process, Size
from dataplane.sandboxd.watcher import Watcher

Call: TypeAlias = Stream[Message, Message]
Method: TypeAlias = Callable[[Message, Call, ExitStack], Awaitable[Message | None]]

_STATUSES = {
    Code.CONFLICT: Status.ALREADY_EXISTS,
    Code.TOO_MANY_REQUESTS: Status.RESOURCE_EXHAUSTED,
}
_SIGNALS = (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_LARGEST_SIDE = 65535
_LARGEST_INPUT_BYTES = 4 * 2**20  # as in most gRPC servers
_LARGEST_MESSAGE_BYTES = 2**20  # one of many tiny fields decodes to 30 times its size
_BYTES_OF_A_WORD = 256  # an argument or a variable, once decoded
_COPIES = 3  # of a message, while it is joined and decoded
_PREFIX = struct.Struct(">?I")
_NANOSECONDS = 10**9


@dataclass(frozen=True)
class GrpcApi:
    core: Core

    def __mapping__(self) -> dict[str, Handler]:
        executing = (messages.ExecuteRequest, messages.ExecuteResponse)
        unary, streaming = Cardinality.UNARY_UNARY, Cardinality.UNARY_STREAM
        methods: dict[str, tuple[Cardinality, Method, type, type]] = {
            "Execute": (unary, self._execute, *executing),
            "ExecuteWithLimits": (unary, self._execute_with_limits, *executing),
            "WriteStdin": (unary, self._write_stdin, messages.StdinRequest, messages.Empty),
            "SendSignal": (unary, self._send_signal, messages.SignalRequest, messages.Empty),
            "ResizeTTY": (unary, self._resize, messages.ResizeRequest, messages.Empty),
            "Start": (streaming, self._start, messages.StartRequest, messages.StartResponse),
        }
        paths = {f"{PROCESS_SERVICE}/{name}": self._handler(*row) for name, row in methods.items()}
        watch = self._handler(streaming, self._watch, messages.WatchRequest, messages.FileEvent)
        attach = self._handler(
            streaming, self._attach, messages.AttachRequest, messages.StartResponse
        )
        return {**paths, f"{WATCHER_SERVICE}/WatchDir": watch, f"{JOB_SERVICE}/Attach": attach}

    def _handler(self, shape: Cardinality, method: Method, takes: type, gives: type) -> Handler:
        async def serve(call: Call) -> None:
            try:
                with self.core.admitted(call.metadata or {}), ExitStack() as held:
                    request = await self._receive(call, takes, held)
                    if (response := await method(request, call, held)) is not None:
                        await call.send_message(response)
            except DecodeError as error:
                raise GRPCError(Status.INVALID_ARGUMENT, f"bad request: {error}") from None
            except CallError as error:
                status = _STATUSES.get(error.code) or Status[error.code.name]
                raise GRPCError(status, error.message) from None

        return Handler(serve, shape, takes, gives)

    async def _receive(self, call: Call, kind: type, held: ExitStack) -> Message:
        """In place of `recv_message`, which buffers a message of any length."""
        compressed, size = _PREFIX.unpack(await _read(call, _PREFIX.size))
        if compressed:
            raise CallError(Code.UNIMPLEMENTED, "compressed messages are not supported")
        budget, most = self.core.transfers, _LARGEST_MESSAGE_BYTES
        if kind is messages.StdinRequest:
            budget, most = self.core.inputs, _LARGEST_INPUT_BYTES
        if size > most:
            message = f"this message may have {most} bytes at most, not {size}"
            raise CallError(Code.RESOURCE_EXHAUSTED, message)
        await budget.hold(_COPIES * size, held)
        encoded = await _read(call, size)
        if kind in (messages.ExecuteRequest, messages.StartRequest):
            budget.hold_at_once(_BYTES_OF_A_WORD * _words_in(_decoded(kind, encoded)), held)
        return _decoded(kind, encoded)

    async def _execute(self, request: Message, call: Call, held: ExitStack) -> Message:
        stdout, stderr = self.core.capture(held), self.core.capture(held)
        outcome = await self.core.run(
            _command(request.config), None, (stdout, stderr), call.metadata or {}
        )
        return messages.ExecuteResponse(
            exit_code=max(-1, outcome.exit_code), stdout=stdout.take(), stderr=stderr.take()
        )

    async def _execute_with_limits(self, request: Message, call: Call, held: ExitStack) -> Message:
        most = self.core.output_limit
        stdout, stderr = (
            self.core.capture(held, getattr(request, f) if request.HasField(f) else most)
            for f in ("stdout_limit", "stderr_limit")
        )
        seconds = None
        if request.HasField("time_limit"):
            seconds = request.time_limit.seconds + request.time_limit.nanos / _NANOSECONDS
            if seconds <= 0:
                raise invalid("the time limit must be above 0")
        outcome = await self.core.run(
            _command(request.config), seconds, (stdout, stderr), call.metadata or {}
        )
        whole, nanos = divmod(int(outcome.seconds * _NANOSECONDS), _NANOSECONDS)
        return messages.ExecuteResponse(
            exit_code=max(-1, outcome.exit_code),
            stdout=stdout.take(),
            stderr=stderr.take(),
            termination=messages.TIME_LIMIT_EXCEEDED if outcome.timed_out else messages.EXITED,
            elapsed=messages.Duration(seconds=whole, nanos=nanos),
            stdout_truncated=bool(stdout.dropped),
            stderr_truncated=bool(stderr.dropped),
        )

    async def _start(self, request: Message, call: Call, held: ExitStack) -> None:
        command = with_claim_variables(_command(request.config), call.metadata or {})
        event = messages.StartResponse
        terminal = _size(request.pty) if request.HasField("pty") else None
        with self.core.processes.started(command, interactive=True, terminal=terminal) as process:
            await call.send_message(event(init=messages.Started(process_id=process.pid)))
            if restart := self.core.restart_notice(call.metadata or {}):
                await call.send_message(event(stderr=restart))
            async for channel, chunk in process.output():
                await call.send_message(event(**{channel: chunk}))
        await _send_exit(call, process)

    async def _attach(self, request: Message, call: Call, held: ExitStack) -> None:
        """As Start, but hanging up leaves the job running."""
        job, event = self.core.jobs.find(request.job_id), messages.StartResponse
        if job.process.exit_code is None:  # or its number may be another's
            await call.send_message(event(init=messages.Started(process_id=job.process.pid)))
        async for channel, chunk in job.output(request.offset, request.follow):
            await call.send_message(event(**{channel: chunk}))
        if request.follow:
            await _send_exit(call, job.process)

    async def _write_stdin(self, request: Message, call: Call, held: ExitStack) -> Message:
        process = self.core.processes.find(request.process_id)
        await (process.end_input() if request.HasField("eof") else process.write(request.input))
        return messages.Empty()

    async def _send_signal(self, request: Message, call: Call, held: ExitStack) -> Message:
        if request.signal not in _SIGNALS:
            raise invalid(f"the signal must be 2, 9 or 15: {request.signal}")
        self.core.processes.find(request.process_id).signal(request.signal)
        return messages.Empty()

    async def _resize(self, request: Message, call: Call, held: ExitStack) -> Message:
        self.core.processes.find(request.process_id).resize(_size(request))
        return messages.Empty()

    async def _watch(self, request: Message, call: Call, held: ExitStack) -> None:
        root = self.core.files.root
        with contextlib.closing(Watcher(root, request.recursive)) as watcher:
            await in_thread(watcher.begin, root.interpret(request.path))
            await call.send_initial_metadata()  # tells the caller that nothing is missed from now
            async for kind, path, error, _ in watcher.changes():
                await call.send_message(
                    messages.FileEvent(type=kind, path=as_text(path) or ".", error=error)
                )


async def _send_exit(call: Call, process: Process) -> None:
    code = process.result()
    await call.send_message(messages.StartResponse(exit=messages.Exited(exit_code=max(-1, code))))
    if code < 0:
        await call.send_trailing_metadata(metadata={messages.SIGNAL_TRAILER: str(-code)})


async def _read(call: Call, size: int) -> bytes:
    with contextlib.suppress(AssertionError):  # how grpclib says that the stream ended first
        if len(data := await call._stream.recv_data(size)) == size:
            return data
    raise DecodeError("it is missing or cut short")


def _decoded(kind: type, encoded: bytes) -> Message:
    request = kind()
    request.ParseFromString(encoded)
    return request


def _words_in(request: Message) -> int:
    """Counted on a copy that is freed at once, so that an error's traceback holds none."""
    return len(request.config.command) + len(request.config.env)


def _command(config: Message) -> Command:
    return Command(list(config.command), {each.name: each.value for each in config.env}, config.cwd)


def _size(terminal: Message) -> Size:
    if max(terminal.rows, terminal.cols) > _LARGEST_SIDE:
        raise invalid(f"a terminal has at most {_LARGEST_SIDE} rows and columns")
    return Size(terminal.rows or 24, terminal.cols or 80)
