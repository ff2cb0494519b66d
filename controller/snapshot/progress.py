"""How a snapshot, a fork or a rollback says how far it has got."""

from datetime import timedelta
from typing import Any, TypeVar

from api import Condition, Forbidden, Invalid, NamespaceTerminating, ObjectMeta
from api.resource import R
from api.sandboxes.snapshot import (
    GUARD,
    GUARD_PROBE,
    Phase,
    SandboxFork,
    SandboxRollback,
    SandboxSnapshot,
    SandboxSnapshotSpec,
)
from controller import Context

Request = TypeVar("Request", SandboxSnapshot, SandboxFork, SandboxRollback)

_RECHECK = timedelta(seconds=2)


class Failed(Exception):
    """The request has failed for good."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Pending(Exception):
    """The request waits, and the message says for what. Not all of that is watched."""


async def report(
    request: Request, outcome: Failed | Pending | None, ctx: Context, **fields: Any
) -> Request:
    """An outcome of None is success."""
    phase: Phase
    match outcome:
        case Failed():
            phase, ready = "Failed", Condition.false("Ready", outcome.reason, str(outcome))
        case Pending():
            ctx.wake_at(ctx.now + _RECHECK)
            phase, ready = "Pending", Condition.false("Ready", "Pending", str(outcome))
        case _:
            phase, ready = "Succeeded", Condition.true("Ready", "Succeeded", fields.pop("note", ""))
    request = ctx.latest(request)
    status = request.status.with_conditions([ready], request.metadata.generation, ctx.now)
    request = await ctx.set_status(
        request, status.replace(phase=phase, **fields), if_unchanged=True
    )
    if isinstance(outcome, Failed):
        ctx.warn(request, outcome.reason, str(outcome))
    return request


async def create_or_fail(obj: R, ctx: Context) -> R:
    """Nothing says when a quota will have room, and a sandbox may be closed meanwhile."""
    try:
        return await ctx.create(obj)
    except NamespaceTerminating:
        raise
    except (Forbidden, Invalid) as error:
        raise Failed("Refused", error.message) from None


async def require_guard(namespace: str, ctx: Context) -> None:
    """Only admission can check that a request's author may enter its sandbox."""
    probe = SandboxSnapshot(
        metadata=ObjectMeta(name=GUARD_PROBE, namespace=namespace),
        spec=SandboxSnapshotSpec(sandbox=GUARD_PROBE),
    )
    try:
        await ctx.client.dry_run(probe)
    except NamespaceTerminating:
        raise
    except (Forbidden, Invalid) as error:
        if GUARD in error.message:
            return
        raise
    raise Failed(
        "GuardMissing",
        f"the ValidatingAdmissionPolicy {GUARD} is not installed, so nothing has checked who asks",
    )
