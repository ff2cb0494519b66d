"""Kubernetes events: sent in the background, with repeats folded into a series."""

import contextlib
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import NamedTuple

import structlog
from cachetools import TTLCache

from api.client.client import Client
from api.clock import micro_time, utc_now
from api.core import Event, EventSeries
from api.errors import AlreadyExists, ApiError, NamespaceTerminating, NotFound
from api.events import LONGEST_NOTE_BYTES, new_event
from api.resource import Key, Resource
from controller.runtime.cache import Cache
from controller.runtime.leader_election import LeadershipLost
from controller.runtime.scheduling import Pace
from informers.callbacks import log_failure
from workqueue import ShutDown, WorkQueue

_MOST_REMEMBERED = 4096
_REMEMBER_SECONDS = 600
_FIRST_SWEEP = 64
_REPEAT_DELAY_SECONDS = 10.0

_log = structlog.get_logger(component="events")


class _Sameness(NamedTuple):
    uid: str
    reason: str
    note: str


@dataclass
class _Occurrences:
    event: Event
    kind: type[Resource]
    count: int = 1
    stored: bool = False


class Recorder:
    """Best effort: past 4096 unsent events, or on an API error, an event is dropped."""

    def __init__(
        self, client: Client, cache: Cache, reporter: str, pace: Pace, *, enabled: bool = True
    ) -> None:
        self._pace = pace
        self._enabled = enabled
        self._client = client
        self._cache = cache
        self._until_sweep = _FIRST_SWEEP
        self._reporter = reporter
        self._recent: MutableMapping[_Sameness, _Occurrences] = TTLCache(
            _MOST_REMEMBERED, _REMEMBER_SECONDS
        )
        self._queue: WorkQueue[_Sameness] = WorkQueue()

    def record(self, obj: Resource, type_: str, reason: str, action: str, note: str) -> None:
        if not self._enabled:
            return
        sameness = _Sameness(obj.uid, reason, note[:LONGEST_NOTE_BYTES])
        if (earlier := self._recent.get(sameness)) is not None:
            earlier.count += 1
            self._queue.add_after(sameness, _REPEAT_DELAY_SECONDS)
        elif len(self._queue) < _MOST_REMEMBERED:
            event = new_event(obj, type_, reason, action, note, self._reporter)
            self._recent[sameness] = _Occurrences(event, type(obj))
            self._queue.add(sameness)
            self._until_sweep -= 1
            if not self._until_sweep:
                self._forget_deleted_objects()

    def _forget_deleted_objects(self) -> None:
        """Their events cannot repeat. Under churn they would be nearly all that is remembered."""
        for sameness, each in [*self._recent.items()]:
            if each.stored and each.count == 1 and (informer := self._cache.tracked(each.kind)):
                regarding = each.event.regarding
                obj = informer.store.get(Key(regarding.namespace, regarding.name))
                if obj is None or obj.uid != sameness.uid:
                    self._recent.pop(sameness, None)
        self._until_sweep = max(_FIRST_SWEEP, len(self._recent) // 2)

    async def run(self) -> None:
        """Send one event at a time, so that events never crowd out real writes."""
        with contextlib.suppress(ShutDown):
            while True:
                sameness = await self._queue.get()
                try:
                    if (occurrences := self._recent.get(sameness)) is not None:
                        async with self._pace():
                            await self._send(occurrences)
                except (AlreadyExists, NamespaceTerminating, NotFound):
                    pass
                except ApiError as error:
                    _log.warning("dropped an event", reason=sameness.reason, error=error.message)
                except LeadershipLost:
                    raise
                except Exception:  # such as a reason that is not text
                    log_failure("dropped an event", reason=repr(sameness.reason))
                finally:
                    self._queue.done(sameness)

    @property
    def idle(self) -> bool:
        return self._queue.idle

    def stop(self) -> None:
        """Let `run` return once what is queued has been sent."""
        self._queue.shut_down()

    async def _send(self, occurrences: _Occurrences) -> None:
        event, series = occurrences.event, None
        if occurrences.count > 1:
            series = EventSeries(count=occurrences.count, last_observed_time=micro_time(utc_now()))
        if not occurrences.stored:
            await self._client.create(event.replace(series=series))
            occurrences.stored = True
        elif series:
            await self._client.patch(Event, event.key, {"series": series})
