"""Copy a folder's contents as `tar -c | tar -x` would, with a `tar` here and in the sandbox."""

import asyncio
import contextlib
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from rich.console import Console
from rich.progress import FileSizeColumn, Progress, TimeElapsedColumn, TransferSpeedColumn

from api import SetupError
from dataplane import messages, ports
from sandboxctl.output import printable
from sandboxctl.remote.client import SandboxdClient
from sandboxctl.remote.execution import Execution, Invocation, Streams

# Flags that GNU's, BSD's and BusyBox's all take. With -o, the files are whoever's unpacks them.
_EXTRACT = ("tar", "-x", "-p", "-o", "-f", "-")
_CREATE = ("tar", "-c", "-f", "-")
_SET_ID = stat.S_ISUID | stat.S_ISGID


@dataclass(frozen=True)
class TarPipe:
    """Both methods return False, having done nothing, if the sandbox has no `tar` that can."""

    sandboxd: SandboxdClient
    remote: str

    async def send(self, folder: Path, children: Sequence[Path]) -> bool:
        """By name, since `tar` would fail to set the mode of a volume's top folder."""
        if not (children and await self._has_tar()):
            return False
        with tempfile.TemporaryFile() as names, _pipe() as (reading, writing):
            names.writelines(b"./%s\0" % os.fsencode(child.name) for child in children)
            names.seek(0)
            listed = (*_CREATE, "--null", "-T", "-")
            async with _local(listed, folder, stdin=names, stdout=writing) as packing:
                writing.close()
                code = await self._run(_EXTRACT, reading.fileno(), sys.stderr.fileno())
                reading.close()
                _require_success(code or await packing.wait())
        return True

    async def receive(self, folder: Path, without: str | None, warn: Callable[[str], None]) -> bool:
        """Into an empty folder first, where the archive can meet no link of the user's."""
        exclusion = [f"--exclude=./{without}"] if without else []  # which some BusyBoxes lack
        if not await self._has_tar(*exclusion):
            return False
        with (
            tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=folder) as private,
            _pipe() as (reading, writing),
        ):
            (staged := Path(private, secrets.token_hex(4))).mkdir()
            async with _local(_EXTRACT, staged, stdin=reading) as unpacking:
                reading.close()
                code = await self._run((*_CREATE, *exclusion, "."), None, writing.fileno())
                writing.close()
                _require_success(await unpacking.wait())
            _disarm(staged, warn)
            _merge(staged, folder, warn)
        _require_success(code)
        return True

    async def _has_tar(self, *flags: str) -> bool:
        """A sandbox that runs no such command, or none for this caller, may still serve files."""
        execute = self.sandboxd.channel.unary_unary(
            f"{messages.PROCESS_SERVICE}/Execute",
            messages.ExecuteRequest.SerializeToString,
            messages.ExecuteResponse.FromString,
        )
        trial = ["tar", "-c", "-f", "/dev/null", *flags, "/dev/null"]
        request = messages.ExecuteRequest(config=messages.Config(command=trial))
        headers = self.sandboxd.headers(ports.SANDBOXD_GRPC)
        try:
            response = await execute(request, metadata=tuple(headers.items()))
        except grpc.aio.AioRpcError:
            return False
        for line in response.stderr.decode(errors="replace").splitlines():
            if line.startswith("sandboxd: "):  # news of a restart is told only once
                print(printable(line), file=sys.stderr)
        return bool(response.exit_code == 0)

    async def _run(self, arguments: Sequence[str], stdin: int | None, stdout: int) -> int:
        columns = (
            "{task.description}",
            FileSizeColumn(),
            TransferSpeedColumn(),
            TimeElapsedColumn(),
        )
        console = Console(stderr=True)
        with Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as bar:
            task = bar.add_task("Copying", total=None)
            streams = Streams(stdin, stdout, lambda size: bar.advance(task, size))
            invocation = Invocation(arguments, (), self.remote or ".", terminal=False)
            return await Execution(self.sandboxd, invocation, streams).run()


def _require_success(exit_code: int) -> None:
    if exit_code:
        raise SetupError("tar could not copy everything", "Its messages above say what is missing.")


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[Any, Any]]:
    one, other = os.pipe()
    with os.fdopen(one, "rb", 0) as reading, os.fdopen(other, "wb", 0) as writing:
        yield reading, writing


@contextlib.asynccontextmanager
async def _local(
    arguments: Sequence[str], folder: Path, **streams: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    # The first keeps macOS from adding ._ files. The second could add any flag.
    env = os.environ | {"COPYFILE_DISABLE": "1", "TAR_OPTIONS": ""}
    try:
        process = await asyncio.create_subprocess_exec(*arguments, cwd=folder, env=env, **streams)
    except OSError as error:
        raise SetupError(f"cannot run tar: {error.strerror}", "Install it.") from None
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _disarm(top: Path, warn: Callable[[str], None]) -> None:
    """The sandbox made the archive, so it must bring no device, set-ID program or way out."""
    folders = [(str(top), 0)]
    while folders:
        folder, depth = folders.pop()
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            Path(folder).chmod(Path(folder).stat().st_mode | stat.S_IRWXU)
        for entry in list(os.scandir(folder)):
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                folders.append((entry.path, depth + 1))
            elif stat.S_ISLNK(mode):
                if not _stays_inside(Path(entry).readlink(), depth):
                    warn(f"skipped {printable(entry.name)}: a link that leads out of the folder")
                    Path(entry).unlink()
            elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                warn(f"skipped {printable(entry.name)}: a device")
                Path(entry).unlink()
            elif mode & _SET_ID:
                Path(entry).chmod(mode & ~_SET_ID)


def _stays_inside(target: Path, depth: int) -> bool:
    """A `..` after a name does not, since another copy may make that name a link."""
    ups = target.parts.count("..")
    return not target.is_absolute() and ups <= depth and ".." not in target.parts[ups:]


def _merge(source: Path, target: Path, warn: Callable[[str], None]) -> None:
    """A link in `target` is never followed, and a folder there is never replaced."""
    for child in sorted(source.iterdir()):
        there, is_folder = target / child.name, stat.S_ISDIR(child.lstat().st_mode)
        if not os.path.lexists(there) or not (is_folder or stat.S_ISDIR(there.lstat().st_mode)):
            child.replace(there)
        elif is_folder and stat.S_ISDIR(there.lstat().st_mode):
            _merge(child, there, warn)
        else:
            warn(f"skipped {printable(str(there))}: it is a folder on one side only")
