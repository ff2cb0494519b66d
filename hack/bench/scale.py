"""Benchmarks with thousands of bound sandboxes."""

import asyncio
import time
from statistics import median
from typing import NamedTuple

import aiohttp

from api import Namespace, ObjectMeta, Pod, Resource, Sandbox, SandboxClaim
from api.selectors import EVERYTHING
from hack.bench import meters
from hack.bench.claims import alternate, at_rest
from hack.bench.harness import POOL, Harness
from hack.bench.results import Results
from hack.bench.seeding import Prototype, seed

FEW, MANY = 2_000, 20_000

_SETTLED = "settled"
_CLAIMS = 30
_PROBE_SECONDS = 0.005


class _Cost(NamedTuple):
    p50_over_floor: float
    cpu_per_claim: float


async def scale(harness: Harness, results: Results, runs: int) -> None:
    served = await harness.claim()
    await harness.client.create(Namespace(metadata=ObjectMeta(name=_SETTLED)))
    await harness.add_pool(POOL, 0, _SETTLED)
    await harness.quiet()
    prototype = await Prototype.of(harness.client, served.claim)

    await _restart_with(harness, prototype, range(FEW))
    few = [await _cost(harness) for _ in range(runs)]
    results.add(f"{FEW:,} bound: peak RSS", meters.peak_mebibytes(harness.controller_pid), "MiB")
    writes = await _restart_with(harness, prototype, range(FEW, MANY))
    many, title = [await _cost(harness) for _ in range(runs)], f"{MANY:,} bound"
    for small, large in zip(few, many, strict=True):
        latency, cpu = (after / before for after, before in zip(large, small, strict=True))
        results.add(f"{title}: claim p50 over that at {FEW:,}", latency, "x", 1.2)
        results.add(f"{title}: CPU per claim over that at {FEW:,}", cpu, "x", 1.2)
    for _ in range(runs):
        results.add_limited(
            f"{title}: longest stall", await _longest_stall(harness) * 1000, 100, "ms"
        )
    await harness.quiet()
    await at_rest(harness, results, f"{title}, at rest")
    results.add_limited(
        f"{title}: peak RSS", meters.peak_mebibytes(harness.controller_pid), 300, "MiB"
    )
    results.add_limited("Restart: writes", writes, 0)
    for _ in range(runs):
        await _time_restart(harness, results)


async def _restart_with(harness: Harness, prototype: Prototype, numbers: range) -> int:
    """Add these copies while the controller is down. Return how many writes it then makes."""
    await harness.stop_controller()
    await seed(harness.cluster.etcd_url, prototype, numbers, _SETTLED)
    await _list_everything(harness)  # which waits for the API server's caches
    before = await meters.requests(harness.client)
    harness.start_controller()
    await harness.until_leading()
    await harness.quiet()
    return (await meters.requests(harness.client)).since(before).writes


async def _cost(harness: Harness) -> _Cost:
    await harness.add_twins(_CLAIMS)
    await harness.quiet()
    cpu_before, _ = harness.cpu_seconds()
    ours, floor = await alternate(harness, _CLAIMS)
    await harness.quiet()
    return _Cost(median(ours) / median(floor), (harness.cpu_seconds()[0] - cpu_before) / _CLAIMS)


async def _longest_stall(harness: Harness) -> float:
    """The slowest response of /healthz, during claims and a scrape of /metrics."""

    async def seconds_to_get(url: str) -> float:
        started = time.perf_counter()
        async with session.get(url) as response:
            await response.read()
        return time.perf_counter() - started

    async def load() -> None:
        await seconds_to_get(f"http://{harness.metrics_address}/metrics")
        for _ in range(_CLAIMS):
            await harness.claim()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        loading, longest = asyncio.create_task(load()), 0.0
        while not loading.done():
            longest = max(longest, await seconds_to_get(f"http://{harness.probe_address}/healthz"))
            await asyncio.sleep(_PROBE_SECONDS)
        await loading
    await harness.quiet()
    return longest


async def _time_restart(harness: Harness, results: Results) -> None:
    await harness.stop_controller()
    started = time.perf_counter()
    await _list_everything(harness)
    listing = time.perf_counter() - started
    harness.start_controller()
    served = await harness.claim()
    results.add("Restart: until a claim is served", served.seconds, "s")
    results.add("Restart: over the time to list", served.seconds / listing, "x", 1.5)
    await harness.quiet()


async def _list_everything(harness: Harness) -> None:
    """The three kinds side by side, in pages of 500 that are thrown away."""

    async def page_through(kind: type[Resource]) -> None:
        async for _ in harness.client.pages(kind, None, EVERYTHING):
            pass

    await asyncio.gather(page_through(SandboxClaim), page_through(Sandbox), page_through(Pod))
