"""Run a command in a sandbox as if it ran here."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import re
import select
import signal
import termios
import threading
import tty
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import grpc

from api import SetupError
from dataplane import messages, ports
from dataplane.messages import PROCESS_SERVICE, Message
from sandboxctl.connection import cancel_on
from sandboxctl.output import printable
from sandboxctl.remote.client import SandboxdClient
from sandboxctl.remote.errors import Refused, trailer

# The command has ended, or has closed its input.
_TOO_LATE = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)

# As a shell reports them
_NOT_RUNNABLE = 126
NOT_FOUND = 127
_SIGNALLED = 128

T = TypeVar("T")

STDIN, STDOUT, STDERR = 0, 1, 2

_CHUNK_BYTES = 256 * 1024


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]
    env: Sequence[tuple[str, str]]
    cwd: str
    terminal: bool


@dataclass(frozen=True)
class Attachment:
    job: str
    follow: bool = True
    sends_input: bool = False
    closes_input: bool = False


class Streams(NamedTuple):
    stdin: int | None = STDIN
    stdout: int = STDOUT
    on_bytes: Callable[[int], object] = lambda size: None
    """Is told of the bytes that pass through those two."""


class NotRunnable(Exception):
    def __init__(self, cause: str, exit_code: int) -> None:
        super().__init__(cause)
        self.exit_code = exit_code


class Execution:
    """One remote command or job, with our standard streams and signals attached to it."""

    def __init__(
        self,
        sandboxd: SandboxdClient,
        what: Invocation | Attachment,
        streams: Streams | None = None,
    ) -> None:
        self._channel, self._what, self._streams = sandboxd.channel, what, streams or Streams()
        self._has_terminal = isinstance(what, Invocation) and what.terminal
        self._metadata = tuple(sandboxd.headers(ports.SANDBOXD_GRPC).items())
        self._pid = 0
        self._task = asyncio.current_task()
        self._calls: set[asyncio.Task[None]] = set()
        self._failed: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the exit code. Raises NotRunnable."""
        following = asyncio.create_task(self._start_and_follow())
        try:
            done, _ = await asyncio.wait([following, self._failed], return_when="FIRST_COMPLETED")
            return (following if following in done else self._failed).result()
        finally:
            for task in (following, *self._calls):
                task.cancel()
            await asyncio.wait([following, *self._calls])

    async def _start_and_follow(self) -> int:
        what = self._what
        if isinstance(what, Invocation):
            method, request = f"{PROCESS_SERVICE}/Start", _start_request(what)
        else:
            method = f"{messages.JOB_SERVICE}/Attach"
            request = messages.AttachRequest(job_id=what.job, follow=what.follow)
        start = self._channel.unary_stream(method, _encode, messages.StartResponse.FromString)
        call = start(request, metadata=self._metadata)
        try:
            code = await self._follow(call)
        except BrokenPipeError:  # as with `| head`
            return _SIGNALLED + signal.SIGPIPE
        except grpc.aio.AioRpcError as error:
            cause, is_missing = str(error.details()), error.code() is grpc.StatusCode.NOT_FOUND
            if isinstance(what, Invocation) and cause.startswith(f"{what.arguments[0]}: "):
                raise NotRunnable(
                    printable(cause), NOT_FOUND if is_missing else _NOT_RUNNABLE
                ) from None
            raise
        finally:
            call.cancel()
        ended_by = trailer(await call.trailing_metadata(), messages.SIGNAL_TRAILER)
        return _SIGNALLED + int(ended_by) if re.fullmatch("[0-9]{1,2}", ended_by) else code % 256

    async def _follow(self, events: AsyncIterable[Message]) -> int:
        code: int | None = None
        with contextlib.ExitStack() as attached:
            async for event in events:
                match event and event.WhichOneof("event"):  # None, if it could not be decoded
                    case "init" if not self._pid:
                        self._pid = event.init.process_id
                        self._attach(attached)
                    case "stdout":
                        await _write_all(self._streams.stdout, event.stdout)
                        self._streams.on_bytes(len(event.stdout))
                    case "stderr":
                        await _write_all(STDERR, event.stderr)
                    case "exit":
                        code = event.exit.exit_code
        if isinstance(self._what, Attachment) and not self._what.follow:
            return 0
        if code is None:
            raise Refused("the sandbox did not say how the command ended")
        return code

    def _attach(self, stack: contextlib.ExitStack) -> None:
        loop = asyncio.get_running_loop()
        if self._has_terminal:
            stack.enter_context(_raw_terminal())
            loop.add_signal_handler(signal.SIGWINCH, self._resize)
            stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        elif isinstance(self._what, Invocation):  # for a job, Ctrl-C only detaches
            loop.add_signal_handler(signal.SIGINT, self._interrupt)
            stack.callback(cancel_on, signal.SIGINT, self._task)
        self._begin(self._send_input())

    async def _send_input(self) -> None:
        what, stdin = self._what, self._streams.stdin
        if isinstance(what, Attachment):
            reads, closes = what.sends_input, what.closes_input
        else:
            reads, closes = what.terminal or stdin is None or not os.isatty(stdin), True
        while (
            reads
            and stdin is not None
            and (chunk := await _aside(functools.partial(_read_some, stdin)))
        ):
            await self._call("WriteStdin", messages.StdinRequest, input=chunk)
            self._streams.on_bytes(len(chunk))
        if closes:
            await self._call("WriteStdin", messages.StdinRequest, eof=messages.Empty())

    def _interrupt(self) -> None:
        """The first Ctrl-C is the command's to handle. The second gives up on it."""
        cancel_on(signal.SIGINT, self._task)
        self._begin(self._call("SendSignal", messages.SignalRequest, signal=signal.SIGINT))

    def _resize(self) -> None:
        self._begin(self._call("ResizeTTY", messages.ResizeRequest, **_terminal_size()))

    async def _call(self, name: str, request: type, **fields: object) -> None:
        method: grpc.aio.UnaryUnaryMultiCallable[Message, bytes]
        method = self._channel.unary_unary(f"{PROCESS_SERVICE}/{name}", _encode)
        await method(request(process_id=self._pid, **fields), metadata=self._metadata)

    def _begin(self, work: Coroutine[object, object, None]) -> None:
        async def call() -> None:
            try:
                await work
            except grpc.aio.AioRpcError as error:
                if error.code() not in _TOO_LATE and not self._failed.done():
                    self._failed.set_exception(error)

        task = asyncio.create_task(call())
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)


