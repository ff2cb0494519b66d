"""`claim` and `release`."""

import contextlib
import secrets

import click

from api import (
    EnvVar,
    NotFound,
    PodMetadata,
    Resource,
    SandboxClaim,
    SandboxWarmPool,
    Selector,
    SetupError,
)
from api.sandboxes import names
from sandboxctl.batch import batch_called, claim_batch, for_each
from sandboxctl.claiming import claim_spec, create_claim, new_claim, served_or_withdrawn
from sandboxctl.connection import Session, Target, cluster_command, names_of
from sandboxctl.options import (
    duration_option,
    label,
    pair,
    policy_option,
    secret_option,
    selector_option,
    waiting_options,
)
from sandboxctl.output import output_option
from sandboxctl.report import report
from sandboxctl.resolve import reference, resolve

_LARGEST_BATCH = 100_000


@cluster_command()
@click.argument("pool", shell_complete=names_of(SandboxWarmPool))
@click.option("--name", help="The claim's name; random by default.")
@click.option(
    "--count",
    type=click.IntRange(1, _LARGEST_BATCH),
    help="Make a batch of claims, called NAME-1, NAME-2 and so on.",
)
@click.option("-l", "--label", type=label, multiple=True, metavar="K=V", help="Label the claim.")
@duration_option("--ttl", None, "Delete it after, say, 2h.")
@click.option("--env", type=pair, multiple=True, metavar="K=V", help="Add a variable; starts cold.")
@click.option(
    "--env-for-commands", is_flag=True, help="Give --env only to commands, and start warm."
)
@click.option("--pod-label", type=pair, multiple=True, metavar="K=V", help="Label the pod.")
@policy_option
@secret_option
@waiting_options
@output_option
async def claim(
    target: Target,
    pool: str,
    name: str | None,
    count: int | None,
    label: list[tuple[str, str]],
    ttl: float | None,
    env: list[tuple[str, str]],
    env_for_commands: bool,
    pod_label: list[tuple[str, str]],
    policy: str | None,
    secret: str | None,
    wait: bool,
    timeout: float,
    output: str | None,
) -> None:
    """Take a sandbox from POOL, or with --count many."""
    if env_for_commands and not env:
        raise click.UsageError("--env-for-commands needs --env.")
    async with target.connect(SandboxClaim) as session:
        spec = claim_spec(pool, ttl).replace(
            env=tuple(EnvVar(name=key, value=value) for key, value in env),
            additional_pod_metadata=PodMetadata(labels=dict(pod_label)),
        )
        name = name or f"claim-{secrets.token_hex(4)}"
        labels = dict(label) | ({names.ENV_FOR_COMMANDS: "true"} if env_for_commands else {})
        if count:
            first = await new_claim(session, name, spec, policy, secret, labels)
            await claim_batch(session, first, count, timeout if wait else None, output)
            return
        made = await create_claim(session, name, spec, policy, secret, labels)
        outcome = "created"
        if wait:
            made = await served_or_withdrawn(session, made, timeout)
            outcome = f"is ready with sandbox/{made.status.sandbox.name}"
        await report(session, made, outcome, output)


@cluster_command()
@click.argument("claims", nargs=-1, shell_complete=names_of(SandboxClaim))
@selector_option
async def release(target: Target, claims: list[str], selector: Selector | None) -> None:
    """Delete CLAIMS, or all that -l chooses, and with them their sandboxes and volumes."""
    if bool(claims) == bool(selector):
        raise click.UsageError("Give either the names of claims or -l.")
    async with target.connect(SandboxClaim) as session:

        async def delete(each: Resource) -> None:
            with contextlib.suppress(NotFound):  # it expired just then
                await session.client.delete(each)
            click.echo(f"{reference(each)} released")

        found = [await _claim_called(session, name) for name in claims]
        for each in {each.uid: each for each in found}.values():
            await delete(each)
        if selector:
            chosen = await session.client.list(SandboxClaim, session.namespace, selector)
            await for_each(chosen, delete)
            if not chosen:
                click.echo(f"No claim in namespace {session.namespace} matches.", err=True)


async def _claim_called(session: Session, name: str) -> Resource:
    try:
        return await resolve(session, name, [SandboxClaim])
    except SetupError as error:
        remedy = "Delete other kinds with kubectl."
        if selector := await batch_called(session, name):
            remedy = f"To release that batch, give `-l {selector}`."
        raise SetupError(error.cause, f"Nothing was released. {remedy}") from None
