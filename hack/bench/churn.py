"""Whether the controller grows while claims come and go."""

import asyncio
from statistics import median

from hack.bench import meters
from hack.bench.harness import Harness
from hack.bench.results import Results

# Twice what `make soak` makes in an hour. The first half fills the caches that have a limit.
CLAIMS = 9_600

_CLIENTS = 2


async def churn(harness: Harness, results: Results) -> None:
    left, resident = iter(range(CLAIMS)), []

    async def claim_and_release() -> None:
        for _ in left:
            await harness.client.delete((await harness.claim()).claim)
            resident.append(meters.resident_mebibytes(harness.controller_pid))

    await asyncio.gather(*(claim_and_release() for _ in range(_CLIENTS)))
    tenth = max(1, CLAIMS // 10)
    halfway, last = (median(resident[end - tenth : end]) for end in (CLAIMS // 2, CLAIMS))
    results.add(f"Churn: RSS after {CLAIMS // 2:,} claims", halfway, "MiB")
    results.add(f"Churn: growth in the next {CLAIMS // 2:,}", last - halfway, "MiB", 0.5)
