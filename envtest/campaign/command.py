"""Run a whole campaign from the command line. Exit codes: 0 passed, 1 did not, 2 bad usage."""

import argparse
import asyncio
import logging
import random
import re
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import uvloop

from api import SetupError
from api.sandboxes import ALL_KINDS
from controller import configure_logging
from envtest.campaign.campaign import Campaign, CleanRunFailed, Outcome
from envtest.campaign.schedule import Schedule, mixed, systematic, within_reach
from envtest.cluster import Cluster, Definition

# Schedules that mostly wait for a timer run beside the others, this many at once.
_IDLE_AT_ONCE = 4
# The order of concurrent writes varies, so a run can end short of a fault's point.
_ATTEMPTS = 2
_PROGRESS_EVERY = 50


def run_campaign(
    campaign: Campaign,
    arguments: Sequence[str] | None = None,
    crds: Iterable[Definition] | None = None,
) -> int:
    """Start a cluster with these CRDs, run the schedules, print a report, return an exit code."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        for seed in options.seeds:
            campaign.workload(Schedule.parse(seed).workload)
    except ValueError as error:
        parser.error(str(error))
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    configure_logging(logging.CRITICAL)
    if crds is None:
        crds = ALL_KINDS if campaign.crds is None else campaign.crds
    try:
        return uvloop.run(_Run(campaign, options).on(Cluster(crds=crds, controller_manager=True)))
    except SetupError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Run workloads under faults.")
    parser.add_argument("seeds", nargs="*", metavar="SEED", help="run these schedules only")
    parser.add_argument("--only", default="", metavar="TEXT", help="run those whose seed has this")
    parser.add_argument("--draw", type=int, default=0, help="another number draws other schedules")
    parser.add_argument("--jobs", type=int, default=7, help="schedules at once (default: 7)")
    parser.add_argument(
        "--at-least",
        type=int,
        default=1,
        metavar="N",
        help="fail unless this many schedules strike",
    )
    parser.add_argument(
        "--list", action="store_true", help="run the workloads with no fault, and print the seeds"
    )
    parser.add_argument(
        "--evidence", type=Path, default=Path("build/faults"), help="where to describe failures"
    )
    return parser


class _Run:
    def __init__(self, campaign: Campaign, options: argparse.Namespace) -> None:
        self._campaign = campaign
        self._options = options
        self._busy = asyncio.Semaphore(options.jobs)
        self._idle = asyncio.Semaphore(_IDLE_AT_ONCE)
        if campaign.cluster_wide:  # each controller would act on the other runs' objects
            self._busy = self._idle = asyncio.Semaphore(1)
        self._outcomes: list[Outcome] = []

    async def on(self, cluster: Cluster) -> int:
        started = time.monotonic()
        async with cluster:
            try:
                schedules = await self._schedules(cluster)
            except CleanRunFailed as error:
                self._report(error.outcome)
                return 1
            if self._options.list or not schedules:
                print("\n".join(map(str, schedules)) or "No schedule matches.")
                return 0 if schedules else 2
            print(f"Running {len(schedules)} schedules.", flush=True)
            alone = [s for s in schedules if any(fault.alone for fault in s.faults)]
            together = [schedule for schedule in schedules if schedule not in alone]
            random.Random(0).shuffle(together)  # so that the first minutes try every sort of fault
            await asyncio.gather(*(self._run(cluster, schedule) for schedule in together))
            for schedule in alone:
                await self._run(cluster, schedule)
        return self._summarize(time.monotonic() - started)

    async def _schedules(self, cluster: Cluster) -> list[Schedule]:
        campaign, options = self._campaign, self._options
        given = [Schedule.parse(seed) for seed in options.seeds]
        wanted = {schedule.workload for schedule in given if schedule.injections}
        names = [w.name for w in campaign.workloads if w.name in wanted or not given]

        async def clean_points(name: str) -> Counter[str]:
            async with self._busy:
                return (await campaign.baseline(cluster, name)).points

        points = dict(zip(names, await asyncio.gather(*map(clean_points, names)), strict=True))
        if given:
            return given
        chance = random.Random(options.draw)
        thorough = {n: counts for n, counts in points.items() if campaign.workload(n).systematic}
        drawn = [s for name, counts in points.items() for s in mixed(name, counts, chance)]
        distinct = dict.fromkeys([*systematic(thorough, chance), *drawn])
        # With objects outside it, the end of one namespace has no one right outcome.
        unfit = (s for s in distinct if any(fault.ends_the_workload for fault in s.faults))
        left_out = {*unfit} if campaign.cluster_wide else set()
        return [s for s in distinct if options.only in str(s) and s not in left_out]

    async def _run(self, cluster: Cluster, schedule: Schedule) -> None:
        async with self._idle if schedule.idle_seconds else self._busy:
            for _ in range(_ATTEMPTS):
                outcome = await self._campaign.run(cluster, str(schedule))
                if outcome.violations or outcome.struck:
                    break
                if not self._options.seeds:
                    schedule = within_reach(schedule, outcome.points)
        self._outcomes.append(outcome)
        if outcome.violations:
            self._report(outcome)
        if len(self._outcomes) % _PROGRESS_EVERY == 0:
            print(f"{len(self._outcomes)} done", flush=True)

    def _report(self, outcome: Outcome) -> None:
        self._options.evidence.mkdir(parents=True, exist_ok=True)
        file = self._options.evidence / (re.sub(r"[^\w@.+-]", "_", outcome.seed) + ".txt")
        file.write_text(
            "\n".join([f"Seed {outcome.seed}", *outcome.violations, "", outcome.evidence])
        )
        first = textwrap.shorten(outcome.violations[0], 600)
        clean = "" if "/" in outcome.seed else " (with no fault)"
        print(f"FAILED seed {outcome.seed}{clean}\n  {first}\n  evidence: {file}", flush=True)

    def _summarize(self, seconds: float) -> int:
        failed = [outcome.seed for outcome in self._outcomes if outcome.violations]
        sound = [outcome for outcome in self._outcomes if not outcome.violations]
        struck = {Schedule.parse(outcome.seed) for outcome in sound if outcome.struck}
        missed = [outcome for outcome in sound if not outcome.struck]
        for fault, count in sorted(Counter(map(_sort_of, struck)).items()):
            print(f"{count:6}  {fault}")
        print(
            f"{len(struck)} distinct schedules passed and {len(failed)} failed, in {seconds:.0f} s."
            f" {len(missed)} more ended before a fault's point, and are not counted."
        )
        for outcome in missed:
            if not self._options.seeds:
                print(f"Did not strike: {outcome.seed}")
            else:
                reached = ", ".join(f"{point}.{n}" for point, n in sorted(outcome.points.items()))
                print(f"{outcome.seed} did not strike. The run's last points were: {reached}")
        for seed in failed:
            print(f"Failed seed: {seed}")
        if too_few := not failed and len(struck) < self._options.at_least:
            print(f"Too few schedules struck: at least {self._options.at_least} must.")
        return 1 if failed or too_few else 0


def _sort_of(schedule: Schedule) -> str:
    names = [fault.name for fault in schedule.faults]
    return "mixed" if len(names) > 1 else "".join(names) or "no fault"
