"""The container's own limits, and its use of CPU and memory, from cgroup v1 or v2."""

import contextlib
import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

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


def cpu_seconds(mount: Path = MOUNT) -> float:
    with contextlib.suppress(FileNotFoundError):
        return int(_table_in((mount / "cpu.stat").read_text())["usage_usec"]) / 1e6
    return int((mount / "cpuacct/cpuacct.usage").read_text()) / 1e9


class MemoryUse(NamedTuple):
    used: int
    cache: int
    total: int


def memory_use(mount: Path = MOUNT) -> MemoryUse:
    limit, stat, _ = (mount / name for name in (_V2 if (mount / _V2[1]).exists() else _V1))
    table, physical = _table_in(stat.read_text()), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    most = limit.read_text().strip() if limit.exists() else ""
    cache = int(table.get("total_cache") or table.get("file", "0"))
    return MemoryUse(
        _used(table), cache, min(int(most), physical) if most.isdecimal() else physical
    )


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
        return _used(_table_in(_read(self._stat)))

    def kernel_kills(self) -> int:
        return int(_table_in(_read(self._events)).get("oom_kill", 0))


def _read(descriptor: int) -> str:
    return os.pread(descriptor, 16 * 1024, 0).decode()


def _used(stat: dict[str, str]) -> int:
    names = _UNRECLAIMABLE[:2] if "total_rss" in stat else _UNRECLAIMABLE[2:]
    return sum(int(stat.get(name, 0)) for name in names)


def _table_in(text: str) -> dict[str, str]:
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=False))
