"""`top`: what sandboxes use, from a router's metrics."""

import asyncio
import collections
import contextlib
import functools
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import TypeAlias

import aiohttp
import click
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Group, RenderableType
from rich.live import Live

from api import Client, SetupError
from dataplane import ports
from dataplane.router.metrics import USAGE_OF_A_SANDBOX, USAGE_PREFIX
from sandboxctl.commands.exec import router_namespace_option
from sandboxctl.connection import Target, cluster_command, ending_on_signals
from sandboxctl.output import emit, output_option, short_duration
from sandboxctl.overview import table_of, wide_console
from sandboxctl.remote.portforward import Tunnel, ready_router

# By namespace, sandbox and claim: each figure that has been measured.
Usage: TypeAlias = dict[tuple[str, str, str], dict[str, float]]

_REFRESH_SECONDS = 2


@cluster_command()
@click.option("-A", "--all-namespaces", is_flag=True, help="Of every team.")
@click.option("--once", is_flag=True, help="Print it and end, as without a terminal.")
@router_namespace_option
@output_option
async def top(
    target: Target, all_namespaces: bool, once: bool, router_namespace: str, output: str | None
) -> None:
    """Show the CPU, memory and time of each running sandbox, the busiest first."""
    with ending_on_signals():
        async with (
            target.connect() as (client, own),
            _router_metrics(client, router_namespace) as read,
        ):
            namespace, console = None if all_namespaces else own, wide_console()
            if output:
                fields = ("namespace", "sandbox", "claim")
                found = usage_in(await read(), namespace).items()
                emit([dict(zip(fields, who, strict=True)) | used for who, used in found], output)
            elif once or not sys.stdout.isatty():
                console.print(_view(usage_in(await read(), namespace)))
            else:
                with Live(console=console, auto_refresh=False) as live:
                    while True:
                        live.update(_view(usage_in(await read(), namespace)), refresh=True)
                        await asyncio.sleep(_REFRESH_SECONDS)


@contextlib.asynccontextmanager
async def _router_metrics(
    client: Client, namespace: str
) -> AsyncIterator[Callable[[], Awaitable[str]]]:
    tunnel = Tunnel(client, functools.partial(ready_router, client, namespace), ports.METRICS)

    async def read() -> str:
        try:
            async with http.get("http://sandbox-router/metrics", raise_for_status=True) as response:
                return await response.text()
        except aiohttp.ClientError as error:
            cause = f"cannot read the router's metrics: {error}"
            raise tunnel.failure or SetupError(cause, "Try again.") from None

    with tempfile.TemporaryDirectory() as folder:
        async with (
            tunnel.listening(path := f"{folder}/metrics"),
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as http,
        ):
            yield read


def usage_in(metrics: str, namespace: str | None) -> Usage:
    ours = "\n".join(line for line in metrics.splitlines() if line.startswith(USAGE_PREFIX))
    usage: Usage = collections.defaultdict(dict)
    for family in text_string_to_metric_families(ours):
        for name, labels, value, *_ in family.samples:
            figure = name.removeprefix(USAGE_PREFIX)
            if figure in USAGE_OF_A_SANDBOX and namespace in (None, labels["namespace"]):
                usage[labels["namespace"], labels["sandbox"], labels["claim"]][figure] = value
    return dict(sorted(usage.items(), key=lambda each: (-each[1].get("cpu_cores", 0), each[0])))


def _view(usage: Usage) -> RenderableType:
    if not usage:
        return "No sandbox is running, or the install lacks --audit."
    teams = collections.defaultdict(list)
    for (namespace, *_), used in usage.items():
        teams[namespace].append(used)
    totals = [
        {"NAMESPACE": namespace, "SANDBOXES": str(len(all_used)), **_figures(_sum(all_used))}
        for namespace, all_used in teams.items()
    ]
    rows = [
        {"NAMESPACE": namespace, "CLAIM": claim, "SANDBOX": sandbox, **_figures(used)}
        for (namespace, sandbox, claim), used in usage.items()
    ]
    return Group(table_of(totals), "", table_of(rows))


def _sum(all_used: list[dict[str, float]]) -> dict[str, float]:
    figures = {figure for used in all_used for figure in used}
    return {figure: sum(used.get(figure, 0) for used in all_used) for figure in figures}


def _figures(used: dict[str, float]) -> dict[str, str]:
    def shown(figure: str, unit: float, suffix: str) -> str:
        return f"{used[figure] / unit:.0f}{suffix}" if figure in used else ""

    return {
        "CPU": shown("cpu_cores", 0.001, "m"),
        "MEMORY": shown("memory_bytes", 2**20, "Mi"),
        "PEAK": shown("peak_memory_bytes", 2**20, "Mi"),
        "CPU TIME": shown("cpu_seconds", 1, "s"),
        "RUNNING": short_duration(timedelta(seconds=used.get("seconds", 0))),
    }
