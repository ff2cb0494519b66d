"""Benchmarks of claims on a small cluster."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import mean, median

from api import Pod, Sandbox, SandboxWarmPool
from api.sandboxes import names
from hack.bench import meters
from hack.bench.harness import POOL, Harness, Served, watching
from hack.bench.results import Results, percentile

BURST = 300
SERIAL = 100

# So that each claim, the floor's too, finds an API server that has been idle for about as long.
_REFILL_SECONDS = 0.35
_PAUSE_SECONDS = 0.1
_FILL = 500
_STREAMS = 8
_STREAM_SECONDS = 10
_REST_SECONDS = 10
_PACE_SECONDS = 0.2
_SMALL_POOL = 20
_DRAINED_POOL, _DRAINING_CLAIMS = 30, 400


class EvictionMarks:
    """When each pod was first seen without the mark that lets an autoscaler evict it."""

    def __init__(self) -> None:
        self._lost: dict[str, float] = {}

    def see(self, pod: Pod) -> None:
        if names.SAFE_TO_EVICT not in pod.annotations:
            self._lost.setdefault(pod.name, time.perf_counter())

    def lost_by(self, moment: float) -> int:
        return sum(lost <= moment for lost in self._lost.values())

    def longest_kept(self, served: list[Served]) -> float:
        """The longest that a pod kept it after its claim was Ready."""
        return max(self._lost[each.claim.status.sandbox.name] - each.ready for each in served)


async def warm_seconds(harness: Harness) -> float:
    served = await harness.claim()
    require_warm([served])
    await asyncio.sleep(_REFILL_SECONDS)
    return served.seconds


def require_warm(served: list[Served]) -> None:
    if not all(each.warm for each in served):
        raise AssertionError("a claim started cold although its pool was full")


async def alternate(harness: Harness, count: int) -> tuple[list[float], list[float]]:
    """The seconds of single claims: the controller's and the floor's."""
    ours, floor = [], []
    for _ in range(count):
        ours.append(await warm_seconds(harness))
        floor.append((await harness.claim_twin()).seconds)
        await asyncio.sleep(_PAUSE_SECONDS)
    return ours, floor


async def serial(harness: Harness, results: Results) -> None:
    await harness.add_twins(SERIAL)
    before = await meters.requests(harness.client)
    await harness.quiet()
    ours, floor = await alternate(harness, SERIAL)
    await harness.quiet()
    made = await meters.requests(harness.client, since=before)
    for percent, most in ((50, 1.05), (99, 2)):
        mine, least = percentile(ours, percent), percentile(floor, percent)
        results.add(f"One at a time: p{percent}", mine * 1000, "ms")
        results.add(f"One at a time: p{percent} over the floor's", mine / least, "x", most)
    results.add_limited("One at a time: writes per claim", made.writes / SERIAL, 8)
    results.add_limited("One at a time: reads", made.reads, 0)
    results.keep("serial", ours)
    results.keep("serial floor", floor)


async def paced(harness: Harness, results: Results) -> None:
    """As `serial`, but each claim comes at a fixed time after the last, refilled or not."""
    small = await harness.new_pool(_SMALL_POOL)
    for pool, size in ((small, _SMALL_POOL), (POOL, BURST)):
        await harness.add_twins(SERIAL // 2)
        await harness.quiet()
        ours, floor = [], []
        for _ in range(SERIAL // 2):
            ours.append(await harness.claim(pool))
            await asyncio.sleep(_PACE_SECONDS)
            floor.append(await harness.claim_twin())
            await asyncio.sleep(_PACE_SECONDS)
        require_warm(ours)
        mine, least = (median(each.seconds for each in side) for side in (ours, floor))
        results.add(f"Paced, pool of {size}: p50", mine * 1000, "ms")
        results.add(f"Paced, pool of {size}: p50 over the floor's", mine / least, "x", 1.05)


async def drained(harness: Harness, results: Results) -> None:
    """Clients that outrun a small pool, so that most claims find it empty."""
    pool, left = await harness.new_pool(_DRAINED_POOL), iter(range(_DRAINING_CLAIMS))
    served: list[Served] = []

    async def stream() -> None:
        for _ in left:
            served.append(await harness.claim(pool))

    await asyncio.gather(*(stream() for _ in range(_STREAMS)))
    waits = [each.seconds for each in served]
    results.add("Drained: time for each claim", _arrivals(served)[-1] / len(served) * 1000, "ms")
    results.add("Drained: p99 of the wait", percentile(waits, 99), "s")
    results.add("Drained: p99 over the mean", percentile(waits, 99) / mean(waits), "x", 3)
    results.add("Drained: warm starts", 100 * mean(each.warm for each in served), "%")
    results.keep("drained", waits)


async def filling(harness: Harness, results: Results) -> None:
    started = time.perf_counter()
    await harness.new_pool(BURST)
    results.add(f"Fill a pool of {BURST}", time.perf_counter() - started, "s")


async def burst(harness: Harness, results: Results) -> None:
    await harness.add_twins(BURST)
    await harness.quiet()
    floor = _arrivals(await _all_at_once(harness.claim_twin))
    before, marks = await meters.requests(harness.client), EvictionMarks()
    await harness.quiet()
    cpu_before = harness.cpu_seconds()
    async with watching(harness.client, Pod, marks.see):
        served = await _all_at_once(harness.claim)
        await harness.quiet()
    controller, server = (
        now - then for now, then in zip(harness.cpu_seconds(), cpu_before, strict=True)
    )
    made, ours = (await meters.requests(harness.client, since=before)), _arrivals(served)
    require_warm(served)
    results.add("Burst: until the last is Ready", ours[-1], "s")
    results.add("Burst: over the floor's", ours[-1] / floor[-1], "x", 1.3)
    results.add("Burst: pods patched meanwhile", marks.lost_by(max(each.ready for each in served)))
    results.add_limited("Burst: writes per claim", made.writes / BURST, 8)
    results.add_limited("Burst: reads", made.reads, 0)
    results.add("Burst: CPU per claim", controller / BURST * 1000, "ms")
    results.add("Burst: CPU over the API server's", controller / server, "x", 0.2)
    results.add_limited(
        "Burst: longest that a pod stays evictable", marks.longest_kept(served), 1, "s"
    )
    results.add("Burst: peak RSS", meters.peak_mebibytes(harness.controller_pid), "MiB")
    results.keep("burst", ours)
    results.keep("burst floor", floor)


async def beside_a_fill(harness: Harness, results: Results) -> None:
    idle, busy = [await warm_seconds(harness) for _ in range(20)], []
    name, started = f"filling-{time.time_ns()}", time.perf_counter()
    await harness.add_pool(name, _FILL)
    while not await harness.is_full(name):
        busy.append(await warm_seconds(harness))
    results.add(f"While a pool fills by {_FILL}: its time", time.perf_counter() - started, "s")
    results.add(
        f"While a pool fills by {_FILL}: p50 over idle", median(busy) / median(idle), "x", 3
    )


async def sustained(harness: Harness, results: Results) -> None:
    """More claims than the API server can also refill for."""
    end, marks = time.perf_counter() + _STREAM_SECONDS, EvictionMarks()
    served: list[Served] = []
    refilled: set[str] = set()

    async def stream() -> None:
        while time.perf_counter() < end:
            served.append(await harness.claim())

    def see_member(sandbox: Sandbox) -> None:
        if sandbox.ready and sandbox.controller_key(SandboxWarmPool) and time.perf_counter() < end:
            refilled.add(sandbox.uid)

    async with (
        watching(harness.client, Pod, marks.see),
        watching(harness.client, Sandbox, see_member),
    ):
        await asyncio.gather(*(stream() for _ in range(_STREAMS)))
        await harness.quiet()
    results.add("Sustained: claims", len(served) / _STREAM_SECONDS, "a second")
    results.add("Sustained: refill meanwhile", len(refilled) / _STREAM_SECONDS, "a second")
    results.add_limited(
        "Sustained: longest that a pod stays evictable", marks.longest_kept(served), 1, "s"
    )


async def at_rest(harness: Harness, results: Results, title: str = "At rest") -> None:
    before, (cpu_before, _) = await meters.requests(harness.client), harness.cpu_seconds()
    await asyncio.sleep(_REST_SECONDS)
    share = (harness.cpu_seconds()[0] - cpu_before) / _REST_SECONDS
    made = await meters.requests(harness.client, since=before)
    results.add_limited(f"{title}: writes, apart from the Lease", made.writes, 0)
    results.add(f"{title}: CPU", share * 100, "% of a core", 1)


async def on_real_pods(harness: Harness, results: Results, runs: int) -> None:
    await harness.add_pool(POOL, 1)
    for _ in range(runs):
        await harness.quiet()
        await harness.add_pool("empty", 0)
        results.add("Real node: warm claim", await warm_seconds(harness) * 1000, "ms")
        await harness.quiet()
        results.add("Real node: cold claim", (await harness.claim("empty")).seconds * 1000, "ms")


async def _all_at_once(claim: Callable[[], Awaitable[Served]]) -> list[Served]:
    return await asyncio.gather(*(claim() for _ in range(BURST)))


def _arrivals(served: list[Served]) -> list[float]:
    start = min(each.started for each in served)
    return sorted(each.ready - start for each in served)
