"""Tells a caller who is waiting that its claim will not start, in a way that the SDKs heed.

They wait out their whole timeout for any reason but a few. So a cause that waiting will not mend
is given the one of those that fits. The claim is still served if the cause goes.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from api import Condition, Pod, Sandbox, SandboxClaim
from api.quantities import shortage_in
from api.sandboxes import names
from api.sandboxes.claim import is_bad_image
from api.sandboxes.policy import POLICY_FAULTS
from api.sandboxes.sandbox import is_unclaimed
from controller import Cache, Context

WILL_NOT_START = "InvalidConfiguration"

# For a policy that is applied beside its template, and for a quota's count to follow a deletion.
_GRACE = timedelta(seconds=3)
_RECHECK = timedelta(seconds=1)
_LONGEST_WAIT = timedelta(minutes=3)  # the SDKs' default timeout


@dataclass
class _Stuck:
    """A claim's state."""

    since: datetime


def as_its_caller_needs(claim: SandboxClaim, ready: Condition, ctx: Context) -> Condition:
    if ready.status == "True" or names.CLIENT_REQUESTED_AT not in claim.annotations:
        ctx.cache.state.pop(claim, _Stuck)
        return ready
    final = ready.replace(reason=WILL_NOT_START, message=f"{ready.reason}: {ready.message}")
    if (said := claim.status.condition("Ready")) and said.message == final.message:
        return final
    shortage = shortage_in(ready.message)
    is_awaited = ctx.now < claim.created + _LONGEST_WAIT
    if not (
        is_awaited and (shortage or ready.reason in POLICY_FAULTS or is_bad_image(ready.message))
    ):
        ctx.cache.state.pop(claim, _Stuck)
        return ready
    stuck = ctx.state(claim, _Stuck, ctx.now)
    if shortage and shortage.could_fit and _is_room_being_made(claim.namespace, ctx.cache):
        stuck.since = ctx.now
    if ctx.now < stuck.since + _GRACE:
        ctx.wake_at(ctx.now + _RECHECK)
        return ready
    return final


def _is_room_being_made(namespace: str, cache: Cache) -> bool:
    """Pools give up their members for a claim, and a pod that is going holds quota until it has."""
    if any(pod.deleting for pod in cache.list(Pod, namespace)):
        return True
    members = (each for each in cache.list(Sandbox, namespace) if is_unclaimed(each))
    return any(member.deleting or cache.owned_by(member, Pod) for member in members)
