"""Commands as callers give them, the processes that they become, and the limits on those."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import termios
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from dataplane.sandboxd.budget import Capture
from dataplane.sandboxd.errors import CallError, Code, concerning, invalid
from dataplane.sandboxd.root import Escape, Root

Channel: TypeAlias = Literal["stdout", "stderr"]

SHELL = "/bin/sh"

_READ_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024
_END_OF_INPUT = b"\x04"
_POLL_SECONDS = 0.01
_LAST_RESPONSES_SECONDS = 1  # for callers to be told why their commands ended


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

    def __init__(self, command: Command, *, interactive: bool, terminal: Size | None) -> None:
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
                command.arguments,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                cwd=command.cwd,
                env=command.env,
                start_new_session=True,
                preexec_fn=_take_terminal if terminal else None,
            )
            unless_started.pop_all()
        self.pid = self._child.pid

    @property
    def exit_code(self) -> int | None:
        """Minus the signal's number, if one ended it."""
        return self._child.returncode

    def result(self) -> int:
        """Its exit code, which is no result if the sandbox's stop may have caused it."""
        if self.interrupted:
            message = "the sandbox stopped while the command was running, so it has no result"
            raise CallError(Code.ABORTED, message)
        assert self.exit_code is not None
        return self.exit_code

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


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    timed_out: bool
    seconds: float


class Processes:
    """Starts, limits and stops commands. It reaps every child of this process, orphans too."""

    def __init__(
        self, root: Root, most_at_once: int, launcher: Launcher, variables: Mapping[str, str]
    ) -> None:
        self.variables = variables
        """What commands get on top of our own environment."""
        self._root, self._most_at_once, self._launcher = root, most_at_once, launcher
        self._running: dict[int, Process] = {}
        self._attended = 0
        self._stopping = False
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    @contextlib.contextmanager
    def started(
        self, command: Command, *, interactive: bool = False, terminal: Size | None = None
    ) -> Iterator[Process]:
        """If the block ends before the command does, it is killed with all that it started."""
        self._admit(command)
        env = {**({"TERM": "xterm"} if terminal else {}), **self.variables, **command.env}
        launch = self._launcher(Command(command.arguments, env, self._folder(command.cwd)))
        with concerning(command.arguments[0]):
            process = Process(launch, interactive=interactive, terminal=terminal)
        self._running[process.pid] = process
        self._attended += 1
        try:
            yield process
        finally:
            self._attended -= 1
            if not process.interrupted:  # or it has its grace period, and `stop` kills it
                process.kill()
            process.close()

    async def run(
        self, command: Command, seconds: float | None, stdout: Capture, stderr: Capture
    ) -> Outcome:
        began, timed_out = time.monotonic(), False
        with self.started(command) as process:

            def expire() -> None:
                nonlocal timed_out
                timed_out = process.exit_code is None
                process.kill()

            with contextlib.ExitStack() as timers:
                if seconds is not None:
                    timers.callback(asyncio.get_running_loop().call_later(seconds, expire).cancel)
                async for channel, chunk in process.output(until_interrupted=True):
                    (stdout if channel == "stdout" else stderr).add(chunk)
        return Outcome(process.result(), timed_out, time.monotonic() - began)

    def find(self, pid: int) -> Process:
        if pid not in self._running:
            raise CallError(Code.NOT_FOUND, f"no command is running as process {pid}")
        return self._running[pid]

    def refuse_if_stopping(self) -> None:
        if self._stopping:
            raise CallError(Code.UNAVAILABLE, "the sandbox is stopping")

    async def stop(self, grace_seconds: float) -> None:
        self._stopping = True
        for process in self._running.values():
            process.interrupt()
        everyone = os.getpid() == 1
        if everyone:  # background jobs end with the container, so they are told too
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGTERM)
        else:
            for process in self._running.values():
                process.signal(signal.SIGTERM)
        deadline = time.monotonic() + grace_seconds
        while self.reap() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        for process in self._running.values():
            process.kill()
        deadline = time.monotonic() + _LAST_RESPONSES_SECONDS
        while self._attended and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def _admit(self, command: Command) -> None:
        self.refuse_if_stopping()
        if len(self._running) >= self._most_at_once:
            raise CallError(
                Code.TOO_MANY_REQUESTS, f"{self._most_at_once} commands are running already"
            )
        if not (command.arguments and command.arguments[0]):
            raise invalid("the command is empty")
        if any("\0" in text for text in (*command.arguments, *command.env, *command.env.values())):
            raise invalid("a command and its variables cannot hold a NUL")
        if any("=" in name or not name for name in command.env):
            raise invalid("a variable's name cannot be empty or hold a =")

    def _folder(self, cwd: str) -> str:
        try:
            with self._root.locate(self._root.interpret(cwd)) as place, place.entered():
                return self._root.absolute(place.path)
        except CallError:
            if cwd.startswith("/") and self._root.within(cwd) is None:
                raise Escape(cwd) from None  # it was meant as it is, not as under the root
            raise

    def reap(self) -> bool:
        """Return whether any child is left: a command, or what one left in the background."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if process := self._running.pop(pid, None):
                process.reaped(os.waitstatus_to_exitcode(status))
