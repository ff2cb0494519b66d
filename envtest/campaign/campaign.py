"""What to test, and how one schedule is run and judged."""

import asyncio
import contextlib
import json
import subprocess
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from api import ApiError, Resource
from api.mergepatch import diff
from api.model import to_json
from api.sandboxes import ALL_KINDS
from controller import Manager, Operator
from envtest.campaign.end_state import EndState, difference, end_state_of
from envtest.campaign.history import Invariant, Step
from envtest.campaign.launcher import command_for
from envtest.campaign.schedule import Injector, Schedule
from envtest.campaign.shards import writes_without_the_shard
from envtest.campaign.trial import Command, Launch, Trial, cancel_all, writes_without_the_lease
from envtest.cluster import Cluster, Definition
from envtest.daemons import Popen
from envtest.proxy import Call

# Writes have ceased when there has been none for this long.
_SETTLED_SECONDS = 2.5
_LONGEST_DETAIL = 500
# After any kill, the shards of a replica wait for its heartbeat to lapse.
_LAPSE_SECONDS = 30


@dataclass(frozen=True)
class Workload:
    """Faults strike during `act`. It must end in the same state on every clean run."""

    name: str
    act: Callable[[Trial], Awaitable[object]]
    """Acts as a user, and waits for the outcome."""
    prepare: Callable[[Trial], Awaitable[object]] | None = None
    """Runs first, with no fault."""
    _: KW_ONLY
    systematic: bool = True
    """False gives it only schedules that are drawn at random."""


@dataclass
class Outcome:
    """The result of running one schedule."""

    seed: str
    violations: list[str] = field(default_factory=list)
    """Empty if all was well."""
    struck: bool = False
    """Whether the run reached the point of every fault in its schedule."""
    evidence: str = ""
    """After a violation: the history, the writes and the controllers' logs."""
    points: Counter[str] = field(default_factory=Counter)
    end_state: EndState = field(default_factory=list)


class CleanRunFailed(AssertionError):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.seed} fails with no fault: {'; '.join(outcome.violations)}")
        self.outcome = outcome


