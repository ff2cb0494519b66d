"""Runs one controller: changes become keys, and the scheduler has keys turned into passes."""

import asyncio
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import structlog
from cachetools import LRUCache

from api.client.client import Client
from api.errors import ApiError, MalformedObject, NamespaceTerminating
from api.resource import Key, R, Resource
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, Watch, same_key
from controller.runtime.errors import ReportedError, TerminalError
from controller.runtime.events import Recorder
from controller.runtime.finalizers import add_finalizer, finalize
from controller.runtime.leader_election import LeadershipLost
from controller.runtime.metrics import Metrics, Outcome
from controller.runtime.scheduling.deferrals import Deferrals
from controller.runtime.scheduling.pacing import Line, Pace, Pacer
from controller.runtime.scheduling.scheduler import Scheduler, Turn
from controller.runtime.scheduling.workers import Workers
from controller.runtime.timeouts import ReconcileTimeout, Timeouts
from controller.runtime.writer import STALE_VIEW, Doubts, Revision, Writer, revision_of
from informers import Change
from informers.callbacks import FAILURES, log_failure
from workqueue import Backoff, Priority, TokenBucket, WorkQueue

T = TypeVar("T")

_TERMINATING_NAMESPACE_SECONDS = 30.0
# Losing a few races in a row is routine. Losing this many suggests something else.
_QUIET_STALE_PASSES = 8
_ENSURED_BYTES = 16 * 1024 * 1024
_KEYS_BETWEEN_YIELDS = 500


