"""The processes that commands become, and the limits on those."""

import asyncio
import contextlib
import copy
import errno
import os
import shutil
import signal
import termios
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

from dataplane.sandboxd import procfs
from dataplane.sandboxd.budget import Capture
from dataplane.sandboxd.cgroup import Memory
from dataplane.sandboxd.commands import Command, Launcher
from dataplane.sandboxd.errors import CallError, Code, concerning, invalid
from dataplane.sandboxd.freezer import Freezer
from dataplane.sandboxd.pid1 import OomScore
from dataplane.sandboxd.root import Escape, Root

Channel: TypeAlias = Literal["stdout", "stderr"]

_READ_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024
_END_OF_INPUT = b"\x04"
_POLL_SECONDS = 0.01
_LAST_RESPONSES_SECONDS = 1  # for callers to be told why their commands ended
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second as a shell reports it


def out_of_memory(limit: int) -> str:
    return f"out of memory: the command was killed at the sandbox's limit of {limit >> 20} MiB"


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
            self.pid = _spawn(command, ends, self._has_terminal)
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


def _spawn(command: Command, ends: Sequence[int], has_terminal: bool) -> int:
    """Not `subprocess`, whose children would inherit the signals that we block."""
    actions: list[tuple[int | str, ...]] = [
        (os.POSIX_SPAWN_DUP2, end, number) for number, end in enumerate(ends)
    ]
    if has_terminal:  # the leader of a session takes the first terminal that it opens
        actions[0] = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(ends[0]), os.O_RDWR, 0)
    os.chdir(command.cwd)  # nothing of ours uses the working folder
    return os.posix_spawn(
        _program(command),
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


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    timed_out: bool
    seconds: float


class Processes:
    """Starts, limits and stops commands. It reaps every child of this process, orphans too."""

    def __init__(
        self,
        root: Root,
        most_at_once: int,
        launcher: Launcher,
        variables: Mapping[str, str],
        start_folder: str,
        oom_score: OomScore,
        memory: Memory | None,
    ) -> None:
        self.freezer = Freezer()
        self.own_session: int | None = None
        """Of the container's command, if it has one."""
        self.variables = variables
        """What commands get on top of our own environment."""
        self.keep_in_background: Callable[[Command, Process], None] | None = None
        """Takes over what a command leaves running, and must close it."""
        self._root, self._most_at_once, self._launcher = root, most_at_once, launcher
        self._start_folder, self._oom_score, self._memory = start_folder, oom_score, memory
        self._running: dict[int, Process] = {}
        self._kernel_kills = memory.kernel_kills() if memory else 0
        self._attended = 0
        self._stopping = False
        self._has_children = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    @contextlib.contextmanager
    def started(
        self, command: Command, *, interactive: bool = False, terminal: Size | None = None
    ) -> Iterator[Process]:
        """If the block ends before the command does, it is killed with all that it started."""
        self._admit(command)
        env = {**({"TERM": "xterm"} if terminal else {}), **self.variables, **command.env}
        launch = self._launcher(Command(command.arguments, env, self._folder(command.cwd)))
        with concerning(command.arguments[0]), self._oom_score.raised():
            process = Process(launch, interactive=interactive, terminal=terminal)
        self.freezer.note_started(process.pid)
        self._running[process.pid] = process
        self._has_children.set()
        self._attended += 1
        try:
            yield process
        finally:
            self._attended -= 1
            if not process.interrupted:  # or it has its grace period, and `stop` kills it
                process.kill()
            self._keep_the_rest(command, process)
            process.close()

    @contextlib.contextmanager
    def helper(self, arguments: Sequence[str], redirected: Mapping[int, int]) -> Iterator[Process]:
        """A program of ours. It has none of the sandbox's variables, and never freezes."""
        self.refuse_if_stopping()
        with concerning(arguments[0]):
            process = Process(Command(arguments, {"LC_ALL": "C"}, "/"), redirected=redirected)
        self._running[process.pid] = process
        self.freezer.spared.add(process.pid)
        try:
            yield process
        finally:
            self.freezer.spared.discard(process.pid)
            process.kill()
            process.close()

    def _keep_the_rest(self, command: Command, process: Process) -> None:
        ended_by_itself = process.exit_code is not None and process.exit_code >= 0
        is_free = ended_by_itself and process.pid not in self._running
        if is_free and self.keep_in_background and any(members_of(process.pid)):
            rest = self._running[process.pid] = process.in_background()
            self.keep_in_background(command, rest)

    async def until_busy(self) -> None:
        await self._has_children.wait()

    def note_killed(self, session: int, why: str) -> None:
        if process := self._running.get(session):
            process.why_killed = why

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
        self.freezer.release_all()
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
        if sum(not each.is_background for each in self._running.values()) >= self._most_at_once:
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
        if not cwd and self._start_folder and os.access(self._start_folder, os.X_OK):
            return self._start_folder
        if self._start_folder and f"{os.path.normpath(cwd)}/".startswith(f"{self._start_folder}/"):
            return cwd  # the image's own working folder, which may lie outside the root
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
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                self._has_children.clear()
                return False
            if ended is None:
                return True
            session = os.getsid(ended.si_pid)  # while it can still be asked
            code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if ended.si_pid in self._running:
                self._end(ended.si_pid, code)
            elif session in self._running and not any(members_of(session)):
                self._end(session, code)

    def end_deserted(self) -> None:
        """A background job whose last process called `setsid` ends with no signal to us."""
        for session, process in list(self._running.items()):
            if process.is_background and not any(members_of(session)):
                self._end(session, 0)

    def _end(self, pid: int, exit_code: int) -> None:
        process = self._running.pop(pid)
        if self._memory and exit_code in _KILLED:
            before, self._kernel_kills = self._kernel_kills, self._memory.kernel_kills()
            if self._kernel_kills > before:  # it was quicker than our own guard
                process.why_killed = out_of_memory(self._memory.limit())
        process.reaped(exit_code)
