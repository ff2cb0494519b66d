"""Starts every command, limits their number, and reaps them."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dataplane.sandboxd.budget import Capture
from dataplane.sandboxd.cgroup import Memory
from dataplane.sandboxd.commands import Command, Launcher, check_variables
from dataplane.sandboxd.errors import CallError, Code, concerning, invalid
from dataplane.sandboxd.freezer import Freezer
from dataplane.sandboxd.pid1 import OomScore
from dataplane.sandboxd.process import Process, Size, Spawn, members_of, spawn
from dataplane.sandboxd.root import Escape, Root

_POLL_SECONDS = 0.01
_LAST_RESPONSES_SECONDS = 1  # for callers to be told why their commands ended
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second as a shell reports it


def out_of_memory(limit: int) -> str:
    return f"out of memory: the command was killed at the sandbox's limit of {limit >> 20} MiB"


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
        self.spawn: Spawn = spawn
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
        launch = self._launcher(Command(command.arguments, env, self._folder(command)))
        with concerning(command.arguments[0]), self._oom_score.raised():
            process = Process(launch, self.spawn, interactive=interactive, terminal=terminal)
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
            process = Process(
                Command(arguments, {"LC_ALL": "C"}, "/"), spawn, redirected=redirected
            )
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
        if any("\0" in text for text in command.arguments):
            raise invalid("a command cannot hold a NUL")
        check_variables(command.env)

    def _folder(self, command: Command) -> str:
        if (cwd := command.cwd) and command.anywhere:
            if not os.path.isdir(cwd):
                raise invalid(f"{cwd}: no such directory")
            return cwd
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
