"""`claim`, `release`, `suspend`, `resume` and `extend`."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta

import click

from api import (
    EMPTY,
    AlreadyExists,
    ApiError,
    Conflict,
    EnvVar,
    Forbidden,
    Lifecycle,
    LocalReference,
    NotFound,
    ObjectMeta,
    PodMetadata,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxWarmPool,
    Selector,
    SetupError,
    ShortSandbox,
    unpack,
)
from api.client.client import collection_path, object_path
from api.clock import later, micro_time, utc_now
from api.core import WholePod
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVED, IDLE
from api.sandboxes.images import WORKSPACE
from api.sandboxes.pool_options import time_to_live_in
from api.sandboxes.sandbox import tracked_key
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod
from api.selectors import is_object_name, label_value_fault
from dataplane.router.e2b.records import Held, is_id_in
from sandboxctl.advice import advice_for
from sandboxctl.archives.requests import keep_awake, running_part
from sandboxctl.batch import for_each, until_served
from sandboxctl.connection import Session, Target, cluster_command, names_of
from sandboxctl.options import (
    duration_option,
    label,
    pair,
    policy_option,
    positive_duration,
    secret_option,
    selector_option,
    served_name,
    timeout_option,
)
from sandboxctl.output import emit, output_option, printable
from sandboxctl.resolve import in_charge_of, reference, resolve, resolve_sandbox
from sandboxctl.wait import TERMINAL_REASONS, wait_for, wait_until_ready

_EXTEND_ATTEMPTS = 5
_LARGEST_BATCH = 100_000

discard_option = click.option(
    "--discard-files", is_flag=True, help="Even if no volume holds its workspace."
)


def _waiting_options(command: Callable[..., object]) -> Callable[..., object]:
    wait_option = click.option("--wait/--no-wait", default=True, help="Wait until it is done.")
    return timeout_option(wait_option(command))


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
@_waiting_options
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
            first = await _new_claim(session, name, spec, policy, secret, labels)
            await _claim_batch(session, first, count, timeout if wait else None, output)
            return
        made = await create_claim(session, name, spec, policy, secret, labels)
        outcome = "created"
        if wait:
            made = await served_or_withdrawn(session, made, timeout)
            outcome = f"is ready with sandbox/{made.status.sandbox.name}"
        await _report(session, made, outcome, output)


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

        try:
            found = [await resolve(session, name, [SandboxClaim]) for name in claims]
        except SetupError as error:
            raise SetupError(
                error.cause, "Nothing was released. Delete other kinds with kubectl."
            ) from None
        for each in {each.uid: each for each in found}.values():
            await delete(each)
        if selector:
            chosen = await session.client.list(SandboxClaim, session.namespace, selector)
            await for_each(chosen, delete)
            if not chosen:
                click.echo(f"No claim in namespace {session.namespace} matches.", err=True)


@cluster_command()
@served_name
@discard_option
@_waiting_options
@output_option
async def suspend(
    target: Target, name: str, discard_files: bool, wait: bool, timeout: float, output: str | None
) -> None:
    """Stop the pod of a claim or sandbox. Volumes are kept; memory and other files are not."""
    async with target.connect(Sandbox) as session:
        named = await resolve_sandbox(session, name)
        if not discard_files:
            await require_lasting_workspace(session, named)
        sandbox = await _set_mode(session, named, "Suspended", timeout)
        if wait:
            await wait_for(session.client, sandbox, _is_stopped, timeout, "suspended")
        await _report(session, sandbox, "suspended" if wait else "is suspending", output)


@cluster_command()
@served_name
@_waiting_options
@output_option
async def resume(target: Target, name: str, wait: bool, timeout: float, output: str | None) -> None:
    """Start a suspended, idle or archived claim or sandbox again, with its files."""
    async with target.connect(Sandbox) as session:
        await _require_unpaused(session, named := await resolve_sandbox(session, name))
        sandbox = await _set_mode(session, named, "Running", timeout)
        if sandbox.status.reason("Ready") in (IDLE, ARCHIVED):
            await keep_awake(session.client, await running_part(session.client, sandbox), 0)
        if wait:
            await wait_until_ready(session.client, sandbox, timeout)
        await _report(session, sandbox, "resumed" if wait else "is resuming", output)


@cluster_command()
@served_name
@click.argument("extra", metavar="DURATION", type=positive_duration)
@output_option
async def extend(target: Target, name: str, extra: float, output: str | None) -> None:
    """Postpone the expiry of a claim or sandbox by DURATION, such as 30m."""
    async with target.connect(Sandbox) as session:
        for _ in range(_EXTEND_ATTEMPTS - 1):
            with contextlib.suppress(Conflict):
                await _extend(session, name, timedelta(seconds=extra), output)
                return
        await _extend(session, name, timedelta(seconds=extra), output)


async def _require_unpaused(session: Session, named: Sandbox | ShortSandbox) -> None:
    """Only the E2B API can end its own pause, since that also sets a new deadline."""
    if (key := named.controller_key(SandboxClaim)) and is_id_in(key):
        held = Held.of(await session.client.find(SandboxClaim, key), utc_now())
        if held and held.record.paused:
            cause = f"claim/{key.name} was paused through the E2B API"
            raise SetupError(cause, "Resume it with that SDK's connect().")


async def _set_mode(
    session: Session, named: Sandbox | ShortSandbox, mode: str, timeout: float
) -> Sandbox | ShortSandbox:
    found = await in_charge_of(session, named)
    # With the UID, so that a successor of the same name is left alone.
    patch = {"metadata": {"uid": found.uid}, "spec": {"operatingMode": mode}}
    try:
        return await session.client.patch(type(found), found.key, patch)
    except Forbidden:
        if (claim_key := found.controller_key(SandboxClaim)) is None or not found.controller_ref:
            raise
    request = {"uid": found.controller_ref.uid, "annotations": {names.REQUESTED_MODE: mode}}
    asked = await session.client.patch(SandboxClaim, claim_key, {"metadata": request})
    await wait_for(session.client, asked, _has_no_request, timeout, "seen by the controller")
    return await session.client.get(Sandbox, found.key)


def _has_no_request(claim: SandboxClaim) -> bool:
    return names.REQUESTED_MODE not in claim.annotations


def _is_stopped(sandbox: Sandbox | ShortSandbox) -> bool:
    return sandbox.status.is_true("Suspended") or sandbox.status.reason("Ready") == "SandboxExpired"


async def _extend(session: Session, name: str, extra: timedelta, output: str | None) -> None:
    named = await resolve(session, name, [SandboxClaim, Sandbox, ShortSandbox])
    found = await in_charge_of(session, named)
    assert isinstance(found, SandboxClaim | Sandbox | ShortSandbox)
    holder = found.spec.lifecycle if isinstance(found, SandboxClaim) else found.spec
    if holder.shutdown_time is None:
        claim_key = found.controller_key(SandboxClaim)
        remedy = f"Try its claim/{claim_key.name}." if claim_key else "There is nothing to extend."
        raise SetupError(f"{reference(found)} has no shutdownTime", remedy)
    ends = later(max(holder.shutdown_time, utc_now()), extra).replace(microsecond=0)
    change = {"shutdownTime": ends}
    patch = {"spec": {"lifecycle": change} if isinstance(found, SandboxClaim) else change}
    version = found.metadata.resource_version
    if isinstance(found, SandboxClaim):
        await _require_within_max_ttl(session, found, ends)
    await session.client.patch(type(found), found.key, patch, if_version=version)
    await _report(session, found, f"now expires at {ends.isoformat()}", output)


async def _require_within_max_ttl(session: Session, claim: SandboxClaim, ends: datetime) -> None:
    """Or the controller would take the extension back."""
    with contextlib.suppress(Forbidden, ValueError):
        sandbox = claim.sandbox_key and await session.client.find(Sandbox, claim.sandbox_key)
        longest = sandbox and time_to_live_in(sandbox.annotations).longest
        if longest and ends > (limit := later(claim.created, longest)):
            cause = (
                f"the {names.MAX_TTL} of its pool ends {reference(claim)} at {limit.isoformat()}"
            )
            raise SetupError(cause, "Extend it by less, or copy its files to a new claim.")


async def _report(session: Session, obj: Resource, outcome: str, output: str | None) -> None:
    if output is None:
        click.echo(f"{reference(obj)} {outcome}")
        return
    manifest = await session.client.request("GET", object_path(obj.info, obj.key))
    manifest["metadata"].pop("managedFields", None)
    emit(manifest, output)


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
    return await _create(session, await _new_claim(session, name, spec, policy, secret, labels))


async def _new_claim(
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


async def _create(session: Session, new: SandboxClaim) -> SandboxClaim:
    try:
        return await session.client.create(new)
    except AlreadyExists:
        raise SetupError(f"claim/{new.name} exists already", "Choose another --name.") from None


async def _claim_batch(
    session: Session, model: SandboxClaim, count: int, timeout: float | None, output: str | None
) -> None:
    """Copies of `model`. With no `timeout`, it does not wait for them."""
    batch, client = model.name, session.client
    if label_value_fault(batch) or not is_object_name(batch):
        raise click.UsageError("A batch's --name has up to 63 of a-z, 0-9, dashes and dots.")
    selector = Selector.of({names.BATCH: batch})
    if await client.list(SandboxClaim, session.namespace, selector):
        raise SetupError(f"the batch {batch} exists already", "Choose another --name.")

    async def create(number: int) -> None:
        metadata = model.metadata.replace(
            name=f"{batch}-{number}",
            labels={**model.labels, names.BATCH: batch},
            annotations={**model.annotations, names.CLIENT_REQUESTED_AT: micro_time(utc_now())},
        )
        await _create(session, model.replace(metadata=metadata))

    # First, so that it is there after an interrupt.
    hint = f"Release the batch with `sandboxctl release -n {session.namespace} -l {selector}`."
    click.echo(hint, err=True)
    creating = for_each(range(1, count + 1), create)
    try:
        await (until_served(session, selector, creating, count, timeout) if timeout else creating)
    except SetupError as error:
        seen = f"See the batch with `sandboxctl status -n {session.namespace} -l {selector}`."
        raise SetupError(error.cause, error.remedy or seen) from None
    if output is None:
        click.echo(f"{count} claims of batch {batch} {'are ready' if timeout else 'created'}")
        return
    path = collection_path(model.info, session.namespace)
    items = (await client.request("GET", path, params={"labelSelector": str(selector)}))["items"]
    for item in items:
        item["metadata"].pop("managedFields", None)
    emit({"apiVersion": "v1", "kind": "List", "items": items}, output)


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


async def require_lasting_workspace(session: Session, named: Sandbox | ShortSandbox) -> None:
    """Keep `suspend` and `archive` from discarding a workspace that is on no volume."""
    found = await in_charge_of(session, named)
    if isinstance(found, ShortSandbox):  # its pod may be in a namespace that we may not read
        lasts, workspace = bool(found.spec.storage) or found.status.is_true("Suspended"), WORKSPACE
    else:
        lasts, workspace = await _outlives_its_pod(session, found), workspace_of(found)
    if not lasts:
        raise SetupError(
            printable(f"no volume holds {workspace} of {reference(found)}, so it would be lost"),
            "Copy the files out with `sandboxctl cp`, or give --discard-files.",
        )


async def _outlives_its_pod(session: Session, sandbox: Sandbox) -> bool:
    """By the pod, which lacks a mount that the template gained later."""
    try:
        pod = await session.client.find(WholePod, tracked_key(sandbox))
    except Forbidden:
        return workspace_outlives_pod(sandbox)
    return pod is None or pod.deleting or workspace_outlives_pod(sandbox, unpack(pod.spec))
