"""Which of a Sandbox's work someone is waiting for. No I/O."""

from api import Pod, Sandbox, SandboxWarmPool
from api.sandboxes.hibernation import ARCHIVED, IDLE, RESTORING
from api.sandboxes.sandbox import SandboxStatus
from api.sandboxes.snapshot import AWAITING
from controller import Cache
from controller.podsecurity.sandbox_policy import pending_policy_condition
from workqueue import Priority

# Most pods have an address by then, and the steps before that need never be written.
_MEMBER_START_SECONDS = 2.0
_STARTING = ("", "DependenciesNotReady", "SandboxSuspended", AWAITING, IDLE, ARCHIVED, RESTORING)


def priority_of(sandbox: Sandbox, cache: Cache) -> Priority:
    if sandbox.controller_key(SandboxWarmPool):
        # Finishing a member is worth more than starting the next.
        return Priority.NORMAL if cache.owned_by(sandbox, Pod) else Priority.LOW
    starting = sandbox.status.reason("Ready") in _STARTING
    awaited = (starting and not sandbox.suspended) or pending_policy_condition(sandbox, cache)
    return Priority.HIGH if awaited else Priority.NORMAL


def deferral_for(sandbox: Sandbox, status: SandboxStatus, pod: Pod | None) -> float | None:
    """For how many seconds this status may be deferred. None if it may not."""
    stored = sandbox.status
    if status == stored:
        return None
    if stored.conditions:
        return 0.0 if _of_any_generation(status) == _of_any_generation(stored) else None
    starting = status.reason("Ready") == "DependenciesNotReady" and not status.pod_ips
    scheduled = status.condition("PodScheduled")
    smoothly = pod and not pod.trouble and scheduled and scheduled.status != "False"
    pooled = sandbox.controller_key(SandboxWarmPool)
    return _MEMBER_START_SECONDS if pooled and starting and smoothly else None


def _of_any_generation(status: SandboxStatus) -> SandboxStatus:
    return status.replace(
        conditions=tuple(c.replace(observed_generation=0) for c in status.conditions)
    )
