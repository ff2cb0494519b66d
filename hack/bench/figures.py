"""What the benchmarks found."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Figure:
    unit: str
    most: float | None = None
    """Its target, if it has one."""
    in_every_run: bool = False
    """A limit that no run may pass, rather than a target for the median."""
    runs: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.runs)

    @property
    def met(self) -> bool:
        return (
            self.most is None or (max(self.runs) if self.in_every_run else self.median) <= self.most
        )


@dataclass
class Results:
    figures: dict[str, Figure] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Single times in seconds, for the plot."""

    def add(self, name: str, value: float, unit: str = "", most: float | None = None) -> None:
        """Record one run's value."""
        self.figures.setdefault(name, Figure(unit, most)).runs.append(value)

    def add_limited(self, name: str, value: float, most: float, unit: str = "") -> None:
        self.figures.setdefault(name, Figure(unit, most, in_every_run=True)).runs.append(value)

    def keep(self, name: str, seconds: Sequence[float]) -> None:
        self.samples.setdefault(name, []).extend(seconds)


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
