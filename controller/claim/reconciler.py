"""One pass over a claim: expire it, bind it, or keep it in step with its Sandbox."""

from datetime import timedelta

from api import (
    Condition,
    Key,
    NetworkPolicy,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    SandboxWarmPool,
)
from api.sandboxes import names
from api.sandboxes.claim import FATAL_REASONS, SandboxClaimStatus
from controller import Cache, Context, Controller, Permission, RetryError
from controller.claim.binding import Binder, delete_surplus
from controller.claim.desired import bound_patch
from controller.claim.expiry import deadline_of, expire
from controller.claim.latency import Timeline
from controller.claim.pod_metadata import check_requested
from controller.claim.policy_selection import changed_choice
from controller.claim.rejection import Rejection
from controller.claim.status import mirrored, unbound, unready
from controller.claim.suspension import apply_requested_mode
from controller.claim.warm_index import Stock
from controller.claim.watches import watches
from controller.podsecurity.sandbox_policy import pending_policy_condition
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.templates.desired import is_managed
from controller.templates.isolation import is_in_force
from controller.templates.lookup import active_template, template_key_of
from workqueue import Priority

# Nothing tells us when the operator's lists of allowed domains change.
_RECHECK_REJECTED = timedelta(seconds=60)
_RECHECK_LEFTOVER = timedelta(seconds=2)
_ON_ITS_WAY = ("", "DependenciesNotReady", "SandboxMissing", "SandboxNotReady")


