"""Both ends of a copy of the workspace, as for a snapshot, a fork or a rollback.

The router joins a socket of the source to one of the target. GNU tar works at each end. The
target keeps its own files until the router commits.
"""

import asyncio
import contextlib
import fcntl
import functools
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

from api.sandboxd import LONGEST_HOLD_SECONDS, PACKED_FILE
from dataplane.filesystem import sync_filesystem
from dataplane.pump import CHUNK_BYTES, pump
from dataplane.sandboxd import procfs
from dataplane.sandboxd.budget import FREE_BYTES
from dataplane.sandboxd.errors import CallError, Code, concerning
from dataplane.sandboxd.file_threads import FileThreads
from dataplane.sandboxd.files import STAGING_PREFIX
from dataplane.sandboxd.freezer import require_process_one
from dataplane.sandboxd.processes import Processes
from dataplane.sandboxd.replacement import Replacement, settle_or_warn
from dataplane.sandboxd.root import Root
from dataplane.sandboxd.services import Services

_STALL_SECONDS = 10  # then the router is taken for dead, and the source runs on
_LONGEST_PAUSE_SECONDS = 600
_WAIT_FOR_DATA_SECONDS = 120
_STAGED_KEPT_SECONDS = 3600
_OUTCOMES_KEPT = 256
_EXIT_SECONDS = 10
_POLL_SECONDS = 0.002
_TAR_OPTIONS = (
    *("--file=-", "--blocking-factor=256", "--numeric-owner"),
    *("--xattrs", "--xattrs-include=user.*"),
)
_PACKING = (
    *("--create", "--format=posix", "--pax-option=delete=atime,delete=ctime", "--sparse"),
    *("--warning=no-file-ignored", f"--exclude={STAGING_PREFIX}*", "--anchored", "--no-wildcards"),
)
_UNPACKING = ("--extract", "--read-full-records", "--same-permissions", "--warning=no-timestamp")
_DD = ("bs=1M", "status=none")
_SIGNS_OF_AN_EARLY_END = ("Unexpected EOF", "does not look like a tar archive", "Unaligned block")


