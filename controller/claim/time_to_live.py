"""A pool's default and longest time to live, which set its claims' `shutdownTime`. No I/O.

The limits are copied to the Sandbox when it is claimed. So a later edit of the pool ends no running
claim, and a claim does not escape them by naming another pool.
"""

from datetime import datetime

from api import LocalReference, Sandbox, SandboxClaim, SandboxClaimSpec, SandboxWarmPool
from api.clock import LATEST, later
from api.model import Json
from api.sandboxes import names
from api.sandboxes.deadline import deadline_patch
from api.sandboxes.pool_options import TimeToLive, time_to_live_in
from controller import WaitingError

_KEYS = (names.DEFAULT_TTL, names.MAX_TTL)
_NO_LIFECYCLE = SandboxClaimSpec(warm_pool_ref=LocalReference(name="")).lifecycle


def limits_of(pool: SandboxWarmPool) -> dict[str, str]:
    """The annotations for a Sandbox that is claimed from it."""
    if limits := {key: pool.annotations[key] for key in _KEYS if key in pool.annotations}:
        _read(pool)
    return limits


def lifecycle_patch(claim: SandboxClaim, sandbox: Sandbox, now: datetime) -> Json:
    default, longest = _read(sandbox)
    asked = claim.spec.lifecycle.shutdown_time
    # The E2B API always has a timeout of its own, and clears the deadline if that only pauses.
    end = later(now, default) if default and not (asked or names.API_KEY in claim.labels) else asked
    if longest:
        end = min(end or LATEST, later(claim.created, longest))
    if end is None or end == asked:
        return {}
    patch = deadline_patch(end.replace(microsecond=0), asked)
    # With none, it would be retained: a dead driver's claims would stay, with nobody to read them.
    if claim.spec.lifecycle is _NO_LIFECYCLE:
        patch["spec"]["lifecycle"]["shutdownPolicy"] = "Delete"
    return patch


def _read(obj: Sandbox | SandboxWarmPool) -> TimeToLive:
    try:
        return time_to_live_in(obj.annotations)
    except ValueError as error:
        raise WaitingError(
            "InvalidConfiguration", f'{obj.info.kind} "{obj.name}": {error}'
        ) from None
