"""Hibernation metrics. They follow the SandboxActivities, and only the leader reports."""

import collections
from collections.abc import Mapping

from api import Sandbox, SandboxActivity
from api.sandboxes import names
from api.sandboxes.hibernation import readable_record_of
from controller import Manager
from informers import Change

_SECONDS = (0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 900)


class HibernationMetrics:
    def __init__(self, manager: Manager) -> None:
        metrics, self._leading = manager.metrics, manager.working.is_set
        self._states = collections.Counter[tuple[str, ...]]()
        self._clock = manager.clock
        self._podless, self._counted_at = 0, self._clock.monotonic()
        self._saved = metrics.counter(
            "agent_sandbox_pod_seconds_saved_total", "Time that idle sandboxes went without a pod"
        )
        self._wakes = metrics.histogram(
            "agent_sandbox_wake_duration_seconds",
            "From a wake request for an idle sandbox until it is Ready",
            "state",
            buckets=_SECONDS,
        )
        self._failures = metrics.counter(
            "agent_sandbox_archive_failures_total", "Archiver jobs that failed", "verb", "reason"
        )
        metrics.census(
            "agent_sandbox_hibernation_states",
            "Sandboxes in each phase of hibernation",
            ("namespace", "state"),
            self._count,
        )
        manager.cache.track(SandboxActivity).subscribe(self._observe)
        manager.cache.track(Sandbox).subscribe(self._count_failure)

    def _count(self) -> Mapping[tuple[str, ...], int]:
        self._accrue()
        return self._states if self._leading() else {}

    def _accrue(self) -> None:
        elapsed = self._clock.monotonic() - self._counted_at
        self._counted_at += elapsed
        if self._leading():
            self._saved.inc(self._podless * elapsed)

    def _observe(self, change: Change[SandboxActivity]) -> None:
        old, new = change.old, change.new
        self._accrue()
        for activity, step in ((old, -1), (new, 1)):
            if activity and activity.status.state:
                self._podless += step * bool(activity.status.asleep_since)
                self._states[labels := (activity.namespace, activity.status.state)] += step
                if not self._states[labels]:
                    del self._states[labels]
        arrived = (
            old and new and old.status.woken_at and not (new.status.woken_at or new.status.held)
        )
        if old and new and arrived and self._leading():
            source = "Archived" if old.status.archive else "Suspended"
            self._wakes.labels(source).observe(new.status.last_wake_ms / 1000)

    def _count_failure(self, change: Change[Sandbox]) -> None:
        old, new = change.old, change.new
        if old and new and names.HIBERNATION in new.annotations and self._leading():
            failure = readable_record_of(new).failure
            if failure and failure != readable_record_of(old).failure:
                self._failures.labels(failure.verb, failure.reason).inc()
