"""Claim metrics. They follow the informer's changes, apart from the reconciler."""

import contextlib
from datetime import datetime

from api import Sandbox, SandboxClaim
from api.sandboxes import names
from controller import Manager
from controller.claim.latency import Startup
from informers import Change

_MILLISECONDS = (100, 250, 500, 750, 1e3, 1250, 1500, 2e3, 2500, 5e3, 1e4, 3e4, 6e4, 12e4, 24e4)
_LAUNCH = ("launch_type", "sandbox_template")
_LATENCIES = {
    names.WEBHOOK_OBSERVED_AT: ("claim_startup", "an admission webhook's stamp"),
    names.FIRST_OBSERVED_AT: (
        "claim_controller_startup",
        "when the controller first saw the claim",
    ),
    names.CLIENT_REQUESTED_AT: ("client_claim_startup", "the client's request"),
}


class ClaimMetrics:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._bindings = manager.metrics.counter(
            "agent_sandbox_claim_creation_total",
            "Claims that were given a Sandbox",
            *("namespace", *_LAUNCH, "warmpool_name", "pod_condition", "created_by"),
        )
        self._latencies = {
            annotation: manager.metrics.histogram(
                f"agent_sandbox_{name}_latency_ms",
                f"From {start} until Ready",
                *_LAUNCH,
                buckets=_MILLISECONDS,
            )
            for annotation, (name, start) in _LATENCIES.items()
        }
        manager.cache.track(SandboxClaim).subscribe(self._observe)

    def _observe(self, change: Change[SandboxClaim]) -> None:
        old, new = change.old, change.new
        if not (old and new and new.sandbox_key and self._manager.working.is_set()):
            return
        if old.sandbox_key is None:
            condition = "ready" if new.ready else "not_ready"
            creator = names.known_creator(new.labels.get(names.CREATED_BY))
            self._bindings.labels(
                new.namespace, *self._launch(new), new.pool_key.name, condition, creator
            ).inc()
        if new.ready and not old.ready:
            self._time_startup(new)

    def _time_startup(self, claim: SandboxClaim) -> None:
        startup = self._manager.cache.state.find(claim, Startup)
        if startup is None or startup.ready is None or startup.counted:
            return
        startup.counted = True
        starts = {names.FIRST_OBSERVED_AT: startup.seen.isoformat(), **claim.annotations}
        for annotation, histogram in self._latencies.items():
            with contextlib.suppress(KeyError, TypeError, ValueError):  # clients write these
                elapsed = startup.ready - datetime.fromisoformat(starts[annotation])
                if elapsed.total_seconds() >= 0:
                    histogram.labels(*self._launch(claim)).observe(elapsed.total_seconds() * 1000)

    def _launch(self, claim: SandboxClaim) -> tuple[str, str]:
        sandbox = claim.sandbox_key and self._manager.cache.track(Sandbox).store.get(
            claim.sandbox_key
        )
        if not sandbox:
            return "unknown", "__unknown__"
        return sandbox.launch_type, sandbox.template_name or "__unknown__"
