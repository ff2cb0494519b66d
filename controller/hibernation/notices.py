"""A last pause before a suspension, because silence may only mean that nobody could report."""

from collections.abc import MutableMapping
from datetime import datetime, timedelta

from cachetools import TTLCache

from api import SandboxActivity
from api.clock import utc_now
from controller.hibernation.subject import Subject

_LONGEST_SECONDS = 5


class Notices:
    def __init__(self) -> None:
        self._ends: MutableMapping[tuple[str, int], datetime] = TTLCache(100_000, 60)

    async def has_run_out(self, it: Subject, activity: SandboxActivity, due: datetime) -> bool:
        """It starts when the API server has just answered, and is good for one attempt."""
        length = timedelta(seconds=min(activity.status.suspend_after_seconds / 2, _LONGEST_SECONDS))
        if not it.has_come(due - length):
            return False
        silence = (activity.uid, activity.metadata.generation)
        if (end := self._ends.get(silence)) is None:
            await it.ctx.fetch(SandboxActivity, activity.key)
            end = self._ends[silence] = utc_now() + length
        if not it.has_come(max(due, end)):
            return False
        self._ends.pop(silence, None)
        return True