def _start_request(invocation: Invocation) -> Message:
    own = {"TERM": os.environ.get("TERM", "xterm")} if invocation.terminal else {}
    env = [messages.Variable(name=n, value=v) for n, v in (own | dict(invocation.env)).items()]
    config = messages.Config(command=invocation.arguments, env=env, cwd=invocation.cwd)
    pty = messages.Terminal(**_terminal_size()) if invocation.terminal else None
    return messages.StartRequest(config=config, pty=pty)


def _encode(message: Message) -> bytes:
    return bytes(message.SerializeToString())


def _terminal_size() -> dict[str, int]:
    size = os.get_terminal_size(STDIN)
    return {"cols": size.columns, "rows": size.lines}


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key, Ctrl-C too, then goes to the other side."""
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # its window has been closed
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


async def _write_all(descriptor: int, data: bytes) -> None:
    """Raises BrokenPipeError once nobody reads."""
    try:
        await _aside(lambda: _write_blocking(descriptor, data))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(
            f"cannot write the output: {error.strerror}", "Send it elsewhere."
        ) from None


async def _aside(blocking: Callable[[], T]) -> T:
    """In a thread that exit does not wait for. A shared stream must not be made non-blocking."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(blocking())
        except OSError as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


def _write_blocking(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


def _read_some(descriptor: int) -> bytes:
    try:
        select.select([descriptor], [], [])
        return os.read(descriptor, _CHUNK_BYTES)
    except OSError:
        return b""
