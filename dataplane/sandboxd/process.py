"""One running command: its pipes or its terminal, its signals and its end."""

import asyncio
import contextlib
import copy
import errno
import os
import shutil
import signal
import termios
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from dataplane.sandboxd import procfs
from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.errors import CallError, Code

Channel: TypeAlias = Literal["stdout", "stderr"]

FileAction: TypeAlias = tuple[int | str, ...]  # as os.posix_spawn takes it
Spawn: TypeAlias = Callable[[str, Command, Sequence[FileAction]], int]

_READ_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024
_END_OF_INPUT = b"\x04"


class Size(NamedTuple):
    rows: int
    columns: int


class Process:
    """One running command: its input, its output and its end.

    It leads a session of its own. Whoever reaps it must call `reaped`.
    """

    def __init__(
        self,
        command: Command,
        spawn: Spawn,
        *,
        interactive: bool = False,
        terminal: Size | None = None,
        redirected: Mapping[int, int] | None = None,
    ) -> None:
        """`redirected` has descriptors of ours, by the number that each gets in the process."""
        self._loop = asyncio.get_running_loop()
        self.interrupted = False
        """The sandbox began to stop while it ran, so its exit code is no result."""
        self.exit_code: int | None = None
        """Minus the signal's number, if one ended it."""
        self.why_killed = ""
        self.is_background = False
        """It stands for what a command left running, and ends with the last of that."""
        self._has_terminal = terminal is not None
        self._input: int | None = None
        self._outputs: dict[int, Channel] = {}
        self._writing = asyncio.Lock()
        self._waiters: set[asyncio.Future[None]] = set()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as unless_started:
            unless_started.callback(self.close)
            ends = self._open_terminal(terminal) if terminal else self._open_pipes(interactive)
            for end in set(ends):
                theirs.callback(os.close, end)
            for number, descriptor in (redirected or {}).items():
                ends[number] = descriptor
            os.chdir(command.cwd)  # nothing of ours uses the working folder
            self.pid = spawn(_program(command), command, _actions(ends, self._has_terminal))
            unless_started.pop_all()

    def result(self) -> int:
        """Its exit code, which is no result if the sandbox's stop may have caused it."""
        if self.interrupted:
            message = "the sandbox stopped while the command was running, so it has no result"
            raise CallError(Code.ABORTED, message)
        assert self.exit_code is not None
        return self.exit_code

    def reaped(self, exit_code: int) -> None:
        self.exit_code = exit_code
        for waiter in self._waiters:
            _wake(waiter)

    def interrupt(self) -> None:
        self.interrupted = True
        for waiter in self._waiters:
            _wake(waiter)

    async def output(
        self, *, until_interrupted: bool = False
    ) -> AsyncGenerator[tuple[Channel, bytes], None]:
        """Ends when the command does, even if a background job of its still holds the pipes."""
        while self.exit_code is None:
            if until_interrupted and self.interrupted:
                return
            await self._until_ready_or_ended(readable=list(self._outputs))
            for descriptor, channel in list(self._outputs.items()):
                if chunk := self._read(descriptor):
                    yield channel, chunk
        for descriptor, channel in list(self._outputs.items()):
            remaining = _LARGEST_PIPE_BYTES
            while remaining > 0 and (chunk := self._read(descriptor)):
                remaining -= len(chunk)
                yield channel, chunk
        if self.why_killed:
            yield "stdout" if self._has_terminal else "stderr", notice(self.why_killed)

    def in_background(self) -> Self:
        """Once it has ended: hands its output to one that stands for the rest of its session."""
        rest = copy.copy(self)
        rest.exit_code, rest.why_killed, rest.is_background = None, "", True
        rest._input, rest._waiters, self._outputs = None, set(), {}
        return rest

    async def write(self, data: bytes) -> None:
        """Waits for as long as the command does not read."""
        async with self._writing:
            rest = memoryview(data)
            while rest:
                if self._input is None or self.exit_code is not None:
                    raise _input_closed()
                try:
                    rest = rest[os.write(self._input, rest) :]
                except BlockingIOError:
                    await self._until_ready_or_ended(writable=self._input)
                except OSError:
                    raise _input_closed() from None

    async def end_input(self) -> None:
        if self._has_terminal:
            await self.write(_END_OF_INPUT)
        else:
            async with self._writing:
                self._close_input()

    def resize(self, size: Size) -> None:
        if not self._has_terminal or self._input is None:
            raise CallError(Code.FAILED_PRECONDITION, "the process has no terminal")
        termios.tcsetwinsize(self._input, size)

    def signal(self, number: int) -> None:
        """To its whole session, because shells and `timeout` put children in groups of their own.

        On a terminal only to its own group, since a shell there looks after its jobs.
        """
        if self.exit_code is not None:  # its number may be another's by now
            return
        groups = {self.pid}
        if number == signal.SIGKILL or not self._has_terminal:
            for pid in members_of(self.pid):
                with contextlib.suppress(ProcessLookupError):
                    groups.add(os.getpgid(pid))
        for group in groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def kill(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)  # first, so that it starts no more groups
            self.signal(signal.SIGKILL)

    def close(self) -> None:
        self._close_input()
        for waiter in self._waiters:
            _wake(waiter)
        for descriptor in self._outputs:
            # A background job may go on writing, and would die of a closed pipe.
            self._loop.add_reader(descriptor, self._read, descriptor)

    def _open_pipes(self, interactive: bool) -> list[int]:
        if interactive:
            theirs, self._input = os.pipe()
            os.set_blocking(self._input, False)
        else:
            theirs = os.open(os.devnull, os.O_RDONLY)
        return [theirs, self._open_output("stdout"), self._open_output("stderr")]

    def _open_output(self, channel: Channel) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._outputs[ours] = channel
        return theirs

    def _open_terminal(self, size: Size) -> list[int]:
        ours, theirs = os.openpty()
        os.set_blocking(ours, False)
        termios.tcsetwinsize(ours, size)
        self._outputs[ours], self._input = "stdout", os.dup(ours)
        return [theirs] * 3

    def _read(self, descriptor: int) -> bytes:
        try:
            chunk = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:  # how a terminal says that its other end is closed
            chunk = b""
        if not chunk:
            del self._outputs[descriptor]
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        return chunk

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
            self._input = None

    async def _until_ready_or_ended(
        self, readable: Sequence[int] = (), writable: int | None = None
    ) -> None:
        waiter = self._loop.create_future()
        self._waiters.add(waiter)
        for descriptor in readable:
            self._loop.add_reader(descriptor, _wake, waiter)
        if writable is not None:
            self._loop.add_writer(writable, _wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            for descriptor in readable:
                self._loop.remove_reader(descriptor)
            if writable is not None and self._input is not None:
                self._loop.remove_writer(writable)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _input_closed() -> CallError:
    return CallError(Code.FAILED_PRECONDITION, "the process's input is closed")


def notice(text: str) -> bytes:
    """A line of ours among a command's output."""
    return f"sandboxd: {text}\n".encode(errors="replace")


def _actions(ends: Sequence[int], has_terminal: bool) -> list[FileAction]:
    actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, end, n) for n, end in enumerate(ends)]
    if has_terminal:  # the leader of a session takes the first terminal that it opens
        actions[0] = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(ends[0]), os.O_RDWR, 0)
    return actions


def spawn(path: str, command: Command, actions: Sequence[FileAction]) -> int:
    """Not `subprocess`, whose children would inherit the signals that we block."""
    return os.posix_spawn(
        path,
        [*command.arguments],
        command.env,
        file_actions=actions,
        setsid=True,
        setsigmask=(),
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores them
    )


def _program(command: Command) -> str:
    name, path = command.arguments[0], command.env.get("PATH", os.defpath)
    if "/" in name:
        return name
    if found := shutil.which(name, path=path) or shutil.which(name, os.F_OK, path):
        return found
    raise FileNotFoundError(errno.ENOENT, "")


def sessions() -> Iterator[tuple[int, int]]:
    """Every process in sight, with its session."""
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            yield pid, os.getsid(pid)


def members_of(session: int) -> Iterator[int]:
    return (pid for pid, its_session in sessions() if its_session == session)
