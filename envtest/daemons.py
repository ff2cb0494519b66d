"""Long-running programs, each with a log file."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from api.errors import ApiError, SetupError

Popen: TypeAlias = Callable[..., "subprocess.Popen[bytes]"]

_POLL_SECONDS = 0.05


class DaemonFailed(SetupError):
    """A program of the cluster exited, or never came up."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Try again; `sandboxctl up --simulated` needs the least.")


class Daemons:
    """A set of named child processes. With a janitor, none of them outlives this process."""

    def __init__(
        self,
        logs: Path,
        tell_janitor: Callable[[str, int], None] | None = None,
        popen: Popen = subprocess.Popen,
    ) -> None:
        logs.mkdir(exist_ok=True)
        self.logs = logs
        self._popen = popen
        self._tell_janitor = tell_janitor or (lambda verb, pid: None)
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> int:
        with self.log_of(name).open("ab") as log:
            self._running[name] = process = self._popen(
                command,
                stdin=subprocess.PIPE,  # its closing tells the program that we are gone
                stdout=log,
                stderr=log,
                env=env,
                cwd=self.logs,
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C is for us; we stop them in order
            )
        self._tell_janitor("kill", process.pid)
        return process.pid

    def stop(self, name: str) -> None:
        process = self._running.pop(name)
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        self._tell_janitor("spare", process.pid)  # before the wait frees its number for reuse
        process.communicate()

    def pid_of(self, name: str) -> int:
        return self._running[name].pid

    def send_signal(self, name: str, number: signal.Signals) -> None:
        if self.exit_code(name) is None:
            self._running[name].send_signal(number)

    def exit_code(self, name: str) -> int | None:
        process = self._running[name]
        if (code := process.poll()) is not None:
            self._tell_janitor("spare", process.pid)
        return code

    def stop_all(self) -> None:
        for name in reversed(list(self._running)):
            self.stop(name)

    def check(self) -> None:
        """Raise DaemonFailed if one has exited."""
        for name in self._running:
            if (code := self.exit_code(name)) is not None:
                raise DaemonFailed(f"{name} exited with {code}: {self.last_log_line(name)}")

    async def wait_for(
        self, what: str, done: Callable[[], Awaitable[object]], seconds: float = 90
    ) -> None:
        """Poll `done`, giving up at once if a daemon exits."""
        problem = ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    self.check()
                    try:
                        if await done():
                            return
                    except ApiError as error:
                        problem = f": {error.message[:200]}"
                    await asyncio.sleep(_POLL_SECONDS)
        raise DaemonFailed(f"waited {seconds:.0f} s for {what}{problem}")

    def last_log_line(self, name: str) -> str:
        text = self.log_of(name).read_bytes()[-4096:].decode(errors="replace")
        return text.strip().rpartition("\n")[2][-400:] or "it printed nothing"

    def log_of(self, name: str) -> Path:
        return self.logs / f"{name}.log"
