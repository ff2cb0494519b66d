"""Reads the router's observations and the gateway's decisions, and puts them in order."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from datetime import datetime

import msgspec

from api import ApiError, Client, Forbidden, Pod, Selector, SetupError
from api.sandboxes.egress import GATEWAY
from sandboxctl.install.proxies import ROUTER


class Entry(msgspec.Struct, omit_defaults=True):
    """A line of either log. docs/programs.md lists the fields."""

    msg: str
    ts: datetime
    sandbox: str
    claim: str = ""
    policy: str = ""
    program: str = ""
    host: str = ""
    port: int = 0
    rule: str = ""
    # The router's
    kind: str = "request"
    at: datetime | None = None
    run: str = ""
    number: int = 0
    pid: int = 0
    arguments: str = ""
    parent_pid: int = 0
    parent: str = ""
    command: str = ""
    address: str = ""
    protocol: str = ""
    via_gateway: bool = False
    refused: bool = False
    froze: bool = False
    count: int = 0
    until: int = 0
    # The gateway's
    decision: str = ""
    method: str = ""
    path: str = ""
    reason: str = ""
    no_identity: str = ""

    @property
    def time(self) -> datetime:
        return self.at or self.ts

    @property
    def place(self) -> str:
        return f"{self.host or self.address}:{self.port}"

    def row(self) -> dict[str, str]:
        what, outcome = {
            "exec": (self.arguments, ""),
            "connect": (f"{self.protocol} {self.place}{'' if self.via_gateway else ' direct'}", ""),
            "request": (f"{self.method} {self.place}{self.path}", self._decided()),
            "dropped": (f"{self.count} observations are missing here", ""),
        }.get(self.kind, ("", ""))
        if self.rule and self.kind != "request":
            did = ("refused" if self.refused else "reported") + (" and frozen" * self.froze)
            outcome = f"{did} by {self.rule}"
        return {
            "TIME": self.time.astimezone().strftime("%m-%d %H:%M:%S.%f")[:-3],
            "KIND": self.kind,
            "PID": str(self.pid or ""),
            "PROGRAM": self.program,
            "WHAT": what,
            "OUTCOME": outcome,
            "PARENT": self.parent and f"{self.parent} ({self.parent_pid})",
            "COMMAND": self.command,
        }

    def _decided(self) -> str:
        lack = self.no_identity and f" (no identity: {self.no_identity})"
        return f"{self.decision} by {self.rule or self.reason}{lack}"


def rows_of(entries: list[Entry]) -> list[dict[str, str]]:
    """Repeats are folded into their first."""
    rows = []
    for _, alike in itertools.groupby(map(Entry.row, entries), lambda row: row | {"TIME": ""}):
        first, *more = alike
        rows.append(first | {"KIND": f"{first['KIND']} x{len(more) + 1}"} if more else first)
    return rows


async def read_timeline(
    client: Client, namespace: str, is_wanted: Callable[[Entry], bool]
) -> list[Entry]:
    """`namespace` is the router's."""
    entries = []
    async for log in _logs(client, namespace):
        for line in log.split("\n"):
            with contextlib.suppress(ValueError):
                entry = msgspec.json.decode(line, type=Entry)
                if (entry.msg == "observation" or entry.decision) and is_wanted(entry):
                    entries.append(entry)
    return merged(entries)


def merged(entries: list[Entry]) -> list[Entry]:
    """Every router logs each observation, and one may have what another has missed."""
    once = {(e.run, e.number, e.until) if e.number or e.until else id(e): e for e in entries}
    for gap in (entry for entry in once.values() if entry.until):
        missed = range(gap.until - gap.count + 1, gap.until + 1)
        gap.count -= sum(e.run == gap.run and e.number in missed for e in once.values())
    kept = (entry for entry in once.values() if entry.count or not entry.until)
    return sorted(kept, key=lambda each: (each.time, each.number))


async def _logs(client: Client, namespace: str) -> AsyncIterator[str]:
    try:
        pods = await client.list(Pod, namespace, Selector.parse(f"app in ({ROUTER},{GATEWAY})"))
        if not pods:
            raise SetupError(f"no {ROUTER} runs in {namespace}", "Give --router-namespace.")
        for pod in pods:
            for status in pod.status.container_statuses[:1]:
                if status.restarted:
                    with contextlib.suppress(ApiError):  # the kubelet may have removed it
                        yield await client.logs(pod, status.name, previous=True)
                if not status.state.waiting:
                    yield await client.logs(pod, status.name)
    except Forbidden:
        raise SetupError(
            f"the record is in the logs of the pods in {namespace}, which you may not read",
            "Ask for `list` on pods and `get` on pods/log there.",
        ) from None
