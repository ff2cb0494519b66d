"""The gateway's series."""

from controller.runtime.metrics import Series


class EgressMetrics(Series):
    def __init__(self) -> None:
        super().__init__()
        self.decisions = self.counter(
            "sandbox_egress_decisions_total",
            "Requests and tunnels: allowed, audited or refused, with the reason if we answered",
            "decision",
            "reason",
        )
        self.connections = self.gauge(
            "sandbox_egress_connections", "Open connections from sandboxes"
        )
        self.authority_expiry = self.gauge(
            "sandbox_egress_ca_expiry_timestamp_seconds", "When the newest authority expires"
        )
