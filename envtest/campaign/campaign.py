"""What to test, and how one schedule is run and judged."""

import asyncio
import contextlib
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from api import ApiError, Resource
from envtest.campaign.evidence import evidence_of
from envtest.campaign.history import Invariant
from envtest.campaign.processes import writes_without_the_lease
from envtest.campaign.schedule import Schedule
from envtest.campaign.shape import Shape, difference, shape_of
from envtest.campaign.striker import Striker
from envtest.campaign.trial import Command, Trial
from envtest.cluster import Cluster

# Writes have ceased when there has been none for this long.
_CALM_SECONDS = 2.5


@dataclass(frozen=True)
class Workload:
    """Faults strike during `act`. It must end in the same state on every clean run."""

    name: str
    act: Callable[[Trial], Awaitable[object]]
    prepare: Callable[[Trial], Awaitable[object]] | None = None
    _: KW_ONLY
    systematic: bool = True
    """False gives it only schedules that are drawn at random."""


@dataclass
class Outcome:
    seed: str
    violations: list[str] = field(default_factory=list)
    """Empty if all was well."""
    struck: bool = False
    """Whether the run reached the point of every fault in its schedule."""
    evidence: str = ""
    """After a violation: the history, the writes and the controllers' logs."""
    points: Counter[str] = field(default_factory=Counter)
    shape: Shape = field(default_factory=list)


class Baseline(NamedTuple):
    points: Counter[str]
    shape: Shape


class CleanRunFailed(AssertionError):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.seed} fails with no fault: {'; '.join(outcome.violations)}")
        self.outcome = outcome


@dataclass
class Campaign:
    """A controller, the workloads to run it under, and what must hold. See docs/reliability.md."""

    command: Command
    kinds: Sequence[type[Resource]]
    """What the observer records and compares."""
    workloads: Sequence[Workload]
    _: KW_ONLY
    invariants: Sequence[Invariant] = ()
    incidental: Collection[str] = ()
    """Fields, labels and annotations that may differ from a clean run's."""
    patience_seconds: float = 30.0
    _baselines: dict[str, Baseline] = field(default_factory=dict, init=False)

    def workload(self, name: str) -> Workload:
        known = {workload.name: workload for workload in self.workloads}
        if name not in known:
            raise ValueError(f"no workload is called {name!r}; there are {', '.join(known)}")
        return known[name]

    async def run(self, cluster: Cluster, seed: str) -> Outcome:
        """Run one schedule. A workload's name alone runs it with no fault."""
        schedule = Schedule.parse(seed)
        if not schedule.strikes:
            return await self._try(cluster, schedule, None)
        expected = (await self.baseline(cluster, schedule.workload)).shape
        emptied = any(d.ends_the_workload for d in schedule.disturbances)
        return await self._try(cluster, schedule, [] if emptied else expected)

    async def baseline(self, cluster: Cluster, workload: str) -> Baseline:
        """What two clean runs have in common. Raises AssertionError if they fail or disagree."""
        if workload not in self._baselines:
            runs: list[Outcome] = []
            for _ in range(2):
                expected = runs[0].shape if runs else None
                runs.append(await self._try(cluster, Schedule(workload), expected))
                if runs[-1].violations:
                    raise CleanRunFailed(runs[-1])
            self._baselines[workload] = Baseline(runs[0].points & runs[1].points, runs[0].shape)
        return self._baselines[workload]

    async def _try(self, cluster: Cluster, schedule: Schedule, expected: Shape | None) -> Outcome:
        workload, outcome = self.workload(schedule.workload), Outcome(str(schedule))
        elect = any(disturbance.elect for disturbance in schedule.disturbances)
        async with Trial(cluster, self.command, self.kinds, elect=elect) as trial:
            trial.timeout = self.patience_seconds + schedule.idle_seconds
            try:
                await _set_the_stage(trial, workload)
                await self._play(trial, workload, schedule, expected, outcome)
            except (AssertionError, ApiError) as error:
                outcome.violations.append(f"did not finish: {error}")
            except Exception as error:  # a workload may trip over what a fault has done
                outcome.violations += [f"did not finish: {error!r}", traceback.format_exc()]
            with contextlib.suppress(AssertionError):
                await trial.eventually(trial.observer.is_current)
            outcome.violations[:0] = self._judge(trial)
            if outcome.violations:
                outcome.evidence = evidence_of(trial)
        return outcome

    async def _play(
        self,
        trial: Trial,
        workload: Workload,
        schedule: Schedule,
        expected: Shape | None,
        outcome: Outcome,
    ) -> None:
        striker = Striker(trial, schedule)
        await _act(trial, workload)
        await trial.settled(_CALM_SECONDS)
        outcome.struck = not striker.pending and all(each.is_set() for each in trial.follow_ups)
        outcome.points = striker.points.copy()
        if expected == [] and striker.pending:
            expected = None  # what should have emptied it never struck
        striker.pending.clear()
        deadline = time.monotonic() + trial.timeout
        while True:
            outcome.shape = shape_of(trial.observer.objects(), self.incidental)
            if expected in (None, outcome.shape) and await trial.observer.is_current():
                return
            if time.monotonic() > deadline:
                unlike = difference(expected or [], outcome.shape)
                outcome.violations.append(f"the end state is not a clean run's: {unlike}")
                return
            await trial.settled(_CALM_SECONDS)

    def _judge(self, trial: Trial) -> list[str]:
        history = trial.history_so_far()
        found = [violation for invariant in self.invariants for violation in invariant(history)]
        return [*found, *(writes_without_the_lease(trial.controllers) if trial.elect else ())]


async def _set_the_stage(trial: Trial, workload: Workload) -> None:
    for _ in range(2 if trial.elect else 1):
        await trial.start_controller()
    if workload.prepare:
        await workload.prepare(trial)
    await trial.settled()


async def _act(trial: Trial, workload: Workload) -> None:
    """Until the workload ends, or its namespace does."""
    acting = asyncio.ensure_future(workload.act(trial))
    doomed = asyncio.ensure_future(trial.doomed.wait())
    try:
        await asyncio.wait([acting, doomed], return_when="FIRST_COMPLETED")
    finally:
        acting.cancel()
        doomed.cancel()
        await asyncio.gather(acting, doomed, return_exceptions=True)
    if not trial.doomed.is_set():
        acting.result()
