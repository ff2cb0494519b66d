"""`jobs`, `logs`, `attach`, `kill` and `port-forward`: work that outlasts one connection."""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Sequence
from urllib.parse import quote

import click
import msgspec

from api import SetupError
from sandboxctl.commands.exec import connected, route_options, warn
from sandboxctl.connection import Target, cluster_command
from sandboxctl.options import served_name, unicode_text
from sandboxctl.output import emit, output_option, printable
from sandboxctl.overview import table_of, wide_console
from sandboxctl.remote.client import Route
from sandboxctl.remote.execution import Attachment, Execution
from sandboxctl.remote.forwarding import forward
from sandboxctl.remote.jobs import JobList

_LONGEST_COMMAND = 80

_job = click.argument("job", type=unicode_text)


@cluster_command()
@served_name
@output_option
@route_options
async def jobs(target: Target, name: str, output: str | None, route: Route) -> None:
    """List the background jobs of a claim or sandbox."""
    async with connected(target, name, route) as sandboxd:
        found = await sandboxd.json("GET", "/v1/jobs", JobList)
    if output:
        emit(msgspec.to_builtins(found), output)
    elif not found.jobs:
        warn(f"{name} has no background jobs")
    else:
        rows = [
            {
                "JOB": job.id,
                "STATUS": job.state,
                "STARTED": f"{job.started_at:%Y-%m-%dT%H:%M:%SZ}",
                "COMMAND": _one_line(job.command),
            }
            for job in found.jobs
        ]
        wide_console().print(table_of(rows))


@cluster_command()
@served_name
@_job
@click.option("-f", "--follow", is_flag=True, help="Go on until it ends, and exit as it does.")
@route_options
async def logs(target: Target, name: str, job: str, follow: bool, route: Route) -> None:
    """Print what a background job has printed."""
    await _attach(target, name, route, Attachment(job, follow))


@cluster_command()
@served_name
@_job
@click.option("--close-stdin", is_flag=True, help="When our input ends, end the job's too.")
@route_options
async def attach(target: Target, name: str, job: str, close_stdin: bool, route: Route) -> None:
    """As `logs -f`, and send the job our input. Ctrl-C leaves it running."""
    await _attach(target, name, route, Attachment(job, sends_input=True, closes_input=close_stdin))


@cluster_command()
@served_name
@_job
@click.option(
    "-s",
    "--signal",
    default="TERM",
    show_default=True,
    type=unicode_text,
    metavar="NAME",
    help="Such as INT, HUP or KILL.",
)
@route_options
async def kill(target: Target, name: str, job: str, signal: str, route: Route) -> None:
    """Send a signal to a background job."""
    path = f"/v1/jobs/{quote(job, safe='')}/signal"
    async with (
        connected(target, name, route) as sandboxd,
        sandboxd.request("POST", path, json={"signal": signal}),
    ):
        pass


def _port_pair(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
    local, remote = (
        (int(found[2] if found[1] is None else found[1] or 0), int(found[2])) if found else (0, 0)
    )
    if not (local < 65536 and 0 < remote < 65536):
        raise ValueError("expected PORT, LOCAL:PORT, or :PORT for any free local port.")
    return local, remote


@cluster_command(name="port-forward")
@served_name
@click.argument("ports", nargs=-1, required=True, type=_port_pair, metavar="[LOCAL:]PORT...")
@route_options
async def port_forward(
    target: Target, name: str, ports: Sequence[tuple[int, int]], route: Route
) -> None:
    """Reach servers in a claim or sandbox on 127.0.0.1, until Ctrl-C."""
    async with connected(target, name, route) as sandboxd, contextlib.AsyncExitStack() as stack:
        await sandboxd.json("GET", "/v1/jobs", JobList)  # so that a refusal comes now, with advice
        for local, remote in ports:
            relay = functools.partial(forward, sandboxd, remote, warn)
            try:
                server = await asyncio.start_server(relay, "127.0.0.1", local)
            except OSError as error:
                cause = f"cannot listen on port {local}: {os.strerror(error.errno or 0)}"
                raise SetupError(cause, f"Choose another, as in :{remote}.") from None
            stack.callback(server.close)
            click.echo(
                f"Forwarding from 127.0.0.1:{server.sockets[0].getsockname()[1]} -> {remote}"
            )
        await asyncio.Event().wait()


async def _attach(target: Target, name: str, route: Route, attachment: Attachment) -> None:
    async with connected(target, name, route) as sandboxd:
        code = await Execution(sandboxd, attachment).run()
    raise click.exceptions.Exit(code)


def _one_line(command: str) -> str:
    line = printable(" ".join(command.split()))
    return line if len(line) <= _LONGEST_COMMAND else f"{line[: _LONGEST_COMMAND - 3]}..."
