"""`failedPodPolicy: Recreate`: replace a failed pod, more slowly each time."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from api import Pod, Sandbox
from api.clock import EARLIEST
from controller import Context
from workqueue import Backoff

_BACKOFF = Backoff(first=5, longest=300)
_FORGIVEN_AFTER = timedelta(minutes=10)


@dataclass
class _Restarts:
    """A Sandbox's state. A new leader starts again from the shortest delay."""

    count: int = 0
    failed_pod_uid: str = ""
    replace_at: datetime = EARLIEST


async def replace_if_failed(sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
    if sandbox.spec.failed_pod_policy != "Recreate" or pod.status.phase != "Failed" or pod.deleting:
        return
    restarts = ctx.state(sandbox, _Restarts)
    if restarts.failed_pod_uid != pod.uid:
        earlier = 0 if ctx.now - pod.created > _FORGIVEN_AFTER else restarts.count
        delay = _BACKOFF.delay(earlier)
        restarts.count, restarts.failed_pod_uid = earlier + 1, pod.uid
        restarts.replace_at = ctx.now + timedelta(seconds=delay)
        ctx.warn(sandbox, "SandboxPodRecreateBackoff", f"Pod failed; replacing it in {delay:.0f}s")
    if ctx.now < restarts.replace_at:
        ctx.wake_at(restarts.replace_at)
    else:
        await ctx.delete(pod)
