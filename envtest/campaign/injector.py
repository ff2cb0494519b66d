"""Counts a trial's writes and events, and strikes those that a schedule names."""

import math
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from envtest.campaign.fault_types import FaultType, Site
from envtest.campaign.processes import ControllerProcess, work_of
from envtest.campaign.schedule import WATCH, Schedule
from envtest.campaign.trial import Trial
from envtest.proxy import Call


class Injector:
    """Applies a schedule to a trial's controller processes, including those that start later.

    It counts each sort of write and watch event in `points`. A fault strikes once, at the first
    of its sort whose count has reached the fault's number. Until then it is in `pending`.
    """

    def __init__(self, trial: Trial, schedule: Schedule) -> None:
        self.points: Counter[str] = Counter()
        self.pending = list(schedule.injections)
        self._trial = trial
        self._due: list[tuple[FaultType, Site]] = []
        for process in trial.running:
            self._attach(process)
        trial.on_launch.append(self._attach)

    def _attach(self, process: ControllerProcess) -> None:
        def at_write(call: Call) -> bool:
            point = "-".join(filter(None, [call.method.lower(), call.plural, call.subresource]))
            return bool(work_of([call])) and self._reach(point, process, call)

        def at_event(watch: Call) -> bool:
            return self._reach(WATCH + watch.plural, process, watch)

        process.proxy.inject(at_write, self._inject, math.inf)
        process.proxy.inject_event(at_event, self._inject, math.inf)

    def _reach(self, point: str, process: ControllerProcess, call: Call) -> bool:
        self.points[point] += 1
        for injection in self.pending:
            if injection.point == point and injection.ordinal <= self.points[point]:
                self.pending.remove(injection)
                self._trial.injections.append(
                    (time.monotonic(), f"{injection} struck {process.name}")
                )
                self._due.append((injection.fault, Site(self._trial, process, call)))
                return True
        return False

    def _inject(self, subject: object) -> Awaitable[Any]:
        """The proxy calls this straight after a match."""
        fault, site = self._due.pop()
        return fault.inject(site, subject)
