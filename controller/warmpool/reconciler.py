"""Reconcile a pool: count its members, add and remove, then report."""

import contextlib
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cachetools import LRUCache

from api import (
    ApiError,
    Conflict,
    Invalid,
    Key,
    NotFound,
    Pod,
    Sandbox,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
    Unavailable,
)
from api.clock import later, time_span
from api.mergepatch import changes
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.warmpool import SandboxWarmPoolStatus
from controller import (
    Cache,
    Context,
    Controller,
    Permission,
    Watch,
    reported_as,
    slow_start,
)
from controller.networkrules.dns import predates_sandbox_dns
from controller.podsecurity.pod_names import may_share_rules
from controller.podsecurity.sandbox_policy import (
    by_policy,
    fixed_rules_of,
    policy_of,
    verified_rules,
)
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.templates.lookup import active_template, pools_of
from controller.templates.staleness import Revision, revision_of
from controller.warmpool.desired import is_offered, member_selector, membership_labels, new_member
from controller.warmpool.events import announce, current_warnings, describe
from controller.warmpool.plan import Member, Plan, due_ready_by, plan
from controller.warmpool.preemption import (
    Preemption,
    Refusal,
    competes,
    refusal_watches,
    refusals_in,
)
from controller.warmpool.state import PoolState
from workqueue import Priority

_COUNTS_LAG_SECONDS = 1.0
# One reconcile makes hundreds of writes, each of which gives way to claims.
_TIMEOUT_SECONDS = 600.0
# Some fifty times what a member adds to a reconcile.
_REST_SECONDS_PER_MEMBER = 0.0005


