"""Prometheus metrics under controller-runtime's names, so that existing dashboards work."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar, cast

from controller.process.metrics import Labels, MetricSet
from informers.callbacks import FAILURES, log_failure
from workqueue import QueueObserver, WorkQueue

M = TypeVar("M")
Outcome: TypeAlias = Literal["success", "requeue", "requeue_after", "error", "terminal_error"]
_Series: TypeAlias = tuple[str, tuple[str, ...]]  # the metric's name, and the label values

_LAG_SAMPLE_SECONDS = 0.25
_SWEEP_SECONDS = 60.0
# An orphaned series stays for this many sweeps, so that its last values are scraped.
_SWEEPS_KEPT = 2


class Metrics(MetricSet):
    """One manager's series. Add your own with `counter`, `gauge` and `histogram`."""

    def __init__(self) -> None:
        super().__init__()
        self.retirement = Retirement(self)
        self._shared: dict[str, Any] = {}
        self._request_series: dict[tuple[str, str, str], Any] = {}
        self.requests = self.counter(
            "rest_client_requests_total", "Requests to the API server", "code", "method", "host"
        )
        self.leading = self.gauge(
            "leader_election_master_status", "1 while this process holds the Lease", "name"
        )
        self.shards = self.gauge(
            "sharding_shards", "With sharding, how many this process has", "name"
        )
        self._loop_lag = self.histogram("event_loop_lag_seconds", "How late the loop runs a timer")

    def shared(self, declare: Callable[..., M], name: str, meaning: str, /, **labels: str) -> M:
        """One series of a metric that every controller has. The first to ask declares it."""
        if name not in self._shared:
            self._shared[name] = declare(name, meaning, *labels)
        return cast(M, self._shared[name].labels(**labels))

    def count_request(self, code: str, method: str, host: str) -> None:
        if (series := self._request_series.get(labels := (code, method, host))) is None:
            series = self._request_series[labels] = self.requests.labels(*labels)
        series.inc()

    async def sample_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(0.0, time.monotonic() - due))


class ControllerMetrics(QueueObserver):
    """One controller's series, looked up once."""

    def __init__(self, metrics: Metrics, controller: str, workers: int) -> None:
        def own(declare: Callable[..., M], name: str, meaning: str, **labels: str) -> M:
            name = f"controller_runtime_{name}"
            return metrics.shared(declare, name, meaning, controller=controller, **labels)

        def queued(declare: Callable[..., M], name: str, meaning: str) -> M:
            labels = {"name": controller, "controller": controller}
            return metrics.shared(declare, f"workqueue_{name}", meaning, **labels)

        counter, gauge, histogram = metrics.counter, metrics.gauge, metrics.histogram
        self._reconciles = {
            result: own(counter, "reconcile_total", "Reconciles", result=result)
            for result in ("success", "requeue", "requeue_after", "error")
        }
        self._errors = own(counter, "reconcile_errors_total", "Failed reconciles")
        self._terminal = own(counter, "terminal_reconcile_errors_total", "Failures not retried")
        self.timeouts = own(
            counter, "reconcile_timeouts_total", "Reconciles cancelled for taking too long"
        )
        self.fights = own(counter, "fights_total", "Times that writes were found not to settle")
        self._reconcile_time = own(histogram, "reconcile_time_seconds", "Length of a reconcile")
        own(gauge, "max_concurrent_reconciles", "Workers").set(workers)
        self._active = own(gauge, "active_workers", "Busy workers")
        self._depth = queued(gauge, "depth", "Keys waiting for a worker")
        self._adds = queued(counter, "adds_total", "Keys queued")
        self._retries = queued(counter, "retries_total", "Keys queued after failing")
        self._waited = queued(histogram, "queue_duration_seconds", "Time waiting")
        self._worked = queued(histogram, "work_duration_seconds", "Time running")
        self._unfinished = queued(
            gauge, "unfinished_work_seconds", "Summed age of the running reconciles"
        )
        self._longest = queued(
            gauge, "longest_running_processor_seconds", "Age of the oldest running reconcile"
        )

    def follow(self, queue: WorkQueue[Any]) -> None:
        self._depth.set_function(lambda: len(queue))
        self._active.set_function(lambda: len(queue.running_seconds()))
        self._unfinished.set_function(lambda: sum(queue.running_seconds()))
        self._longest.set_function(lambda: max(queue.running_seconds(), default=0))

    def reconciled(self, outcome: Outcome, seconds: float) -> None:
        if outcome == "terminal_error":
            self._terminal.inc()
            outcome = "error"
        if outcome == "error":
            self._errors.inc()
        self._reconciles[outcome].inc()
        self._reconcile_time.observe(seconds)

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
