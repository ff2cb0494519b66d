"""Benchmarks with thousands of bound sandboxes."""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple, TypeAlias

import aiohttp

from api import Client, Namespace, ObjectMeta, Pod, Resource, Sandbox, SandboxClaim
from api.client.client import object_path
from api.model import Json
from api.sandboxes import names
from api.selectors import EVERYTHING
from hack.bench import meters
from hack.bench.claims import alternate, at_rest
from hack.bench.harness import POOL, Harness
from hack.bench.results import Results

FEW, MANY, MOST = 2_000, 20_000, 100_000

_SETTLED = "settled"
_CLAIMS = 30
_PROBE_SECONDS = 0.005

_COPIES_PER_TRANSACTION = 40  # of three objects each; etcd allows 128 operations

# A settled claim, Sandbox and Pod, each with its JSON as the controller under test left it.
Prototype: TypeAlias = list[tuple[Resource, str]]


class _Cost(NamedTuple):
    p50_over_floor: float
    cpu_per_claim: float


async def scale(harness: Harness, results: Results, runs: int) -> None:
    prototype = await _prepare(harness)
    await _restart_with(harness, prototype, range(FEW))
    few = [await _cost(harness) for _ in range(runs)]
    results.add(f"{FEW:,} bound: peak RSS", meters.peak_mebibytes(harness.controller_pid), "MiB")
    writes = await _restart_with(harness, prototype, range(FEW, MANY))
    many, title = [await _cost(harness) for _ in range(runs)], f"{MANY:,} bound"
    for small, large in zip(few, many, strict=True):
        latency, cpu = (after / before for after, before in zip(large, small, strict=True))
        results.add(f"{title}: claim p50 over that at {FEW:,}", latency, "x", 1.2)
        results.add(f"{title}: CPU per claim over that at {FEW:,}", cpu, "x", 1.1)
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


async def capacity(harness: Harness, results: Results) -> None:
    title = f"{MOST:,} bound"
    await _restart_with(harness, await _prepare(harness), range(MOST))
    cost = await _cost(harness)
    results.add(f"{title}: claim p50 over the floor's", cost.p50_over_floor, "x")
    results.add(f"{title}: longest stall", await _longest_stall(harness) * 1000, "ms")
    peak = meters.peak_mebibytes(harness.controller_pid)
    results.add_limited(f"{title}: peak RSS", peak, 1024, "MiB")


async def _prepare(harness: Harness) -> Prototype:
    served = await harness.claim()
    await harness.client.create(Namespace(metadata=ObjectMeta(name=_SETTLED)))
    await harness.add_pool(POOL, 0, _SETTLED)
    await harness.quiet()
    return await _read_prototype(harness.client, served.claim)


async def _restart_with(harness: Harness, prototype: Prototype, numbers: range) -> int:
    """Add these copies while the controller is down. Return how many writes it then makes."""
    await harness.stop_controller()
    await _seed(harness.cluster.etcd_url, prototype, numbers)
    await _list_everything(harness)  # which waits for the API server's caches
    before = await meters.requests(harness.client)
    harness.start_controller()
    await harness.until_leading()
    await harness.quiet()
    return (await meters.requests(harness.client, since=before)).writes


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


async def _read_prototype(client: Client, claim: SandboxClaim) -> Prototype:
    assert claim.sandbox_key
    sandbox, pod = [await client.get(kind, claim.sandbox_key) for kind in (Sandbox, Pod)]
    prototype: Prototype = []
    for obj in (claim, sandbox, pod):
        whole = await client.request("GET", object_path(obj.info, obj.key))
        del whole["metadata"]["resourceVersion"]  # etcd's revision stands for it
        prototype.append((obj, json.dumps(whole)))
    return prototype


def _copy(prototype: Prototype, number: int) -> Iterator[Json]:
    """The requests that put one copy into etcd."""
    claim, sandbox, _ = (obj for obj, _ in prototype)
    renamed = {claim.name: f"settled-{number}", sandbox.name: f"python-{number:05}"}
    changes = {
        **{f'"{old}"': f'"{new}"' for old, new in renamed.items()},
        **{obj.uid: str(uuid.uuid4()) for obj, _ in prototype},
        names.name_hash(sandbox.name): names.name_hash(renamed[sandbox.name]),
        f'"namespace": "{claim.namespace}"': f'"namespace": "{_SETTLED}"',
    }
    for obj, text in prototype:
        for old, new in changes.items():
            text = text.replace(old, new)
        kind = "/".join(filter(None, [obj.info.group, obj.info.plural]))
        path = f"/registry/{kind}/{_SETTLED}/{renamed[obj.name]}"
        key, value = (base64.b64encode(part.encode()).decode() for part in (path, text))
        yield {"requestPut": {"key": key, "value": value}}


async def _seed(etcd: str, prototype: Prototype, numbers: range) -> None:
    """Write the copies straight into etcd: the API server would take long."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for start in range(0, len(numbers), _COPIES_PER_TRANSACTION):
            batch = numbers[start : start + _COPIES_PER_TRANSACTION]
            puts = [put for number in batch for put in _copy(prototype, number)]
            async with session.post(f"{etcd}/v3/kv/txn", json={"success": puts}) as response:
                await response.read()