class ClaimReconciler:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self.timeline = Timeline(settings, cache.track(SandboxClaim))
        self._binder = Binder(settings, Stock(cache.track(Sandbox)), self.timeline)

    def controller(self) -> Controller[SandboxClaim]:
        return Controller(
            SandboxClaim,
            self.reconcile,
            owns=[Sandbox],
            watches=watches(self._settings.policies),
            permissions=[
                Permission(SandboxClaim, "patch", "delete"),
                Permission(NetworkPolicy, "delete"),
            ],
            workers=self._settings.claim_workers,
            priority=_priority,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            events=self._settings.claim_events,
        )

    async def reconcile(self, claim: SandboxClaim, ctx: Context) -> None:
        with self._settings.tracer.span("ReconcileSandboxClaim", claim):
            if deadline := deadline_of(claim):
                if ctx.now >= deadline:
                    await expire(claim, ctx)
                    return
                ctx.wake_at(deadline)
            try:
                await self._serve_or_reject(claim, ctx)
            except RetryError as error:
                await ctx.set_status(
                    claim, unready(claim, error.reason, f"Error seen: {error}", ctx.now)
                )
                raise

    async def _serve_or_reject(self, claim: SandboxClaim, ctx: Context) -> None:
        try:
            await self._serve(claim, ctx)
            return
        except Rejection as rejection:
            ctx.wake_at(ctx.now + _RECHECK_REJECTED)
            if _rejected(claim, rejection, ctx) == claim.status:
                return
        await _refresh_sources(claim, ctx)
        try:
            await self._serve(claim, ctx)
        except Rejection as rejection:
            await ctx.set_status(claim, _rejected(claim, rejection, ctx))
            ctx.warn(claim, rejection.reason, str(rejection))

    async def _serve(self, claim: SandboxClaim, ctx: Context) -> None:
        if claim.sandbox_key is None:
            check_requested(claim, self._settings.metadata_domains)
            # Finished work does not run again just because its Sandbox was removed.
            if not (
                claim.status.holds("Finished") and claim.status.reason("Ready") == "SandboxMissing"
            ):
                await self._binder.bind(claim, ctx)
                if ctx.latest(claim).ready:
                    ctx.defer()  # all that the next pass has left to do
        elif sandbox := await _bound_sandbox(claim, claim.sandbox_key, ctx):
            try:
                await apply_requested_mode(claim, sandbox, ctx)
                check_requested(claim, self._settings.metadata_domains, sandbox)
                await self._keep_in_step(claim, sandbox, ctx)
            finally:
                await delete_surplus(claim, ctx)
        else:
            # A write of its own, so that the loss shows, and the next commit starts from unbound.
            lost = unready(claim, "SandboxMissing", "Sandbox does not exist", ctx.now)
            await ctx.set_status(claim, unbound(lost))
            ctx.warn(claim, "SandboxMissing", f'Sandbox "{claim.sandbox_key.name}" is gone')

    async def _keep_in_step(self, claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> None:
        template = active_template(ctx.cache, template_key_of(sandbox, ctx.cache))
        patch = {} if sandbox.deleting else bound_patch(claim, sandbox, template)
        if chosen := changed_choice(claim, sandbox, template, ctx.cache):
            await ctx.patch(sandbox, {"metadata": {"labels": {names.POLICY: chosen}}})
        try:
            await ctx.patch(sandbox, patch)
        finally:
            ready = pending_policy_condition(ctx.latest(sandbox), ctx.cache)
            claim = await ctx.set_status(claim, mirrored(claim, sandbox, ctx.now, ready))
        record = claim.ready and self.timeline.record(claim, warm=sandbox.launch_type == "warm")
        if record and not ctx.defer():
            await ctx.patch(claim, record)
        if template and is_managed(template):
            await self._delete_leftover_policy(claim, sandbox, template, ctx)

    async def _delete_leftover_policy(
        self, claim: SandboxClaim, sandbox: Sandbox, template: SandboxTemplate, ctx: Context
    ) -> None:
        """Early controllers gave each claim a policy. It can go once the template's applies."""
        policy = ctx.cache.get(NetworkPolicy, Key(claim.namespace, f"{claim.name}-network-policy"))
        if policy is None or not policy.controlled_by(claim):
            return
        labels = {pod.labels.get(names.TEMPLATE_HASH) for pod in ctx.cache.owned_by(sandbox, Pod)}
        selected = labels <= {names.name_hash(template.name)}
        if selected and is_in_force(template, ctx.cache, self._settings):
            await ctx.delete(policy)
        else:
            ctx.wake_at(ctx.now + _RECHECK_LEFTOVER)


def _priority(claim: SandboxClaim, cache: Cache) -> Priority:
    return Priority.HIGH if claim.status.reason("Ready") in _ON_ITS_WAY else Priority.NORMAL


def _rejected(claim: SandboxClaim, rejection: Rejection, ctx: Context) -> SandboxClaimStatus:
    """A bound claim still follows its Sandbox, or its addresses would go stale and its TTL stop."""
    sandbox = claim.sandbox_key and ctx.cache.get(Sandbox, claim.sandbox_key)
    if not sandbox:
        return unready(claim, rejection.reason, str(rejection), ctx.now)
    return mirrored(
        claim, sandbox, ctx.now, Condition.false("Ready", rejection.reason, str(rejection))
    )


async def _bound_sandbox(claim: SandboxClaim, key: Key, ctx: Context) -> Sandbox | None:
    """From the cache, unless that would mean reporting a loss or a fatal reason."""
    sandbox = ctx.cache.get(Sandbox, key)
    reason = sandbox.status.reason("Ready") if sandbox else ""
    newly_fatal = reason in FATAL_REASONS and reason != claim.status.reason("Ready")
    if sandbox is None or not sandbox.controlled_by(claim) or newly_fatal:
        sandbox = await ctx.fetch(Sandbox, key)
    return sandbox if sandbox and sandbox.controlled_by(claim) else None


async def _refresh_sources(claim: SandboxClaim, ctx: Context) -> None:
    """A pool or template that was created or fixed a moment ago may not be in the cache yet."""
    if claim.sandbox_key and (sandbox := ctx.cache.get(Sandbox, claim.sandbox_key)):
        await ctx.fetch(SandboxTemplate, template_key_of(sandbox, ctx.cache))
    elif pool := await ctx.fetch(SandboxWarmPool, claim.pool_key):
        await ctx.fetch(SandboxTemplate, pool.template_key)
