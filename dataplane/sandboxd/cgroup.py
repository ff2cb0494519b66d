"""The container's own limits and use of memory, from cgroup v1 or v2."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

MOUNT = Path("/sys/fs/cgroup")

_NO_LIMIT = 2**62  # v1 has no word for it
# The files with the limit, the use, and the count of the kernel's kills.
_V2 = ("memory.max", "memory.stat", "memory.events")
_V1 = ("memory/memory.limit_in_bytes", "memory/memory.stat", "memory/memory.oom_control")
# What the kernel cannot free by dropping caches. The first two are the names in v1.
_UNRECLAIMABLE = (
    *("total_rss", "total_shmem"),
    *("anon", "shmem", "kernel_stack", "pagetables", "slab_unreclaimable", "sock"),
)


def cpu_limit(mount: Path = MOUNT) -> int | None:
    """In whole CPUs, rounded up. None if there is no limit."""
    for names in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with contextlib.suppress(OSError):
            quota, period = (w for name in names for w in (mount / name).read_text().split())
            return math.ceil(int(quota) / int(period)) if quota.isdecimal() else None
    return None


@dataclass(frozen=True)
class Memory:
    """Keeps its files open, so that filesystem rules cannot hide them."""

    _limit: int
    _stat: int
    _events: int

    @classmethod
    def open(cls, mount: Path = MOUNT) -> Self | None:
        """None if there is no limit, or the runtime shows none."""
        for names in (_V2, _V1):
            if all(os.access(mount / name, os.R_OK) for name in names):
                memory = cls(*(os.open(mount / name, os.O_RDONLY) for name in names))
                return memory if memory.limit() < _NO_LIMIT else None
        return None

    def limit(self) -> int:
        text = _read(self._limit).strip()
        return int(text) if text.isdecimal() else _NO_LIMIT

    def used(self) -> int:
        stat = _table(self._stat)
        names = _UNRECLAIMABLE[:2] if "total_rss" in stat else _UNRECLAIMABLE[2:]
        return sum(int(stat.get(name, 0)) for name in names)

    def kernel_kills(self) -> int:
        return int(_table(self._events).get("oom_kill", 0))


def _read(descriptor: int) -> str:
    return os.pread(descriptor, 16 * 1024, 0).decode()


def _table(descriptor: int) -> dict[str, str]:
    words = _read(descriptor).split()
    return dict(zip(words[::2], words[1::2], strict=False))
