"""Ends the largest command shortly before the container runs out of memory.

The kernel would end the largest process, which among many small ones is sandboxd. Under cgroup v2
the kubelet has it end the whole container.
"""

import asyncio
import collections
import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

from dataplane.sandboxd.cgroup import Memory
from dataplane.sandboxd.process import members_of, sessions
from dataplane.sandboxd.processes import Processes, out_of_memory

_LEAST_RESERVE, _MOST_RESERVE = 8 * 2**20, 512 * 2**20
# We look again before programs that allocate this fast could have used what is left.
_BYTES_A_SECOND = 8 * 2**30
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25
# To end one smaller than this would free nothing, and it may be the `rm` that does.
_SMALLEST_VICTIM_BYTES = 4 * 2**20
_EXIT_SECONDS = 1
_HELD_KIB = re.compile(rb"^Rss(?:Anon|Shmem):\s*(\d+)", re.MULTILINE)


def reserve_of(limit: int) -> int:
    return min(max(limit // 16, _LEAST_RESERVE), _MOST_RESERVE)


async def guard_memory(memory: Memory, processes: Processes) -> None:
    """Only for process 1 of a container, to which every process in sight belongs."""
    while True:
        await processes.until_busy()
        limit = memory.limit()
        left = limit - reserve_of(limit) - memory.used()
        pause = min(max(left / _BYTES_A_SECOND, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        if left < 0:
            with contextlib.suppress(OSError):  # out of descriptors, perhaps
                if not await _end_largest(processes, limit):
                    pause = _LONGEST_PAUSE_SECONDS / 10
        await asyncio.sleep(pause)


async def _end_largest(processes: Processes, limit: int) -> bool:
    sizes = collections.Counter[int]()
    for pid, session in sessions():
        if session != os.getsid(0):
            sizes[session] += _bytes_held(pid)
    [(victim, size)] = sizes.most_common(1) or [(0, 0)]
    if size < _SMALLEST_VICTIM_BYTES:
        return False
    processes.note_killed(victim, out_of_memory(limit))
    # Until they have gone, their memory still counts, and we would end another for it.
    deadline = time.monotonic() + _EXIT_SECONDS
    while (members := [*members_of(victim)]) and time.monotonic() < deadline:
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
    print(f"sandboxd: out of memory: ended a command of {size >> 20} MiB", file=sys.stderr)
    return True


def _bytes_held(pid: int) -> int:
    """What its end would free. Mapped files are a cache, and do not count."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    return sum(map(int, _HELD_KIB.findall(status))) * 1024
