"""Suspend or resume a claim's Sandbox for a user who may write the claim, but no Sandbox."""

from api import Sandbox, SandboxClaim
from api.sandboxes import names
from controller import Context

_MODES = ("Running", "Suspended")


async def apply_requested_mode(claim: SandboxClaim, sandbox: Sandbox, ctx: Context) -> None:
    """The request is then removed, so that it never undoes a later edit of the Sandbox."""
    if (mode := claim.annotations.get(names.REQUESTED_MODE)) is None:
        return
    if mode in _MODES:
        await ctx.patch(sandbox, {"spec": {"operatingMode": mode}})
    else:
        ctx.warn(claim, "InvalidRequest", f"{names.REQUESTED_MODE} must be {' or '.join(_MODES)}")
    await ctx.patch(claim, {"metadata": {"annotations": {names.REQUESTED_MODE: None}}})
