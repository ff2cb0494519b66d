"""The router's series. None is labelled by sandbox, so their number is fixed."""

from controller.process.metrics import MetricSet

_PREFIX = "sandbox_router_"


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
