"""Give a claim one Sandbox, and never the same Sandbox to two claims.

Two writes: take the Sandbox, then name it in the claim's status. The second is the commit. Each is
conditional on the version that was read, so this is safe with stale caches, crashes, and even a
second controller. docs/architecture.md lists the five guards that this rests on.
"""

import functools
import hashlib
from datetime import timedelta
from itertools import islice, takewhile

from api import (
    Forbidden,
    Invalid,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
)
from api.sandboxes import names
from api.sandboxes.command_env import must_start_cold
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import is_service_name, service_name, volume_key
from controller import Context, Manager, RetryError, WaitingError, reported_as
from controller.claim.desired import cold_sandbox, take_patch
from controller.claim.latency import Startup
from controller.claim.policy_selection import can_serve, check_variables, policy_for
from controller.claim.status import mirrored
from controller.claim.time_to_live import limits_of
from controller.claim.wait_queue import Wait, WaitQueue
from controller.claim.warm_index import WarmIndex
from controller.networkrules.dns import predates_sandbox_dns
from controller.networkrules.network_policy import may_move_to
from controller.podsecurity.pod_names import may_share_rules
from controller.podsecurity.sandbox_policy import pending_policy_condition
from controller.settings import Settings
from controller.templates.lookup import active_template, template_key_of
from controller.templates.staleness import revision_of

_LONGEST_NAME = 253


class Binder:
    """Takes a warm member from the claim's pool, or else creates a Sandbox from its template."""

    def __init__(self, settings: Settings, manager: Manager) -> None:
        self._settings = settings
        self._members = WarmIndex(manager.cache.track(Sandbox))
        self._is_ours = functools.partial(manager.reconciles, Sandbox)

    async def bind(self, claim: SandboxClaim, ctx: Context) -> None:
        """Bind a claim that was seen unbound, or leave it to wait for a member that is starting."""
        if taken := [s for s in ctx.cache.owned_by(claim, Sandbox) if not s.deleting]:
            # An earlier reconcile took it. A surplus delete may be in flight, and must now fail.
            await commit(claim, await ctx.touch(min(taken, key=lambda s: s.created)), ctx)
            return
        _require_free_name(claim, ctx)
        pool = ctx.cache.get(SandboxWarmPool, claim.pool_key)
        if pool is None or pool.deleting:
            raise WaitingError(
                "WarmPoolNotFound", f'SandboxWarmPool "{claim.pool_key.name}" not found'
            )
        template = active_template(ctx.cache, pool.template_key)
        if template is None and policy_named_by(claim) is not None:
            raise _no_template(pool)
        policy = policy_for(claim, template, ctx.cache)
        if not must_start_cold(claim) and await self._take_or_wait(
            claim, pool, template, policy, ctx
        ):
            return
        if template is None:
            raise _no_template(pool)
        check_variables(claim, template, policy)
        await self._start_cold(claim, pool, template, ctx)

    async def _take_or_wait(
        self,
        claim: SandboxClaim,
        pool: SandboxWarmPool,
        template: SandboxTemplate | None,
        policy: SandboxPolicy | None,
        ctx: Context,
    ) -> bool:
        """False if the claim is better off starting cold: no member is on its way for it."""
        queue, wait = ctx.state(pool, WaitQueue), self._wait_of(claim, ctx)
        queue.remove(claim)
        may_wait = ctx.now < wait.until
        ahead = queue.ahead_of(wait, ctx.cache, ctx.now) if may_wait else 0
        if ahead >= (available := self._members.count_available(pool)):
            ahead -= available
        elif member := self._pick(pool, template, policy, ctx):
            return await self._take(claim, member, pool, policy, ctx)
        # One that has no pod yet is no further than a cold start, and has a lower priority.
        starting = takewhile(lambda m: ctx.cache.owned_by(m, Pod), self._members.starting(pool))
        if not (may_wait and next(islice(starting, ahead, None), None)):
            return False
        queue.add(claim, wait)
        ctx.wake_at(wait.until)
        return True

    def _wait_of(self, claim: SandboxClaim, ctx: Context) -> Wait:
        startup = ctx.cache.state.find(claim, Startup)
        seen = startup.seen if startup else ctx.now
        grace = timedelta(seconds=self._settings.warm_candidate_grace_seconds)
        return Wait(seen, min(claim.created, seen) + grace)  # two machines' clocks

    def _pick(
        self,
        pool: SandboxWarmPool,
        template: SandboxTemplate | None,
        policy: SandboxPolicy | None,
        ctx: Context,
    ) -> Sandbox | None:
        def acceptable(member: Sandbox) -> bool:
            if (pod := _sound_pod_of(member, ctx)) is None or predates_sandbox_dns(pod):
                return False
            if may_share_rules(pod.name, self._settings):
                return False
            if template is None:  # each member keeps the policy that it has
                return not pool.recreates
            # The edit may be the very thing that an unready member lacks.
            must_be_current = pool.recreates or not pod.ready
            if must_be_current and revision_of(template, ctx.cache, self._settings).outdates(
                member
            ):
                return False
            return can_serve(member, policy, ctx.cache) and may_move_to(member, policy, ctx.cache)

        return self._members.best(pool, acceptable, self._is_ours)

    async def _take(
        self,
        claim: SandboxClaim,
        member: Sandbox,
        pool: SandboxWarmPool,
        policy: SandboxPolicy | None,
        ctx: Context,
    ) -> bool:
        template = active_template(ctx.cache, template_key_of(member, ctx.cache))
        patch = take_patch(claim, member, template, self._settings.tracer.context_for(claim))
        if policy:
            patch["metadata"].setdefault("labels", {})[names.POLICY] = policy.name
        if limits := limits_of(pool):
            patch["metadata"]["annotations"] = patch["metadata"].get("annotations", {}) | limits
        try:
            with self._members.reserved(member):
                sandbox = await ctx.patch(member, patch)  # fails if it changed since it was read
        except (Forbidden, Invalid) as error:
            ctx.warn(claim, "AdoptionRefused", f'Could not take Sandbox "{member.name}": {error}')
            return False
        await commit(claim, sandbox, ctx)
        ctx.event(
            claim,
            "SandboxAdopted",
            f'Adopted warm pool Sandbox "{sandbox.name}"',
            action="Adoption",
        )
        return True

    async def _start_cold(
        self, claim: SandboxClaim, pool: SandboxWarmPool, template: SandboxTemplate, ctx: Context
    ) -> None:
        cold = _usably_named(cold_sandbox(claim, template, self._settings, limits_of(pool)))
        try:
            with reported_as("ReconcilerError", "sandbox create error: ", retry=(Forbidden,)):
                sandbox = await ctx.create(cold)
        except Invalid as error:
            raise WaitingError("InvalidConfiguration", f"sandbox create error: {error}") from None
        await commit(claim, sandbox, ctx)
        ctx.event(
            claim, "SandboxProvisioned", f'Created Sandbox "{sandbox.name}"', action="Provisioning"
        )


