"""Reconcile a pool's size, as a HorizontalPodAutoscaler would: by writing `spec.replicas`."""

from api import Key, Sandbox, SandboxClaim, SandboxWarmPool
from api.sandboxes import names
from api.sandboxes.command_env import must_start_cold
from api.sandboxes.pool_options import autoscaling_in, fault_in
from controller import Context, Controller, Manager, Permission, RequeueAfter
from controller.autoscaler.demand import Demand
from informers import Change

# So that a burst makes a few writes, and not one for each claim.
_REST_SECONDS = 0.5


class Autoscaler:
    """Grows a pool at once, and shrinks it when a peak is `scale-down-after` old."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._pools = manager.cache.track(SandboxWarmPool).store
        manager.cache.track(SandboxClaim).subscribe(self._note_claim)
        manager.cache.track(Sandbox).subscribe(self._note_start)

    def controller(self) -> Controller[SandboxWarmPool]:
        return Controller(
            SandboxWarmPool,
            self.reconcile,
            name="autoscaler",
            when=_has_options,
            permissions=[Permission(SandboxWarmPool, "patch")],
            workers=2,
            rest_seconds=lambda pool: _REST_SECONDS,
            writes_status=False,
        )

    async def reconcile(self, pool: SandboxWarmPool, ctx: Context) -> RequeueAfter | None:
        if fault := fault_in(pool.annotations):
            ctx.warn(pool, "InvalidAnnotation", fault)
        bounds = None if fault else autoscaling_in(pool.annotations)
        if bounds is None:
            ctx.cache.state.pop(pool, Demand)
            return None
        now = ctx.clock.monotonic()
        demand = ctx.state(pool, Demand, pool.spec.replicas, now)
        needed, falls_in = demand.needed(now, bounds.scale_down_after.total_seconds())
        replicas = min(max(needed, bounds.min_replicas), bounds.max_replicas)
        if replicas != pool.spec.replicas:
            await ctx.patch(pool, {"spec": {"replicas": replicas}})
            ctx.log.info("resized", replicas=replicas, start_seconds=demand.start_seconds)
        return None if falls_in is None else RequeueAfter(falls_in)

    def _note_claim(self, change: Change[SandboxClaim]) -> None:
        claim = change.new
        if change.old or claim is None or claim.sandbox_key:
            return
        if (demand := self._demand_of(claim.pool_key)) is None or must_start_cold(claim):
            return
        if demand.note_claim(self._manager.clock.monotonic()):
            self._manager.enqueue(SandboxWarmPool, [claim.pool_key])

    def _note_start(self, change: Change[Sandbox]) -> None:
        old, new = change.old, change.new
        if old and new and new.ready and not old.ready:
            demand = self._demand_of(new.controller_key(SandboxWarmPool))
            if demand and (ready := new.status.since("Ready")):
                demand.note_start((ready - new.created).total_seconds())

    def _demand_of(self, key: Key | None) -> Demand | None:
        pool = self._pools.get(key) if key else None
        return self._manager.cache.state.find(pool, Demand) if pool else None


def _has_options(change: Change[SandboxWarmPool]) -> bool:
    versions = [pool.annotations for pool in change.versions]
    return any(names.MAX_REPLICAS in each or fault_in(each) for each in versions)
