"""Counts a trial's writes and events, and strikes those that a schedule names."""

import math
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from envtest.campaign.disturbances import Disturbance, Scene
from envtest.campaign.processes import ControllerProcess, work_of
from envtest.campaign.schedule import WATCH, Schedule
from envtest.campaign.trial import Trial
from envtest.proxy import Call


class Striker:
    def __init__(self, trial: Trial, schedule: Schedule) -> None:
        self.points: Counter[str] = Counter()
        self.pending = list(schedule.strikes)
        self._trial = trial
        self._due: list[tuple[Disturbance, Scene]] = []
        for process in trial.running:
            self._arm(process)
        trial.on_launch.append(self._arm)

    def _arm(self, process: ControllerProcess) -> None:
        def at_write(call: Call) -> bool:
            point = "-".join(filter(None, [call.method.lower(), call.plural, call.subresource]))
            return bool(work_of([call])) and self._reach(point, process, call)

        def at_event(watch: Call) -> bool:
            return self._reach(WATCH + watch.plural, process, watch)

        process.proxy.inject(at_write, self._strike, math.inf)
        process.proxy.inject_event(at_event, self._strike, math.inf)

    def _reach(self, point: str, process: ControllerProcess, call: Call) -> bool:
        self.points[point] += 1
        for strike in self.pending:
            if strike.point == point and strike.ordinal <= self.points[point]:
                self.pending.remove(strike)
                self._trial.strikes.append((time.monotonic(), f"{strike} struck {process.name}"))
                self._due.append((strike.disturbance, Scene(self._trial, process, call)))
                return True
        return False

    def _strike(self, subject: object) -> Awaitable[Any]:
        """The proxy calls this straight after a match."""
        disturbance, scene = self._due.pop()
        return disturbance.strike(scene, subject)
