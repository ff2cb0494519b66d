"""Replays a trace of claims on a pool that sizes itself, and on fixed pools beside it."""

import asyncio
import time
from collections import Counter
from datetime import datetime
from pathlib import Path
from statistics import mean

from api import Sandbox, SandboxWarmPool, Selector
from api.sandboxes import names
from hack.bench.harness import TENANT, Harness, Served
from hack.bench.results import Results

TRACE = Path(__file__).with_name("trace.txt")
START_SECONDS = 3.0
FIXED_SIZES = (5, 15, 30)
AUTOSCALING = {names.MIN_REPLICAS: "2", names.MAX_REPLICAS: "30", names.SCALE_DOWN_AFTER: "30s"}

_SAMPLE_SECONDS = 1.0


def read_trace(path: Path) -> list[float]:
    """Seconds from the first claim. A line has seconds, or a time as Kubernetes writes it."""
    moments = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            try:
                moments.append(
                    datetime.fromisoformat(text).timestamp() if "T" in text else float(text)
                )
            except ValueError:
                raise ValueError(f"line {number} of {path} is neither seconds nor a time") from None
    if not moments:
        raise ValueError(f"{path} has no claim")
    first = min(moments)
    return sorted(moment - first for moment in moments)


async def bursty(harness: Harness, results: Results, trace: list[float]) -> None:
    titles = {await harness.new_pool(size): f"fixed at {size}" for size in FIXED_SIZES}
    titles[own := await harness.new_pool(int(AUTOSCALING[names.MIN_REPLICAS]))] = "sizing itself"
    await harness.add_pool(own, int(AUTOSCALING[names.MIN_REPLICAS]), annotations=AUTOSCALING)
    started, members = time.perf_counter(), list[Counter[str]]()

    async def claim_at(moment: float, pool: str) -> Served:
        await asyncio.sleep(started + moment - time.perf_counter())
        return await harness.claim(pool)

    async def count_members() -> None:
        while True:
            unclaimed = await harness.client.list(Sandbox, TENANT, Selector.parse(names.POOL_HASH))
            pools = (each.controller_key(SandboxWarmPool) for each in unclaimed)
            members.append(Counter(pool.name for pool in pools if pool))
            await asyncio.sleep(_SAMPLE_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        counting = tasks.create_task(count_members())
        replays = (asyncio.gather(*(claim_at(each, pool) for each in trace)) for pool in titles)
        served = await asyncio.gather(*replays)
        counting.cancel()
    for (pool, title), claims in zip(titles.items(), served, strict=True):
        # A claim that got a member which was still starting has waited for a pod all the same.
        warm = mean(each.warm and each.seconds < START_SECONDS / 6 for each in claims)
        results.add(f"Trace, {title}: warm starts", 100 * warm, "%")
        results.add(f"Trace, {title}: idle pod-hours an hour", mean(each[pool] for each in members))
