"""Benchmarks of waking, archiving and restoring, with restic alone as the baseline."""

import json
import sys
from statistics import median

from envtest import Cluster, commands
from envtest.programs.conda import restic_program
from hack.bench.results import Results

WAKES = 5
SIZES = {"100 MiB": 100, "1 GiB": 1024}


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    plan = {
        "restic": str(await restic_program()),
        "scratch": str(cluster.scratch),
        "wakes": WAKES,
        "sizes": SIZES,
    }
    for _ in range(runs):
        command = cluster.on_node(
            sys.executable, "-m", "hack.bench.hibernation_client", json.dumps(plan)
        )
        found = json.loads(await commands.run(*command))
        own, whole = (median(times) * 1000 for times in zip(*found["wakes"], strict=True))
        added = median(whole - own for own, whole in found["wakes"]) * 1000
        results.add("Wake: until the answer, p50", whole, "ms")
        results.add("Wake: the pod's own start, p50", own, "ms")
        results.add("Wake: added to that, p50", added, "ms", most=100)
        for size, cycle in found["cycles"].items():
            _add_cycle(results, size, cycle)


def _add_cycle(results: Results, size: str, cycle: dict[str, dict[str, float]]) -> None:
    for verb in ("archive", "restore"):
        took = cycle[verb]
        results.add(f"{size}: {verb}", took["ours"], "s")
        results.add(f"{size}: {verb}, by restic alone", took["restic"], "s")
        results.add(f"{size}: {verb}, one pod's start", took["pod"], "s")
        ratio = (took["ours"] - took["pod"]) / took["restic"]
        results.add(f"{size}: {verb} less that start, over restic's", ratio, "x", most=1.3)
        results.add(f"{size}: {verb}, helper's peak RSS", took["memory"], "MiB")
    results.add(f"{size}: a request to an archived sandbox", cycle["restore"]["response"], "s")
