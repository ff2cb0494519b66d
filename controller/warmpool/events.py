"""Say why a pool is short, once each time it starts to be so."""

from collections.abc import Sequence
from datetime import timedelta

from api import SandboxWarmPool
from controller import Context
from controller.warmpool.plan import Member

_NOT_PROGRESSING = "WarmPoolNotProgressing"


def current_warnings(
    pool: SandboxWarmPool,
    replicas: int,
    members: Sequence[Member],
    grace: timedelta,
    has_template: bool,
) -> dict[str, str]:
    warnings = {}
    if not has_template:
        warnings["SandboxTemplateError"] = f'SandboxTemplate "{pool.template_key.name}" not found'
    if replicas < pool.spec.replicas:
        warnings["WarmPoolCapped"] = f"The operator limits pools to {replicas} replicas"
    if held := sum(member.unschedulable and member.overdue for member in members):
        warnings[_NOT_PROGRESSING] = (
            f"{held}/{replicas} sandboxes are unschedulable past the {_duration(grace)} readiness"
            " grace period; holding them instead of replacing (replacements would be equally"
            " unschedulable)"
        )
    for member in members:
        if member.refused or (member.blocked and member.overdue and not member.unschedulable):
            warnings.setdefault("WarmPoolMemberBlocked", describe(member))
    return warnings


def announce(
    pool: SandboxWarmPool, earlier: set[str], warnings: dict[str, str], ctx: Context
) -> None:
    for reason in warnings.keys() - earlier:
        ctx.warn(pool, reason, warnings[reason])
    if _NOT_PROGRESSING in earlier - warnings.keys():
        ctx.event(pool, "WarmPoolProgressing", "Warm pool is progressing again")


def describe(member: Member) -> str:
    ready = member.sandbox.status.condition("Ready")
    return f'Sandbox "{member.sandbox.name}": {ready.message if ready else "no status"}'


def _duration(span: timedelta) -> str:
    """As Kubernetes tools print it: 5m0s."""
    minutes, seconds = divmod(span.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    return (
        (f"{hours}h" if hours else "")
        + (f"{minutes}m" if hours or minutes else "")
        + f"{seconds:g}s"
    )
