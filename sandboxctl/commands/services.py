"""`service add`, `service remove` and `service list`: programs that come back with each new pod."""

import asyncio
from urllib.parse import quote

import click
import msgspec

from api import SetupError
from sandboxctl.commands.exec import connected, route_options, warn
from sandboxctl.connection import Target, cluster_command
from sandboxctl.options import pair, served_name, unicode_text
from sandboxctl.output import emit, output_option, printable
from sandboxctl.overview import table_of, wide_console
from sandboxctl.remote.client import Route, SandboxdClient
from sandboxctl.remote.jobs import Service, ServiceList

_POLL_SECONDS = 0.1

_service = click.argument("service", type=unicode_text)


@click.group()
def service() -> None:
    """Run programs in a sandbox that start again with each new pod."""


@cluster_command(name="add")
@served_name
@_service
@click.argument("command", nargs=-1, required=True, type=unicode_text)
@click.option("--port", type=click.IntRange(1, 65535), help="The TCP port that it opens.")
@click.option("--env", type=pair, multiple=True, metavar="K=V", help="Add a variable.")
@click.option("--cwd", default="", type=unicode_text, metavar="DIR", help="Its working folder.")
@route_options
async def add(
    target: Target,
    name: str,
    service: str,
    command: list[str],
    port: int | None,
    env: list[tuple[str, str]],
    cwd: str,
    route: Route,
) -> None:
    """Start COMMAND as SERVICE in a claim or sandbox, and wait for its port. Put -- before it."""
    body = {"command": command, "port": port, "env": dict(env), "cwd": cwd}
    async with connected(target, name, route) as sandboxd:
        async with sandboxd.request("PUT", _path(service), json=body):
            pass
        while (added := await _find(sandboxd, service)).state in ("Waiting", "Starting"):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
    if added.state == "Failed" or added.exit_code:
        log = f"Read why with `sandboxctl logs {name} {added.job}`. " if added.job else ""
        cause = f"service {service} was added, but does not run: {added.summary}"
        raise SetupError(printable(cause), printable(f"{log}Add it again, or remove it."))
    click.echo(f"service {service} added")


@cluster_command(name="remove")
@served_name
@_service
@route_options
async def remove(target: Target, name: str, service: str, route: Route) -> None:
    """Stop SERVICE, and start it no more."""
    async with (
        connected(target, name, route) as sandboxd,
        sandboxd.request("DELETE", _path(service)),
    ):
        click.echo(f"service {service} removed")


@cluster_command(name="list")
@served_name
@output_option
@route_options
async def list_services(target: Target, name: str, output: str | None, route: Route) -> None:
    """List the services of a claim or sandbox. `sandboxctl logs` takes a service's job."""
    async with connected(target, name, route) as sandboxd:
        found = await sandboxd.json("GET", "/v1/services", ServiceList)
    rows = [
        {
            "SERVICE": each.name,
            "PORT": str(each.port or ""),
            "JOB": each.job,
            "STATUS": each.summary,
        }
        for each in found.services
    ]
    if output:
        emit(msgspec.to_builtins(found), output)
    elif rows:
        wide_console().print(table_of(rows))
    else:
        warn(f"{name} has no services")


async def _find(sandboxd: SandboxdClient, service: str) -> Service:
    for each in (await sandboxd.json("GET", "/v1/services", ServiceList)).services:
        if each.name == service:
            return each
    raise SetupError(f"service {service} was removed meanwhile", "Add it again.")


def _path(service: str) -> str:
    return f"/v1/services/{quote(service, safe='')}"


for each in (add, remove, list_services):
    service.add_command(each)
