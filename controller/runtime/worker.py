"""The control loop: get a key, reconcile its object, handle the result, mark the key done."""

import asyncio
import contextlib
import time
import traceback
from typing import Generic

from api.errors import ApiError, MalformedObject, NamespaceTerminating
from api.resource import Key, R
from controller.runtime.context import Context, Services
from controller.runtime.controller import Controller, RequeueAfter
from controller.runtime.errors import (
    STALE_CACHE,
    ReconcileError,
    TerminalError,
    WaitingError,
    ungrouped,
)
from controller.runtime.leader_election import LeadershipLost
from controller.runtime.metrics import ControllerMetrics, Outcome
from controller.runtime.source import Source
from controller.runtime.timeouts import ReconcileTimeout, Timeouts
from informers.callbacks import FAILURES, log_failure
from workqueue import ShutDown

_TERMINATING_NAMESPACE_SECONDS = 30.0
# Losing a few races in a row is routine. Losing this many suggests something else.
_QUIET_CONFLICTS = 8


class Workers(Generic[R]):
    """Runs one controller. No key is reconciled twice at once, and no failure loses a key."""

    def __init__(
        self, controller: Controller[R], services: Services, metrics: ControllerMetrics
    ) -> None:
        self.controller = controller
        self._services = services
        self._metrics = metrics
        self._queue = services.queue
        self._timeouts = Timeouts(controller, services.queue, services.cache)
        self.source = Source(controller, services)

    async def _control_loop(self) -> None:
        """Each worker runs this until the queue shuts down."""
        worker = asyncio.current_task()
        assert worker is not None
        with contextlib.suppress(ShutDown):
            while not worker.cancelling():
                key = await self._queue.get()
                try:
                    # In a task of its own, a reconcile cannot cancel its worker.
                    await asyncio.create_task(self._process(key, worker), name=self._services.agent)
                except FAILURES as error:  # such as an error that cannot be printed
                    _raise_if_stopping(error, worker)
                    log_failure("retrying", controller=self.controller.label, object=str(key))
                    self._queue.retry(key)
                finally:
                    self._queue.done(key, self.source.rest_seconds_of(key))

    async def _process(self, key: Key, worker: asyncio.Task[None]) -> None:
        if not self._services.is_ours(key):  # it has moved since it was queued
            self._queue.drop(key)
            return
        if seconds := self._timeouts.delay_for(key):
            self.source.enqueue_after(key, seconds)
            return
        ctx, started = Context(key, self._services, self.source.enqueue_after), time.monotonic()
        try:
            with self.source.holding_changes(key, ctx.writes):
                async with self._timeouts.limit(key, ctx):
                    result = await self._reconcile(key, ctx)
            outcome = self._handle_result(key, result)
        except FAILURES as error:
            _raise_if_stopping(error, worker)
            outcome = self._handle_error(key, error, ctx)
        self._metrics.reconciled(outcome, time.monotonic() - started)

    async def _reconcile(self, key: Key, ctx: Context) -> RequeueAfter | None:
        controller = self.controller
        if (obj := await ctx.begin(controller.kind)) is None:
            self._queue.drop(key)
            return None
        try:
            with ungrouped():
                if controller.finalizer:
                    return await controller.finalizer.around(controller.reconcile, obj, ctx)
                skipped = obj.deleting and not controller.include_deleting
                return None if skipped else await controller.reconcile(obj, ctx)
        except ReconcileError as error:
            await error.report(obj, controller.on_error, ctx)
            raise

    def _handle_result(self, key: Key, result: RequeueAfter | None) -> Outcome:
        if result:
            self.source.enqueue_after(key, result.seconds)
        self._queue.forget(key)
        return "requeue_after" if result else "success"

    def _handle_error(self, key: Key, error: BaseException, ctx: Context) -> Outcome:
        failures = self._queue.failures(key)
        if isinstance(error, WaitingError):
            return self._handle_result(key, RequeueAfter(error.recheck_seconds))
        if isinstance(error, NamespaceTerminating):
            return self._handle_result(key, RequeueAfter(_TERMINATING_NAMESPACE_SECONDS))
        if isinstance(error, TerminalError):
            ctx.log.warning("giving up until something changes", error=str(error))
            self._queue.forget(key)
            return "terminal_error"
        if isinstance(error, STALE_CACHE) and failures < _QUIET_CONFLICTS:
            ctx.log.debug("the cache was stale; running again", error=str(error))
            self._queue.retry(key, self.source.priority_of(key), limited=False)
            return "requeue"
        if isinstance(error, ReconcileTimeout):
            self._metrics.timeouts.inc()
        expected = isinstance(error, ApiError | MalformedObject | ReconcileError)
        # As text, once in a row: structlog's default renderer would print locals, secrets and all.
        trace = {} if expected or failures else {"exception": traceback.format_exc()}
        ctx.log.error("reconcile failed; retrying", error=str(error) or repr(error), **trace)
        self._queue.retry(key, self.source.retry_priority_of(key))
        return "error"

    # What the manager calls.

    async def run(self) -> None:
        """Work until `stop`, then finish the reconciles in progress and send their events."""
        agent, recorder = self._services.agent, self._services.recorder
        async with asyncio.TaskGroup() as background:
            background.create_task(recorder.run(), name=f"{agent}/events")
            async with asyncio.TaskGroup() as workers:
                for _ in range(self.controller.workers):
                    workers.create_task(self._control_loop(), name=f"{agent}/worker")
                await self.source.start()
                sources = background.create_task(self.source.run(), name=f"{agent}/sources")
            sources.cancel()
            await self._services.blocking.wait_for_all()
            recorder.stop()

    def stop(self) -> None:
        self._queue.shut_down(drain=False)  # the next leader starts from a full list anyway

    def running_keys(self) -> list[Key]:
        return [*self._queue.running_keys(), *self._services.blocking.keys]

    @property
    def idle(self) -> bool:
        parts = (self._queue, self._services.recorder, self._services.blocking)
        return all(part.idle for part in parts) and not self.source.loading

    @property
    def stuck(self) -> bool:
        """Every worker runs a reconcile that ignores its cancellation. Only a restart can help."""
        return self._timeouts.hold_every_worker()


def _raise_if_stopping(error: BaseException, worker: asyncio.Task[None]) -> None:
    """Only the worker knows: a reconcile's own task is also cancelled by, say, its TaskGroup."""
    if isinstance(error, LeadershipLost):
        raise error
    if worker.cancelling():
        raise asyncio.CancelledError from error
