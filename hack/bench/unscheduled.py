"""The controller with plain workqueues, to measure what the scheduler is worth.

make bench ARGS="--controller-cmd '$PWD/.venv/bin/python -m hack.bench.unscheduled'"
"""

import sys
from contextlib import nullcontext
from typing import Any
from unittest import mock

from api import Key
from controller.cmd.main import main
from workqueue import WorkQueue


class PlainQueue(WorkQueue[Key]):
    """Keys still come in order of priority, but no controller gives way to another."""

    event_pace = nullcontext

    def __init__(self, scheduler: object, workers: int, prioritized: bool, **options: Any) -> None:
        super().__init__(**options)

    def pace(self, key: Key) -> object:
        return nullcontext

    def defer(self, key: Key, seconds: float) -> bool:
        return False

    def has_deferred(self, key: Key) -> bool:
        return False

    def stop_waiting_for(self, key: Key) -> None:
        pass


if __name__ == "__main__":
    with mock.patch("controller.runtime.manager.ScheduledQueue", PlainQueue):
        sys.exit(main())
