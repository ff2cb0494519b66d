"""Stops every other process of the container where it is, and keeps it stopped.

A container may not write to its own cgroup, so this uses signals. Process 1 can signal all the rest
in one step, which no fork gets past. But the kernel can be asked to send SIGCONT later, as by a
timer, so a watchdog stops whatever runs again, and kills what keeps doing so.
"""

import asyncio
import collections
import contextlib
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterable

from dataplane.sandboxd import procfs
from dataplane.sandboxd.errors import CallError, Code

_EVERYONE = -1
_STOPPED, _ENDED, _IN_THE_KERNEL = {"T", "t"}, {"Z", "X"}, {"D"}
_POLL_SECONDS = 0.001
_IN_ORDER_SECONDS = 0.25
# For a write that is under way. A parent that waits in vfork(2) looks the same, and never ends.
_SYSTEM_CALL_SECONDS = 0.25
_WATCH_SECONDS, _CLOSE_WATCH_SECONDS = 0.25, 0.02
_STRIKES_OF_A_PROCESS, _STRIKES_OF_ALL = 3, 30


class Freezer:
    """The processes are frozen for as long as anyone holds them."""

    def __init__(self) -> None:
        self.spared: set[int] = set()
        """Our own helpers, which run on."""
        self._holders: set[object] = set()
        self._watchdog: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._known: dict[int, int | None] = {}
        """Parents first, each with its CPU time once it has been seen stopped."""
        self._stopped_before: set[int] = set()
        self._late_sessions: set[int] = set()
        """Of commands that came during the freeze, and may have forked before they stopped."""

    @property
    def frozen(self) -> bool:
        return bool(self._holders)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        try:
            await self.hold(holder := object())
            yield
        finally:
            self.release(holder)

    async def hold(self, holder: object) -> None:
        """Returns once all have stopped, or `holder` has been released."""
        await self.start_holding(holder).wait()

    def start_holding(self, holder: object) -> asyncio.Event:
        """The event is set when `hold` would return."""
        require_process_one()
        self._holders.add(holder)
        if self._watchdog is None:
            self._settled = asyncio.Event()
            self._watchdog = asyncio.create_task(self._keep_stopped())
        return self._settled

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if self._watchdog and not self._holders:
            self._watchdog.cancel()
            self._watchdog = None
            self._settled.set()
            self._continue_all()

    def release_all(self) -> None:
        for holder in list(self._holders):
            self.release(holder)

    def note_started(self, pid: int) -> None:
        """A command that comes during a freeze waits for its end."""
        if self.frozen and pid not in self.spared:
            self._known[pid] = None
            self._late_sessions.add(pid)
            _signal([-pid], signal.SIGSTOP)

    async def _keep_stopped(self) -> None:
        await self._stop_in_order()
        self._stop_all()
        await _until_stopped(self._known, _SYSTEM_CALL_SECONDS)
        self._settled.set()
        strikes, pause = collections.Counter[int](), _CLOSE_WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
            with contextlib.suppress(OSError):  # out of descriptors, perhaps
                pause = _CLOSE_WATCH_SECONDS if self._patrol(strikes) else _WATCH_SECONDS

    async def _stop_in_order(self) -> None:
        """Parents first. A shell that saw its job stop would put it in the background."""
        children, deadline = collections.defaultdict(list), time.monotonic() + _IN_ORDER_SECONDS
        with contextlib.suppress(OSError):
            for pid in self._others():
                if stat := procfs.stat_of(pid):
                    children[max(stat.parent, 1)].append(pid)
                    if stat.state == "T" and stat.session not in self._late_sessions:
                        self._stopped_before.add(pid)
        generation = children.pop(1, [])
        while generation:
            self._known |= dict.fromkeys(generation)
            _signal(generation, signal.SIGSTOP)
            if generation := [child for pid in generation for child in children.pop(pid, [])]:
                await _until_stopped(self._known, deadline - time.monotonic())

    def _stop_all(self) -> None:
        _signal([_EVERYONE], signal.SIGSTOP)
        _signal(self.spared, signal.SIGCONT)
        with contextlib.suppress(OSError):
            self._known |= {pid: None for pid in self._others() if pid not in self._known}

    def _patrol(self, strikes: collections.Counter[int]) -> bool:
        """Returns whether anything had run."""
        present = set(self._others())
        resumed = [pid for pid in present & self._known.keys() if self._has_resumed(pid)]
        new = {pid: procfs.stat_of(pid) for pid in present - self._known.keys()}
        if not (resumed or new):
            return False
        self._stop_all()
        strikes.update(resumed)
        # What we or the container runtime have started is no evasion.
        is_ours = (s and (not s.parent or s.session in self._late_sessions) for s in new.values())
        strikes[_EVERYONE] += bool(resumed) or not any(is_ours)
        victims = [pid for pid in resumed if strikes[pid] >= _STRIKES_OF_A_PROCESS]
        if strikes[_EVERYONE] >= _STRIKES_OF_ALL:
            victims, strikes[_EVERYONE] = [_EVERYONE], 0
        if victims:
            _signal(victims, signal.SIGKILL)
            print("sandboxd: killed what kept running during a freeze", file=sys.stderr)
        return True

    def _has_resumed(self, pid: int) -> bool:
        if (stat := procfs.stat_of(pid)) is None:
            return False
        if (ticks := self._known[pid]) is not None:
            unchanged = stat.ticks == ticks and stat.state in _STOPPED | _ENDED
            self._known[pid] = ticks if unchanged else None
            return not unchanged
        states = procfs.thread_states(pid) - _ENDED
        if states <= _STOPPED:
            self._known[pid] = (procfs.stat_of(pid) or stat).ticks
        stopping = states & _STOPPED or procfs.is_pending(pid, signal.SIGSTOP)
        return not (stopping or states <= _IN_THE_KERNEL)

    def _continue_all(self) -> None:
        """Children first, for the same shell. What a user had stopped stays so."""
        with contextlib.suppress(OSError):
            self._known |= dict.fromkeys(self._others())
        order = [pid for pid in reversed(self._known) if pid not in self._stopped_before]
        self._known, self._stopped_before, self._late_sessions = {}, set(), set()
        _signal(order, signal.SIGCONT)

    def _others(self) -> list[int]:
        return [pid for pid in procfs.pids() if pid != 1 and pid not in self.spared]


def require_process_one() -> None:
    if os.getpid() != 1:
        cause = "sandboxd is not process 1 of its container, so it cannot freeze the rest"
        raise CallError(Code.FAILED_PRECONDITION, cause)


async def _until_stopped(pids: Iterable[int], seconds: float) -> None:
    deadline, running = time.monotonic() + seconds, list(pids)
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            if not (running := [p for p in running if procfs.thread_states(p) - _STOPPED - _ENDED]):
                return
            await asyncio.sleep(_POLL_SECONDS)


def _signal(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
