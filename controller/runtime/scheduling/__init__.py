"""Priorities, write limits and deferral: which work goes first when the API server is busy.

The control loop meets all of it as one class, `ScheduledQueue`, which is a `WorkQueue`.
"""

from controller.runtime.scheduling.queue import ScheduledQueue
from controller.runtime.scheduling.scheduler import Scheduler
from controller.runtime.scheduling.writes import Pace

__all__ = ["Pace", "ScheduledQueue", "Scheduler"]
