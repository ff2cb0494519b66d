"""What /proc says of the container's processes and mounts."""

import os
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

_PENDING = re.compile(r"^(?:Sig|Shd)Pnd:\s*(\w+)", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class Stat(NamedTuple):
    state: str
    """Of its first thread, as `ps` shows it."""
    parent: int
    """0 if that is outside the container, as for `kubectl exec`."""
    session: int
    ticks: int
    """The CPU time of all its threads."""
    faults: int
    """Minor page faults, its own and its ended children's. Every fork causes some."""


def read(path: str) -> str:
    """Empty if the process has gone or is hidden, or this runtime lacks the file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode("latin-1")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def pids() -> Iterator[int]:
    return map(int, filter(str.isdecimal, os.listdir("/proc")))


def stat_of(pid: int | str) -> Stat | None:
    if not (fields := read(f"/proc/{pid}/stat").rpartition(") ")[2].split()):
        return None
    ticks, faults = int(fields[11]) + int(fields[12]), int(fields[7]) + int(fields[8])
    return Stat(fields[0], int(fields[1]), int(fields[3]), ticks, faults)


def thread_states(pid: int) -> set[str]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return set()
    return {stat.state for thread in threads if (stat := stat_of(f"{pid}/task/{thread}"))}


def is_pending(pid: int, number: signal.Signals) -> bool:
    masks = _PENDING.findall(read(f"/proc/{pid}/status"))
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def mount_points() -> set[str]:
    lines = read("/proc/self/mountinfo").encode("latin-1").split(b"\n")
    escaped = (line.split(b" ")[4] for line in lines if line)
    return {os.fsdecode(_ESCAPE.sub(lambda m: bytes([int(m[1], 8)]), each)) for each in escaped}
