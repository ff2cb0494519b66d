"""`audit` and `thaw`: which program did what in a sandbox, and the end of a detection's freeze."""

import contextlib
from collections.abc import Callable

import click
import msgspec

from api import Key, SandboxPolicy, SetupError, ShortSandbox
from api.model import to_json
from api.supervision import THAW_PATH
from api.yaml import to_yaml
from sandboxctl.audit.suggestion import TooMany, suggest
from sandboxctl.audit.timeline import Entry, read_timeline, rows_of
from sandboxctl.commands.exec import connected, route_options, router_namespace_option
from sandboxctl.connection import Session, Target, cluster_command
from sandboxctl.options import served_name
from sandboxctl.output import emit, output_option, printable
from sandboxctl.remote.client import Route
from sandboxctl.resolve import resolve_sandbox

_LONGEST_CELL = 100


@cluster_command()
@served_name
@click.option("--suggest", "suggests", is_flag=True, help="Print a policy that allows just that.")
@router_namespace_option
@output_option
async def audit(
    target: Target, name: str, suggests: bool, router_namespace: str, output: str | None
) -> None:
    """Show the programs that a claim or sandbox started, and its connections and requests."""
    async with target.connect() as session:
        entries = await read_timeline(session.client, router_namespace, await _about(session, name))
        if not entries:
            raise SetupError(
                f"the logs have nothing about {name} in namespace {session.namespace}",
                "Its policy needs `detection` or `egress`, and it must have run something.",
            )
        if suggests:
            await _suggest(session, entries, output)
        elif output:
            emit([msgspec.to_builtins(entry) | {"kind": entry.kind} for entry in entries], output)
        else:
            _print(rows_of(entries))


@cluster_command()
@served_name
@route_options
async def thaw(target: Target, name: str, route: Route) -> None:
    """Let a claim or sandbox run on, after a detection rule has frozen it."""
    async with connected(target, name, route) as sandboxd, sandboxd.request("POST", THAW_PATH):
        click.echo(f"{name} thawed")


async def _about(session: Session, name: str) -> Callable[[Entry], bool]:
    """The logs outlast it."""
    with contextlib.suppress(SetupError):
        found = await resolve_sandbox(session, name)
        key = str(found.sandbox_key if isinstance(found, ShortSandbox) else found.key)
        return lambda entry: entry.sandbox == key and entry.ts >= found.created
    name, prefix = name.rpartition("/")[2], f"{session.namespace}/"
    return lambda e: (
        e.sandbox == prefix + name or (e.sandbox.startswith(prefix) and e.claim == name)
    )


def _print(rows: list[dict[str, str]]) -> None:
    """Not as a rich table, which takes seconds for a long record."""
    rows = [{title: title for title in rows[0]}, *rows]
    cells = [[_cell(text) for text in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _cell(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 1]}…")


async def _suggest(session: Session, entries: list[Entry], output: str | None) -> None:
    last = next((entry for entry in reversed(entries) if entry.policy), entries[-1])
    key = Key(last.sandbox.partition("/")[0], last.policy)
    if not (last.policy and (current := await session.client.find(SandboxPolicy, key))):
        raise SetupError(
            f'the sandbox\'s SandboxPolicy "{last.policy}" is gone', "A suggestion starts from it."
        )
    try:
        spec, notes = suggest(entries, current.spec)
    except TooMany as error:
        raise SetupError(str(error), "Write a policy with wildcards.") from None
    policy = {
        "apiVersion": SandboxPolicy.info.api_version,
        "kind": SandboxPolicy.info.kind,
        "metadata": {"name": f"{key.name[:53]}-suggested"},
        "spec": to_json(spec),
    }
    for note in notes:
        click.echo(f"# {printable(note)}", err=output == "json")
    if output == "json":
        emit(policy, output)
    else:
        click.echo(to_yaml([policy]), nl=False)