class Runner(Generic[R]):
    def __init__(
        self,
        controller: Controller[R],
        client: Client,
        cache: Cache,
        metrics: Metrics,
        scheduler: Scheduler,
        enqueue_any: Callable[[type[Resource], Iterable[Key]], None],
    ) -> None:
        self._enqueue_any = enqueue_any
        self._scheduler = scheduler
        self.controller = controller
        self._client = client
        self._cache = cache
        self._agent = f"{controller.label}-controller"
        self._meter = metrics.for_controller(controller.label, controller.workers)
        self._queue: WorkQueue[Key] = WorkQueue(
            backoff=Backoff(longest=controller.longest_backoff),
            retry_limit=TokenBucket(rate=10, burst=100),
            observer=self._meter,
            on_waiting=functools.partial(scheduler.offer, self),
        )
        self._meter.follow(self._queue)
        self._recorder = Recorder(
            client, self._agent, Pacer(Line(scheduler, Priority.IDLE)), enabled=controller.events
        )
        self._line = Line(scheduler, Priority.LOW)
        self._deferrals = Deferrals(self._queue)
        self._doubts: dict[Key, Doubts] = {}
        self._seen_during_pass: dict[Key, set[Revision | None]] = {}
        self._passes: asyncio.TaskGroup | None = None  # while it takes on work
        reserved = controller.workers // 8 if controller.priority else 0
        self._workers = Workers(self._queue, controller.workers, reserved)
        self._timeouts = Timeouts(controller.timeout_seconds, controller.workers)
        self._loading = False
        self._stopped = asyncio.Event()
        self._ensured = LRUCache[Revision, bytes](_ENSURED_BYTES, getsizeof=len)
        self._log = structlog.get_logger(controller=controller.label)
        self._own_watch = Watch(controller.kind, same_key, controller.when)
        self._own_objects = cache.track(controller.kind).store
        self._subscribe()

    async def run(self) -> None:
        """Work until `stop`, then finish the passes in progress and send their events."""
        async with asyncio.TaskGroup() as background:
            background.create_task(self._recorder.run(), name=f"{self._agent}/events")
            async with asyncio.TaskGroup() as self._passes:
                try:
                    await self._enqueue_everything()
                    await self._stopped.wait()
                finally:
                    self._passes = None
            self._recorder.stop()

    def stop(self) -> None:
        self._queue.shut_down(drain=False)  # the next leader starts from a full list anyway
        self._stopped.set()

    @property
    def idle(self) -> bool:
        return self._queue.idle and self._recorder.idle and not (self._loading or self._deferrals)

    @property
    def stuck(self) -> bool:
        """Every worker runs a pass that ignores its cancellation. Only a restart can help."""
        return self._timeouts.hold_every_worker(self._queue.running_seconds())

    def enqueue(self, key: Key) -> None:
        if self._passes and self._own_objects.get(key) is not None:
            self._queue.add(key, self._priority_of(key))

    def waiting_since(self, priority: Priority) -> float | None:
        return self._workers.waiting_since(priority) if self._passes else None

    def start(self, turn: Turn) -> None:
        assert self._passes
        if self.controller.priority is None:
            # It did not ask to be held back, and its passes may wait for other things than us.
            self._scheduler.end(turn)
        key = self._workers.take(turn.priority)
        self._passes.create_task(self._work(key, turn), name=self._agent)

    async def _enqueue_everything(self) -> None:
        self._loading = True
        for count, obj in enumerate(self._own_objects, 1):
            self._enqueue(self._own_watch, Change(None, obj, initial=True))
            if count % _KEYS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        self._loading = False

    def _subscribe(self) -> None:
        controller = self.controller
        children = [Watch(kind, self._owner_key) for kind in controller.owns]
        for kind in controller.kinds:
            self._cache.track(kind)
        watches: list[Watch[Any]] = [self._own_watch, *children, *controller.watches]
        for watch in watches:
            self._cache.track(watch.kind).subscribe(functools.partial(self._enqueue, watch))

    def _owner_key(self, child: Resource, cache: Cache) -> Iterable[Key]:
        key = child.controller_key(self.controller.kind)
        return (key,) if key else ()

    def _enqueue(self, watch: Watch[Any], change: Change[Any]) -> None:
        if not self._passes:  # a standby would collect every key that ever existed
            return
        if not self._is_wanted(watch, change):
            return
        for key in self._keys_for(watch, change):
            if self._own_objects.get(key) is None:
                self._forget(key)
            elif key in self._seen_during_pass:
                self._seen_during_pass[key].add(change.new and revision_of(change.new))
            else:
                priority = self._priority_of(key)
                routine = change.initial and priority is Priority.NORMAL
                self._queue.add(key, Priority.IDLE if routine else priority)

    def _is_wanted(self, watch: Watch[Any], change: Change[Any]) -> bool:
        # No predicate may hide an object's own deletion, or a finalizer would hold it for ever.
        deleting = watch is self._own_watch and change.new and change.new.deleting
        try:
            return bool(watch.when(change) or deleting or change.rewound)
        except FAILURES:
            self._log_failure("a predicate failed; reconciling anyway", change.versions[0])
            return True

    def _keys_for(self, watch: Watch[Any], change: Change[Any]) -> set[Key]:
        keys: set[Key] = set()
        for obj in change.versions:
            try:
                keys.update(Key(*key) for key in watch.keys(obj, self._cache))
            except FAILURES:
                self._log_failure("a watch's `keys` failed", obj)
        return keys

    def _log_failure(self, message: str, obj: Resource) -> None:
        log_failure(
            message, controller=self.controller.label, kind=obj.info.kind, object=str(obj.key)
        )

    def _priority_of(self, key: Key) -> Priority:
        rank, usual = self.controller.priority, Priority.NORMAL
        return self._ask(rank and (lambda obj: Priority(rank(obj, self._cache))), key, usual)

    def _rest_of(self, key: Key) -> float:
        rest = self.controller.rest_seconds
        return self._ask(rest and (lambda obj: _finite(rest(obj))), key, 0.0)

    def _ask(self, question: Callable[[R], T] | None, key: Key, default: T) -> T:
        if question is None or (obj := self._own_objects.get(key)) is None:
            return default
        try:
            return question(obj)
        except FAILURES:
            self._log_failure("a callback failed", obj)
            return default

    def _unhurried_priority_of(self, key: Key) -> Priority:
        """For timers and retries: what expires or keeps failing must not hold up all else."""
        return min(Priority.NORMAL, self._priority_of(key))

    def _wake_after(self, key: Key, seconds: float) -> None:
        self._queue.add_after(key, seconds, self._unhurried_priority_of(key))

    def _forget(self, key: Key) -> None:
        self._queue.forget(key)
        self._queue.cancel_delay(key)
        self._deferrals.forget(key)
        self._doubts.pop(key, None)
        self._timeouts.forget(key)

    async def _work(self, key: Key, turn: Turn) -> None:
        try:
            if wait := self._timeouts.wait_for(key):
                self._wake_after(key, wait)
                return
            outcome = await self._process(key, turn)
            self._meter.reconciled(outcome, time.monotonic() - turn.started)
        except LeadershipLost:
            self._passes = None  # the group is about to be cancelled, and takes no more tasks
            raise
        except Exception:  # such as an error that cannot be printed
            log_failure(
                "a pass failed; retrying", controller=self.controller.label, object=str(key)
            )
            self._queue.retry(key)
        finally:
            self._finish(key, turn)

    def _finish(self, key: Key, turn: Turn) -> None:
        self._deferrals.pass_ended(key)
        self._queue.done(key, self._rest_of(key))
        self._workers.release(turn.priority)
        self._scheduler.end(turn)
        for lane in self._workers.waiting_lanes():
            self._scheduler.offer(self, lane)

    async def _process(self, key: Key, turn: Turn) -> Outcome:
        doubts = self._doubts.setdefault(key, set())
        paced = self.controller.priority and turn.priority <= Priority.LOW
        pace: Pace = Pacer(self._line, turn) if paced else nullcontext
        writer = Writer(self._client, self._cache, self._agent, doubts, pace)
        ctx = Context(
            self._cache,
            self._client,
            self._log.bind(namespace=key.namespace, name=key.name),
            writer,
            self._recorder,
            functools.partial(self._wake_after, key),
            functools.partial(self._deferrals.defer, key, turn.priority),
            self._ensured,
            self._enqueue_any,
        )
        seen = self._seen_during_pass[key] = set()
        try:
            async with self._timeouts.limit(key, lambda at: self._note_slow(turn, ctx, at)):
                await writer.settle_doubts()
                outcome = await self._reconcile(key, ctx)
        except FAILURES as error:
            if _must_end_task(error):
                raise
            # Its own writes, such as the error in its status, must not cut the backoff short.
            seen -= writer.written
            return self._after_failure(key, error, ctx)
        finally:
            if self._seen_during_pass.pop(key):
                only_echoes = seen <= writer.written and self._deferrals.is_renewed(key)
                self._queue.add(key, Priority.IDLE if only_echoes else self._priority_of(key))
            if not doubts:
                self._doubts.pop(key, None)
        self._queue.forget(key)
        return outcome

    def _note_slow(self, turn: Turn, ctx: Context, waiting_at: str) -> None:
        self._scheduler.end(turn)  # however urgent it was, nothing gives way to it any longer
        seconds = round(time.monotonic() - turn.started)
        ctx.log.warning("a reconcile is still running", seconds=seconds, waiting_at=waiting_at)

    async def _reconcile(self, key: Key, ctx: Context) -> Outcome:
        controller, finalizer = self.controller, self.controller.finalizer
        obj = self._cache.get(controller.kind, key)
        if obj is None:
            self._forget(key)
            return "success"
        if obj.deleting and not controller.include_deleting:
            if finalizer:
                await finalize(obj, finalizer, ctx)
            return "success"
        if finalizer:
            obj = await add_finalizer(obj, finalizer.name, ctx)
        if again := await controller.reconcile(obj, ctx):
            self._wake_after(key, again.seconds)
            return "requeue_after"
        return "success"

    def _after_failure(self, key: Key, error: BaseException, ctx: Context) -> Outcome:
        obj = self._own_objects.get(key)
        if obj and isinstance(error, ReportedError):
            ctx.warn(obj, error.reason, str(error))
        if isinstance(error, TerminalError):
            ctx.log.warning("giving up until something changes", error=str(error))
            self._queue.forget(key)
            return "terminal_error"
        if isinstance(error, ReconcileTimeout):
            self._meter.timed_out()
        if isinstance(error, NamespaceTerminating):
            self._wake_after(key, _TERMINATING_NAMESPACE_SECONDS)
            return "requeue_after"
        if isinstance(error, STALE_VIEW) and self._queue.failures(key) < _QUIET_STALE_PASSES:
            ctx.log.debug("the view was stale; running again", error=str(error))
            self._queue.retry(key, self._priority_of(key), limited=False)
            return "requeue"
        expected = isinstance(error, ApiError | MalformedObject | ReportedError)
        # As text, once in a row: structlog's default renderer would print locals, secrets and all.
        trace = (
            {} if expected or self._queue.failures(key) else {"exception": traceback.format_exc()}
        )
        ctx.log.error("reconcile failed; retrying", error=str(error) or repr(error), **trace)
        self._queue.retry(key, self._unhurried_priority_of(key))
        return "error"


def _must_end_task(error: BaseException) -> bool:
    """A reconciler that awaits something cancelled gets a CancelledError too, and has failed."""
    task = asyncio.current_task()
    cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
    return bool(cancelled) or isinstance(error, LeadershipLost)


def _finite(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise ValueError(f"{seconds} is not a number of seconds")
    return float(seconds)
