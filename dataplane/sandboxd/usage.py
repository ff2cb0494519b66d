"""When the sandbox was last used, and how. The router asks before each suspension for idleness.

Requests are counted exactly. All else is sampled from /proc, where two counters also reveal a
process or a connection that came and went between samples.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from dataplane.sandboxd import procfs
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
    service_work: int
    """It changes if a service has done enough to have started a process."""
    has_jobs: bool
    """A service is no job, since it comes back by itself."""
    execs: frozenset[int]
    has_connections: bool


class Usage:
    """Remembers when each kind of use was last seen. In doubt, it reports use."""

    def __init__(self, own_ports: Collection[int], services: Callable[[], set[int]]) -> None:
        """`services` gives their sessions."""
        self._own_ports, self._services = own_ports, services
        self._ancestors = {1, *_lineage(os.getpid())}
        self._passive_ports: set[int] = set()
        self._seen: dict[str, float] = {}
        self._open = self._requests = self._accepted = 0
        self._requested_at, self._counters = 0.0, (0, 0)
        self._last = self._take_sample(None)

    @contextlib.contextmanager
    def request(self, *, passive: bool = False) -> Iterator[None]:
        """Around each request but those that only ask about health or usage."""
        if self._open >= _MOST_REQUESTS:
            raise CallError(Code.TOO_MANY_REQUESTS, f"{_MOST_REQUESTS} requests are open already")
        self._open += 1
        self._requests += not passive
        try:
            yield
        finally:
            self._open -= 1
            self._requests -= not passive
            self._requested_at = time.monotonic()
            self._seen |= {} if passive else {"request": self._requested_at}

    @contextlib.contextmanager
    def ignoring(self, port: int) -> Iterator[None]:
        """Around a connection of ours, from this port, that is not use."""
        self.note_accepted()
        self._passive_ports.add(port)
        try:
            yield
        finally:
            self._passive_ports.discard(port)

    def note_accepted(self) -> None:
        self._accepted += 1

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            with contextlib.suppress(OSError):  # out of descriptors, perhaps; `ages` then fails
                self._sample()

    @property
    def has_jobs(self) -> bool:
        return self._last.has_jobs

    def has_jobs_beside(self, session: int | None) -> bool:
        spared = {session, *self._services()}
        return any(each.session not in spared for _, each in _processes_beside(self._ancestors))

    def may_have_changed(self) -> bool:
        """Far cheaper than a sample. A runtime that lacks the counters shows 0 in them."""
        now = _last_pid(), _accepted_connections()
        before, self._counters = self._counters, now
        return not all(now) or now != before or bool(self._last.execs)

    def ages(self) -> dict[str, float]:
        """For each kind of use, the seconds since it was last seen."""
        now = self._sample()
        return {kind: round(now - moment, 3) for kind, moment in self._seen.items()}

    def _sample(self) -> float:
        old, new = self._last, self._take_sample(self._last)
        requested = self._open or self._requested_at >= old.at
        # Requests, jobs and services start processes too.
        explained = (
            requested or old.has_jobs or new.has_jobs or old.service_work != new.service_work
        )
        spawned = new.last_pid != old.last_pid and not explained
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
        processes, services = dict(_processes_beside(self._ancestors)), self._services()
        accepted = _accepted_connections()
        # The kernel walks the whole node's table to list them, so look only if there may be one.
        may_have = not (old and accepted) or accepted != old.accepted or old.has_connections
        return _Sample(
            at=time.monotonic(),
            last_pid=_last_pid(),
            accepted=accepted,
            accepted_by_us=self._accepted,
            service_work=sum(
                p.faults + p.ticks for p in processes.values() if p.session in services
            ),
            has_jobs=any(p.parent and p.session not in services for p in processes.values()),
            execs=frozenset(pid for pid, each in processes.items() if not each.parent),
            has_connections=may_have and _has_connections(self._own_ports, self._passive_ports),
        )


def _last_pid() -> int:
    return int(procfs.read("/proc/loadavg").rpartition(" ")[2] or 0)


def _lineage(pid: int) -> Iterator[int]:
    while pid and (stat := procfs.stat_of(pid)):
        yield pid
        pid = stat.parent


def _processes_beside(ancestors: Collection[int]) -> Iterator[tuple[int, procfs.Stat]]:
    """A shared process namespace also shows other containers'."""
    container = procfs.read("/proc/self/cgroup")
    for pid in procfs.pids():
        ours = pid not in ancestors and procfs.read(f"/proc/{pid}/cgroup") == container
        if ours and (stat := procfs.stat_of(pid)) and stat.state != "Z":
            yield pid, stat


def _accepted_connections() -> int:
    lines = procfs.read("/proc/net/snmp").splitlines()
    rows = [line.split() for line in lines if line[:4] == "Tcp:"]
    return int(dict(zip(*rows, strict=False)).get("PassiveOpens", 0)) if len(rows) == 2 else 0


def _has_connections(own_ports: Collection[int], passive_ports: Collection[int]) -> bool:
    """To a server of the pod, from outside it. Clients keep idle ones to our own ports."""
    listening, users = set(), {}
    for table in ("tcp", "tcp6"):
        for line in procfs.read(f"/proc/net/{table}").splitlines()[1:]:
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
        if local in listening and remote not in passive_ports
    )
