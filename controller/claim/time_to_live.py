"""A pool's default and longest time to live, which set its claims' `shutdownTime`. No I/O.

The limits are copied to the Sandbox when it is claimed. So a later edit of the pool ends no running
claim, and a claim does not escape them by naming another pool.
"""

from datetime import datetime

from api import Lifecycle, Sandbox, SandboxClaim, SandboxWarmPool
from api.clock import LATEST, later
from api.model import Json
from api.sandboxes import names
from api.sandboxes.pool_options import TimeToLive, time_to_live_in
from controller import WaitingError

_KEYS = (names.DEFAULT_TTL, names.MAX_TTL)


def limits_of(pool: SandboxWarmPool) -> dict[str, str]:
    """The annotations for a Sandbox that is claimed from it."""
    if limits := {key: pool.annotations[key] for key in _KEYS if key in pool.annotations}:
        _read(pool)
    return limits


def lifecycle_patch(claim: SandboxClaim, sandbox: Sandbox, now: datetime) -> Json:
    default, longest = _read(sandbox)
    asked = claim.spec.lifecycle.shutdown_time
    end = later(now, default) if default and not asked else asked
    if longest:
        end = min(end or LATEST, later(claim.created, longest))
    if end is None or end == asked:
        return {}
    # Retain would leave a dead driver's claims behind, with nobody to read them.
    policy = {"shutdownPolicy": "Delete"} if claim.spec.lifecycle == Lifecycle() else {}
    return {"spec": {"lifecycle": {"shutdownTime": end.replace(microsecond=0), **policy}}}


def _read(obj: Sandbox | SandboxWarmPool) -> TimeToLive:
    try:
        return time_to_live_in(obj.annotations)
    except ValueError as error:
        raise WaitingError(
            "InvalidConfiguration", f'{obj.info.kind} "{obj.name}": {error}'
        ) from None
