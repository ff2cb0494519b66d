"""Drop the metric series of things that are gone, or names that come and go would add up."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from prometheus_client import Counter, Histogram

from informers.callbacks import FAILURES, log_failure

Labels: TypeAlias = Mapping[str, str]
_Series: TypeAlias = tuple[str, tuple[str, ...]]  # the metric's name, and the label values

_SWEEP_SECONDS = 60.0
# So that its last values are scraped.
_SWEEPS_KEPT = 2


class Retirement:
    def __init__(self) -> None:
        self.is_orphaned: Callable[[str, Labels], bool] = lambda name, labels: False
        self._metrics: dict[str, tuple[Counter | Histogram, tuple[str, ...]]] = {}
        self._sweeps_orphaned: dict[_Series, int] = {}

    def track(self, name: str, metric: Counter | Histogram, labels: tuple[str, ...]) -> None:
        self._metrics[name] = metric, labels

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                self.sweep()
            except FAILURES:
                log_failure("could not drop old metric series")

    def sweep(self) -> None:
        earlier, self._sweeps_orphaned = self._sweeps_orphaned, {}
        for name, values in set(self._orphans()):
            if (sweeps := earlier.get((name, values), 0)) < _SWEEPS_KEPT:
                self._sweeps_orphaned[name, values] = sweeps + 1
            else:
                self._metrics[name][0].remove(*values)

    def _orphans(self) -> Iterator[_Series]:
        for name, (metric, labels) in self._metrics.items():
            for sample in (sample for family in metric.collect() for sample in family.samples):
                if "le" not in sample.labels and self.is_orphaned(name, sample.labels):
                    yield name, tuple(sample.labels[label] for label in labels)
