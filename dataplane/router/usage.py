"""What each sandbox and each namespace uses, as metrics and log lines.

Time comes from the watch on pods, and CPU and memory from kubelets. Nothing comes from a sandbox.
Every replica measures everything, so any one of them can die.
"""

import asyncio
import collections
import itertools
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import aiohttp
import structlog

from api import ApiError, Client, Key, Pod, Sandbox, SandboxClaim
from api.clock import utc_now
from dataplane.router.kubelets import Kubelets, Reading
from dataplane.router.metrics import RouterMetrics
from dataplane.router.resolver import BackendResolver
from dataplane.router.settings import Settings
from informers import Change

_SAMPLE_SECONDS = 10  # the kubelet's figures change no more often
_SAMPLES_BETWEEN_LOGS = 60
_NODES_AT_ONCE = 16
_FAILURES = (ApiError, aiohttp.ClientError, TimeoutError, KeyError, ValueError)


@dataclass
class _Run:
    """A sandbox's time in one pod, from when it was someone's."""

    sandbox: Key
    claim: str
    pod_uid: str
    since: datetime = field(default_factory=utc_now)
    counted_until: float = field(default_factory=time.monotonic)
    seconds: float = 0
    cpu_seconds: float = 0
    cpu_cores: float = 0
    memory_bytes: float = 0
    peak_memory_bytes: float = 0
    samples: int = 0


class UsageMeter:
    def __init__(
        self, client: Client, settings: Settings, resolver: BackendResolver, metrics: RouterMetrics
    ) -> None:
        self._client, self._settings, self._resolver = client, settings, resolver
        self._metrics, self._log = metrics, structlog.get_logger()
        self._runs: dict[Key, _Run] = {}
        self._readings: dict[str, Reading] = {}
        self._peaks: dict[str, float] = {}
        self._began, self._warned = utc_now(), False
        metrics.usage_of = self._series
        resolver.subscribe(self._note_change)

    async def run(self) -> None:
        async with aiohttp.ClientSession() as session:
            kubelets = Kubelets(self._client, self._settings, session)
            try:
                for count in itertools.count(1):
                    if self._settings.kubelet_account:
                        await self._sample(kubelets)
                    await asyncio.sleep(_SAMPLE_SECONDS)
                    for run in self._runs.values():
                        self._count_time(run)
                        if count % _SAMPLES_BETWEEN_LOGS == 0:
                            self._write(run, ended=False)
            finally:
                for run in self._runs.values():
                    self._write(run, ended=False)

    def _note_change(self, change: Change[Any]) -> None:
        obj = change.versions[-1]
        if (key := obj.controller_key(Sandbox) if isinstance(obj, Pod) else obj.key) is None:
            return
        running, run = self._resolver.running_pod(key), self._runs.get(key)
        if run and not (running and running[1].uid == run.pod_uid):
            self._write(self._runs.pop(key), ended=True)
        if running and key not in self._runs:
            claim = running[0].controller_key(SandboxClaim)
            self._runs[key] = _Run(key, claim.name if claim else "", running[1].uid)

    def _count_time(self, run: _Run) -> None:
        passed, run.counted_until = (now := time.monotonic()) - run.counted_until, now
        run.seconds += passed
        self._metrics.used_seconds.labels(run.sandbox.namespace).inc(passed)

    async def _sample(self, kubelets: Kubelets) -> None:
        """Pools' members too, so that a claim is not charged for what came before it."""
        on_node = collections.defaultdict(list)
        for pod in self._resolver.pods():
            if pod.spec.node_name and pod.status.phase == "Running":
                on_node[pod.spec.node_name].append(pod)
        present = {pod.uid for pods in on_node.values() for pod in pods}
        self._readings = {uid: last for uid, last in self._readings.items() if uid in present}
        kubelets.forget_all_but(set(on_node))
        slots = asyncio.Semaphore(_NODES_AT_ONCE)

        async def sample(node: str) -> None:
            async with slots:
                readings = await kubelets.read(node)
            for pod in on_node[node]:
                if reading := readings.get(pod.key):
                    self._note_reading(pod, reading)

        try:
            await kubelets.renew_token()
            failures = await asyncio.gather(*map(sample, on_node), return_exceptions=True)
        except _FAILURES as error:
            failures = [error]
        failure = next(filter(None, failures), None)
        if failure and not self._warned:
            self._log.warning("cannot read CPU and memory from a kubelet", error=str(failure))
        self._warned = bool(failure)
        for namespace, used in self._memory_by_namespace().items():
            self._peaks[namespace] = max(used, self._peaks.get(namespace, 0))

    def _note_reading(self, pod: Pod, new: Reading) -> None:
        if new.at < pod.created.timestamp():  # of an earlier pod of that name
            return
        start = Reading(pod.created.timestamp(), 0, 0) if pod.created >= self._began else new
        old, self._readings[pod.uid] = self._readings.get(pod.uid, start), new
        key = pod.controller_key(Sandbox)
        if key and (run := self._runs.get(key)) and run.pod_uid == pod.uid:
            spent = max(0, new.cpu_seconds - old.cpu_seconds)
            self._metrics.used_cpu.labels(key.namespace).inc(spent)
            run.cpu_seconds += spent
            run.cpu_cores = spent / (new.at - old.at) if new.at > old.at else run.cpu_cores
            run.memory_bytes, run.samples = new.memory_bytes, run.samples + 1
            run.peak_memory_bytes = max(run.peak_memory_bytes, new.memory_bytes)

    def _memory_by_namespace(self) -> dict[str, float]:
        used = collections.defaultdict[str, float](float)
        for run in self._runs.values():
            used[run.sandbox.namespace] += run.memory_bytes
        return used

    def _series(self, name: str) -> dict[tuple[str, ...], float]:
        """CPU and memory have none until they have been measured."""
        if name == "namespace_peak":
            return {(namespace,): peak for namespace, peak in self._peaks.items()}
        for run in self._runs.values() if name == "seconds" else ():
            self._count_time(run)
        runs = (run for run in self._runs.values() if run.samples or name == "seconds")
        return {(*run.sandbox, run.claim): getattr(run, name) for run in runs}

    def _write(self, run: _Run, *, ended: bool) -> None:
        self._count_time(run)
        measured = {
            "cpu_seconds": round(run.cpu_seconds, 3),
            "peak_memory_bytes": int(run.peak_memory_bytes),
        }
        self._log.info(
            "usage",
            namespace=run.sandbox.namespace,
            sandbox=run.sandbox.name,
            claim=run.claim,
            pod_uid=run.pod_uid,
            since=run.since.isoformat(),
            ended=ended,
            seconds=round(run.seconds, 3),
            **(measured if run.samples else {}),
        )