async def commit(claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> None:
    """Fails unless the claim is still the version that was seen unbound."""
    ready = pending_policy_condition(sandbox, ctx.cache)
    await ctx.set_status(claim, mirrored(claim, sandbox, ctx.now, ready), if_unchanged=True)


async def delete_surplus(claim: SandboxClaim, ctx: Context) -> None:
    """Delete what lost races left with the claim. A tenant may have seen it, so no pool gets it."""
    for sandbox in ctx.cache.owned_by(claim, Sandbox):
        spare = sandbox.key != claim.sandbox_key and not sandbox.deleting
        if spare and await names_another(claim, sandbox, ctx):
            await ctx.delete_if_unchanged(sandbox)


async def names_another(claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> bool:
    """Read live, and after the Sandbox was: the cached claim may predate a commit to it."""
    live = await ctx.fetch(SandboxClaim, claim.key)
    return (
        live is not None and live.uid == claim.uid and live.sandbox_key not in (None, sandbox.key)
    )


def _no_template(pool: SandboxWarmPool) -> WaitingError:
    return WaitingError("TemplateNotFound", f'SandboxTemplate "{pool.template_key.name}" not found')


def _require_free_name(claim: SandboxClaim, ctx: Context) -> None:
    holder = ctx.cache.get(Sandbox, claim.key)
    if holder is not None and not holder.controlled_by(claim):
        raise RetryError(
            "ReconcilerError",
            f'sandbox "{holder.name}" is not controlled by claim "{claim.name}". Please use a'
            " different claim name or delete the sandbox manually",
        )


def _sound_pod_of(member: Sandbox, ctx: Context) -> Pod | None:
    """The pod is more up to date: the member's status follows it by a write."""
    match ctx.cache.owned_by(member, Pod):
        case [pod] if not (pod.deleting or pod.ended):
            return pod if pod.ready or not (pod.trouble or _was_ready(member)) else None
    return None


def _was_ready(member: Sandbox) -> bool:
    """One that is still starting will turn Ready. One that has stopped being so may never."""
    changed, scheduled = member.status.since("Ready"), member.status.since("PodScheduled")
    return member.ready or bool(changed and scheduled and changed > scheduled)


def _usably_named(cold: Sandbox) -> Sandbox:
    """It has its claim's name, unless no Service or PVC could be named after that."""
    volumes = (volume_key(cold, each).name for each in cold.spec.volume_claim_templates)
    if all(len(name) <= _LONGEST_NAME for name in volumes) and (
        not cold.spec.service or is_service_name(cold.name)
    ):
        return cold
    name = service_name(cold.name, hashlib.sha256(cold.name.encode()).hexdigest()[:10])
    return cold.replace(metadata=cold.metadata.replace(name=name))