class PoolReconciler:
    """Keeps `replicas` unclaimed Sandboxes ready, and never deletes one that was claimed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._preemptions: MutableMapping[str, Preemption] = LRUCache(maxsize=1024)

    def controller(self) -> Controller[SandboxWarmPool]:
        policies = [Watch(SandboxPolicy, _pools_under)] if self._settings.policies else []
        return Controller(
            SandboxWarmPool,
            self.reconcile,
            owns=[Sandbox],
            watches=[Watch(SandboxTemplate, pools_of), Watch(Pod), *policies, *refusal_watches()],
            permissions=[Permission(Pod, "delete")],
            workers=self._settings.pool_workers,
            priority=lambda pool, cache: Priority.LOW,
            rest_seconds=_rest_seconds,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            timeout_seconds=_TIMEOUT_SECONDS,
        )

    async def reconcile(self, pool: SandboxWarmPool, ctx: Context) -> None:
        state = ctx.state(pool, PoolState, self._settings, ctx.clock)
        template = active_template(ctx.cache, pool.template_key)
        revision = revision_of(template, ctx.cache, self._settings) if template else None
        try:
            await _Scaling(pool, revision, state, self._preemptions, self._settings, ctx).run()
        except Exception:  # the counts matter most when scaling has failed
            await ctx.set_status(pool, _status(pool, revision, ctx))
            raise
        status = _status(pool, revision, ctx)
        if not (_is_transient(pool, status) and ctx.defer(_COUNTS_LAG_SECONDS)):
            await ctx.set_status(pool, status)


@dataclass
class _Scaling:
    """The writes of one reconcile. `plan` decides them."""

    pool: SandboxWarmPool
    revision: Revision | None
    state: PoolState
    preemptions: MutableMapping[str, Preemption]
    settings: Settings
    ctx: Context
    _checks: list[datetime] = field(default_factory=list)

    async def run(self) -> None:
        members, planned = self._plan()
        if planned.add and not self.state.counted_live:
            # An earlier leader's last creates may not have reached our cache yet.
            await self.ctx.fetch_all(Sandbox, self.pool.namespace, member_selector(self.pool))
            self.state.counted_live = True
            members, planned = self._plan()
        self._warn(members)
        self.state.refill_limit.observe(len(members), self._replicas)
        self.state.backoff.observe(
            self.revision.content_hash if self.revision else "", members, self.ctx.now
        )
        if refusals := self._refusals(members):
            await self._preempt(refusals, members)
            members, planned = self._plan()
            planned = Plan(remove=planned.remove)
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
        return time_span(own or self.settings.pool_readiness_grace_seconds)

    def _plan(self) -> tuple[list[Member], Plan]:
        owned = self.ctx.cache.owned_by(self.pool, Sandbox)
        members = [self._assess(sandbox) for sandbox in owned if not sandbox.deleting]
        if self._checks:
            self.ctx.wake_at(min(self._checks))
        terminating = len(owned) - len(members)
        return members, plan(self._replicas, members, terminating, self.pool.recreates)

    def _assess(self, sandbox: Sandbox) -> Member:
        if self.revision and self._is_unfit(sandbox, policy_named_by(self.revision.template)):
            return Member(sandbox, unfit=True)
        stale = self.revision is not None and self.revision.outdates(sandbox)
        if (due := due_ready_by(sandbox, self._grace)) is None:
            return Member(sandbox, stale)
        if not stale:
            due = later(due, self.state.backoff.extra_grace)
        overdue = due <= self.ctx.now
        recheck = self.ctx.now + timedelta(seconds=self.settings.pool_recheck_seconds)
        self._checks.append(recheck if overdue else due)
        pods = self.ctx.cache.owned_by(sandbox, Pod)
        troubled = any(p.trouble or (p.status.phase == "Running" and not p.ready) for p in pods)
        awaits_files = names.AWAITING_FILES in sandbox.annotations
        return Member(sandbox, stale, overdue, troubled or awaits_files)

    def _is_unfit(self, member: Sandbox, name: str | None) -> bool:
        pods = self.ctx.cache.owned_by(member, Pod)
        if policy_named_by(member) != name or any(
            may_share_rules(pod.name, self.settings) for pod in pods
        ):
            return True
        if (policy := policy_of(member, self.ctx.cache)) is None:
            return False
        return any(
            predates_sandbox_dns(pod)
            or verified_rules(pod) not in ("", fixed_rules_of(policy.spec))
            for pod in pods
        )

    def _refusals(self, members: list[Member]) -> list[Refusal]:
        """Of others in the namespace, for quota that our members use or would use."""
        if not (refusals := refusals_in(self.pool.namespace, self.ctx.cache)):
            self.preemptions.pop(self.pool.namespace, None)
            return []
        specs = [m.sandbox.spec for m in members] + ([self.revision.spec] if self.revision else [])
        shortages = {refusal.resources for refusal in refusals}
        ours = {short for short in shortages if any(competes(spec, short) for spec in specs)}
        return [refusal for refusal in refusals if refusal.resources in ours]

    async def _preempt(self, refusals: list[Refusal], members: list[Member]) -> None:
        preemption, ctx = self.preemptions.setdefault(self.pool.namespace, Preemption()), self.ctx
        first = refusals[0].obj

        async def delete(member: Member) -> None:
            pods = ctx.cache.owned_by(member.sandbox, Pod)
            try:  # in the foreground, so that it is seen for as long as it holds any quota
                await ctx.delete_if_unchanged(member.sandbox, "Foreground")
            except ApiError:
                preemption.spared(member)
                raise
            note = f'Giving up members, and adding none, while {first.info.kind} "{first.name}"'
            ctx.warn(self.pool, "WarmPoolPreempted", f"{note} waits for quota")
            for pod in pods:  # it has no work to finish, and someone waits
                with contextlib.suppress(ApiError):
                    await ctx.client.delete(pod, grace_seconds=1)

        await slow_start(delete, preemption.choose(members, refusals, ctx))
        for waiting in preemption.elsewhere:
            with contextlib.suppress(Conflict, NotFound):  # then it has been woken anyway
                await ctx.touch(waiting)

    def _warn(self, members: list[Member]) -> None:
        warnings = current_warnings(
            self.pool, self._replicas, members, self._grace, bool(self.revision)
        )
        announce(self.pool, self.state.warnings, warnings, self.ctx)
        self.state.warnings = set(warnings)

    async def _remove(self, leaving: Sequence[Member], members: list[Member]) -> None:
        async def remove(member: Member) -> None:
            # Conditional on the version that showed it as ours: it may just have been claimed.
            await self.ctx.delete_if_unchanged(member.sandbox)
            if member.broken:
                self.state.backoff.replaced(member, members)
                self.ctx.warn(self.pool, "WarmPoolMemberReplaced", describe(member))

        await slow_start(remove, leaving)

    async def _add(self, revision: Revision, wanted: int) -> None:
        state, namespace = self.state, self.pool.namespace
        state.unconfirmed_names -= {
            name
            for name in state.unconfirmed_names
            if self.ctx.cache.get(Sandbox, Key(namespace, name))
        }
        allowed = state.refill_limit.allow(wanted)
        if allowed < wanted:
            self.ctx.wake_at(self.ctx.now + timedelta(seconds=state.refill_limit.wait()))
        await slow_start(self._create, [revision] * allowed)

    async def _create(self, revision: Revision) -> None:
        name = self.state.next_name(self.pool)
        member = new_member(self.pool, revision, name, self.settings.pool_eviction)
        try:
            with reported_as("FailedCreate", terminal=(Invalid,)):
                await self.ctx.create(member)
        except Unavailable:
            self.state.unconfirmed_names.add(name)
            raise

    async def _restore_labels(self, members: list[Member]) -> None:
        wanted = membership_labels(self.pool)
        for member in members:
            if altered := changes(member.sandbox.labels, wanted):
                await self.ctx.patch(member.sandbox, {"metadata": {"labels": altered}})


def _pools_under(policy: SandboxPolicy, cache: Cache) -> list[Key]:
    templates = cache.lookup(SandboxTemplate, by_policy, policy.key)
    return [pool for template in templates for pool in pools_of(template, cache)]


def _rest_seconds(pool: SandboxWarmPool) -> float:
    """Each change to a member wakes the pool, and each reconcile looks at every member."""
    return min(_COUNTS_LAG_SECONDS, pool.status.replicas * _REST_SECONDS_PER_MEMBER)


def _is_transient(pool: SandboxWarmPool, status: SandboxWarmPoolStatus) -> bool:
    """A dip that the refill makes good in time is never written."""
    follows_an_edit = status.observed_generation != pool.status.observed_generation
    full = status.replicas == status.ready_replicas == pool.spec.replicas
    return status != pool.status and not (follows_an_edit or full)


def _status(
    pool: SandboxWarmPool, revision: Revision | None, ctx: Context
) -> SandboxWarmPoolStatus:
    active = [sandbox for sandbox in ctx.cache.owned_by(pool, Sandbox) if not sandbox.deleting]
    return SandboxWarmPoolStatus(
        replicas=len(active),
        ready_replicas=sum(each.ready and is_offered(each, pool, revision) for each in active),
        selector=str(member_selector(pool)),
        observed_generation=pool.metadata.generation,
    )
