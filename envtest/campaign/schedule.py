"""Which faults strike where. A schedule's text is its seed, such as `fill/kill@post-pods.2`."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from envtest.campaign.disturbances import DISTURBANCES, Disturbance

WATCH = "watch-"
_STRIKE = re.compile(r"([\w-]+)@([\w-]+)\.([1-9]\d*)")
_MIXED_PER_WORKLOAD = 4


class Strike(NamedTuple):
    disturbance: Disturbance
    point: str
    """A sort of write, such as patch-pods-status, or of event, such as watch-pods."""
    ordinal: int

    def __str__(self) -> str:
        return f"{self.disturbance.name}@{self.point}.{self.ordinal}"


@dataclass(frozen=True)
class Schedule:
    workload: str
    strikes: tuple[Strike, ...] = ()

    @classmethod
    def parse(cls, seed: str) -> Self:
        workload, _, strikes = seed.strip().partition("/")
        return cls(workload, tuple(map(_parse_strike, strikes.split("+"))) if strikes else ())

    @property
    def disturbances(self) -> list[Disturbance]:
        return [strike.disturbance for strike in self.strikes]

    @property
    def idle_seconds(self) -> float:
        return sum(disturbance.idle_seconds for disturbance in self.disturbances)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.workload, "+".join(map(str, self.strikes))]))


def _parse_strike(text: str) -> Strike:
    if (match := _STRIKE.fullmatch(text)) is None:
        raise ValueError(f"{text!r} is not FAULT@POINT.NUMBER, such as kill@post-pods.1")
    name, point, ordinal = match.groups()
    if (disturbance := DISTURBANCES.get(name)) is None:
        raise ValueError(f"no fault is called {name!r}; there are {', '.join(DISTURBANCES)}")
    if not _suits(disturbance, point):
        wanted = "an event, such as watch-pods" if disturbance.at_event else "a write"
        raise ValueError(f"{name} strikes at {wanted}, not at {point}")
    return Strike(disturbance, point, int(ordinal))


def _suits(disturbance: Disturbance, point: str) -> bool:
    return point.startswith(WATCH) == disturbance.at_event


def systematic(points: Mapping[str, Counter[str]], chance: random.Random) -> Iterator[Schedule]:
    """One fault in each. `points` counts the writes and events of each workload's clean run."""
    for disturbance in DISTURBANCES.values():
        for group in _groups(disturbance, points):
            if disturbance.spread == "once":
                busiest = max(group, key=lambda workload: len(group[workload]))
                group = {busiest: group[busiest]}
            for workload, strikes in group.items():
                everywhere = disturbance.spread == "every point"
                for strike in strikes if everywhere else [chance.choice(strikes)]:
                    yield Schedule(workload, (strike,))


def mixed(workload: str, points: Counter[str], chance: random.Random) -> Iterator[Schedule]:
    """Three faults in each, drawn at random."""
    choices = [
        strikes for d in DISTURBANCES.values() if d.mixes and (strikes := _strikes(d, points))
    ]
    for _ in range(_MIXED_PER_WORKLOAD if choices else 0):
        drawn = {chance.choice(chance.choice(choices)) for _ in range(3)}
        yield Schedule(workload, tuple(sorted(drawn, key=str)))


def within_reach(missed: Schedule, points: Counter[str]) -> Schedule:
    """Move faults that may strike anywhere to points that the last try did reach."""

    def moved(strike: Strike) -> Strike:
        fixed = strike.disturbance.spread == "every point" and len(missed.strikes) == 1
        if fixed or strike.ordinal <= points[strike.point]:
            return strike
        reached = _strikes(strike.disturbance, points)
        alike = [other for other in reached if other.point == strike.point]
        return (alike or reached or [strike])[0]

    return Schedule(missed.workload, tuple(map(moved, missed.strikes)))


def _groups(
    disturbance: Disturbance, points: Mapping[str, Counter[str]]
) -> Iterable[dict[str, list[Strike]]]:
    """Its possible strikes by workload: one group for all writes, or one for each watch."""
    groups: dict[str, dict[str, list[Strike]]] = {}
    for workload, counts in points.items():
        for strike in _strikes(disturbance, counts):
            group = groups.setdefault(strike.point if disturbance.at_event else "", {})
            group.setdefault(workload, []).append(strike)
    return groups.values()


def _strikes(disturbance: Disturbance, points: Counter[str]) -> list[Strike]:
    return [
        Strike(disturbance, point, ordinal)
        for point, count in sorted(points.items())
        if _suits(disturbance, point)
        for ordinal in range(1, count + 1)
    ]
