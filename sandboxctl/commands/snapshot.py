"""`snapshot`, `fork`, `rollback` and `upgrade`."""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import click

from api import (
    AlreadyExists,
    Forbidden,
    NotFound,
    ObjectMeta,
    Sandbox,
    SandboxClaim,
    SandboxFork,
    SandboxForkSpec,
    SandboxRollback,
    SandboxRollbackSpec,
    SandboxSnapshot,
    SandboxSnapshotSpec,
    SetupError,
    ShortSandbox,
)
from api.clock import micro_time, utc_now
from api.sandboxes import names
from api.sandboxes.idle import seconds_in
from api.sandboxes.snapshot import ARCHIVED, LONGEST_NAME, MOST_FORKS
from sandboxctl.connection import Session, Target, cluster_command, ending_on_signals, names_of
from sandboxctl.options import duration_option, served_name
from sandboxctl.output import printable
from sandboxctl.resolve import reference, resolve, resolve_sandbox
from sandboxctl.wait import wait_for, wait_until_ready

Request = TypeVar("Request", SandboxSnapshot, SandboxFork, SandboxRollback)

_SEE = "The manual's page on snapshots explains each reason."

_timeout_option = duration_option("--timeout", "15m", "How long to wait.")
_direct_option = click.option(
    "--direct", is_flag=True, help="Copy the files, even where a CSI driver could."
)


def _new_name(text: str) -> str:
    if len(text) > LONGEST_NAME or not re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", text):
        raise ValueError(f"expected up to {LONGEST_NAME} of a-z, 0-9 and '-', a letter first.")
    return text


def _span(text: str) -> str:
    if seconds_in(text) is None:
        raise ValueError("expected a number from 1 to 99999 and one unit, such as 90m or 30d.")
    return text


