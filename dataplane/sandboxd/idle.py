"""Freezes the sandbox while it is not in use, for as long as a router asks for that.

The router asks with a request that stays open. So a freeze never outlasts whoever knows of it.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from api.sandboxd import FreezeRules, FreezeState
from dataplane.sandboxd.freezer import Freezer, require_process_one
from dataplane.sandboxd.usage import Usage

# How soon a connection that passes no router, or `kubectl exec`, ends a freeze.
_LOOK_SECONDS = 0.1
_LEAST_THAW_SECONDS = 1  # for a request that thaws, but does not count as use


class IdleFreeze:
    """Any use ends the freeze. It begins again after as long a silence."""

    def __init__(self, freezer: Freezer, usage: Usage) -> None:
        self._freezer, self._usage = freezer, usage
        self._holders: set[asyncio.Event] = set()

    def thaw(self) -> None:
        while self._holders:
            self._freezer.release(thawed := self._holders.pop())
            thawed.set()

    async def follow(self, rules: FreezeRules) -> AsyncGenerator[FreezeState, None]:
        """Yields each new state. Closing it thaws, unless another router asks too."""
        require_process_one()
        while True:
            if use := self._latest_use(rules):
                yield FreezeState(frozen=False, use=use[1])
                await asyncio.sleep(rules.after_seconds - use[0])
                continue
            jobs = self._usage.has_jobs
            self._holders.add(thawed := asyncio.Event())
            try:
                await self._freezer.hold(thawed)
                if not thawed.is_set():
                    yield FreezeState(frozen=True, jobs=jobs)
                await self._until_used(thawed, rules)
            finally:
                self._holders.discard(thawed)
                self._freezer.release(thawed)
            yield FreezeState(frozen=False)
            await asyncio.sleep(_LEAST_THAW_SECONDS)

    async def _until_used(self, thawed: asyncio.Event, rules: FreezeRules) -> None:
        while not thawed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(thawed.wait(), _LOOK_SECONDS)
            if self._usage.may_have_changed() and self._latest_use(rules):
                self.thaw()

    def _latest_use(self, rules: FreezeRules) -> tuple[float, str] | None:
        ages = self._usage.ages().items()
        recent = ((age, kind) for kind, age in ages if age < rules.after_seconds)
        counted = (use for use in recent if not (rules.with_jobs and use[1] == "job"))
        return min(counted, key=lambda use: use[0], default=None)
