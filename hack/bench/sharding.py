"""What sharding takes off one process, for claims on one pool in one namespace."""

import asyncio
from collections.abc import Sequence

from api import Lease
from controller.runtime.sharding import SHARDS, table_in
from hack.bench import claims, meters
from hack.bench.harness import Harness
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE

REPLICAS = 4


async def sharding(harness: Harness, results: Results, runs: int) -> None:
    alone = [await _burst(harness, [harness.controller_pid]) for _ in range(runs)]
    for _ in range(REPLICAS - 1):
        harness.add_replica()

    async def is_shared_out() -> bool:
        leases = await harness.client.list(Lease, NAMESPACE)
        held = [len(shards) for each in leases for shards in table_in(each.annotations).values()]
        return len(held) == REPLICAS and all(held) and sum(held) == SHARDS

    await harness.cluster.wait_for("the replicas to share the shards out", is_shared_out)
    pids, title = [harness.controller_pid, *harness.other_replicas], f"{REPLICAS} replicas"
    await _burst(harness, pids)  # to open their connections
    for [one], _ in alone:
        each, made = await _burst(harness, pids)
        results.add("One replica: CPU per claim", one, "ms")
        results.add(f"{title}: CPU per claim of the busiest", max(each), "ms")
        results.add(f"{title}: CPU per claim of the idlest", min(each), "ms")
        results.add(f"{title}: the busiest over one alone", max(each) / one, "x", 0.5)
        results.add(f"{title}: writes per claim", made.writes / claims.BURST)
        results.add(f"{title}: reads per claim", made.reads / claims.BURST)


async def _burst(harness: Harness, pids: Sequence[int]) -> tuple[list[float], meters.Requests]:
    """Each process's milliseconds of CPU for a claim and its refill, and their requests."""
    requests = await meters.requests(harness.client)
    await harness.quiet()
    before = [*map(meters.cpu_seconds, pids)]
    await asyncio.gather(*(harness.claim() for _ in range(claims.BURST)))
    await harness.quiet()
    used = (meters.cpu_seconds(pid) - then for pid, then in zip(pids, before, strict=True))
    each = [seconds / claims.BURST * 1000 for seconds in used]
    return each, await meters.requests(harness.client, since=requests)
