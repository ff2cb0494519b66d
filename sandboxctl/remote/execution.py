"""Run a command in a sandbox as if it ran here."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass

from grpclib import GRPCError, Status
from grpclib.client import Stream, UnaryStreamMethod, UnaryUnaryMethod
from grpclib.exceptions import StreamTerminatedError

from dataplane import messages, ports
from dataplane.messages import PROCESS_SERVICE, Message
from sandboxctl.connection import cancel_on
from sandboxctl.output import printable
from sandboxctl.remote.door import Door, Refused
from sandboxctl.remote.terminal import (
    STDERR,
    STDIN,
    STDOUT,
    raw_terminal,
    standard_input,
    write_all,
)

# As a shell reports them
_NOT_FOUND = 127
_SIGNALLED = 128


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]
    env: Sequence[tuple[str, str]]
    cwd: str
    terminal: bool


class Execution:
    def __init__(self, door: Door, invocation: Invocation) -> None:
        self._channel, self._invocation = door.grpc, invocation
        self._metadata = door.headers(ports.SANDBOXD_GRPC)
        self._pid = 0
        self._task = asyncio.current_task()
        self._errands: set[asyncio.Task[None]] = set()
        self._failed: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the exit code."""
        following = asyncio.create_task(self._start_and_follow())
        try:
            done, _ = await asyncio.wait([following, self._failed], return_when="FIRST_COMPLETED")
            return (following if following in done else self._failed).result()
        finally:
            for task in (following, *self._errands):
                task.cancel()
            await asyncio.wait([following, *self._errands])

    async def _start_and_follow(self) -> int:
        start = UnaryStreamMethod[Message, Message](
            self._channel, f"{PROCESS_SERVICE}/Start", messages.StartRequest, messages.StartResponse
        )
        try:
            async with start.open(metadata=self._metadata) as stream:
                await stream.send_message(self._request(), end=True)
                code = await self._follow(stream)
        except GRPCError as error:
            program = f"{self._invocation.arguments[0]}: "
            if error.status is Status.NOT_FOUND and str(error.message).startswith(program):
                write_all(STDERR, f"sandboxctl: {printable(str(error.message))}\n".encode())
                return _NOT_FOUND
            raise
        if code is None:
            raise Refused("the sandbox did not say how the command ended", about_access=False)
        ended_by = str(dict(stream.trailing_metadata or ()).get(messages.SIGNAL_TRAILER, ""))
        return (_SIGNALLED + int(ended_by) if ended_by.isdecimal() else code) % 256

    async def _follow(self, stream: Stream[Message, Message]) -> int | None:
        code = None
        with contextlib.ExitStack() as attached:
            async for event in stream:
                match event.WhichOneof("event"):
                    case "init" if not self._pid:
                        self._pid = event.init.process_id
                        self._attach(attached)
                    case "exit":
                        code = event.exit.exit_code
                    case _:
                        try:
                            write_all(STDOUT, event.stdout)
                            write_all(STDERR, event.stderr)
                        except BrokenPipeError:  # as with `| head`
                            await stream.cancel()
                            return _SIGNALLED + signal.SIGPIPE
        return code

    def _request(self) -> Message:
        invocation = self._invocation
        own = {"TERM": os.environ.get("TERM", "xterm")} if invocation.terminal else {}
        env = [messages.Variable(name=n, value=v) for n, v in (own | dict(invocation.env)).items()]
        config = messages.Config(command=invocation.arguments, env=env, cwd=invocation.cwd)
        pty = messages.Terminal(**_terminal_size()) if invocation.terminal else None
        return messages.StartRequest(config=config, pty=pty)

    def _attach(self, stack: contextlib.ExitStack) -> None:
        loop = asyncio.get_running_loop()
        if self._invocation.terminal:
            stack.enter_context(raw_terminal())
            loop.add_signal_handler(signal.SIGWINCH, self._resize)
            stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        else:
            loop.add_signal_handler(signal.SIGINT, self._interrupt)
            stack.callback(cancel_on, signal.SIGINT, self._task)
        self._begin(self._send_input())

    async def _send_input(self) -> None:
        if self._invocation.terminal or not os.isatty(STDIN):
            async for chunk in standard_input():
                await self._call("WriteStdin", messages.StdinRequest, input=chunk)
        await self._call("WriteStdin", messages.StdinRequest, eof=messages.Empty())

    def _interrupt(self) -> None:
        """The first Ctrl-C is the command's to handle. The second gives up on it."""
        cancel_on(signal.SIGINT, self._task)
        self._begin(self._call("SendSignal", messages.SignalRequest, signal=signal.SIGINT))

    def _resize(self) -> None:
        self._begin(self._call("ResizeTTY", messages.ResizeRequest, **_terminal_size()))

    async def _call(self, name: str, request: type, **fields: object) -> None:
        method = UnaryUnaryMethod[Message, Message](
            self._channel, f"{PROCESS_SERVICE}/{name}", request, messages.Empty
        )
        await method(request(process_id=self._pid, **fields), metadata=self._metadata)

    def _begin(self, work: Coroutine[object, object, None]) -> None:
        async def errand() -> None:
            try:
                await work
            except (GRPCError, StreamTerminatedError, OSError) as error:
                ended = (Status.NOT_FOUND, Status.FAILED_PRECONDITION)  # or it closed its input
                if getattr(error, "status", None) not in ended and not self._failed.done():
                    self._failed.set_exception(error)

        task = asyncio.create_task(errand())
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)


def _terminal_size() -> dict[str, int]:
    size = os.get_terminal_size(STDIN)
    return {"cols": size.columns, "rows": size.lines}
