"""What the APIs do with commands."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dataplane.sandboxd.budget import Capture
from dataplane.sandboxd.errors import CallError, Code, concerning
from dataplane.sandboxd.process import Command, Launcher, Process, Size
from dataplane.sandboxd.root import Escape, Root

_POLL_SECONDS = 0.01
_LAST_RESPONSES_SECONDS = 1  # for callers to be told why their commands ended


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    timed_out: bool
    seconds: float


def result_of(process: Process) -> int:
    """Its exit code, which must not pass for a result if the sandbox's stop may have caused it."""
    if process.interrupted:
        message = "the sandbox stopped while the command was running, so it has no result"
        raise CallError(Code.ABORTED, message)
    assert process.exit_code is not None
    return process.exit_code


class Processes:
    """Starts, limits and stops commands. It reaps every child of this process, orphans too."""

    def __init__(
        self, root: Root, most_at_once: int, launcher: Launcher, variables: Mapping[str, str]
    ) -> None:
        self.variables = variables
        """What commands get on top of our own environment."""
        self._launcher = launcher
        self._root = root
        self._most_at_once = most_at_once
        self._running: dict[int, Process] = {}
        self._attended = 0
        self._stopping = False
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    @contextlib.contextmanager
    def started(
        self, command: Command, *, interactive: bool = False, terminal: Size | None = None
    ) -> Iterator[Process]:
        """If the block ends before the command does, it is killed with all that it started."""
        self._admit(command)
        env = {**({"TERM": "xterm"} if terminal else {}), **self.variables, **command.env}
        launch = self._launcher(Command(command.arguments, env, self._folder(command.cwd)))
        with concerning(command.arguments[0]):
            process = Process(
                launch.arguments, launch.env, launch.cwd, interactive=interactive, terminal=terminal
            )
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
        return Outcome(result_of(process), timed_out, time.monotonic() - began)

    def find(self, pid: int) -> Process:
        if pid not in self._running:
            raise CallError(Code.NOT_FOUND, f"no command is running as process {pid}")
        return self._running[pid]

    def are_running(self) -> bool:
        """Commands, or what they left in the background."""
        return self._reap()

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
        while self._reap() and time.monotonic() < deadline:  # noqa: ASYNC110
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
            raise CallError(Code.INVALID_ARGUMENT, "the command is empty")
        if any("\0" in text for text in (*command.arguments, *command.env, *command.env.values())):
            raise CallError(Code.INVALID_ARGUMENT, "a command and its variables cannot hold a NUL")
        if any("=" in name or not name for name in command.env):
            raise CallError(Code.INVALID_ARGUMENT, "a variable's name cannot be empty or hold a =")

    def _folder(self, cwd: str) -> str:
        try:
            with self._root.locate(self._root.interpret(cwd)) as place, place.entered():
                return self._root.absolute(place.path)
        except CallError:
            if cwd.startswith("/") and self._root.within(cwd) is None:
                raise Escape(cwd) from None  # it was meant as it is, not as under the root
            raise

    def _reap(self) -> bool:
        """Whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if process := self._running.pop(pid, None):
                process.reaped(os.waitstatus_to_exitcode(status))
