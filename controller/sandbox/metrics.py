"""Sandbox metrics. They follow the informer's changes, apart from the reconciler."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from api import Sandbox
from api.sandboxes import names
from controller import Manager
from informers import Change

_MILLISECONDS = (50, 100, 250, 500, 1e3, 2500, 5e3, 1e4, 3e4, 6e4, 12e4, 24e4, 3e5, 6e5)
_COMMON_LABELS = ("namespace", "sandbox_template", "owned_by")
_CENSUS = (
    "namespace",
    "launch_type",
    "sandbox_template",
    "ready_condition",
    "expired",
    "owned_by",
    "created_by",
    "operating_mode",
)


class _Transition(NamedTuple):
    verb: str  # "create", "suspend" or "resume"
    started: float


class SandboxMetrics:
    """Only the leader reports, so that sums over replicas are right."""

    def __init__(self, manager: Manager) -> None:
        self._leading = manager.working.is_set
        self._census = collections.Counter[tuple[str, ...]]()
        self._state, self._clock = manager.cache.state, manager.clock
        counter, histogram = manager.metrics.counter, manager.metrics.histogram
        self._creation = histogram(
            "agent_sandbox_creation_latency_ms",
            "From a Sandbox's creation until it is Ready",
            *("namespace", "launch_type", "sandbox_template"),
            buckets=_MILLISECONDS,
        )
        self._latency = {
            verb: histogram(
                f"agent_sandbox_{verb}_latency_ms",
                f"Time to {verb}",
                *_COMMON_LABELS,
                buckets=_MILLISECONDS,
            )
            for verb in ("suspend", "resume")
        }
        self._total = {
            verb: counter(
                f"agent_sandbox_{verb}_total",
                f"Requests to {verb} that ended",
                *_COMMON_LABELS,
                "result",
            )
            for verb in ("suspend", "resume")
        }
        self._expired = counter(
            "agent_sandbox_expired_total", "Expiries", *_COMMON_LABELS, "shutdown_policy"
        )
        self._finished = counter(
            "agent_sandbox_finished_total", "Pods that ended", *_COMMON_LABELS, "reason"
        )
        manager.metrics.census("agent_sandboxes", "Sandboxes by state", _CENSUS, self._count)
        manager.cache.track(Sandbox).subscribe(self._recount)
        manager.cache.track(Sandbox).subscribe(self._observe)

    def _count(self) -> Mapping[tuple[str, ...], int]:
        return self._census if self._leading() else {}

    def _recount(self, change: Change[Sandbox]) -> None:
        """As they change: counting 20,000 at each scrape would stall the loop."""
        if change.new:
            self._census[_census_labels(change.new)] += 1
        if change.old:
            self._census[labels := _census_labels(change.old)] -= 1
            if not self._census[labels]:
                del self._census[labels]

    def _observe(self, change: Change[Sandbox]) -> None:
        old, new = change.old, change.new
        if new is None or not self._leading():
            return
        if old is None and not (new.suspended or new.ready):
            self._begin(new, "create")
        if old and old.suspended != new.suspended:
            self._begin(new, "suspend" if new.suspended else "resume")
        if old and old.status != new.status:
            self._count_endings(old, new)
            self._time_arrival(new)

    def _begin(self, sandbox: Sandbox, verb: str) -> None:
        self._state.pop(sandbox, _Transition)
        self._state.of(sandbox, _Transition, verb, self._clock.monotonic())

    def _count_endings(self, old: Sandbox, new: Sandbox) -> None:
        if new.status.reason("Ready") == "SandboxExpired" != old.status.reason("Ready"):
            self._expired.labels(*_common_labels(new), new.spec.shutdown_policy).inc()
        if new.status.is_true("Finished") and not old.status.is_true("Finished"):
            self._finished.labels(*_common_labels(new), new.status.reason("Finished")).inc()

    def _time_arrival(self, sandbox: Sandbox) -> None:
        verb, started = self._state.find(sandbox, _Transition) or ("", 0.0)
        arrived = sandbox.status.is_true("Suspended" if verb == "suspend" else "Ready")
        failed = sandbox.status.reason("Ready") in ("InvalidConfiguration", "PodFailed")
        if not verb or not (arrived or failed):
            return
        self._state.pop(sandbox, _Transition)
        milliseconds = (self._clock.monotonic() - started) * 1000
        if verb != "create":
            self._total[verb].labels(
                *_common_labels(sandbox), "success" if arrived else "failure"
            ).inc()
            if arrived:
                self._latency[verb].labels(*_common_labels(sandbox)).observe(milliseconds)
        elif arrived:
            labels = (
                sandbox.namespace,
                sandbox.launch_type,
                sandbox.template_name or "__unknown__",
            )
            self._creation.labels(*labels).observe(milliseconds)


def _owned_by(sandbox: Sandbox) -> str:
    owner = sandbox.controller_ref
    return owner.kind if owner and owner.group == names.EXTENSIONS_GROUP else "None"


def _common_labels(sandbox: Sandbox) -> tuple[str, str, str]:
    return sandbox.namespace, sandbox.template_name or "__unknown__", _owned_by(sandbox)


def _census_labels(sandbox: Sandbox) -> tuple[str, ...]:
    return (
        sandbox.namespace,
        sandbox.launch_type,
        sandbox.template_name or "unknown",
        str(sandbox.ready).lower(),
        str(sandbox.status.reason("Ready") == "SandboxExpired").lower(),
        _owned_by(sandbox),
        names.known_creator(sandbox.labels.get(names.CREATED_BY)),
        sandbox.spec.operating_mode,
    )
