"""Pool sizes, counted when Prometheus asks."""

import collections
from collections.abc import Iterable

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from api import Sandbox, SandboxWarmPool
from controller.runtime.manager import Manager

_POOL = ("namespace", "warmpool_name", "sandbox_template")
_STATES = ("ready", "pending", "succeeded", "failed")
_STATE_BY_REASON = {"PodSucceeded": "succeeded", "PodFailed": "failed"}


class PoolMetrics(Collector):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        manager.metrics.registry.register(self)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        size = GaugeMetricFamily(
            "agent_sandbox_warmpool_size", "Unclaimed members", labels=(*_POOL, "sandbox_status")
        )
        desired = GaugeMetricFamily("agent_sandbox_warmpool_desired", "spec.replicas", labels=_POOL)
        cache = self._manager.cache
        for pool in cache.list(SandboxWarmPool) if self._manager.working.is_set() else ():
            labels = (pool.namespace, pool.name, pool.template_key.name)
            members = (m for m in cache.owned_by(pool, Sandbox) if not m.deleting)
            counts = collections.Counter(map(_state, members))
            for state in _STATES:
                size.add_metric((*labels, state), counts[state])
            desired.add_metric(labels, pool.spec.replicas)
        return [size, desired]


def _state(member: Sandbox) -> str:
    return (
        "ready" if member.ready else _STATE_BY_REASON.get(member.status.reason("Ready"), "pending")
    )
