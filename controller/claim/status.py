"""A claim's status and conditions. No I/O. Clients compare these texts."""

from datetime import datetime

from api import Condition, Sandbox, SandboxClaim
from api.sandboxes.claim import BoundSandbox, SandboxClaimStatus
from api.sandboxes.hibernation import ARCHIVED, IDLE
from api.sandboxes.snapshot import awaiting_condition
from controller import Cache, ReconcileError, WaitingError


def mirrored(
    claim: SandboxClaim, sandbox: Sandbox, now: datetime, ready: Condition | None = None
) -> SandboxClaimStatus:
    """Name, addresses and Ready arrive together, so that a client can act on one event."""
    status = sandbox.status
    conditions = [
        *filter(None, [status.condition("Finished")]),
        ready or ready_condition_of(sandbox),
    ]
    kept = [c for c in claim.status.conditions if c.type in {new.type for new in conditions}]
    binding = BoundSandbox(
        name=sandbox.name, pod_ips=status.pod_ips, service_fqdn=status.service_fqdn
    )
    return _with(
        claim, SandboxClaimStatus(conditions=tuple(kept), sandbox=binding), conditions, now
    )


def unready(claim: SandboxClaim, reason: str, message: str, now: datetime) -> SandboxClaimStatus:
    """Keeps the binding and Finished as they are."""
    return _with(claim, claim.status, [Condition.false("Ready", reason, message)], now)


def failed(
    claim: SandboxClaim, error: ReconcileError, cache: Cache, now: datetime
) -> SandboxClaimStatus:
    if not isinstance(error, WaitingError):
        return unready(claim, error.reason, f"Error seen: {error}", now)
    # A bound claim still follows its Sandbox, or its addresses would go stale and its TTL stop.
    if sandbox := claim.sandbox_key and cache.get(Sandbox, claim.sandbox_key):
        return mirrored(claim, sandbox, now, error.condition())
    return unready(claim, error.reason, str(error), now)


def unbound(status: SandboxClaimStatus) -> SandboxClaimStatus:
    return status.replace(sandbox=BoundSandbox())


def ready_condition_of(sandbox: Sandbox) -> Condition:
    ready = sandbox.status.condition("Ready")
    if sandbox.deleting:
        return Condition.false("Ready", "SandboxNotReady", "Sandbox is being deleted")
    if ready and ready.status == "True" and (awaiting := awaiting_condition(sandbox)):
        return awaiting  # its own status follows by a write
    if ready is None:
        return Condition.false("Ready", "SandboxNotReady", "Sandbox is not ready")
    if ready.reason == "SandboxExpired":
        message = "Underlying Sandbox resource has expired independently of the Claim."
        return ready.replace(message=message)
    if ready.reason in (IDLE, ARCHIVED):  # a request wakes it, and SDKs send none until this holds
        return ready.replace(status="True")
    return ready


def _with(
    claim: SandboxClaim, status: SandboxClaimStatus, conditions: list[Condition], now: datetime
) -> SandboxClaimStatus:
    status = status.with_conditions(conditions, claim.metadata.generation, now)
    return status.replace(conditions=tuple(sorted(status.conditions, key=lambda c: c.type)))
