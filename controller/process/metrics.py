"""Declares Prometheus metrics, for the controller and the proxies alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import prometheus_client
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from informers.callbacks import FAILURES, log_failure

Labels: TypeAlias = Mapping[str, str]
Census: TypeAlias = Callable[[], Mapping[tuple[str, ...], float]]  # counts by label values

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Registry(CollectorRegistry):
    """A registry in which a collector that fails costs a scrape only its own series."""

    def __init__(self) -> None:
        super().__init__()
        self._collectors: dict[Collector, None] = {}

    def register(self, collector: Collector) -> None:
        super().register(collector)
        self._collectors[collector] = None

    def unregister(self, collector: Collector) -> None:
        super().unregister(collector)
        del self._collectors[collector]

    def exposition(self) -> bytes:
        parts = []
        for collector in [*self._collectors]:
            try:
                parts.append(generate_latest(collector))
            except FAILURES:
                log_failure("a metric could not be collected", collector=type(collector).__name__)
        return b"".join(parts)


@dataclass(eq=False)
class _CensusCollector(Collector):
    name: str
    meaning: str
    labels: tuple[str, ...]
    count: Census

    def collect(self) -> Iterable[GaugeMetricFamily]:
        family = GaugeMetricFamily(self.name, self.meaning, labels=self.labels)
        for values, amount in self.count().items():
            family.add_metric(values, amount)
        return [family]


class MetricSet:
    """One program's metrics, in a registry of their own, so that a process can hold several."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = Registry()
        self.label_names: dict[str, tuple[str, ...]] = {}
        self.cumulative: dict[str, Counter | Histogram] = {}
        """The metrics whose series stay until they are removed."""
        ProcessCollector(registry=self.registry)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        self.label_names[name] = labels
        counter = Counter(name, meaning, labels, registry=self.registry)
        self.cumulative[name] = counter
        return counter

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        self.label_names[name] = labels
        return Gauge(name, meaning, labels, registry=self.registry)

    def histogram(
        self, name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = _SECONDS
    ) -> Histogram:
        self.label_names[name] = labels
        histogram = Histogram(name, meaning, labels, registry=self.registry, buckets=buckets)
        self.cumulative[name] = histogram
        return histogram

    def census(self, name: str, meaning: str, labels: tuple[str, ...], count: Census) -> None:
        """A gauge that is counted at each scrape, so that no series outlives its objects."""
        self.label_names[name] = labels
        self.registry.register(_CensusCollector(name, meaning, labels, count))
