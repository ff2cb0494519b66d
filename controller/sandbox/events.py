"""Events for the changes in a Sandbox's status."""

from datetime import timedelta

from api import Pod, Sandbox, SandboxWarmPool
from api.sandboxes.policy import POLICY_FAULTS
from controller import Context

# Every pod with a new volume is unschedulable for a moment.
_UNSCHEDULABLE_AFTER = timedelta(seconds=15)


def record_event(sandbox: Sandbox, ctx: Context, reason: str, note: str) -> None:
    """A Normal event, except on an unclaimed pool member: nobody reads those."""
    if sandbox.controller_key(SandboxWarmPool) is None:
        ctx.event(sandbox, reason, note)


def record_changes(before: Sandbox, after: Sandbox, pod: Pod | None, ctx: Context) -> None:
    old, new = before.status, after.status
    if new.is_true("Suspended") and not old.is_true("Suspended"):
        record_event(after, ctx, "SandboxSuspended", "Sandbox is suspended")
    if pod:
        _warn_if_unschedulable(after, pod, ctx)
    was, ready = old.condition("Ready"), new.condition("Ready")
    if ready is None or (was and (was.reason, was.message) == (ready.reason, ready.message)):
        return
    trouble = pod.trouble if pod else ""
    match ready.reason:
        case "DependenciesReady" if not before.ready:
            record_event(after, ctx, "SandboxReady", "Sandbox is ready")
        case "PodSucceeded":
            record_event(after, ctx, ready.reason, ready.message)
        case "PodFailed":
            ctx.warn(after, ready.reason, ": ".join(filter(None, [ready.message, trouble])))
        case reason if reason in ("MultiplePods", *POLICY_FAULTS):
            ctx.warn(after, ready.reason, ready.message)
        case "DependenciesNotReady" if trouble:
            ctx.warn(after, "SandboxPodStuck", trouble)


def _warn_if_unschedulable(sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
    scheduled = sandbox.status.condition("PodScheduled")
    if scheduled is None or scheduled.reason != "Unschedulable":
        return
    if ctx.now < pod.created + _UNSCHEDULABLE_AFTER:
        ctx.wake_at(pod.created + _UNSCHEDULABLE_AFTER)
    else:
        ctx.warn(sandbox, "SandboxPodUnschedulable", scheduled.message)
