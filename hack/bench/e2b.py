"""Benchmarks of E2B's own SDK through the API, with a warm claim as the baseline."""

import asyncio
import importlib
import json
import os
import secrets
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import uvloop

from api import (
    Client,
    Key,
    LocalReference,
    ObjectMeta,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxWarmPool,
)
from envtest import Cluster, commands
from hack.bench.results import Results
from informers import Change, Informer, Scope
from sandboxctl.commands.keys import create_key
from sandboxctl.install.api import API
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import E2B_POOLS, POOL_SIZE
from sandboxctl.wait import wait_for

_TIMES = 9
_HOME = "default"
_URL = f"http://{API}.{NAMESPACE}.svc.cluster.local"
_SETTLE_SECONDS = 2
_TIMEOUT_SECONDS = 120
_TARGETS = {"a command's output": 60, "a cell's result": 100}


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    for _ in range(runs):
        printed = await commands.run(*cluster.on_node(sys.executable, "-m", "hack.bench.e2b"))
        ms = {name: median(times) * 1000 for name, times in json.loads(printed).items()}
        results.add("E2B: a warm claim, until Ready", ms["claim"], "ms")
        for what, most in _TARGETS.items():
            results.add(f"E2B: create() to {what}", ms[what], "ms", most=most)
            results.add(f"E2B: create() to {what}, over that claim", ms[what] / ms["claim"], "x")


async def _settled(client: Client) -> None:
    await asyncio.sleep(_SETTLE_SECONDS)
    for name in E2B_POOLS:
        pool = await client.get(SandboxWarmPool, Key(_HOME, name))
        await wait_for(
            client, pool, lambda p: p.status.ready_replicas == POOL_SIZE, _TIMEOUT_SECONDS, "full"
        )
    await asyncio.sleep(_SETTLE_SECONDS)


async def _claim(client: Client, claims: Informer[SandboxClaim]) -> float:
    metadata = ObjectMeta(name=f"claim-{secrets.token_hex(3)}", namespace=_HOME)
    spec, ready = SandboxClaimSpec(warm_pool_ref=LocalReference(name=E2B_POOLS[0])), asyncio.Event()

    def note(change: Change[SandboxClaim]) -> None:
        if change.new and change.new.name == metadata.name and change.new.ready:
            ready.set()

    claims.subscribe(note)
    began = time.monotonic()
    made = await client.create(SandboxClaim(metadata=metadata, spec=spec))
    await asyncio.wait_for(ready.wait(), _TIMEOUT_SECONDS)
    seconds = time.monotonic() - began
    await client.delete(made)
    return seconds


def _timed(sdk: Any, first_use: Callable[[Any], str]) -> float:
    began = time.monotonic()
    with sdk.create(envs={"ANSWER": "42"}) as sandbox:
        assert first_use(sandbox).strip() == "42"
        return time.monotonic() - began


async def main() -> None:
    """One run, in a process on the node's network. It prints its times as JSON."""
    async with Client(os.environ["KUBECONFIG"]) as client:
        key = await create_key(client, Key(_HOME, f"bench-{secrets.token_hex(3)}"))
        os.environ.update(E2B_API_URL=_URL, E2B_SANDBOX_URL=_URL, E2B_API_KEY=key)
        sdk, interpreter = map(importlib.import_module, ("e2b", "e2b_code_interpreter"))
        claims = Informer(client, SandboxClaim, Scope(_HOME))
        watching = asyncio.create_task(claims.run())
        command, cell = _TARGETS
        times: dict[str, list[float]] = {"claim": [], command: [], cell: []}
        for _ in range(_TIMES):
            await _settled(client)
            times["claim"].append(await _claim(client, claims))
            await _settled(client)
            times[command].append(
                _timed(sdk.Sandbox, lambda box: box.commands.run("echo $ANSWER").stdout)
            )
            await _settled(client)
            times[cell].append(_timed(interpreter.Sandbox, lambda box: box.run_code("6 * 7").text))
        print(json.dumps(times))
        watching.cancel()


if __name__ == "__main__":
    uvloop.run(main())
