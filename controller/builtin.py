"""Add the sandbox controllers to a manager."""

import functools
import platform
from dataclasses import replace

from api import Key, Sandbox, SandboxTemplate, SandboxWarmPool
from api.version import VERSION, revision
from controller import Cache, Manager
from controller.autoscaler.reconciler import Autoscaler
from controller.claim.latency import time_startups
from controller.claim.metrics import ClaimMetrics
from controller.claim.reconciler import ClaimReconciler
from controller.cluster_ranges import ClusterRanges
from controller.hibernation.metrics import HibernationMetrics
from controller.hibernation.reconciler import HibernationReconciler
from controller.hibernation.retention import retention_controllers
from controller.networkpolicy.reconciler import NetworkPolicyReconciler
from controller.policy.reconciler import PolicyReconciler
from controller.process.metrics import Labels
from controller.sandbox.metrics import SandboxMetrics
from controller.sandbox.reconciler import SandboxReconciler
from controller.secretaccess.reconciler import secret_access_controller
from controller.settings import Settings
from controller.shortform.reconciler import ShortFormReconciler
from controller.snapshot.forks import ForkReconciler
from controller.snapshot.rollbacks import RollbackReconciler
from controller.snapshot.seeding import seeding_controller
from controller.snapshot.snapshots import SnapshotReconciler
from controller.template.reconciler import TemplateReconciler
from controller.warmpool.metrics import export_pool_metrics
from controller.warmpool.reconciler import PoolReconciler


def add_sandbox_controllers(manager: Manager, settings: Settings | None = None) -> None:
    """After this, add controllers of your own to the same manager to share its cache."""
    settings, cache = replace(settings or Settings(), cluster_ranges=ClusterRanges()), manager.cache
    settings.cluster_ranges.follow(cache, settings.range_sources)
    _export_build_info(manager)
    manager.add(SandboxReconciler(settings, manager).controller())
    SandboxMetrics(manager)
    manager.metrics.retirement.is_orphaned = functools.partial(_is_orphaned, cache)
    if settings.policies or settings.extensions:
        manager.add(NetworkPolicyReconciler(settings).controller())
    if settings.policies:
        manager.add(PolicyReconciler(settings).controller())
        manager.add(secret_access_controller(settings))
        manager.add(ShortFormReconciler(settings).controller())
    if settings.policies and settings.hibernation:
        manager.add(HibernationReconciler(settings, cache).controller())
        for controller in retention_controllers():
            manager.add(controller)
        HibernationMetrics(manager)
    if settings.policies and settings.hibernation and settings.snapshots:
        for reconciler in (SnapshotReconciler, ForkReconciler, RollbackReconciler):
            manager.add(reconciler(settings).controller())
        manager.add(seeding_controller(settings))
    if not settings.extensions:
        return
    time_startups(manager)
    manager.add(ClaimReconciler(settings, manager).controller())
    manager.add(PoolReconciler(settings).controller())
    manager.add(Autoscaler(manager).controller())
    manager.add(TemplateReconciler(settings).controller())
    ClaimMetrics(manager)
    export_pool_metrics(manager, settings)


def _is_orphaned(cache: Cache, metric: str, labels: Labels) -> bool:
    """Whether the pool or template that a series names is gone, or else every Sandbox near it."""
    namespace, template = labels.get("namespace"), labels.get("sandbox_template")
    if not metric.startswith("agent_sandbox_") or template is None:
        return False
    if namespace and (pool := labels.get("warmpool_name")):
        pools = cache.tracked(SandboxWarmPool)
        if pools and pools.store.get(Key(namespace, pool)) is None:
            return True
    if template != "__unknown__" and cache.tracked(SandboxTemplate):
        if namespace:
            return cache.track(SandboxTemplate).store.get(Key(namespace, template)) is None
        return not cache.lookup(SandboxTemplate, _by_name, template)
    return namespace is not None and not cache.list(Sandbox, namespace)


def _by_name(template: SandboxTemplate) -> tuple[str]:
    return (template.name,)


def _export_build_info(manager: Manager) -> None:
    labels = {
        "git_version": f"v{VERSION}",
        "git_commit": revision(),
        "build_date": "unknown",
        "go_version": "none",  # kept so that queries which name it still match
        "compiler": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": f"{platform.system().lower()}/{platform.machine()}",
    }
    manager.metrics.gauge("agent_sandbox_build_info", "Always 1", *labels).labels(**labels).set(1)
