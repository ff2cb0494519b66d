"""The sandbox's own view of its CPU, memory and disk. It is no basis for a bill."""

import asyncio
import collections
import os
import shutil
import time
from datetime import UTC, datetime

from dataplane.sandboxd import cgroup
from dataplane.sandboxd.errors import concerning

_SAMPLE_SECONDS, _SAMPLES_KEPT = 5, 720
_FIRST_SAMPLE_SECONDS = 0.1


class Metrics:
    """It samples from the first time that it is asked, so that other sandboxes pay nothing."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._samples = collections.deque[dict[str, object]](maxlen=_SAMPLES_KEPT)
        self._sampling: asyncio.Task[None] | None = None

    async def history(self) -> list[dict[str, object]]:
        if self._sampling is None or self._sampling.done():
            with concerning("the container's cgroup"):
                self._samples.append(await self._sample(_FIRST_SAMPLE_SECONDS))
            if self._sampling is None or self._sampling.done():
                self._sampling = asyncio.create_task(self._keep_sampling())
        return list(self._samples)

    async def _keep_sampling(self) -> None:
        while True:
            self._samples.append(await self._sample(_SAMPLE_SECONDS))

    async def _sample(self, seconds: float) -> dict[str, object]:
        began, before = time.monotonic(), cgroup.cpu_seconds()
        await asyncio.sleep(seconds)
        cpus = cgroup.cpu_limit() or len(os.sched_getaffinity(0))
        share = (cgroup.cpu_seconds() - before) / (time.monotonic() - began) / cpus
        memory, disk, now = cgroup.memory_use(), shutil.disk_usage(self._workspace), time.time()
        return {
            "timestamp": datetime.fromtimestamp(now, UTC),
            "timestampUnix": int(now),
            "cpuCount": cpus,
            "cpuUsedPct": round(100 * share, 2),
            "memUsed": memory.used,
            "memCache": memory.cache,
            "memTotal": memory.total,
            "diskUsed": disk.used,
            "diskTotal": disk.total,
        }