class Copies:
    """Each stream has a name, by which the router asks how it ended."""

    def __init__(self, root: Root, processes: Processes, services: Services) -> None:
        self._root, self._processes, self._freezer = root, processes, processes.freezer
        self._services, self._replacement = services, Replacement(root)
        self._streams: dict[str, asyncio.Task[float]] = {}
        self._staged, self._packed = "", False
        self._receiving = asyncio.Lock()
        self._own_threads = ThreadPoolExecutor()  # those of the file APIs wait during a pause
        self._file_threads = FileThreads()
        self._tasks: set[asyncio.Task[None]] = set()
        self.sealed = False
        """Its files are to stay just as they were received, so nothing may run again."""
        asyncio.get_running_loop().set_default_executor(self._file_threads)
        self._emptying = self._in_background(self._blocking(self._replacement.empty_trash))

    def open(
        self, name: str, stream: socket.socket, work: Callable[[socket.socket], Awaitable[float]]
    ) -> None:
        async def run() -> float:
            with stream:
                return await work(stream)

        self._streams[name] = task = asyncio.create_task(run())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        for old in [n for n, each in self._streams.items() if each.done()][:-_OUTCOMES_KEPT]:
            del self._streams[old]

    async def outcome(self, name: str) -> float:
        """For how many seconds the stream paused the sandbox. Raises why it failed."""
        if (task := self._streams.get(name)) is None:
            raise CallError(Code.ABORTED, "its container has restarted")
        await asyncio.wait([task])
        if task.cancelled():
            raise CallError(Code.ABORTED, "a later copy has taken this one's place")
        return task.result()

    async def send_workspace(self, stream: socket.socket) -> float:
        await asyncio.wait([self._emptying])  # or tar would find the workspace changing
        began = time.monotonic()
        async with self._paused(_LONGEST_PAUSE_SECONDS):
            await self._pack(self._root.path, self._replacement.foreign(), stream)
        return time.monotonic() - began

    async def send_staged(self, name: str, stream: socket.socket) -> float:
        """So that one pause of the source serves many targets."""
        self._require_staged(name)
        await self._pack(str(self._replacement.staged), [], stream)
        return 0

    async def send_packed(self, stream: socket.socket) -> float:
        await self._run(
            [*_program("dd"), f"if={self._root.path}/{PACKED_FILE}", *_DD], stream, sending=True
        )
        return 0

    async def hold(self, stream: socket.socket) -> float:
        """Pause, with every write on the disk, until the router hangs up."""
        began, loop = time.monotonic(), asyncio.get_running_loop()
        sync = functools.partial(sync_filesystem, self._root.path)
        await self._blocking(sync)  # most of the work, before anything has to wait for it
        async with self._paused(LONGEST_HOLD_SECONDS):
            await self._blocking(sync)
            with concerning("the router"):
                await loop.sock_sendall(stream, b"\n")
                await loop.sock_recv(stream, 1)
        return time.monotonic() - began

    async def receive(self, name: str, packed: bool, stream: socket.socket) -> float:
        require_process_one()
        if earlier := self._streams.get(self._staged):
            earlier.cancel()
        self._staged, self._packed, folder = name, packed, self._replacement.staged
        unpack = [*_program("tar"), *_UNPACKING, *_TAR_OPTIONS, f"--directory={folder}"]
        store = packed and [*_program("dd"), f"of={folder}/{PACKED_FILE}", *_DD]
        self._in_background(self._discard_after(_STAGED_KEPT_SECONDS, name))
        async with self._receiving:
            await self._blocking(self._replacement.begin)
            await self._run(store or unpack, stream, sending=False)
        return 0

    async def commit(self, name: str, seal: bool) -> None:
        """The staged files replace the workspace's. What ran on the old ones ends first."""
        await self.outcome(name)
        # A router that dies now must not stop it half way.
        await asyncio.shield(self._in_background(self._commit(name, seal)))

    async def discard(self, name: str) -> None:
        if self._staged == name:
            self._streams[name].cancel()
            async with self._receiving:
                if self._staged == name:
                    self._staged = ""
                    await self._blocking(functools.partial(settle_or_warn, self._root))
                    self._empty_trash()

    async def _commit(self, name: str, seal: bool) -> None:
        sync = functools.partial(sync_filesystem, self._root.path)
        async with self._receiving, self._paused(None):
            self._require_staged(name)
            self._staged = ""
            self._services.forget_all()
            await self._end_processes()
            try:
                steps: list[Callable[[], None]] = [sync, self._replacement.swap, sync]
                # A snapshot may be the only copy, so it goes to the disk at once.
                for step in steps if self._packed else [self._replacement.swap]:
                    await self._blocking(step)
                if seal:
                    self.sealed = True
                    await self._freezer.hold(self)
            finally:
                self._empty_trash()
                if not self.sealed:
                    self._services.start_all()

    async def _end_processes(self) -> None:
        """All but the container's own command, whose end would be the container's."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline:
            stats = ((pid, procfs.stat_of(pid)) for pid in procfs.pids() if pid != 1)
            doomed = {
                pid: stat.session
                for pid, stat in stats
                if stat
                and stat.session != self._processes.own_session
                and procfs.thread_states(pid) - {"Z"}
            }
            if not doomed:
                return
            for pid, session in doomed.items():
                self._processes.note_killed(session, "the sandbox's files were replaced")
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def _paused(self, seconds: float | None) -> AsyncIterator[None]:
        """Neither a process nor a request changes a file meanwhile."""
        try:
            async with asyncio.timeout(seconds), self._file_threads.paused(), self._freezer.held():
                yield
        except TimeoutError:
            cause = f"a copy may pause a sandbox for {seconds} s at most"
            raise CallError(Code.FAILED_PRECONDITION, cause) from None

    async def _pack(self, folder: str, left_out: Sequence[str], stream: socket.socket) -> None:
        options = [*_PACKING, *(f"--exclude=./{path}" for path in left_out), *_TAR_OPTIONS]
        await self._run(
            [*_program("tar"), *options, f"--directory={folder}", "."], stream, sending=True
        )

    async def _run(self, arguments: Sequence[str], stream: socket.socket, sending: bool) -> None:
        """With `sending` the program's output goes to the stream, and otherwise its input comes."""
        if not os.access(arguments[0], os.X_OK):
            raise CallError(Code.FAILED_PRECONDITION, f"its image lacks {arguments[0]}")
        reading, writing = os.pipe()
        with FileIO(reading, "r") as reader, FileIO(writing, "w") as writer:
            with contextlib.suppress(OSError):  # our user may be over the kernel's allowance
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
            ours, theirs = (reader, writer) if sending else (writer, reader)
            with self._processes.helper(arguments, {int(sending): theirs.fileno()}) as process:
                theirs.close()
                async with asyncio.TaskGroup() as tasks:
                    whole = tasks.create_task(_relay(ours, stream, sending))
                    errors = b""
                    async for _, chunk in process.output():
                        errors = (errors + chunk)[:FREE_BYTES]
        said, code = os.fsdecode(errors).partition("\n")[0][:300], process.result()
        # To the target, a router that dies looks like the end of the data.
        if not whole.result() or code < 0 or any(sign in said for sign in _SIGNS_OF_AN_EARLY_END):
            raise CallError(Code.ABORTED, "the copy was interrupted")
        if code:
            may_pass = "changed as we read it" in said  # another container wrote to it
            status = Code.ABORTED if may_pass else Code.FAILED_PRECONDITION
            raise CallError(status, said or f"tar exited with {code}")

    def _require_staged(self, name: str) -> None:
        if self._staged != name:
            raise CallError(Code.ABORTED, "a later copy has taken this one's place")

    async def _discard_after(self, seconds: float, name: str) -> None:
        await asyncio.sleep(seconds)
        await self.discard(name)

    async def _blocking(self, function: Callable[[], None]) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._own_threads, function)
        except OSError as error:
            raise CallError(Code.FAILED_PRECONDITION, str(error)) from None

    def _empty_trash(self) -> None:
        async def after(earlier: asyncio.Task[None]) -> None:
            await asyncio.wait([earlier])
            await self._blocking(self._replacement.empty_trash)

        self._emptying = self._in_background(after(self._emptying))

    def _in_background(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


async def _relay(pipe: FileIO, stream: socket.socket, sending: bool) -> bool:
    """Returns whether the stream held. It closes the pipe, which ends the program."""
    ends = (pipe.fileno(), stream.fileno())
    source, target = ends if sending else ends[::-1]
    with pipe:
        os.set_blocking(pipe.fileno(), False)
        try:
            await pump(source, target, _STALL_SECONDS if sending else _WAIT_FOR_DATA_SECONDS)
        except OSError as error:
            return isinstance(error, BrokenPipeError) and not sending  # the program gave up
    return True


def _program(name: str) -> list[str]:
    """Never by the PATH, which may lead into the workspace. The portable runtime has its own."""
    runtime = Path(sys.executable).parent.parent
    if (runtime / "sandboxd").is_file() and (own := runtime / "bin" / name).exists():
        loader = (runtime / "sandboxd", "--inhibit-cache", "--library-path", runtime / "lib")
        return [*map(str, loader), str(own)]
    return [next(filter(os.path.exists, [f"/usr/bin/{name}"]), f"/bin/{name}")]
