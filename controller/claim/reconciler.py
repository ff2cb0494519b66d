"""Reconcile a claim: expire it, bind it, or keep it in step with its Sandbox."""

from api import Key, NetworkPolicy, Sandbox, SandboxClaim, SandboxTemplate, SandboxWarmPool
from api.model import Json
from api.sandboxes import names
from api.sandboxes.claim import FATAL_REASONS
from api.sandboxes.snapshot import AWAITING
from controller import (
    Cache,
    Context,
    Controller,
    Manager,
    Permission,
    ReconcileError,
    WaitingError,
    compat,
)
from controller.claim.binding import Binder, delete_surplus
from controller.claim.desired import bound_patch
from controller.claim.expiry import deadline_of, expire
from controller.claim.giving_up import as_its_caller_needs
from controller.claim.latency import annotations_patch
from controller.claim.policy_selection import changed_policy
from controller.claim.status import failed, mirrored, ready_condition_of, unbound, unready
from controller.claim.time_to_live import lifecycle_patch
from controller.claim.upgrade import upgrade_if_requested
from controller.claim.watches import watches
from controller.podsecurity.pod_metadata import check_pod_metadata
from controller.podsecurity.sandbox_policy import pending_policy_condition
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.templates.lookup import active_template, template_key_of
from workqueue import Priority

_STARTING = ("", "DependenciesNotReady", "SandboxMissing", "SandboxNotReady", AWAITING)
_MODES = ("Running", "Suspended")


