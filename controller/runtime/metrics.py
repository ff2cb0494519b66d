"""Prometheus metrics under controller-runtime's names, so that existing dashboards work."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

from controller.process.metrics import Labels, MetricSet
from informers.callbacks import FAILURES, log_failure
from workqueue import QueueObserver, WorkQueue

Outcome: TypeAlias = Literal["success", "requeue", "requeue_after", "error", "terminal_error"]
_Series: TypeAlias = tuple[str, tuple[str, ...]]  # the metric's name, and the label values

_LAG_SAMPLE_SECONDS = 0.25
_SWEEP_SECONDS = 60.0
# An orphaned series stays for this many sweeps, so that its last values are scraped.
_SWEEPS_KEPT = 2
_CONTROLLER = ("controller",)
_QUEUE = ("name", "controller")


class Metrics(MetricSet):
    """One manager's series. Add your own to `registry`."""

    def __init__(self) -> None:
        super().__init__()
        self.retirement = Retirement(self)
        self._declare_reconcile_series()
        self._declare_queue_series()
        self.requests = self.counter(
            "rest_client_requests_total", "Requests to the API server", "code", "method", "host"
        )
        self.leading = self.gauge(
            "leader_election_master_status", "1 while this process holds the Lease", "name"
        )
        self._loop_lag = self.histogram("event_loop_lag_seconds", "How late the loop runs a timer")

    def for_controller(self, name: str, workers: int) -> "ControllerMetrics":
        self.max_workers.labels(name).set(workers)
        return ControllerMetrics(self, name)

    def count_request(self, code: str, method: str, host: str) -> None:
        self.requests.labels(code, method, host).inc()

    async def sample_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(0.0, time.monotonic() - due))

    def _declare_reconcile_series(self) -> None:
        prefix = "controller_runtime_"
        self.reconciles = self.counter(
            f"{prefix}reconcile_total", "Reconciles", *_CONTROLLER, "result"
        )
        self.errors = self.counter(
            f"{prefix}reconcile_errors_total", "Failed reconciles", *_CONTROLLER
        )
        self.terminal_errors = self.counter(
            f"{prefix}terminal_reconcile_errors_total", "Failures not retried", *_CONTROLLER
        )
        self.timeouts = self.counter(
            f"{prefix}reconcile_timeouts_total",
            "Reconciles cancelled for taking too long",
            *_CONTROLLER,
        )
        self.reconcile_time = self.histogram(
            f"{prefix}reconcile_time_seconds", "Length of a reconcile", *_CONTROLLER
        )
        self.max_workers = self.gauge(f"{prefix}max_concurrent_reconciles", "Workers", *_CONTROLLER)
        self.active_workers = self.gauge(f"{prefix}active_workers", "Busy workers", *_CONTROLLER)

    def _declare_queue_series(self) -> None:
        self.depth = self.gauge("workqueue_depth", "Keys waiting for a worker", *_QUEUE)
        self.adds = self.counter("workqueue_adds_total", "Keys queued", *_QUEUE)
        self.retries = self.counter("workqueue_retries_total", "Keys queued after failing", *_QUEUE)
        self.waited = self.histogram("workqueue_queue_duration_seconds", "Time waiting", *_QUEUE)
        self.worked = self.histogram("workqueue_work_duration_seconds", "Time running", *_QUEUE)
        self.unfinished = self.gauge(
            "workqueue_unfinished_work_seconds", "Summed age of the running reconciles", *_QUEUE
        )
        self.longest = self.gauge(
            "workqueue_longest_running_processor_seconds",
            "Age of the oldest running reconcile",
            *_QUEUE,
        )


class ControllerMetrics(QueueObserver):
    """One controller's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics = metrics
        self._name = name
        results = ("success", "requeue", "requeue_after", "error")
        self._reconciles = {result: metrics.reconciles.labels(name, result) for result in results}
        self._errors = metrics.errors.labels(name)
        self._terminal_errors = metrics.terminal_errors.labels(name)
        self._timeouts = metrics.timeouts.labels(name)
        self._reconcile_time = metrics.reconcile_time.labels(name)
        self._adds = metrics.adds.labels(name, name)
        self._retries = metrics.retries.labels(name, name)
        self._waited = metrics.waited.labels(name, name)
        self._worked = metrics.worked.labels(name, name)

    def follow(self, queue: WorkQueue[Any]) -> None:
        metrics, name, running = self._metrics, self._name, queue.running_seconds
        metrics.depth.labels(name, name).set_function(lambda: len(queue))
        metrics.active_workers.labels(name).set_function(lambda: len(running()))
        metrics.unfinished.labels(name, name).set_function(lambda: sum(running()))
        metrics.longest.labels(name, name).set_function(lambda: max(running(), default=0))

    def reconciled(self, outcome: Outcome, seconds: float) -> None:
        if outcome == "terminal_error":
            self._terminal_errors.inc()
            outcome = "error"
        if outcome == "error":
            self._errors.inc()
        self._reconciles[outcome].inc()
        self._reconcile_time.observe(seconds)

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


class Retirement:
    """Drops the series of objects that are gone. Otherwise names that come and go would add up."""

    def __init__(self, metrics: MetricSet) -> None:
        self.is_orphaned: Callable[[str, Labels], bool] = lambda name, labels: False
        self._metrics = metrics
        self._sweeps_orphaned: dict[_Series, int] = {}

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
                self._metrics.cumulative[name].remove(*values)

    def _orphans(self) -> Iterator[_Series]:
        for name, metric in self._metrics.cumulative.items():
            labels = self._metrics.label_names[name]
            for sample in (sample for family in metric.collect() for sample in family.samples):
                if "le" not in sample.labels and self.is_orphaned(name, sample.labels):
                    yield name, tuple(sample.labels[label] for label in labels)