@dataclass
class Campaign:
    """A controller, the workloads to run it under, and what must hold. `Campaign.of` makes one."""

    command: Command
    """From a `Launch` to a command line. It runs in another folder, so give absolute paths."""
    kinds: Sequence[type[Resource]]
    """What the observer records and compares."""
    workloads: Sequence[Workload]
    _: KW_ONLY
    invariants: Sequence[Invariant] = ()
    """Each takes a `History`, and yields a sentence for each violation."""
    incidental: Collection[str] = ()
    """Fields, labels and annotations that may differ from a clean run's."""
    patience_seconds: float = 30.0
    """How long each wait may take, on top of what a fault needs."""
    cluster_wide: bool = False
    """The controller watches every namespace. Runs then take turns, and each is cleared away."""
    sharded: Sequence[type[Resource]] = ()
    """Run two replicas with `--sharding`. Only a shard's holder may write these kinds' status."""
    crds: Sequence[Definition] | None = None
    """What to install. `run_campaign` by default installs the sandbox kinds."""
    popen: Popen = subprocess.Popen
    """Starts each controller process. One that forks a loaded interpreter saves the imports."""
    _installed_on: list[Cluster] = field(default_factory=list, init=False)
    _baselines: dict[str, Outcome] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, operator: Operator, *workloads: Workload, **options: Any) -> Self:
        """For an operator that is a global of some module. `options` are the other fields.

        It records the kinds that the operator's controllers are for and own. Webhooks do not run.
        """
        controllers = operator.add_to(Manager()).controllers  # never run
        everywhere = options.setdefault(
            "cluster_wide", any(c.spans_namespaces for c in controllers)
        )
        kinds = [*{kind: None for each in controllers for kind in (each.kind, *each.children)}]
        needed = {kind.info.qualified_name for each in controllers for kind in each.kinds}
        needs_ours = any(kind.info.qualified_name in needed for kind in ALL_KINDS)
        options.setdefault("crds", [*operator.definitions(), *(ALL_KINDS if needs_ours else ())])

        def command(launch: Launch) -> list[str]:
            flags = {
                "kubeconfig": launch.kubeconfig,
                "namespace": "" if everywhere else launch.namespace,
                "leader-elect": launch.elect,
                "sharding": launch.sharding,
                "leader-election-namespace": launch.namespace,
                **{f"{each}-bind-address": 0 for each in ("metrics", "health-probe", "webhook")},
            }
            return [*command_for(operator), *(f"--{flag}={to}" for flag, to in flags.items())]

        return cls(command, options.pop("kinds", kinds), workloads, **options)

    def workload(self, name: str) -> Workload:
        known = {workload.name: workload for workload in self.workloads}
        if name not in known:
            raise ValueError(f"no workload is called {name!r}; there are {', '.join(known)}")
        return known[name]

    async def run(self, cluster: Cluster, seed: str) -> Outcome:
        """Run one schedule. A workload's name alone runs it with no fault."""
        if self.crds and cluster not in self._installed_on:
            await cluster.install(*self.crds)
            self._installed_on.append(cluster)
        schedule = Schedule.parse(seed)
        if not schedule.injections:
            return await self._run_trial(cluster, schedule, None)
        expected = (await self.baseline(cluster, schedule.workload)).end_state
        emptied = any(fault.ends_the_workload for fault in schedule.faults)
        return await self._run_trial(cluster, schedule, [] if emptied else expected)

    async def baseline(self, cluster: Cluster, workload: str) -> Outcome:
        """What two clean runs have in common. Raises AssertionError if they fail or disagree."""
        if workload not in self._baselines:
            runs: list[Outcome] = []
            for _ in range(2):
                expected = runs[0].end_state if runs else None
                runs.append(await self._run_trial(cluster, Schedule(workload), expected))
                if runs[-1].violations:
                    raise CleanRunFailed(runs[-1])
            runs[0].points &= runs[1].points
            self._baselines[workload] = runs[0]
        return self._baselines[workload]

    async def _run_trial(
        self, cluster: Cluster, schedule: Schedule, expected: EndState | None
    ) -> Outcome:
        workload, outcome = self.workload(schedule.workload), Outcome(str(schedule))
        elect = any(fault.elect for fault in schedule.faults)
        trial = Trial(
            cluster,
            self.command,
            self.kinds,
            elect=elect,
            sharding=bool(self.sharded),
            cluster_wide=self.cluster_wide,
            popen=self.popen,
        )
        async with trial:
            trial.timeout = self.patience_seconds + schedule.idle_seconds
            trial.timeout += _LAPSE_SECONDS if self.sharded else 0
            try:
                await _prepare(trial, workload)
                injector = Injector(trial, schedule)
                await _act(trial, workload)
                await self._judge(trial, injector, expected, outcome)
            except (AssertionError, ApiError) as error:
                failed = traceback.extract_tb(error.__traceback__)[-1]  # a bare assert has no text
                where = f"{failed.line} ({failed.filename}:{failed.lineno})"
                outcome.violations.append(f"did not finish: {str(error) or where}")
            except Exception as error:  # a workload may trip over what a fault has done
                outcome.violations += [f"did not finish: {error!r}", traceback.format_exc()]
            with contextlib.suppress(AssertionError):
                await trial.eventually(trial.observer.is_current)
            outcome.violations[:0] = self._violations(trial)
            if outcome.violations:
                outcome.evidence = evidence_of(trial)
        return outcome

    async def _judge(
        self, trial: Trial, injector: Injector, expected: EndState | None, outcome: Outcome
    ) -> None:
        await trial.settled(_SETTLED_SECONDS)
        outcome.struck = not injector.pending and all(each.is_set() for each in trial.follow_ups)
        outcome.points = injector.points.copy()
        if expected == [] and injector.pending:
            expected = None  # what should have emptied it never struck
        injector.pending.clear()
        deadline = time.monotonic() + trial.timeout
        while True:
            outcome.end_state = end_state_of(
                trial.observer.objects(), trial.namespace, self.incidental
            )
            if expected in (None, outcome.end_state) and await trial.observer.is_current():
                return
            if time.monotonic() > deadline:
                unlike = difference(expected or [], outcome.end_state)
                outcome.violations.append(f"the end state is not a clean run's: {unlike}")
                return
            await trial.settled(_SETTLED_SECONDS)

    def _violations(self, trial: Trial) -> list[str]:
        history = trial.history_so_far()
        found = [violation for invariant in self.invariants for violation in invariant(history)]
        if self.sharded:
            for each in trial.controllers:
                found += writes_without_the_shard(each.name, each.proxy.calls, self.sharded)
            return found
        return [*found, *(writes_without_the_lease(trial.controllers) if trial.elect else ())]


async def _prepare(trial: Trial, workload: Workload) -> None:
    for _ in range(2 if trial.elect else 1):
        await trial.start_controller()
    if workload.prepare:
        await workload.prepare(trial)
    await trial.settled()


async def _act(trial: Trial, workload: Workload) -> None:
    """Until the workload ends, or its namespace does."""
    acting = asyncio.ensure_future(workload.act(trial))
    terminating = asyncio.ensure_future(trial.terminating.wait())
    try:
        await asyncio.wait([acting, terminating], return_when="FIRST_COMPLETED")
    finally:
        await cancel_all([acting, terminating])
    if not trial.terminating.is_set():
        acting.result()


def evidence_of(trial: Trial) -> str:
    """Describe a trial, for whoever must find out why it failed."""
    lines = ["Faults", *(f"{_clock(at)} {what}" for at, what in trial.injections)]
    lines += ["", "History", *map(_change, trial.observer.steps())]
    for process in trial.controllers:
        lines += ["", f"Writes of {process.name}", *map(_write, process.proxy.writes)]
        lines += ["", f"Log of {process.name}", process.log]
    return "\n".join(lines)


def _change(step: Step[Any]) -> str:
    if not (step.old and step.new):
        return str(step)
    return f"{step}: {json.dumps(diff(to_json(step.old), to_json(step.new)))[:_LONGEST_DETAIL]}"


def _write(call: Call) -> str:
    body = call.body[:_LONGEST_DETAIL].decode(errors="replace")
    return f"{_clock(call.received)} {call} {call.name} -> {call.code or 'not delivered'} {body}"


def _clock(monotonic: float) -> str:
    moment = datetime.fromtimestamp(time.time() - time.monotonic() + monotonic, UTC)
    return moment.time().isoformat("milliseconds")
