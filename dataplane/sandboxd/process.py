"""A command as a caller gives it, and the process that it becomes."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import termios
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from dataplane.sandboxd.errors import CallError, Code

Channel: TypeAlias = Literal["stdout", "stderr"]

SHELL = "/bin/sh"

_READ_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024
_END_OF_INPUT = b"\x04"


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = ""


# Takes a command whose folder is absolute and checked, and gives one with all its variables.
Launcher: TypeAlias = Callable[[Command], Command]


def take_prefixed_variables(prefix: str) -> dict[str, str]:
    """Remove them from our own environment, and return them without the prefix."""
    names = [name for name in os.environ if prefix and name.startswith(prefix) and name != prefix]
    return {name.removeprefix(prefix): os.environ.pop(name) for name in names}


def natively(command: Command) -> Command:
    return Command(command.arguments, {**os.environ, **command.env}, command.cwd)


class Size(NamedTuple):
    rows: int
    columns: int


class Process:
    """One running command: its input, its output and its end.

    It leads a session of its own. Whoever reaps it must call `reaped`.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        *,
        interactive: bool,
        terminal: Size | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.interrupted = False
        """The sandbox began to stop while it ran, so its exit code is no result."""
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
            self._child = subprocess.Popen(
                command,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                cwd=cwd,
                env=env,
                start_new_session=True,
                preexec_fn=_take_terminal if terminal else None,
            )
            unless_started.pop_all()
        self.pid = self._child.pid

    @property
    def exit_code(self) -> int | None:
        """Minus the signal's number, if one ended it."""
        return self._child.returncode

    def reaped(self, exit_code: int) -> None:
        self._child.returncode = exit_code
        for waiter in self._waiters:
            _wake(waiter)

    def interrupt(self) -> None:
        self.interrupted = True
        for waiter in self._waiters:
            _wake(waiter)

    async def output(
        self, *, until_interrupted: bool = False
    ) -> AsyncIterator[tuple[Channel, bytes]]:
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
        """To its process group. Once it is reaped, its number may be another's."""
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        """Its whole session, because shells and `timeout` put children in groups of their own."""
        if self.exit_code is None:
            self.signal(signal.SIGKILL)
            for group in _groups_in_session(self.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL)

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


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _groups_in_session(session: int) -> set[int]:
    groups = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == session:
                groups.add(os.getpgid(int(entry.name)))
    return groups
