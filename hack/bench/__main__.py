"""Run the benchmarks. A missed target is reported, and is not an error."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import uvloop

from api import SetupError
from controller.process.program import first_cause
from envtest import Cluster, CommandFailed, NodeUnavailable
from envtest.daemons import DaemonFailed
from hack.bench import (
    bursty,
    claims,
    dataplane,
    e2b,
    egress,
    forks,
    framework,
    hibernation,
    programs,
)
from hack.bench.churn import churn
from hack.bench.harness import POOL, Harness
from hack.bench.results import Results, methods, save, table
from hack.bench.scale import capacity, scale
from hack.bench.sharding import sharding
from sandboxctl.local.product import deploy

_Step: TypeAlias = Callable[..., Awaitable[None]]

_ON_A_SMALL_CLUSTER = {
    "serial": claims.serial,
    "paced": claims.paced,
    "burst": claims.burst,
    "drained": claims.drained,
    "filling": claims.filling,
    "fill": claims.beside_a_fill,
    "rest": claims.at_rest,
    "sustained": claims.sustained,
}
_ON_THE_SHIPPED_INSTALL: dict[str, tuple[_Step, _Step]] = {
    "dataplane": (dataplane.measure_on, deploy),
    "e2b": (e2b.measure_on, partial(deploy, api_domain="localhost")),
    "egress": (egress.measure_on, partial(deploy, egress=True)),
    "forks": (forks.measure_on, deploy),
    "hibernation": (hibernation.measure_on, partial(deploy, storage=True)),
    "programs": (programs.measure_on, partial(deploy, egress=True)),
}
_WARM_UP_CLAIMS = 10


async def _sharding(options: argparse.Namespace, results: Results) -> None:
    async with Harness.running([*options.command, "--sharding"]) as harness:
        await _warm_up(harness, claims.BURST)
        await sharding(harness, results, options.runs)


async def _bursty(options: argparse.Namespace, results: Results) -> None:
    async with Harness.running(options.command, start_seconds=bursty.START_SECONDS) as harness:
        await bursty.bursty(harness, results, options.trace)


async def _churn(options: argparse.Namespace, results: Results) -> None:
    async with Harness.running(options.command, collects_garbage=True) as harness:
        await _warm_up(harness, 50)
        await churn(harness, results)


async def _scale(options: argparse.Namespace, results: Results) -> None:
    async with Harness.running(options.command) as harness:
        await _warm_up(harness, 50)
        await scale(harness, results, options.runs)


async def _capacity(options: argparse.Namespace, results: Results) -> None:
    async with Harness.running(options.command) as harness:
        await _warm_up(harness, 50)
        await capacity(harness, results)


async def _framework(options: argparse.Namespace, results: Results) -> None:
    await framework.beside_kopf(results, options.runs)


_ON_A_CLUSTER_OF_ITS_OWN = {
    "sharding": _sharding,
    "bursty": _bursty,
    "churn": _churn,
    "scale": _scale,
    "capacity": _capacity,
    "framework": _framework,
}
PARTS = (*_ON_A_SMALL_CLUSTER, *_ON_A_CLUSTER_OF_ITS_OWN, "real", *_ON_THE_SHIPPED_INSTALL)


def main() -> int:
    options, results = _options(), Results()
    try:
        uvloop.run(_measure(options, results))
    except* (SetupError, CommandFailed, AssertionError) as group:
        error = first_cause(group)
        cause = error.cause if isinstance(error, DaemonFailed) else error
        sys.exit(f"The benchmark stopped: {cause}")
    finally:
        if results.figures:
            save(results, options.output)
            print(
                table(results), methods(each.part for each in results.figures.values()), sep="\n\n"
            )
            print(f"\nresults.json and plot.png are in {options.output}")
    return 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument(
        "--controller-cmd",
        default=shlex.join([sys.executable, "-m", "controller.cmd.main"]),
        help="gets --kubeconfig, --extensions, --leader-election-namespace,"
        " --metrics-bind-address and --health-probe-bind-address; by default, this controller",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument("--runs", type=int, default=5, help="of each part (default: 5)")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    parser.add_argument("--trace", type=Path, default=bursty.TRACE, help="for the part bursty")
    options = parser.parse_args()
    try:
        options.trace = bursty.read_trace(options.trace)
    except (OSError, ValueError) as error:
        parser.error(f"--trace: {error}")
    try:
        program, *arguments = shlex.split(options.controller_cmd)
    except ValueError as error:
        parser.error(f"--controller-cmd is not a command line: {error}")
    if (found := shutil.which(program)) is None:
        parser.error(f"--controller-cmd names {program!r}, which is not a program")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    options.command = [str(Path(found).absolute()), *arguments]
    return options


async def _measure(options: argparse.Namespace, results: Results) -> None:
    if small := [name for name in _ON_A_SMALL_CLUSTER if name in options.only]:
        async with Harness.running(options.command) as harness:
            await _warm_up(harness, claims.BURST)
            for name in small:
                _announce(name, results)
                for _ in range(options.runs):
                    await harness.quiet()
                    await _ON_A_SMALL_CLUSTER[name](harness, results)
    for name, part in _ON_A_CLUSTER_OF_ITS_OWN.items():
        if name in options.only:
            _announce(name, results)
            await part(options, results)
    await _measure_on_real_nodes(options, results)


async def _measure_on_real_nodes(options: argparse.Namespace, results: Results) -> None:
    try:
        if "real" in options.only:
            _announce("real", results)
            async with Harness.running(options.command, "real") as harness:
                await claims.on_real_pods(harness, results, options.runs)
        for name, (measure, install) in _ON_THE_SHIPPED_INSTALL.items():
            if name in options.only:
                _announce(name, results)
                async with Cluster("real") as cluster:
                    await install(cluster)
                    await measure(cluster, results, options.runs)
    except NodeUnavailable as error:
        print(f"Skipped the real node: {error.why}.", file=sys.stderr)


async def _warm_up(harness: Harness, replicas: int) -> None:
    await harness.add_pool(POOL, replicas)
    await harness.quiet()
    await harness.add_twins(_WARM_UP_CLAIMS)
    await claims.alternate(harness, _WARM_UP_CLAIMS)


def _announce(part: str, results: Results) -> None:
    results.part = part
    print(f"Measuring: {part}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
