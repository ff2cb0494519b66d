"""Prometheus metrics under controller-runtime's names, so that existing dashboards work."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from controller.process.healthz import Registry
from controller.runtime.retirement import Retirement
from workqueue import QueueObserver, WorkQueue

Outcome: TypeAlias = Literal["success", "requeue", "requeue_after", "error", "terminal_error"]
Census: TypeAlias = Callable[[], Mapping[tuple[str, ...], int]]  # counts by label values

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LAG_SAMPLE_SECONDS = 0.25
_CONTROLLER = ("controller",)
_QUEUE = ("name", "controller")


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


class Series:
    """A registry of one process's own, which remembers each series' labels."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = Registry()
        self.label_names: dict[str, tuple[str, ...]] = {}
        self.retirement = Retirement()
        ProcessCollector(registry=self.registry)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        self.label_names[name] = labels
        counter = Counter(name, meaning, labels, registry=self.registry)
        self.retirement.track(name, counter, labels)
        return counter

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        self.label_names[name] = labels
        return Gauge(name, meaning, labels, registry=self.registry)

    def histogram(
        self, name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = _SECONDS
    ) -> Histogram:
        self.label_names[name] = labels
        histogram = Histogram(name, meaning, labels, registry=self.registry, buckets=buckets)
        self.retirement.track(name, histogram, labels)
        return histogram

    def census(self, name: str, meaning: str, labels: tuple[str, ...], count: Census) -> None:
        """A gauge that is counted at each scrape, so that no series outlives its objects."""
        self.label_names[name] = labels
        self.registry.register(_CensusCollector(name, meaning, labels, count))


class Metrics(Series):
    """One manager's series. Add your own to `registry`."""

    def __init__(self) -> None:
        super().__init__()
        self._declare_reconcile_series()
        self._declare_queue_series()
        self.requests = self.counter(
            "rest_client_requests_total", "Requests to the API server", "code", "method", "host"
        )
        self.leading = self.gauge(
            "leader_election_master_status", "1 while this process holds the Lease", "name"
        )
        self._loop_lag = self.histogram("event_loop_lag_seconds", "How late the loop runs a timer")

    def for_controller(self, name: str, workers: int) -> "ControllerMeter":
        self.most_workers.labels(name).set(workers)
        return ControllerMeter(self, name)

    def count_request(self, code: str, method: str, host: str) -> None:
        self.requests.labels(code, method, host).inc()

    async def sample_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(0.0, time.monotonic() - due))

    def _declare_reconcile_series(self) -> None:
        prefix = "controller_runtime_"
        self.passes = self.counter(f"{prefix}reconcile_total", "Passes", *_CONTROLLER, "result")
        self.errors = self.counter(f"{prefix}reconcile_errors_total", "Failed passes", *_CONTROLLER)
        self.terminal_errors = self.counter(
            f"{prefix}terminal_reconcile_errors_total", "Failures not retried", *_CONTROLLER
        )
        self.timeouts = self.counter(
            f"{prefix}reconcile_timeouts_total",
            "Passes cancelled for taking too long",
            *_CONTROLLER,
        )
        self.pass_time = self.histogram(
            f"{prefix}reconcile_time_seconds", "Length of a pass", *_CONTROLLER
        )
        self.most_workers = self.gauge(
            f"{prefix}max_concurrent_reconciles", "Workers", *_CONTROLLER
        )
        self.busy_workers = self.gauge(f"{prefix}active_workers", "Busy workers", *_CONTROLLER)

    def _declare_queue_series(self) -> None:
        self.depth = self.gauge("workqueue_depth", "Keys waiting for a worker", *_QUEUE)
        self.adds = self.counter("workqueue_adds_total", "Keys queued", *_QUEUE)
        self.retries = self.counter("workqueue_retries_total", "Keys queued after failing", *_QUEUE)
        self.waited = self.histogram("workqueue_queue_duration_seconds", "Time waiting", *_QUEUE)
        self.worked = self.histogram("workqueue_work_duration_seconds", "Time running", *_QUEUE)
        self.unfinished = self.gauge(
            "workqueue_unfinished_work_seconds", "Summed age of the running passes", *_QUEUE
        )
        self.longest = self.gauge(
            "workqueue_longest_running_processor_seconds", "Age of the oldest running pass", *_QUEUE
        )


class ControllerMeter(QueueObserver):
    """One controller's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics = metrics
        self._name = name
        results = ("success", "requeue", "requeue_after", "error")
        self._passes = {result: metrics.passes.labels(name, result) for result in results}
        self._errors = metrics.errors.labels(name)
        self._terminal_errors = metrics.terminal_errors.labels(name)
        self._timeouts = metrics.timeouts.labels(name)
        self._pass_time = metrics.pass_time.labels(name)
        self._adds = metrics.adds.labels(name, name)
        self._retries = metrics.retries.labels(name, name)
        self._waited = metrics.waited.labels(name, name)
        self._worked = metrics.worked.labels(name, name)

    def follow(self, queue: WorkQueue[Any]) -> None:
        metrics, name, running = self._metrics, self._name, queue.running_seconds
        metrics.depth.labels(name, name).set_function(lambda: len(queue))
        metrics.busy_workers.labels(name).set_function(lambda: len(running()))
        metrics.unfinished.labels(name, name).set_function(lambda: sum(running()))
        metrics.longest.labels(name, name).set_function(lambda: max(running(), default=0))

    def reconciled(self, outcome: Outcome, seconds: float) -> None:
        if outcome == "terminal_error":
            self._terminal_errors.inc()
            outcome = "error"
        if outcome == "error":
            self._errors.inc()
        self._passes[outcome].inc()
        self._pass_time.observe(seconds)

    def timed_out(self) -> None:
        self._timeouts.inc()

    def added(self) -> None:
        self._adds.inc()

    def retried(self) -> None:
        self._retries.inc()

    def started(self, waited_seconds: float) -> None:
        self._waited.observe(waited_seconds)

    def finished(self, ran_seconds: float) -> None:
        self._worked.observe(ran_seconds)
