"""Make a claim in the caller's name, and wait until it is served."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta

import click

from api import (
    EMPTY,
    AlreadyExists,
    ApiError,
    Forbidden,
    Lifecycle,
    LocalReference,
    ObjectMeta,
    Resource,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxWarmPool,
    SetupError,
)
from api.clock import later, micro_time, utc_now
from api.sandboxes import names
from api.sandboxes.pool_options import time_to_live_in
from sandboxctl.advice import advice_for
from sandboxctl.connection import Session
from sandboxctl.resolve import reference, resolve
from sandboxctl.wait import TERMINAL_REASONS, wait_until_ready


def claim_spec(pool: str, ttl: float | None) -> SandboxClaimSpec:
    """After `ttl` seconds the claim is deleted."""
    spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=pool.removeprefix("pool/")))
    if not ttl:
        return spec
    ends = utc_now() + timedelta(seconds=ttl)
    return spec.replace(lifecycle=Lifecycle(shutdown_time=ends, shutdown_policy="Delete"))


async def create_claim(
    session: Session,
    name: str,
    spec: SandboxClaimSpec,
    policy: str | None,
    secret: str | None,
    labels: Mapping[str, str] = EMPTY,
) -> SandboxClaim:
    return await create_new(session, await new_claim(session, name, spec, policy, secret, labels))


async def new_claim(
    session: Session,
    name: str,
    spec: SandboxClaimSpec,
    policy: str | None,
    secret: str | None,
    labels: Mapping[str, str],
) -> SandboxClaim:
    requested = {names.CLIENT_REQUESTED_AT: micro_time(utc_now())}
    given = {names.SECRET: secret, names.USER: await _own_name(session)}
    requested |= {key: value for key, value in given.items() if value}
    labels = labels if policy is None else {**labels, names.POLICY: policy}
    metadata = ObjectMeta(
        name=name, namespace=session.namespace, labels=labels, annotations=requested
    )
    with contextlib.suppress(Forbidden):  # one may claim from a pool without being able to read it
        _warn_of_max_ttl(spec, await resolve(session, spec.warm_pool_ref.name, [SandboxWarmPool]))
    return SandboxClaim(metadata=metadata, spec=spec)


def _warn_of_max_ttl(spec: SandboxClaimSpec, pool: Resource) -> None:
    with contextlib.suppress(ValueError):  # the claim's status will name it
        asked, longest = spec.lifecycle.shutdown_time, time_to_live_in(pool.annotations).longest
        if asked and longest and asked > later(utc_now(), longest):
            limit = pool.annotations[names.MAX_TTL].strip()
            click.echo(
                f"{reference(pool)} ends each claim after {limit}, before its TTL.", err=True
            )


async def create_new(session: Session, new: SandboxClaim) -> SandboxClaim:
    try:
        return await session.client.create(new)
    except AlreadyExists:
        raise SetupError(f"claim/{new.name} exists already", "Choose another --name.") from None


async def served_or_withdrawn(session: Session, made: SandboxClaim, timeout: float) -> SandboxClaim:
    """A claim that was refused outright holds nothing, and is not worth leaving behind."""
    try:
        return await wait_until_ready(session.client, made, timeout)
    except SetupError as error:
        latest = await session.client.find(SandboxClaim, made.key)
        ready = latest.status.condition("Ready") if latest and not latest.sandbox_key else None
        if ready is None or ready.reason not in TERMINAL_REASONS:
            raise
        await session.client.delete(made)
        advice = advice_for(ready.reason, ready.message, made)
        raise SetupError(f"{error.cause}; it was withdrawn", advice) from None


async def _own_name(session: Session) -> str:
    """For the egress gateway's log. Admission checks it."""
    with contextlib.suppress(ApiError):
        review = await session.client.request(
            "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}
        )
        return str(review["status"]["userInfo"]["username"])
    return ""
