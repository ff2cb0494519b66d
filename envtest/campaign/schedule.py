"""Which faults strike where. A schedule's text is its seed, such as `fill/kill@post-pods.2`."""

import math
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from envtest.campaign.fault_types import FAULT_TYPES, FaultType, Site
from envtest.campaign.trial import ControllerProcess, Trial, work_of
from envtest.proxy import Call

WATCH = "watch-"
_INJECTION = re.compile(r"([\w-]+)@([\w-]+)\.([1-9]\d*)")
_MIXED_PER_WORKLOAD = 4


class Injection(NamedTuple):
    """One fault, at the `ordinal`-th occurrence of `point`."""

    fault: FaultType
    point: str
    """A sort of write, such as patch-pods-status, or of event, such as watch-pods."""
    ordinal: int

    def __str__(self) -> str:
        return f"{self.fault.name}@{self.point}.{self.ordinal}"


@dataclass(frozen=True)
class Schedule:
    """A workload, and the faults to inject into one run of it."""

    workload: str
    injections: tuple[Injection, ...] = ()

    @classmethod
    def parse(cls, seed: str) -> Self:
        workload, _, injections = seed.strip().partition("/")
        return cls(
            workload, tuple(map(_parse_injection, injections.split("+"))) if injections else ()
        )

    @property
    def faults(self) -> list[FaultType]:
        return [injection.fault for injection in self.injections]

    @property
    def idle_seconds(self) -> float:
        return sum(fault.idle_seconds for fault in self.faults)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.workload, "+".join(map(str, self.injections))]))


def _parse_injection(text: str) -> Injection:
    if (match := _INJECTION.fullmatch(text)) is None:
        raise ValueError(f"{text!r} is not FAULT@POINT.NUMBER, such as kill@post-pods.1")
    name, point, ordinal = match.groups()
    if (fault := FAULT_TYPES.get(name)) is None:
        raise ValueError(f"no fault is called {name!r}; there are {', '.join(FAULT_TYPES)}")
    if not _suits(fault, point):
        wanted = "an event, such as watch-pods" if fault.at_event else "a write"
        raise ValueError(f"{name} strikes at {wanted}, not at {point}")
    return Injection(fault, point, int(ordinal))


def _suits(fault: FaultType, point: str) -> bool:
    return point.startswith(WATCH) == fault.at_event


def systematic(points: Mapping[str, Counter[str]], chance: random.Random) -> Iterator[Schedule]:
    """One fault in each. `points` counts the writes and events of each workload's clean run."""
    for fault in FAULT_TYPES.values():
        for group in _groups(fault, points):
            if fault.spread == "once":
                busiest = max(group, key=lambda workload: len(group[workload]))
                group = {busiest: group[busiest]}
            for workload, injections in group.items():
                everywhere = fault.spread == "every point"
                for injection in injections if everywhere else [chance.choice(injections)]:
                    yield Schedule(workload, (injection,))


def mixed(workload: str, points: Counter[str], chance: random.Random) -> Iterator[Schedule]:
    """Three faults in each, drawn at random."""
    mixing = (fault for fault in FAULT_TYPES.values() if fault.mixes)
    choices = [found for fault in mixing if (found := _injections(fault, points))]
    for _ in range(_MIXED_PER_WORKLOAD if choices else 0):
        drawn = {chance.choice(chance.choice(choices)) for _ in range(3)}
        yield Schedule(workload, tuple(sorted(drawn, key=str)))


def within_reach(missed: Schedule, points: Counter[str]) -> Schedule:
    """Move faults that may strike anywhere to points that the last try did reach."""

    def moved(injection: Injection) -> Injection:
        fixed = injection.fault.spread == "every point" and len(missed.injections) == 1
        if fixed or injection.ordinal <= points[injection.point]:
            return injection
        reached = _injections(injection.fault, points)
        alike = [other for other in reached if other.point == injection.point]
        return (alike or reached or [injection])[0]

    return Schedule(missed.workload, tuple(map(moved, missed.injections)))


def _groups(
    fault: FaultType, points: Mapping[str, Counter[str]]
) -> Iterable[dict[str, list[Injection]]]:
    """Its possible injections by workload: one group for all writes, or one for each watch."""
    groups: dict[str, dict[str, list[Injection]]] = {}
    for workload, counts in points.items():
        for injection in _injections(fault, counts):
            group = groups.setdefault(injection.point if fault.at_event else "", {})
            group.setdefault(workload, []).append(injection)
    return groups.values()


def _injections(fault: FaultType, points: Counter[str]) -> list[Injection]:
    return [
        Injection(fault, point, ordinal)
        for point, count in sorted(points.items())
        if _suits(fault, point)
        for ordinal in range(1, count + 1)
    ]


class Injector:
    """Applies a schedule to a trial's controller processes, including those that start later.

    It counts each sort of write and watch event in `points`. A fault strikes once, at the first
    of its sort whose count has reached the fault's number. Until then it is in `pending`.
    """

    def __init__(self, trial: Trial, schedule: Schedule) -> None:
        self.points: Counter[str] = Counter()
        self.pending = list(schedule.injections)
        self._trial = trial
        self._due: list[tuple[FaultType, Site]] = []
        for process in trial.running:
            self._attach(process)
        trial.on_launch.append(self._attach)

    def _attach(self, process: ControllerProcess) -> None:
        def at_write(call: Call) -> bool:
            point = "-".join(filter(None, [call.method.lower(), call.plural, call.subresource]))
            return bool(work_of([call])) and self._reach(point, process, call)

        def at_event(watch: Call) -> bool:
            return self._reach(WATCH + watch.plural, process, watch)

        process.proxy.inject(at_write, self._inject, math.inf)
        process.proxy.inject_event(at_event, self._inject, math.inf)

    def _reach(self, point: str, process: ControllerProcess, call: Call) -> bool:
        self.points[point] += 1
        for injection in self.pending:
            if injection.point == point and injection.ordinal <= self.points[point]:
                self.pending.remove(injection)
                self._trial.injections.append(
                    (time.monotonic(), f"{injection} struck {process.name}")
                )
                self._due.append((injection.fault, Site(self._trial, process, call)))
                return True
        return False

    def _inject(self, subject: object) -> Awaitable[Any]:
        """The proxy calls this straight after a match."""
        fault, site = self._due.pop()
        return fault.inject(site, subject)
