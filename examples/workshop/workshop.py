"""Extends the sandbox kinds: a Workshop holds one SandboxClaim for each attendee.

It runs beside agent-sandbox-controller. Its webhook gives every claim a deadline, whoever makes it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated

from api import (
    Condition,
    LocalReference,
    Model,
    Resource,
    SandboxClaim,
    SandboxClaimSpec,
    Status,
    immutable,
    keyed_by,
    limits,
)
from controller import Admission, Context, Controller, Defaulter, Operator, child_of

DEFAULT_LIFE = timedelta(days=1)


class Attendee(Model):
    name: Annotated[str, limits(pattern="^[a-z]([-a-z0-9]{0,18}[a-z0-9])?$")]


class WorkshopSpec(Model):
    pool: Annotated[str, immutable()]
    """The SandboxWarmPool to claim from."""
    attendees: Annotated[Sequence[Attendee], keyed_by("name")]


class WorkshopStatus(Status):
    sandboxes: dict[str, str] | None = None
    """By attendee, each sandbox that is ready."""


class Workshop(Resource, group="training.example.com", version="v1"):
    spec: WorkshopSpec
    status: WorkshopStatus = WorkshopStatus()


async def reconcile(workshop: Workshop, ctx: Context) -> None:
    spec, claims = SandboxClaimSpec(warm_pool_ref=LocalReference(name=workshop.spec.pool)), {}
    for attendee in workshop.spec.attendees:
        metadata = child_of(workshop, f"{workshop.name}-{attendee.name}")
        claims[attendee.name] = await ctx.ensure(SandboxClaim(metadata=metadata, spec=spec))
    wanted = {claim.name for claim in claims.values()}
    for claim in ctx.cache.owned_by(workshop, SandboxClaim):
        if claim.name not in wanted:
            await ctx.delete(claim)

    ready = {name: claim.status.sandbox.name for name, claim in claims.items() if claim.ready}
    await ctx.set_status(workshop, WorkshopStatus(sandboxes=ready))
    verdict = Condition.true if len(ready) == len(claims) else Condition.false
    await ctx.set_condition(workshop, verdict("Ready", "Counted", f"{len(ready)} of {len(claims)}"))


async def give_a_deadline(claim: SandboxClaim, admission: Admission[SandboxClaim]) -> SandboxClaim:
    lifecycle = claim.spec.lifecycle
    if lifecycle.shutdown_time:
        return claim
    deadline = datetime.now(UTC).replace(microsecond=0) + DEFAULT_LIFE
    admission.warnings.append(f"this claim expires at {deadline}")
    spec = claim.spec.replace(lifecycle=lifecycle.replace(shutdown_time=deadline))
    return claim.replace(spec=spec)


operator = Operator(
    "workshop",
    crds=[Workshop],
    controllers=[Controller(Workshop, reconcile, owns=[SandboxClaim])],
    webhooks=[Defaulter(SandboxClaim, give_a_deadline, operations=["CREATE"])],
)

if __name__ == "__main__":
    operator.main()
