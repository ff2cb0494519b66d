"""Tells the `shutdownTime` that a claim's author asked for from one that its pool imposed."""

from datetime import datetime

from api.clock import micro_time, nearest_time
from api.model import Json
from api.sandboxes import names
from api.sandboxes.claim import SandboxClaim


def requested_deadline(claim: SandboxClaim) -> datetime | None:
    """An edit of `shutdownTime` outdates the marks, and is itself a request."""
    deadline = claim.spec.lifecycle.shutdown_time
    if deadline and deadline == nearest_time(claim.annotations.get(names.POOL_DEADLINE, "")):
        return nearest_time(claim.annotations.get(names.REQUESTED_DEADLINE, ""))
    return deadline


def deadline_patch(deadline: datetime, requested: datetime | None) -> Json:
    marks = {
        names.POOL_DEADLINE: micro_time(deadline),
        names.REQUESTED_DEADLINE: requested and micro_time(requested),
    }
    return {
        "metadata": {"annotations": dict.fromkeys(marks) if deadline == requested else marks},
        "spec": {"lifecycle": {"shutdownTime": deadline}},
    }
