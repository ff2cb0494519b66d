"""Pool sizes, counted when Prometheus asks."""

from api import Sandbox, SandboxWarmPool
from controller import Manager
from controller.settings import Settings
from controller.templates.lookup import active_template
from controller.templates.staleness import revision_of
from controller.warmpool.desired import is_offered

_POOL = ("namespace", "warmpool_name", "sandbox_template")
_STATES = ("ready", "outdated", "pending", "succeeded", "failed")
_STATE_BY_REASON = {"PodSucceeded": "succeeded", "PodFailed": "failed"}


def export_pool_metrics(manager: Manager, settings: Settings) -> None:
    def pools() -> list[SandboxWarmPool]:
        return manager.cache.list(SandboxWarmPool) if manager.working.is_set() else []

    def sizes() -> dict[tuple[str, ...], int]:
        counts = {(*_labels(pool), state): 0 for pool in pools() for state in _STATES}
        for pool in pools():
            template = active_template(manager.cache, pool.template_key)
            revision = revision_of(template, manager.cache, settings) if template else None
            for member in manager.cache.owned_by(pool, Sandbox):
                state = _state(member, is_offered(member, pool, revision))
                counts[*_labels(pool), state] += not member.deleting
        return counts

    def desired() -> dict[tuple[str, ...], int]:
        return {_labels(pool): pool.spec.replicas for pool in pools()}

    census = manager.metrics.census
    census("agent_sandbox_warmpool_size", "Unclaimed members", (*_POOL, "sandbox_status"), sizes)
    census("agent_sandbox_warmpool_desired", "The size that a pool should have", _POOL, desired)


def _labels(pool: SandboxWarmPool) -> tuple[str, ...]:
    return pool.namespace, pool.name, pool.template_key.name


def _state(member: Sandbox, offered: bool) -> str:
    if member.ready:
        return "ready" if offered else "outdated"
    return _STATE_BY_REASON.get(member.status.reason("Ready"), "pending")
