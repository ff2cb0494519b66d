"""What a process costs, as the kernel and the API server count it."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from api import Client
from api.model import Json
from controller.operator.component import manifest
from sandboxctl.install.manifests import NAME, NAMESPACE

_DISPATCHED = re.compile(
    rb'^apiserver_flowcontrol_dispatched_requests_total\{flow_schema="([^"]+)".*\} (\S+)$', re.M
)
_DRY_RUNS = re.compile(
    rb'^apiserver_request_total\{.*dry_run="All".*resource="pods".*\} (\S+)$', re.M
)


class Requests(NamedTuple):
    """The controller's, apart from its watches and its Lease."""

    writes: int = 0
    reads: int = 0


def counting_schemas() -> list[Json]:
    """They take what stores nothing out of the shipped FlowSchemas, which then count writes."""
    return [
        _schema("bench-reads", ["get", "list"]),
        _schema("bench-watches", ["watch"]),
        _schema("bench-permission-checks", ["create"], "authorization.k8s.io"),
    ]


async def requests(client: Client, since: Requests | None = None) -> Requests:
    metrics = await client.request("GET", "/metrics", raw=True)
    counts = _by_schema(metrics)
    # The controller's first pod is a dry run. It stores nothing, but no FlowSchema can tell.
    dry_runs = sum(int(float(count)) for count in _DRY_RUNS.findall(metrics))
    writes = counts["agent-sandbox-claims"] + counts["agent-sandbox-bulk"] - dry_runs
    since = since or Requests()
    return Requests(writes - since.writes, counts["bench-reads"] - since.reads)


async def dispatched(client: Client) -> Counter[str]:
    """The API server's count of requests, by FlowSchema."""
    return _by_schema(await client.request("GET", "/metrics", raw=True))


def _by_schema(metrics: bytes) -> Counter[str]:
    counts: Counter[str] = Counter()
    for schema, count in _DISPATCHED.findall(metrics):
        counts[schema.decode()] += int(float(count))
    return counts


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(pid: int) -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def resident_mebibytes(pid: int) -> float:
    [kibibytes] = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def growth_meter(pid: int) -> Callable[[], float]:
    """Return a function that says by how many MiB the peak has exceeded what it uses now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = peak_mebibytes(pid)
    return lambda: peak_mebibytes(pid) - before


def process_in(pod_uid: str, program: str) -> int:
    """Of a real pod."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            in_pod = pod_uid in (process / "cgroup").read_text()
            if in_pod and program.encode() in (process / "cmdline").read_bytes():
                return int(process.name)
    raise AssertionError(f"the pod {pod_uid} runs no {program}")


def _schema(name: str, verbs: list[str], group: str = "*") -> Json:
    everything = {
        "apiGroups": [group],
        "resources": ["*"],
        "namespaces": ["*"],
        "clusterScope": True,
    }
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": NAME, "namespace": NAMESPACE}}
    spec = {
        "priorityLevelConfiguration": {"name": "agent-sandbox-bulk"},
        "matchingPrecedence": 955,  # after the Lease's
        "distinguisherMethod": {"type": "ByNamespace"},
        "rules": [{"subjects": [account], "resourceRules": [{**everything, "verbs": verbs}]}],
    }
    return manifest("flowcontrol.apiserver.k8s.io/v1", "FlowSchema", {"name": name}, spec=spec)
