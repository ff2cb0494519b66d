"""One pass over a pool: count its members, add and remove, then report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from api import (
    Forbidden,
    Invalid,
    Key,
    NamespaceTerminating,
    Pod,
    Sandbox,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
    Unavailable,
)
from api.mergepatch import changes
from api.sandboxes.policy import policy_named_by
from api.sandboxes.warmpool import SandboxWarmPoolStatus
from controller.blueprint.lookup import live_template, pools_of
from controller.blueprint.staleness import Revision, Revisions
from controller.confinement.binding import by_policy, fixed_rules_of, live_policy, verified_rules
from controller.runtime.batches import slow_start
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, Watch
from controller.runtime.errors import RetryError, TerminalError
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.warmpool.members import member_selector, membership_labels, new_member
from controller.warmpool.memory import PoolMemory
from controller.warmpool.plan import Member, Plan, due_ready_by, plan
from controller.warmpool.warnings import announce, current_warnings, describe
from informers import Change, Informer
from workqueue import Priority

_COUNTS_LAG_SECONDS = 1.0
# One pass makes hundreds of writes, each of which gives way to claims.
_TIMEOUT_SECONDS = 600.0
# Some fifty times what a member adds to a pass.
_REST_SECONDS_PER_MEMBER = 0.0005


class PoolReconciler:
    def __init__(self, settings: Settings, pools: Informer[SandboxWarmPool]) -> None:
        self._settings = settings
        self._revisions = Revisions(settings)
        self._memories: dict[str, PoolMemory] = {}
        pools.subscribe(self._forget_deleted)

    def controller(self) -> Controller[SandboxWarmPool]:
        policies = [Watch(SandboxPolicy, _pools_under)] if self._settings.policies else []
        return Controller(
            SandboxWarmPool,
            self.reconcile,
            owns=[Sandbox],
            watches=[Watch(SandboxTemplate, pools_of), Watch(Pod), *policies],
            workers=self._settings.pool_workers,
            priority=lambda pool, cache: Priority.LOW,
            rest_seconds=_rest_seconds,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            timeout_seconds=_TIMEOUT_SECONDS,
        )

    async def reconcile(self, pool: SandboxWarmPool, ctx: Context) -> None:
        if pool.uid not in self._memories:
            self._memories[pool.uid] = PoolMemory(self._settings)
        template = live_template(ctx.cache, pool.template_key)
        revision = self._revisions.of(template) if template else None
        try:
            await _Round(pool, revision, self._memories[pool.uid], self._settings, ctx).play()
        except Exception:  # the counts matter most when a round has failed
            await ctx.set_status(pool, _status(pool, ctx))
            raise
        status = _status(pool, ctx)
        if not (_is_in_passing(pool, status) and ctx.defer(_COUNTS_LAG_SECONDS)):
            await ctx.set_status(pool, status)

    def _forget_deleted(self, change: Change[SandboxWarmPool]) -> None:
        if change.old and not change.new:
            self._memories.pop(change.old.uid, None)


@dataclass
class _Round:
    pool: SandboxWarmPool
    revision: Revision | None
    memory: PoolMemory
    settings: Settings
    ctx: Context
    _checks: list[datetime] = field(default_factory=list)

    async def play(self) -> None:
        members, planned = self._plan()
        if planned.add and not self.memory.counted_live:
            # An earlier leader's last creates may not have reached our cache yet.
            await self.ctx.fetch_all(Sandbox, self.pool.namespace, member_selector(self.pool))
            self.memory.counted_live = True
            members, planned = self._plan()
        self._warn(members)
        self.memory.pacing.observe(len(members), self._replicas)
        self.memory.strikes.observe(
            self.revision.content_hash if self.revision else "", members, self.ctx.now
        )
        try:
            await self._remove(planned.remove[: self.settings.pool_batch_size], members)
        finally:  # a member that cannot be deleted must not stop the refill
            if self.revision and planned.add:
                await self._add(self.revision, min(planned.add, self.settings.pool_batch_size))
        if not planned.remove:
            await self._restore_labels(members)

    @property
    def _replicas(self) -> int:
        return min(
            self.pool.spec.replicas, self.settings.pool_max_replicas or self.pool.spec.replicas
        )

    @property
    def _grace(self) -> timedelta:
        own = self.pool.spec.readiness_grace_period_seconds
        return timedelta(seconds=own or self.settings.pool_readiness_grace_seconds)

    def _plan(self) -> tuple[list[Member], Plan]:
        owned = self.ctx.cache.owned_by(self.pool, Sandbox)
        members = [self._assess(sandbox) for sandbox in owned if not sandbox.deleting]
        if self._checks:
            self.ctx.wake_at(min(self._checks))
        recreate = self.pool.spec.update_strategy.type == "Recreate"
        return members, plan(self._replicas, members, len(owned) - len(members), recreate)

    def _assess(self, sandbox: Sandbox) -> Member:
        if self.revision and self._is_unfit(sandbox, policy_named_by(self.revision.template)):
            return Member(sandbox, unfit=True)
        stale = self.revision is not None and self.revision.outdates(sandbox)
        if (due := due_ready_by(sandbox, self._grace)) is None:
            return Member(sandbox, stale)
        if not stale:
            due += self.memory.strikes.extra_grace
        overdue = due <= self.ctx.now
        recheck = self.ctx.now + timedelta(seconds=self.settings.pool_recheck_seconds)
        self._checks.append(recheck if overdue else due)
        troubled = any(pod.trouble for pod in self.ctx.cache.owned_by(sandbox, Pod))
        return Member(sandbox, stale, overdue, troubled)

    def _is_unfit(self, member: Sandbox, name: str | None) -> bool:
        if policy_named_by(member) != name:
            return True
        policy = name and live_policy(self.ctx.cache, Key(member.namespace, name))
        if not policy:
            return False
        started_under = {verified_rules(pod) for pod in self.ctx.cache.owned_by(member, Pod)}
        return not started_under <= {"", fixed_rules_of(policy.spec)}

    def _warn(self, members: list[Member]) -> None:
        warnings = current_warnings(
            self.pool, self._replicas, members, self._grace, bool(self.revision)
        )
        announce(self.pool, self.memory.warnings, warnings, self.ctx)
        self.memory.warnings = set(warnings)

    async def _remove(self, leaving: Sequence[Member], members: list[Member]) -> None:
        async def remove(member: Member) -> None:
            # Conditional on the version that showed it as ours: it may just have been claimed.
            await self.ctx.delete_if_unchanged(member.sandbox)
            if member.broken:
                self.memory.strikes.replaced(member, members)
                self.ctx.warn(self.pool, "WarmPoolMemberReplaced", describe(member))

        await slow_start(remove, leaving)

    async def _add(self, revision: Revision, wanted: int) -> None:
        memory, namespace = self.memory, self.pool.namespace
        memory.unanswered_names -= {
            name
            for name in memory.unanswered_names
            if self.ctx.cache.get(Sandbox, Key(namespace, name))
        }
        allowed = memory.pacing.allow(wanted)
        if allowed < wanted:
            self.ctx.wake_at(self.ctx.now + timedelta(seconds=memory.pacing.wait()))
        await slow_start(self._create, [revision] * allowed)

    async def _create(self, revision: Revision) -> None:
        name = self.memory.next_name(self.pool)
        try:
            await self.ctx.create(
                new_member(self.pool, revision, name, self.settings.pool_eviction)
            )
        except Unavailable:
            self.memory.unanswered_names.add(name)
            raise
        except NamespaceTerminating:
            raise
        except Forbidden as error:
            raise RetryError("FailedCreate", error.message) from None
        except Invalid as error:
            raise TerminalError("FailedCreate", error.message) from None

    async def _restore_labels(self, members: list[Member]) -> None:
        wanted = membership_labels(self.pool)
        for member in members:
            if altered := changes(member.sandbox.labels, wanted):
                await self.ctx.patch(member.sandbox, {"metadata": {"labels": altered}})


def _pools_under(policy: SandboxPolicy, cache: Cache) -> list[Key]:
    templates = cache.lookup(SandboxTemplate, by_policy, policy.key)
    return [pool for template in templates for pool in pools_of(template, cache)]


def _rest_seconds(pool: SandboxWarmPool) -> float:
    """Each change to a member wakes the pool, and each pass looks at every member."""
    return min(_COUNTS_LAG_SECONDS, pool.status.replicas * _REST_SECONDS_PER_MEMBER)


def _is_in_passing(pool: SandboxWarmPool, status: SandboxWarmPoolStatus) -> bool:
    """A dip that the refill makes good in time is never written."""
    answers_an_edit = status.observed_generation != pool.status.observed_generation
    full = status.replicas == status.ready_replicas == pool.spec.replicas
    return status != pool.status and not (answers_an_edit or full)


def _status(pool: SandboxWarmPool, ctx: Context) -> SandboxWarmPoolStatus:
    active = [sandbox for sandbox in ctx.cache.owned_by(pool, Sandbox) if not sandbox.deleting]
    return SandboxWarmPoolStatus(
        replicas=len(active),
        ready_replicas=sum(sandbox.ready for sandbox in active),
        selector=str(member_selector(pool)),
        observed_generation=pool.metadata.generation,
    )
