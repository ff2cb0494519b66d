"""Make a claim, and see it served."""

import contextlib
from datetime import timedelta

from api import (
    AlreadyExists,
    ApiError,
    Forbidden,
    Lifecycle,
    LocalReference,
    ObjectMeta,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxWarmPool,
    SetupError,
)
from api.clock import micro_time, utc_now
from api.sandboxes import names
from sandboxctl.advice import advice_for
from sandboxctl.connection import Session
from sandboxctl.resolve import resolve
from sandboxctl.wait import TERMINAL_REASONS, wait_until_ready


def claim_spec(pool: str, ttl: float | None) -> SandboxClaimSpec:
    """After `ttl` seconds the claim is deleted."""
    ends = utc_now() + timedelta(seconds=ttl) if ttl else None
    return SandboxClaimSpec(
        warm_pool_ref=LocalReference(name=pool.removeprefix("pool/")),
        lifecycle=Lifecycle(shutdown_time=ends, shutdown_policy="Delete" if ends else "Retain"),
    )


async def create_claim(
    session: Session, name: str, spec: SandboxClaimSpec, policy: str | None, secret: str | None
) -> SandboxClaim:
    requested = {names.CLIENT_REQUESTED_AT: micro_time(utc_now())}
    given = {names.SECRET: secret, names.USER: await _own_name(session)}
    requested |= {key: value for key, value in given.items() if value}
    labels = {} if policy is None else {names.POLICY: policy}
    metadata = ObjectMeta(
        name=name, namespace=session.namespace, labels=labels, annotations=requested
    )
    with contextlib.suppress(Forbidden):  # one may claim from a pool without being able to read it
        await resolve(session, spec.warm_pool_ref.name, [SandboxWarmPool])
    try:
        return await session.client.create(SandboxClaim(metadata=metadata, spec=spec))
    except AlreadyExists:
        raise SetupError(f"claim/{name} exists already", "Choose another --name.") from None


async def served_or_withdrawn(session: Session, made: SandboxClaim, timeout: float) -> SandboxClaim:
    """A claim that was refused outright holds nothing, and is not worth leaving behind."""
    try:
        return await wait_until_ready(session.client, made, timeout)
    except SetupError as error:
        latest = await session.client.find(SandboxClaim, made.key)
        if (
            not latest
            or latest.sandbox_key
            or latest.status.reason("Ready") not in TERMINAL_REASONS
        ):
            raise
        await session.client.delete(made)
        ready = latest.status.condition("Ready")
        advice = advice_for(ready.reason, ready.message, latest) if ready else ""
        raise SetupError(f"{error.cause}; it was withdrawn", advice) from None


async def _own_name(session: Session) -> str:
    """For the egress gateway's log. Admission checks it."""
    with contextlib.suppress(ApiError):
        review = await session.client.request(
            "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}
        )
        return str(review["status"]["userInfo"]["username"])
    return ""
