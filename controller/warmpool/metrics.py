"""Pool sizes, counted when Prometheus asks."""

from api import Sandbox, SandboxWarmPool
from controller.runtime.manager import Manager

_POOL = ("namespace", "warmpool_name", "sandbox_template")
_STATES = ("ready", "pending", "succeeded", "failed")
_STATE_BY_REASON = {"PodSucceeded": "succeeded", "PodFailed": "failed"}


def export_pool_metrics(manager: Manager) -> None:
    def pools() -> list[SandboxWarmPool]:
        return manager.cache.list(SandboxWarmPool) if manager.working.is_set() else []

    def sizes() -> dict[tuple[str, ...], int]:
        counts = {(*_labels(pool), state): 0 for pool in pools() for state in _STATES}
        for pool in pools():
            for member in manager.cache.owned_by(pool, Sandbox):
                counts[*_labels(pool), _state(member)] += not member.deleting
        return counts

    def desired() -> dict[tuple[str, ...], int]:
        return {_labels(pool): pool.spec.replicas for pool in pools()}

    census = manager.metrics.census
    census("agent_sandbox_warmpool_size", "Unclaimed members", (*_POOL, "sandbox_status"), sizes)
    census("agent_sandbox_warmpool_desired", "The size that a pool should have", _POOL, desired)


def _labels(pool: SandboxWarmPool) -> tuple[str, ...]:
    return pool.namespace, pool.name, pool.template_key.name


def _state(member: Sandbox) -> str:
    return (
        "ready" if member.ready else _STATE_BY_REASON.get(member.status.reason("Ready"), "pending")
    )
