"""The gateway's series."""

from controller.process.metrics import MetricSet


class EgressMetrics(MetricSet):
    def __init__(self) -> None:
        super().__init__()
        self.decisions = self.counter(
            "sandbox_egress_decisions_total",
            "Requests and tunnels: allowed, audited or refused, with the gateway's error if any",
            "decision",
            "reason",
        )
        self.connections = self.gauge(
            "sandbox_egress_connections", "Open connections from sandboxes"
        )
        self.authority_expiry = self.gauge(
            "sandbox_egress_ca_expiry_timestamp_seconds", "When the newest authority expires"
        )