def _name_option(meaning: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return click.option("--name", "new_name", type=_new_name, metavar="NAME", help=meaning)


@cluster_command()
@served_name
@_name_option("The snapshot's name; random by default.")
@click.option(
    "--ttl",
    type=_span,
    default="7d",
    show_default=True,
    metavar="DURATION",
    help="Delete it after this long.",
)
@click.option("--archive", is_flag=True, help="Also put it in object storage, and print its ID.")
@_direct_option
@_timeout_option
async def snapshot(
    target: Target,
    name: str,
    new_name: str | None,
    ttl: str,
    archive: bool,
    direct: bool,
    timeout: float,
) -> None:
    """Keep the workspace of a claim or sandbox as it is now, and print the snapshot's name.

    A snapshot holds files, and not memory. The sandbox pauses while they are read.
    """
    async with target.connect(SandboxSnapshot) as session:
        sandbox = await resolve_sandbox(session, name)
        spec = SandboxSnapshotSpec(sandbox=sandbox.name, ttl=ttl, archive=archive, direct=direct)
        asked = SandboxSnapshot(metadata=_named(session, new_name or _after(name)), spec=spec)
        async with _served(session, asked, timeout, keep=True) as taken:
            click.echo(taken.name)
        ready = taken.status.condition("Ready")
        said = f"snapshot/{taken.name} taken; {name} paused for {taken.status.paused_ms} ms"
        click.echo(". ".join(filter(None, [said, ready.message if ready else ""])), err=True)
        if archive:
            await _until_archived(session, taken, timeout)


@cluster_command()
@click.argument("name", shell_complete=names_of(SandboxClaim, Sandbox, SandboxSnapshot))
@_name_option("The fork's name; random by default. With --count, NAME-1 and so on.")
@click.option("--count", type=click.IntRange(1, MOST_FORKS), default=1, help="How many to make.")
@_direct_option
@_timeout_option
async def fork(
    target: Target, name: str, new_name: str | None, count: int, direct: bool, timeout: float
) -> None:
    """Make sandboxes that start with the files of a claim, a sandbox or snapshot/NAME.

    It prints their names. A fork copies files, and not memory. The source keeps its processes.
    """
    async with target.connect(SandboxFork) as session:
        spec = SandboxForkSpec(count=count, direct=direct)
        if source := _snapshot_in(name):
            spec = spec.replace(snapshot=source)
        else:
            spec = spec.replace(sandbox=(await _sandbox_named(session, name)).name)
        asked = SandboxFork(metadata=_named(session, new_name or _after(name)), spec=spec)
        async with _served(session, asked, timeout, keep=False) as done:
            click.echo("\n".join(done.fork_names))


@cluster_command()
@served_name
@click.argument("snapshot", shell_complete=names_of(SandboxSnapshot))
@_timeout_option
async def rollback(target: Target, name: str, snapshot: str, timeout: float) -> None:
    """Give a claim or sandbox the files of SNAPSHOT, in place of its own.

    Its commands and jobs are killed, and its services start again. It keeps its name and its pod.
    """
    async with target.connect(SandboxRollback) as session:
        sandbox, source = await _sandbox_named(session, name), _snapshot_in(snapshot) or snapshot
        spec = SandboxRollbackSpec(sandbox=sandbox.name, snapshot=source)
        asked = SandboxRollback(metadata=_named(session, _after(name)), spec=spec)
        async with _served(session, asked, timeout, keep=False):
            click.echo(f"{name} rolled back to snapshot/{source}")


@cluster_command()
@click.argument("name", metavar="CLAIM", shell_complete=names_of(SandboxClaim))
@duration_option("--timeout", "3m", "How long to wait for the new pod.")
async def upgrade(target: Target, name: str, timeout: float) -> None:
    """Move CLAIM to its template's current version. It gets a new pod, on the same volumes."""
    async with target.connect(SandboxClaim) as session:
        client, claim = session.client, await resolve(session, name, [SandboxClaim])
        before = await resolve_sandbox(session, reference(claim))
        request = {
            "uid": claim.uid,
            "annotations": {names.REQUESTED_UPGRADE: micro_time(utc_now())},
        }
        asked = await client.patch(SandboxClaim, claim.key, {"metadata": request})
        done = await wait_for(
            client,
            asked,
            lambda c: names.REQUESTED_UPGRADE not in c.annotations,
            timeout,
            "upgraded",
        )
        if why := done.annotations.get(names.UPGRADE_REFUSED):
            raise SetupError(f"{reference(claim)} stays as it is: {printable(why)}", _SEE)
        after = await client.get(Sandbox, before.key)
        outdated = [each.annotations.get(names.OUTDATED_POD) for each in (before, after)]
        if outdated[0] != outdated[1] and outdated[1]:
            # The old pod may still be Ready in a status of the same generation.
            stopped = await wait_for(client, after, lambda s: not s.ready, timeout, "stopped")
            await wait_until_ready(client, stopped, timeout)
        is_same = outdated[0] == outdated[1] and after.spec == before.spec
        click.echo(f"{reference(claim)} {'is up to date' if is_same else 'upgraded'}")


@contextlib.asynccontextmanager
async def _served(
    session: Session, asked: Request, seconds: float, *, keep: bool
) -> AsyncIterator[Request]:
    """Gives it once it has succeeded. Otherwise it is deleted, which undoes what it had begun."""
    client, succeeded = session.client, False
    with ending_on_signals():
        try:
            latest = made = await client.create(asked)
        except AlreadyExists:
            cause = f"{asked.info.kind} {asked.name} exists already"
            raise SetupError(cause, "Choose another --name.") from None
        try:
            try:
                latest = await wait_for(client, made, lambda r: r.status.finished, seconds, "done")
            except SetupError:
                latest = await client.find(type(made), made.key) or made
            if not (succeeded := latest.status.phase == "Succeeded"):
                raise _failure(latest, seconds)
            yield latest
        finally:
            if not (succeeded and keep):
                with contextlib.suppress(NotFound):
                    await client.delete(made)


def _failure(request: Request, seconds: float) -> SetupError:
    ready, what = (
        request.status.condition("Ready"),
        request.info.kind.removeprefix("Sandbox").lower(),
    )
    if ready is None:
        return SetupError(f"no controller has taken up the {what}", "Run `sandboxctl doctor`.")
    outcome = (
        f"failed with {ready.reason}"
        if request.status.finished
        else f"was given up after {seconds:g} s"
    )
    return SetupError(printable(f"the {what} {outcome}: {ready.message}"), _SEE)


async def _until_archived(session: Session, taken: SandboxSnapshot, seconds: float) -> None:
    def decided(latest: SandboxSnapshot) -> bool:
        return latest.status.reason(ARCHIVED) not in ("", "Pending")

    try:
        with ending_on_signals():
            latest = await wait_for(session.client, taken, decided, seconds, "archived")
    except click.exceptions.Exit:
        click.echo("The archiving goes on: `sandboxctl status` will show its ID", err=True)
        raise
    except SetupError as error:
        raise SetupError(error.cause, "The request stands: see `sandboxctl status`.") from None
    if not latest.status.archive and (said := latest.status.condition(ARCHIVED)):
        cause = f"it was not archived ({said.reason}): {said.message}"
        raise SetupError(printable(cause), "The snapshot stays. See docs/hibernation.md.")
    click.echo(latest.status.archive)
    click.echo("archived; `sandboxctl restore` takes that ID", err=True)


async def _sandbox_named(session: Session, name: str) -> Sandbox | ShortSandbox:
    try:
        return await resolve_sandbox(session, name)
    except SetupError as error:
        with contextlib.suppress(Forbidden):
            if await session.client.find(SandboxSnapshot, session.key(name)):
                usage = f"`fork snapshot/{name}`, or `rollback SANDBOX {name}`"
                raise SetupError(error.cause, f"That is a snapshot: write {usage}.") from None
        raise


def _named(session: Session, name: str) -> ObjectMeta:
    return ObjectMeta(name=name, namespace=session.namespace)


def _after(source: str) -> str:
    stem = re.sub("^[^a-z]*", "", source.rpartition("/")[2].replace(".", "-")) or "sandbox"
    return f"{stem[: LONGEST_NAME - 7].rstrip('-')}-{secrets.token_hex(3)}"


def _snapshot_in(text: str) -> str | None:
    kind, slash, name = text.partition("/")
    spellings = ("snapshot", "snapshots", "sandboxsnapshot", "sandboxsnapshots", "sbxs")
    return name if slash and kind.lower().partition(".")[0] in spellings else None