class ClaimReconciler:
    """Gives each claim exactly one Sandbox, and mirrors that Sandbox's status in the claim's."""

    def __init__(self, settings: Settings, manager: Manager) -> None:
        self._settings = settings
        self._binder = Binder(settings, manager)

    def controller(self) -> Controller[SandboxClaim]:
        return Controller(
            SandboxClaim,
            self.reconcile,
            on_error=_report,
            owns=[Sandbox],
            watches=watches(self._settings.policies),
            permissions=[
                Permission(SandboxClaim, "patch", "delete"),
                Permission(NetworkPolicy, "delete"),
            ],
            workers=self._settings.claim_workers,
            sharded=True,
            priority=_priority,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            events=self._settings.claim_events,
        )

    async def reconcile(self, claim: SandboxClaim, ctx: Context) -> None:
        with self._settings.tracer.span("ReconcileSandboxClaim", claim):
            if deadline := deadline_of(claim):
                if ctx.now >= deadline:
                    return await expire(claim, ctx)
                ctx.wake_at(deadline)
            try:
                await self._serve(claim, ctx)
            except WaitingError as error:
                if failed(claim, error, ctx.cache, ctx.now) == claim.status:
                    raise
                # Clients give up when they see one, so a stale cache must never be its cause.
                await _fetch_pool_and_template(claim, ctx)
                await self._serve(claim, ctx)

    async def _serve(self, claim: SandboxClaim, ctx: Context) -> None:
        if claim.sandbox_key is None:
            await self._bind(claim, ctx)
        elif sandbox := await _bound_sandbox(claim, claim.sandbox_key, ctx):
            try:
                await self._keep_in_step(claim, sandbox, ctx)
            finally:
                await delete_surplus(claim, ctx)
        else:
            # A write of its own, so that the loss shows, and the next commit starts from unbound.
            lost = unready(claim, "SandboxMissing", "Sandbox does not exist", ctx.now)
            await ctx.set_status(claim, unbound(lost), if_unchanged=True)
            ctx.warn(claim, "SandboxMissing", f'Sandbox "{claim.sandbox_key.name}" is gone')

    async def _bind(self, claim: SandboxClaim, ctx: Context) -> None:
        check_pod_metadata(claim, self._settings.metadata_domains)
        if claim.status.is_true("Finished") and claim.status.reason("Ready") == "SandboxMissing":
            return  # finished work does not run again just because its Sandbox was removed
        await self._binder.bind(claim, ctx)
        if ctx.latest(claim).ready:
            ctx.defer()  # all that the next reconcile has left to do

    async def _keep_in_step(self, claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> None:
        if limited := lifecycle_patch(claim, sandbox, ctx.now):
            await _limit(claim, limited, ctx)
            return  # the edit brings another reconcile, which knows the deadline
        await _apply_requested_mode(claim, sandbox, ctx)
        check_pod_metadata(claim, self._settings.metadata_domains, sandbox)
        template = active_template(ctx.cache, template_key_of(sandbox, ctx.cache))
        await upgrade_if_requested(claim, sandbox, template, self._settings, ctx)
        sandbox = ctx.latest(sandbox)
        patch = {} if sandbox.deleting else bound_patch(claim, sandbox, template)
        if chosen := changed_policy(claim, sandbox, template, ctx.cache):
            await ctx.patch(sandbox, {"metadata": {"labels": {names.POLICY: chosen}}})
        try:
            await ctx.patch(sandbox, patch)
        finally:
            ready = pending_policy_condition(ctx.latest(sandbox), ctx.cache)
            ready = as_its_caller_needs(claim, ready or ready_condition_of(sandbox), ctx)
            claim = await ctx.set_status(
                claim, mirrored(claim, sandbox, ctx.now, ready), if_unchanged=True
            )
        annotations = claim.ready and annotations_patch(claim, sandbox, ctx.cache, self._settings)
        if annotations and not ctx.defer():
            if not ctx.writes.versions:
                ctx.ignore_own_writes()  # nothing follows from these
            await ctx.patch(claim, annotations)
        if template:
            await compat.delete_claim_network_policy(claim, sandbox, template, self._settings, ctx)


async def _report(claim: SandboxClaim, error: ReconcileError, ctx: Context) -> None:
    status = failed(claim, error, ctx.cache, ctx.now)
    if not claim.sandbox_key and (ready := status.condition("Ready")):
        told = as_its_caller_needs(claim, ready, ctx)
        status = unready(claim, told.reason, told.message, ctx.now)
    await ctx.set_status(claim, status, if_unchanged=True)


def _priority(claim: SandboxClaim, cache: Cache) -> Priority:
    return Priority.HIGH if claim.status.reason("Ready") in _STARTING else Priority.NORMAL


async def _bound_sandbox(claim: SandboxClaim, key: Key, ctx: Context) -> Sandbox | None:
    """From the cache, unless that would mean reporting a loss or a fatal reason."""
    sandbox = ctx.cache.get(Sandbox, key)
    reason = sandbox.status.reason("Ready") if sandbox else ""
    newly_fatal = reason in FATAL_REASONS and reason != claim.status.reason("Ready")
    if sandbox is None or not sandbox.controlled_by(claim) or newly_fatal:
        sandbox = await ctx.fetch(Sandbox, key)
    return sandbox if sandbox and sandbox.controlled_by(claim) else None


async def _limit(claim: SandboxClaim, patch: Json, ctx: Context) -> None:
    end = (await ctx.patch(claim, patch)).spec.lifecycle.shutdown_time
    if claim.spec.lifecycle.shutdown_time and end:
        note = f"Its pool's {names.MAX_TTL} ends the claim at {end.isoformat()}"
        ctx.warn(claim, "LifetimeLimited", note)


async def _apply_requested_mode(claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> None:
    """Suspend or resume for a user who may write the claim, but no Sandbox.

    The request is then removed, so that it never undoes a later edit of the Sandbox.
    """
    if (mode := claim.annotations.get(names.REQUESTED_MODE)) is None:
        return
    if mode in _MODES:
        await ctx.patch(sandbox, {"spec": {"operatingMode": mode}})
    else:
        ctx.warn(claim, "InvalidRequest", f"{names.REQUESTED_MODE} must be {' or '.join(_MODES)}")
    await ctx.patch(claim, {"metadata": {"annotations": {names.REQUESTED_MODE: None}}})


async def _fetch_pool_and_template(claim: SandboxClaim, ctx: Context) -> None:
    """One that was created or fixed a moment ago may not be in the cache yet."""
    if claim.sandbox_key and (sandbox := ctx.cache.get(Sandbox, claim.sandbox_key)):
        await ctx.fetch(SandboxTemplate, template_key_of(sandbox, ctx.cache))
    elif pool := await ctx.fetch(SandboxWarmPool, claim.pool_key):
        await ctx.fetch(SandboxTemplate, pool.template_key)
