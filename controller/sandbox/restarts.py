"""`failedPodPolicy: Recreate`: replace a failed pod, more slowly each time."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from cachetools import LRUCache

from api import Pod, Sandbox
from controller import Context
from workqueue import Backoff

_BACKOFF = Backoff(first=5, longest=300)
_FORGIVEN_AFTER = timedelta(minutes=10)


@dataclass(frozen=True)
class _Failure:
    pod_uid: str
    earlier_failures: int
    replace_at: datetime


class Restarts:
    """The count is in memory, so a new leader starts again from the shortest delay."""

    def __init__(self) -> None:
        self._latest: MutableMapping[str, _Failure] = LRUCache(maxsize=10_000)

    async def replace_if_failed(self, sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
        wanted = sandbox.spec.failed_pod_policy == "Recreate"
        if not wanted or pod.status.phase != "Failed" or pod.deleting:
            return
        failure = self._latest.get(sandbox.uid)
        if failure is None or failure.pod_uid != pod.uid:
            forgiven = ctx.now - pod.created > _FORGIVEN_AFTER
            count = 0 if failure is None or forgiven else failure.earlier_failures + 1
            delay = _BACKOFF.delay(count)
            failure = _Failure(pod.uid, count, ctx.now + timedelta(seconds=delay))
            self._latest[sandbox.uid] = failure
            ctx.warn(
                sandbox, "SandboxPodRecreateBackoff", f"Pod failed; replacing it in {delay:.0f}s"
            )
        if ctx.now < failure.replace_at:
            ctx.wake_at(failure.replace_at)
        else:
            await ctx.delete(pod)
