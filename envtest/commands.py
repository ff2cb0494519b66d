"""Run a program to its end."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE


class CommandFailed(Exception):
    """A program such as kubectl exited with an error."""

    def __init__(self, program: str, code: int, stderr: str) -> None:
        last_line = stderr.strip().rpartition("\n")[2]
        super().__init__(f"{program} exited with {code}: {last_line}")
        self.code = code
        self.stderr = stderr


async def run(
    *command: str | Path, stdin: str | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Return its standard output, or raise CommandFailed. Cancelling kills it."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=DEVNULL if stdin is None else PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=env,
        start_new_session=True,
    )
    try:
        output, errors = await process.communicate(None if stdin is None else stdin.encode())
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise
    if process.returncode:
        raise CommandFailed(
            Path(command[0]).name, process.returncode, errors.decode(errors="replace")
        )
    return output.decode(errors="replace")
