"""The router's series. Only --audit and detection label some by namespace or by sandbox."""

import functools
from collections.abc import Callable, Mapping

from controller.process.metrics import MetricSet

_PREFIX = "sandbox_router_"
USAGE_PREFIX = "sandbox_usage_"
USAGE_OF_A_SANDBOX = {
    "seconds": "how long its pod has been its own",
    "cpu_seconds": "the CPU time that it has used in that time",
    "cpu_cores": "the CPU that it uses now",
    "memory_bytes": "its working set now",
    "peak_memory_bytes": "the largest that was seen",
}


class RouterMetrics(MetricSet):
    def __init__(self) -> None:
        super().__init__()
        self.requests = self.counter(
            f"{_PREFIX}requests_total", "Ended requests, by HTTP status", "protocol", "code"
        )
        self.refusals = self.counter(
            f"{_PREFIX}refusals_total", "Errors that the router itself gave", "reason"
        )
        self.duration = self.histogram(
            f"{_PREFIX}request_duration_seconds", "From the headers to the last byte", "protocol"
        )
        self.in_flight = self.gauge(f"{_PREFIX}requests_in_flight", "Admitted and not yet ended")
        self.connections = self.gauge(f"{_PREFIX}connections", "Open connections of clients")
        self.dial_failures = self.counter(
            f"{_PREFIX}dial_failures_total", "Failed connections to pods"
        )
        self.waiting = self.gauge(f"{_PREFIX}requests_waiting", "Held while a sandbox wakes")
        self.wake_wait = self.histogram(
            f"{_PREFIX}wake_wait_seconds", "How long a request was held for a wake"
        )
        self.reads = self.counter(f"{_PREFIX}live_reads_total", "Objects read past the cache")
        self.audited = self.counter(
            f"{_PREFIX}audit_records_total", "With --audit, records written", "namespace", "action"
        )
        self.detections = self.counter(
            "sandbox_detections_total",
            "Matches of detection rules. Every replica counts each one",
            "namespace",
            "kind",
            "action",
        )
        self.observations_dropped = self.counter(
            "sandbox_observations_dropped_total", "What records had to leave out", "namespace"
        )
        self._declare_usage()

    def _declare_usage(self) -> None:
        self.usage_of: Callable[[str], Mapping[tuple[str, ...], float]] = lambda name: {}
        for name, meaning in USAGE_OF_A_SANDBOX.items():
            count = functools.partial(lambda name: self.usage_of(name), name)
            labels = ("namespace", "sandbox", "claim")
            self.census(USAGE_PREFIX + name, f"With --audit, {meaning}", labels, count)
        of_all, meaning = f"{USAGE_PREFIX}namespace_", "With --audit, of all its sandboxes"
        self.used_seconds = self.counter(f"{of_all}seconds_total", meaning, "namespace")
        self.used_cpu = self.counter(f"{of_all}cpu_seconds_total", meaning, "namespace")
        self.census(
            f"{of_all}peak_memory_bytes",
            f"{meaning} at once",
            ("namespace",),
            lambda: self.usage_of("namespace_peak"),
        )
