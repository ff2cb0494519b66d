"""`archive`, `restore`, `archives` and `keep-awake`."""

import re
from collections.abc import Callable

import click
from rich.filesize import decimal

from api import Resource, Sandbox, SandboxActivity, SandboxClaim, SetupError
from api.clock import utc_now
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_ID, Archive, is_held, readable_record_of
from sandboxctl.archives.archiver_pod import ArchiverPod
from sandboxctl.archives.requests import keep_awake, request_archive, running_part
from sandboxctl.archives.restore import Restore, read_objects
from sandboxctl.commands.suspend import discard_option, require_lasting_workspace
from sandboxctl.connection import Session, Target, cluster_command, ending_on_signals
from sandboxctl.options import duration_option, positive_duration, served_name
from sandboxctl.output import emit, output_option
from sandboxctl.overview import table_of, wide_console
from sandboxctl.resolve import in_charge_of, reference, resolve_sandbox
from sandboxctl.wait import explain_hint, wait_until_ready

_timeout_option = duration_option("--timeout", "30m", "How long to wait.")


def _archiver_options(command: Callable[..., object]) -> Callable[..., object]:
    image = click.option("--image", help="For the archiver pod; by default the controller's.")
    return image(_timeout_option(command))


def archive_id(text: str) -> str:
    if not re.fullmatch(ARCHIVE_ID, text):
        raise ValueError(f"{text!r} is not an archive's ID, such as agent-1a2b3c4d/1.")
    return text


def new_name(text: str) -> str:
    if not re.fullmatch("[a-z]([-a-z0-9]{0,53}[a-z0-9])?", text):
        raise ValueError("expected up to 55 lower-case letters, digits and '-', a letter first.")
    return text


@cluster_command()
@served_name
@click.option("--delete", is_flag=True, help="Then delete it from the cluster.")
@discard_option
@_timeout_option
async def archive(
    target: Target, name: str, delete: bool, discard_files: bool, timeout: float
) -> None:
    """Stop a claim or sandbox, and move it with its volumes to object storage.

    It prints the archive's ID. The archive stays until you delete it; a request wakes the sandbox.
    """
    async with target.connect(Sandbox, SandboxActivity) as session:
        client = session.client
        sandbox = await running_part(client, await resolve_sandbox(session, name))
        if names.SHORT_FORM in sandbox.annotations:
            raise SetupError(
                f"{name} has a dedicated namespace, where there are no keys to the storage",
                "Copy its files out with `sandboxctl cp`.",
            )
        if not discard_files:
            await require_lasting_workspace(session, sandbox)
        archived = await request_archive(client, sandbox, timeout)
        record, key = readable_record_of(archived), sandbox.controller_key(SandboxClaim)
        owner = await (client.get(SandboxClaim, key) if key else in_charge_of(session, sandbox))
        click.echo(record.last_kept)
        if delete:
            await _delete_if_still_archived(session, owner, archived)
        done = "archived and deleted" if delete else "archived"
        click.echo(f"{reference(owner)} {done}; `sandboxctl restore` takes that ID", err=True)


@cluster_command()
@click.argument("archive", metavar="ID", type=archive_id)
@click.option(
    "--name", type=new_name, metavar="NAME", help="Restore it under this name, as a copy."
)
@click.option("--wait/--no-wait", default=True, help="Wait until it is Ready.")
@_archiver_options
async def restore(
    target: Target, archive: str, name: str | None, wait: bool, image: str | None, timeout: float
) -> None:
    """Bring back the claim or sandbox that an archive holds. The archive stays."""
    async with target.connect(Sandbox, SandboxActivity) as session:
        with ending_on_signals():
            found = await ArchiverPod(session, image, timeout).run("describe", archive)
            content = found["content"]
            source = Archive(id=archive, snapshot=found["snapshot"], size=found["size"])
            restoring = Restore(session, source, content["capacities"], click.echo)
            restored = await restoring.create(read_objects(content["objects"]), name)
            if wait:
                await wait_until_ready(session.client, restored, timeout)
        click.echo(f"{reference(restored)} {'restored' if wait else 'is being restored'}")


@cluster_command()
@click.option("--delete", type=archive_id, metavar="ID", help="Remove this one from storage.")
@_archiver_options
@output_option
async def archives(
    target: Target, delete: str | None, image: str | None, timeout: float, output: str | None
) -> None:
    """List the namespace's archives, or delete one."""
    async with target.connect(Sandbox) as session:
        with ending_on_signals():
            archiver, users = ArchiverPod(session, image, timeout), await _users(session)
            if delete:
                await _remove(archiver, delete, users)
                return
            found = (await archiver.run("list"))["archives"]
    listed = [{**entry, "inUseBy": users.get(entry["id"], "")} for entry in found]
    if output:
        emit(listed, output)
    elif listed:
        wide_console().print(table_of([_row(entry) for entry in listed]))
    else:
        click.echo(f"No archives for namespace {session.namespace}.")


@cluster_command(name="keep-awake")
@served_name
@click.argument("seconds", metavar="DURATION", type=positive_duration)
async def stay_awake(target: Target, name: str, seconds: float) -> None:
    """Count a claim or sandbox as in use for DURATION from now, waking it if it is idle."""
    async with target.connect(Sandbox) as session:
        found = await resolve_sandbox(session, name)
        sandbox = await running_part(session.client, found)
        if is_held(sandbox, utc_now()):
            reason = sandbox.status.reason("Ready")
            raise SetupError(f"{reference(found)} stays down: {reason}", explain_hint(found))
        activity = await keep_awake(session.client, sandbox, seconds, shortening=True)
    if activity is None:
        click.echo(f"{reference(found)} has no idle rules, so it is never suspended for idleness")
    else:
        until = activity.spec.active_until.replace(microsecond=0).isoformat()
        click.echo(f"{reference(found)} counts as in use until {until}")


async def _delete_if_still_archived(session: Session, owner: Resource, archived: Sandbox) -> None:
    latest = readable_record_of(await session.client.get(Sandbox, archived.key))
    if latest.phase != "Archived" or latest.archive != readable_record_of(archived).archive:
        raise SetupError(
            f"{reference(owner)} was called and is waking, so it was not deleted",
            "Suspend it first, and run this again.",
        )
    await session.client.delete(owner)


async def _users(session: Session) -> dict[str, str]:
    """By ID, a Sandbox whose files are in that archive and nowhere else."""
    sandboxes = await session.client.list(Sandbox, session.namespace)
    held = ((readable_record_of(each).archive, each) for each in sandboxes if not each.deleting)
    return {source.id: reference(each) for source, each in held if source}


async def _remove(archiver: ArchiverPod, archive: str, users: dict[str, str]) -> None:
    if archive in users:
        raise SetupError(f"{users[archive]} needs archive {archive}", "Wake or delete it first.")
    family, _, number = archive.partition("/")
    if not (await archiver.run("remove", family, str(int(number) - 1), number))["removed"]:
        raise SetupError(f"there is no archive {archive}", "List them with `sandboxctl archives`.")
    click.echo(f"archive {archive} deleted")


def _row(entry: Json) -> dict[str, str]:
    return {
        "ID": entry["id"],
        "CREATED": entry.get("created") or entry["fault"],
        "SIZE": decimal(entry["size"]) if "size" in entry else "",
        "IN USE BY": entry["inUseBy"],
    }
