"""`extend`."""

import contextlib
from datetime import datetime, timedelta

import click

from api import (
    ApiError,
    Conflict,
    Forbidden,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxWarmPool,
    Selector,
    SetupError,
    ShortSandbox,
)
from api.clock import LATEST, later, utc_now
from api.model import Json
from api.sandboxes import names
from api.sandboxes.deadline import deadline_patch, requested_deadline
from api.sandboxes.pool_options import time_to_live_in
from sandboxctl.batch import for_each
from sandboxctl.connection import Session, Target, cluster_command, names_of
from sandboxctl.options import (
    positive_duration,
    selector_option,
)
from sandboxctl.output import output_option, printable
from sandboxctl.report import report
from sandboxctl.resolve import in_charge_of, reference, resolve

_ATTEMPTS = 5


@cluster_command()
@click.argument(
    "words", metavar="[NAME] DURATION", nargs=-1, shell_complete=names_of(SandboxClaim, Sandbox)
)
@selector_option
@output_option
async def extend(
    target: Target, words: list[str], selector: Selector | None, output: str | None
) -> None:
    """Postpone the expiry of a claim or sandbox, or of all claims that -l chooses, by DURATION."""
    if len(words) != (1 if selector else 2):
        raise click.UsageError("Give either a name or -l, and then a duration such as 30m.")
    if selector and output:
        raise click.UsageError("With -l there is no -o. Use `sandboxctl status -l` afterwards.")
    try:
        extra = timedelta(seconds=positive_duration(words[-1]))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'DURATION'") from None
    async with target.connect(Sandbox) as session:
        if selector:
            await _extend_all(session, selector, extra)
        else:
            named = await resolve(session, words[0], [SandboxClaim, Sandbox, ShortSandbox])
            await _extend(session, await in_charge_of(session, named), extra, output, revive=True)


async def _extend_all(session: Session, selector: Selector, extra: timedelta) -> None:
    """One that cannot be extended must not leave the others to expire."""
    if not (claims := await session.client.list(SandboxClaim, session.namespace, selector)):
        cause = f"no claim in namespace {session.namespace} matches {selector}"
        raise SetupError(cause, "They may have expired. See `sandboxctl status`.")
    left_out = []

    async def extend_one(claim: SandboxClaim) -> None:
        try:
            await _extend(session, claim, extra, None, revive=False)
        except (SetupError, ApiError) as error:
            left_out.append(claim)
            cause = error.cause if isinstance(error, SetupError) else error.message
            click.echo(printable(f"{reference(claim)}: {cause}"), err=True)

    await for_each(claims, extend_one)
    if left_out:
        raise SetupError(
            f"{len(left_out)} of {len(claims)} claims did not get that time",
            "Each is named above, with the cause.",
        )


async def _extend(
    session: Session, found: Resource, extra: timedelta, output: str | None, *, revive: bool
) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        if _has_expired(found) and not revive:
            raise SetupError("it has expired, and its sandbox is gone", "")
        try:
            await _extend_if_unchanged(session, found, extra, output)
            return
        except Conflict:
            if not attempts_left:
                raise
        found = await session.client.get(type(found), found.key)


async def _extend_if_unchanged(
    session: Session, found: Resource, extra: timedelta, output: str | None
) -> None:
    assert isinstance(found, SandboxClaim | Sandbox | ShortSandbox)
    holder = found.spec.lifecycle if isinstance(found, SandboxClaim) else found.spec
    if holder.shutdown_time is None:
        claim_key = found.controller_key(SandboxClaim)
        remedy = f"Try its claim/{claim_key.name}." if claim_key else "There is nothing to extend."
        raise SetupError(f"{reference(found)} has no shutdownTime", remedy)
    asked = later(max(holder.shutdown_time, utc_now()), extra).replace(microsecond=0)
    ends = min(asked, await _latest_end(session, found))
    limit = f"the {names.MAX_TTL} of its pool ends {reference(found)} at {ends.isoformat()}"
    if ends < asked and ends <= utc_now():
        raise SetupError(f"{limit}, which has passed", "Release it, and make a new claim.")
    patch: Json = {"spec": {"shutdownTime": ends}}
    if isinstance(found, SandboxClaim):
        # A deadline that only the pool wanted is still the pool's, so that no fork inherits it.
        requested = requested_deadline(found)
        patch = deadline_patch(ends, requested and max(requested, asked))
    version = found.metadata.resource_version
    await session.client.patch(type(found), found.key, patch, if_version=version)
    if ends < asked:
        raise SetupError(
            f"{limit}, so it was extended only until then", "Copy its files to a new claim."
        )
    loss = "; it had expired, so it gets a new, empty sandbox" * _has_expired(found)
    await report(session, found, f"now expires at {ends.isoformat()}{loss}", output)


def _has_expired(found: Resource) -> bool:
    return isinstance(found, SandboxClaim) and found.status.reason("Ready") == "ClaimExpired"


async def _latest_end(session: Session, found: Resource) -> datetime:
    """The controller would take back an extension beyond it."""
    if isinstance(found, SandboxClaim):
        with contextlib.suppress(Forbidden, ValueError):
            sandbox = found.sandbox_key and await session.client.find(Sandbox, found.sandbox_key)
            limiter = sandbox or await session.client.find(SandboxWarmPool, found.pool_key)
            if limiter and (longest := time_to_live_in(limiter.annotations).longest):
                return later(found.created, longest)
    return LATEST
