"""The gateway's log and metrics: one line, and one count, for each decision."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import structlog

from api import Resource
from api.sandboxes import names
from controller.process.metrics import MetricSet
from dataplane.egress.authenticator import Caller
from dataplane.egress.targets import Target
from dataplane.proxy.connections import RateLimit
from dataplane.proxy.http import ProxyError

LONGEST_PATH = 256
_AFTER_SENDING = ("BadOrigin", "Unmaskable")
_EARLY_ERRORS_PER_SECOND = 10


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


@dataclass
class Decision:
    """What has been found out so far. It holds no header, query or body."""

    peer: str
    method: str = ""
    caller: Caller | None = None
    target: Target | None = None
    path: str = ""
    rule: str = ""
    only_audited: bool = False
    inspected: bool = True
    credentials: set[str] = field(default_factory=set)
    is_recorded: bool = False


class DecisionLog:
    """Logs and counts each decision once. No header, query or body is ever logged."""

    def __init__(self, metrics: EgressMetrics, was_guarded: Callable[[Resource], bool]) -> None:
        self._metrics, self._was_guarded = metrics, was_guarded
        self._log_limit = RateLimit(burst_seconds=1)
        self._log = structlog.get_logger().bind()

    @contextlib.contextmanager
    def deciding(self, decision: Decision) -> Iterator[Decision]:
        """Records it at the end, unless that was done when the response began."""
        try:
            yield decision
        except ProxyError as error:
            self.record(decision, error.status, error)
            raise
        finally:
            self.record(decision, 0)

    def record(self, decision: Decision, status: int, error: ProxyError | None = None) -> None:
        if decision.is_recorded or not (error or decision.rule):
            return
        decision.is_recorded = True
        passed = error is None or error.status == 502
        outcome = "refused" if not passed else "audited" if decision.only_audited else "allowed"
        reason = error.reason if error else ""
        self._metrics.decisions.labels(outcome, reason).inc()
        # No rate limits what is refused before the rules are reached, so its lines need one.
        if not (decision.rule or self._log_limit.allows(decision.peer, _EARLY_ERRORS_PER_SECOND)):
            return
        facts = {
            **self._identities(decision.caller),
            "peer": decision.peer,
            "method": decision.method[:32],
            "host": decision.target and decision.target.host,
            "port": decision.target and decision.target.port,
            "path": decision.path.partition("?")[0][:LONGEST_PATH],
            "rule": decision.rule,
            "tunnel": not decision.inspected,
            "credentials": reason in ("", *_AFTER_SENDING) and sorted(decision.credentials),
            "status": status,
            "reason": reason,
        }
        self._log.info(
            "request", decision=outcome, **{name: fact for name, fact in facts.items() if fact}
        )

    def _identities(self, caller: Caller | None) -> dict[str, str | None]:
        if caller is None:
            return {}
        claim, attested = caller.claim, caller.program.path
        user = claim and claim.annotations.get(names.USER)
        return {
            "sandbox": str(caller.sandbox.key),
            "claim": claim.name if claim else None,
            "user": user if claim and user and self._was_guarded(claim) else None,
            "policy": caller.policy.name,
            "program": attested,
            "no_identity": attested and caller.program.fault,
        }
