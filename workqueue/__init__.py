"""A deduplicating priority queue with delays and rate limits, for one event loop."""

from workqueue.clock import Clock
from workqueue.limiters import Backoff, TokenBucket
from workqueue.queue import Priority, QueueObserver, ShutDown, WorkQueue

__all__ = ["Backoff", "Clock", "Priority", "QueueObserver", "ShutDown", "TokenBucket", "WorkQueue"]
