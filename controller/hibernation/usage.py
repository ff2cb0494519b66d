"""What keeps a running sandbox from being suspended for idleness. No I/O."""

from datetime import timedelta
from typing import NamedTuple

from api import IdleRules, Sandbox, SandboxActivity, unpack
from api.clock import later
from api.sandboxes.activity import ProbeResult
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod

# For how long after it was asked for an answer may be acted on.
FRESH_FOR = timedelta(seconds=15)

_LONGEST_WAIT_SECONDS = 6  # a little over the router's own limit
_LONGEST_RETRY = timedelta(minutes=10)
# Of those that were seen at the same moment, the first is named.
_KINDS = {
    "request": "a request",
    "exec": "kubectl exec",
    "connection": "a connection or a forwarded port",
    "job": "a background job",
    "briefExec": "kubectl exec",
    "briefConnection": "a connection or a forwarded port",
}
_UNASKED = "set idle.waitForJobs: false to suspend it unasked"


class Use(NamedTuple):
    what: str
    seconds_ago: float


def span_until_stop(rules: IdleRules, would_lose_files: bool) -> str | None:
    """One that would lose its files skips suspension. It may still be deleted, as its rules say."""
    if not would_lose_files:
        return rules.suspend_after
    return None if rules.keep_archive else rules.delete_after


def why_never_suspended(sandbox: Sandbox, rules: IdleRules) -> str:
    remedy = "mount one there, or set idle.discardFiles: true"
    if workspace_outlives_pod(sandbox):
        remedy = "the next pod will have one, so copy the files out, then suspend and resume it"
    if span := span_until_stop(rules, would_lose_files=True):
        remedy += f". It is still deleted after {span} of idleness"
    return f"it is never suspended: no volume holds {workspace_of(sandbox)}; {remedy}"


def answer_timeout(activity: SandboxActivity) -> timedelta:
    return timedelta(seconds=min(activity.status.suspend_after_seconds, _LONGEST_WAIT_SECONDS))


def retry_pause(activity: SandboxActivity) -> timedelta:
    return min(timedelta(seconds=activity.status.suspend_after_seconds), _LONGEST_RETRY)


def latest_use(result: ProbeResult, sandbox: Sandbox, rules: IdleRules) -> Use | None:
    """A kind that a later sandboxd adds counts too."""
    ignored = _made_by_probes(sandbox) | (set() if rules.wait_for_jobs else {"job"})
    seen = result.seconds_since
    kinds = [kind for kind in (*_KINDS, *seen) if kind in seen and kind not in ignored]
    latest = min(kinds, key=seen.__getitem__, default=None)
    return None if latest is None else Use(_KINDS.get(latest, "some use"), seen[latest])


def why_up(sandbox: Sandbox, rules: IdleRules, activity: SandboxActivity, overdue: bool) -> str:
    """`overdue` says that the latest probe has had its time, and no answer."""
    if overdue and rules.wait_for_jobs:
        return f"kept up: no router has asked it whether it is in use; {_UNASKED}"
    result = activity.probe_result
    if result is None or activity.spec.active_until > later(result.requested_at, FRESH_FOR):
        return ""  # something else has kept it up since
    if result.failure:
        return f"kept up: {result.failure}; {_UNASKED}" if rules.wait_for_jobs else ""
    use = latest_use(result, sandbox, rules)
    recent = use and use.seconds_ago < activity.status.suspend_after_seconds
    return f"kept up by {use.what}" if use and recent else ""


def _made_by_probes(sandbox: Sandbox) -> set[str]:
    """The kubelet's periodic probes look just like brief use."""
    spec = unpack(sandbox.spec.pod_template.spec)
    return {
        "briefExec" if "exec" in probe else "briefConnection"
        for container in (*(spec.get("containers") or ()), *(spec.get("initContainers") or ()))
        for name in ("readinessProbe", "livenessProbe")
        if (probe := container.get(name))
    }
