"""When an idle sandbox is due for each phase, and what keeps it from one. No I/O."""

from datetime import datetime, timedelta
from typing import NamedTuple

from api import IdleRules, Sandbox, SandboxActivity, unpack
from api.clock import later
from api.sandboxes.activity import ProbeResult
from api.sandboxes.idle import seconds_in
from controller.hibernation.observed import Observed

# For how long after a probe was requested its response may be acted on.
PROBE_VALID_FOR = timedelta(seconds=15)

_LONGEST_PROBE_SECONDS = 6  # A little over the router's own timeout.
_LONGEST_PROBE_RETRY = timedelta(minutes=10)
_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
# Of the kinds of use that were seen at the same moment, the first is named.
_KINDS_OF_USE = {
    "request": "a request",
    "exec": "kubectl exec",
    "connection": "a connection or a forwarded port",
    "job": "a background job",
    "briefExec": "kubectl exec",
    "briefConnection": "a connection or a forwarded port",
}


class Use(NamedTuple):
    kind: str
    seconds_ago: float


def length_of(span: str | None) -> timedelta | None:
    seconds = seconds_in(span) if span else None
    return timedelta(seconds=seconds) if seconds else None


def due(span: str | None, seen: Observed) -> datetime | None:
    """When it will have been idle for `span`.

    The time that it took to start is not idleness. A late suspension delays the later phases too.
    """
    length, awake_for = length_of(span), seen.rules and length_of(seen.rules.suspend_after)
    if not (length and awake_for):
        return None
    if seen.record.hibernating:
        earliest = seen.record.slept_at and later(seen.record.slept_at, -awake_for)
    else:
        earliest = seen.sandbox.status.since("Ready")
    return later(max(filter(None, [seen.activity.spec.active_until, earliest])), length)


def span_until_stop(rules: IdleRules, would_lose_files: bool) -> str | None:
    """A sandbox that would lose its files is never suspended, but it may still be deleted."""
    if not would_lose_files:
        return rules.suspend_after
    return None if rules.keep_archive else rules.delete_after


def probe_timeout(activity: SandboxActivity) -> timedelta:
    return timedelta(seconds=min(activity.status.suspend_after_seconds, _LONGEST_PROBE_SECONDS))


def probe_retry_delay(activity: SandboxActivity) -> timedelta:
    return min(timedelta(seconds=activity.status.suspend_after_seconds), _LONGEST_PROBE_RETRY)


def latest_use(result: ProbeResult, sandbox: Sandbox, rules: IdleRules) -> Use | None:
    """A kind of use that a later sandboxd adds counts too."""
    ignored = _made_by_kubelet(sandbox) | (set() if rules.wait_for_jobs else {"job"})
    ages = result.seconds_since
    kinds = [kind for kind in (*_KINDS_OF_USE, *ages) if kind in ages and kind not in ignored]
    latest = min(kinds, key=ages.__getitem__, default=None)
    return None if latest is None else Use(latest, ages[latest])


def describe_use(kind: str) -> str:
    return _KINDS_OF_USE.get(kind, "some use")


def _made_by_kubelet(sandbox: Sandbox) -> set[str]:
    """The kubelet's periodic probes look just like brief use."""
    spec = unpack(sandbox.spec.pod_template.spec)
    return {
        "briefExec" if "exec" in probe else "briefConnection"
        for container in (*(spec.get("containers") or ()), *(spec.get("initContainers") or ()))
        for name in ("readinessProbe", "livenessProbe")
        if (probe := container.get(name))
    }


def why_unarchivable(sandbox: Sandbox) -> str:
    for template in sandbox.spec.volume_claim_templates:
        spec, name = unpack(template.spec), template.metadata.name
        if spec.get("volumeMode") == "Block":
            return f'volume "{name}" is a block device'
        if spec.get("volumeName") or spec.get("selector"):
            return f'volume "{name}" asks for an existing PersistentVolume'
        if _SHARED_MODES.intersection(spec.get("accessModes") or ()):
            return f'other pods may be using volume "{name}", by its access mode'
    return ""


def why_idleness_cannot_archive(sandbox: Sandbox) -> str:
    if sandbox.retains_volumes:
        return "its volumes are to be retained"
    return why_unarchivable(sandbox)
