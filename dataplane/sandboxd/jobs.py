"""Background jobs: commands that no caller waits for. Each has an ID, a log and an exit code."""

import asyncio
import collections
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.process import Channel, Process, Size
from dataplane.sandboxd.processes import Processes

_LOG_BYTES = 2**20
_ALL_LOGS_BYTES = 16 * 2**20
_PIECE_BYTES = 16 * 1024
_PIECE_OVERHEAD_BYTES = 200
_MOST_UNREAD_BYTES = 16 * 1024
_ENDED_KEPT = 100


@dataclass
class _Piece:
    offset: int
    channel: Channel
    data: bytearray


class Log:
    """The end of a job's output. An offset counts the bytes of both channels, from the start."""

    def __init__(self) -> None:
        self._pieces = collections.deque[_Piece]()
        self.end = 0

    @property
    def start(self) -> int:
        return self._pieces[0].offset if self._pieces else self.end

    @property
    def cost(self) -> int:
        return self.end - self.start + _PIECE_OVERHEAD_BYTES * len(self._pieces)

    def add(self, channel: Channel, chunk: bytes) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last and last.channel == channel and len(last.data) < _PIECE_BYTES:
            last.data += chunk
        else:
            self._pieces.append(_Piece(self.end, channel, bytearray(chunk)))
        self.end += len(chunk)

    def shrink_to(self, cost: int) -> None:
        while self.cost > cost:
            self._pieces.popleft()

    def since(self, offset: int) -> list[tuple[Channel, bytes]]:
        pieces = []
        for piece in reversed(self._pieces):
            if piece.offset + len(piece.data) <= offset:
                break
            pieces.append((piece.channel, bytes(piece.data[max(0, offset - piece.offset) :])))
        return pieces[::-1]


class Job:
    def __init__(self, command: Command, process: Process) -> None:
        self.id = secrets.token_hex(4)  # not a count, which would start again with the container
        self.title = command.title
        self.process, self.log = process, Log()
        self.started_at = datetime.now(UTC)
        self.ended_at: datetime | None = None
        self.timed_out = False
        self._changed, self._was_read = asyncio.Event(), asyncio.Event()
        self._readers: dict[object, int] = {}
        """For each reader that paces the job, the offset that it has reached."""

    @contextlib.contextmanager
    def paced_by_reader(self, offset: int) -> Iterator[AsyncIterator[tuple[Channel, bytes]]]:
        """All of the output from `offset` on. Within the block, the job waits for this reader."""

        async def output() -> AsyncIterator[tuple[Channel, bytes]]:
            async for channel, chunk in self.output(offset, follow=True):
                self._readers[reader] = max(self._readers[reader] + len(chunk), self.log.start)
                self._was_read.set()
                yield channel, chunk

        self._readers[reader := object()] = offset
        try:
            yield output()
        finally:
            del self._readers[reader]
            self._was_read.set()

    async def until_read(self) -> None:
        while any(self.log.end - offset > _MOST_UNREAD_BYTES for offset in self._readers.values()):
            self._was_read.clear()
            await self._was_read.wait()

    async def output(self, offset: int, follow: bool) -> AsyncIterator[tuple[Channel, bytes]]:
        """A reader that falls behind skips what the log has dropped, and never slows the job."""
        while True:
            changed, ended = self._changed, self.ended_at
            dropped, pieces = self.log.start - offset, self.log.since(offset)
            offset = max(offset, self.log.end)
            if dropped > 0:
                yield "stderr", f"[output truncated: {dropped} bytes left out]\n".encode()
            for piece in pieces:
                yield piece
            if ended or not follow:
                return
            await changed.wait()

    async def ended(self) -> None:
        while not self.ended_at:
            await self._changed.wait()

    def note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class Jobs:
    """Every running job, and the latest that have ended. All their logs share one bound."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._jobs: dict[str, Job] = {}
        self._ended = collections.deque[str]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._cost = 0
        processes.keep_in_background = self._adopt

    def start(
        self, command: Command, *, interactive: bool = True, terminal: Size | None = None
    ) -> Job:
        running = contextlib.ExitStack()
        started = self._processes.started(command, interactive=interactive, terminal=terminal)
        process = running.enter_context(started)
        return self._add(Job(command, process), running)

    def all(self) -> list[Job]:
        self._processes.end_deserted()
        return list(self._jobs.values())

    def find(self, job_id: str) -> Job:
        self._processes.end_deserted()
        if job_id not in self._jobs:
            cause = (
                f"only the last {_ENDED_KEPT} that ended are kept, and none outlives its container"
            )
            raise CallError(Code.NOT_FOUND, f"there is no job {job_id[:64]}: {cause}")
        return self._jobs[job_id]

    def _adopt(self, command: Command, process: Process) -> None:
        running = contextlib.ExitStack()
        running.callback(process.close)
        self._add(Job(command, process), running)

    def _add(self, job: Job, running: contextlib.ExitStack) -> Job:
        self._jobs[job.id] = job
        self._tasks.add(task := asyncio.create_task(self._record(job, running)))
        task.add_done_callback(self._tasks.discard)
        return job

    async def _record(self, job: Job, running: contextlib.ExitStack) -> None:
        with running:
            async for channel, chunk in job.process.output():
                self._append(job.log, channel, chunk)
                job.note_change()
                await job.until_read()
        job.ended_at = datetime.now(UTC)
        job.note_change()
        self._ended.append(job.id)
        if len(self._ended) > _ENDED_KEPT:
            self._cost -= self._jobs.pop(self._ended.popleft()).log.cost

    def _append(self, log: Log, channel: Channel, chunk: bytes) -> None:
        before = log.cost
        log.add(channel, chunk)
        log.shrink_to(_LOG_BYTES)
        self._cost += log.cost - before
        while self._cost > _ALL_LOGS_BYTES:
            largest = max((job.log for job in self._jobs.values()), key=lambda each: each.cost)
            before = largest.cost
            largest.shrink_to(before - 1)
            self._cost += largest.cost - before
