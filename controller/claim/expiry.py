"""The end of a claim's life."""

from datetime import datetime

from api import Sandbox, SandboxClaim
from api.clock import later, time_span
from controller import Context
from controller.claim.status import unbound, unready


def deadline_of(claim: SandboxClaim) -> datetime | None:
    lifecycle = claim.spec.lifecycle
    deadlines = [lifecycle.shutdown_time]
    finished = claim.status.since("Finished") if claim.status.is_true("Finished") else None
    if finished and lifecycle.ttl_seconds_after_finished is not None:
        deadlines.append(later(finished, time_span(lifecycle.ttl_seconds_after_finished)))
    return min(filter(None, deadlines), default=None)


async def expire(claim: SandboxClaim, ctx: Context) -> None:
    # The status goes first: clients must learn why before anything disappears.
    marked = await ctx.set_status(
        claim, unready(claim, "ClaimExpired", _message(claim, ctx), ctx.now), if_unchanged=True
    )
    if claim.status.reason("Ready") != "ClaimExpired":
        ctx.event(claim, "ClaimExpired", "Claim expired", action="Claim Expired")
    policy = claim.spec.lifecycle.shutdown_policy
    if policy == "Retain":
        await _release_sandboxes(marked, ctx)
        return
    await ctx.delete_if_unchanged(marked, "Background" if policy == "Delete" else "Foreground")
    ctx.event(claim, "ClaimExpired", f"Deleting Claim (ShutdownPolicy={policy})", action="Deleting")


async def _release_sandboxes(claim: SandboxClaim, ctx: Context) -> None:
    # By owner, not by status: a crash may have come between the take and the commit.
    running = [sandbox for sandbox in ctx.cache.owned_by(claim, Sandbox) if not sandbox.deleting]
    if running and await ctx.fetch(SandboxClaim, claim.key) != claim:
        return  # the deadline may have been postponed; the newer claim brings us back
    for sandbox in running:
        await ctx.delete_if_unchanged(sandbox)
    if claim.sandbox_key and ctx.cache.get(Sandbox, claim.sandbox_key) is None:
        await ctx.set_status(claim, unbound(claim.status), if_unchanged=True)


def _message(claim: SandboxClaim, ctx: Context) -> str:
    named = claim.sandbox_key and ctx.cache.get(Sandbox, claim.sandbox_key)
    if not named or named.controlled_by(claim):
        return "Claim expired. Sandbox cleanup initiated."
    return (
        f'Claim expired. sandbox not owned by this claim: sandbox "{named.name}" is not owned by'
        f' claim "{claim.name}"; deletion skipped.'
    )
