"""When the sandbox was last used, and how. The router asks before each suspension for idleness.

Requests are counted exactly. All else is sampled from /proc, where two counters also reveal a
process or a connection that came and went between samples.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dataplane.sandboxd.errors import CallError, Code

_SAMPLE_SECONDS = 1
_MOST_REQUESTS = 1024
_ESTABLISHED, _LISTENING = "01", "0A"
# A container runtime forwards a port as the node's root, which a user namespace shows as nobody.
# Where the sandbox has such a user too, its own connections count: in doubt it stays up.
_FORWARDING_USERS = {0, 65534}


class _Sample(NamedTuple):
    at: float
    last_pid: int
    accepted: int
    """Connections, by every server of the pod."""
    accepted_by_us: int
    has_jobs: bool
    execs: frozenset[int]
    has_connections: bool


class Usage:
    """Remembers when each kind of use was last seen. In doubt, it reports use."""

    def __init__(self, own_ports: Collection[int]) -> None:
        self._own_ports = own_ports
        self._ancestors = {1, *_lineage(os.getpid())}
        self._seen: dict[str, float] = {}
        self._requests = self._accepted = 0
        self._last = self._take_sample(None)

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Around each request but those that only ask about health or usage."""
        if self._requests >= _MOST_REQUESTS:
            raise CallError(Code.TOO_MANY_REQUESTS, f"{_MOST_REQUESTS} requests are open already")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._seen["request"] = time.monotonic()

    def note_accepted(self) -> None:
        self._accepted += 1

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            with contextlib.suppress(OSError):  # out of descriptors, perhaps; `report` then fails
                self._sample()

    def report(self) -> dict[str, object]:
        now = self._sample()
        since = {kind: round(now - moment, 3) for kind, moment in self._seen.items()}
        return {"version": 1, "secondsSince": since}

    def _sample(self) -> float:
        old, new = self._last, self._take_sample(self._last)
        requested = self._requests or self._seen.get("request", 0) >= old.at
        # Requests and jobs start processes too.
        spawned = new.last_pid != old.last_pid and not (requested or old.has_jobs or new.has_jobs)
        found = {
            "request": self._requests,
            "job": new.has_jobs,
            "exec": new.execs & old.execs,
            "briefExec": new.execs or spawned,
            "connection": new.has_connections,
            "briefConnection": new.accepted - old.accepted
            > new.accepted_by_us - old.accepted_by_us,
        }
        self._seen |= {kind: new.at for kind, seen in found.items() if seen}
        self._last = new
        return new.at

    def _take_sample(self, old: _Sample | None) -> _Sample:
        parents = dict(_processes_beside(self._ancestors))
        accepted = _accepted_connections()
        # The kernel walks the whole node's table to list them, so look only if there may be one.
        may_have = not (old and accepted) or accepted != old.accepted or old.has_connections
        return _Sample(
            at=time.monotonic(),
            last_pid=int(_read("/proc/loadavg").rpartition(" ")[2] or 0),
            accepted=accepted,
            accepted_by_us=self._accepted,
            has_jobs=any(parents.values()),
            # The parent of `kubectl exec`'s process is outside the container, and shows as 0.
            execs=frozenset(pid for pid, parent in parents.items() if not parent),
            has_connections=may_have and _has_connections(self._own_ports),
        )


def _read(path: str) -> str:
    """Empty if the process has gone or is hidden, or this runtime lacks the file."""
    try:
        return Path(path).read_text(encoding="latin-1")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def _parent_of(pid: int) -> int | None:
    """None once it has ended."""
    fields = _read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    return int(fields[1]) if fields and fields[0] != "Z" else None


def _lineage(pid: int | None) -> Iterator[int]:
    while pid:
        yield pid
        pid = _parent_of(pid)


def _processes_beside(ancestors: Collection[int]) -> Iterator[tuple[int, int]]:
    """Each with its parent. A shared process namespace also shows other containers'."""
    container = _read("/proc/self/cgroup")
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        ours = pid not in ancestors and _read(f"/proc/{pid}/cgroup") == container
        if ours and (parent := _parent_of(pid)) is not None:
            yield pid, parent


def _accepted_connections() -> int:
    rows = [line.split() for line in _read("/proc/net/snmp").splitlines() if line[:4] == "Tcp:"]
    return int(dict(zip(*rows, strict=False)).get("PassiveOpens", 0)) if len(rows) == 2 else 0


def _has_connections(own_ports: Collection[int]) -> bool:
    """To a server of the pod, from outside it. Clients keep idle ones to our own ports."""
    listening, users = set(), {}
    for table in ("tcp", "tcp6"):
        for line in _read(f"/proc/net/{table}").splitlines()[1:]:
            fields = line.split()
            local, remote = (int(address.rpartition(":")[2], 16) for address in fields[1:3])
            if fields[3] == _LISTENING:
                listening.add(local)
            elif fields[3] == _ESTABLISHED:
                users[local, remote] = int(fields[7])
    return any(
        users[remote, local] in _FORWARDING_USERS
        if (remote, local) in users
        else local not in own_ports
        for local, remote in users
        if local in listening
    )
