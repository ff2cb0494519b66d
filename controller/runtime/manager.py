"""The manager owns every task of a controller process, and starts and stops them in order."""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import ssl
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import structlog

from api.client.client import Client
from api.client.transport import Hooks
from api.core import Event
from api.errors import SetupError
from api.rbac import Permission
from api.resource import Key, Resource
from api.selectors import Selector
from controller.process import preflight
from controller.process.healthz import metrics_routes, probe_routes, serving
from controller.process.program import first_cause
from controller.runtime.blocking import BlockingCalls
from controller.runtime.cache import Cache
from controller.runtime.collector import collector_for
from controller.runtime.context import Services
from controller.runtime.controller import Controller
from controller.runtime.coordination import Coordinator
from controller.runtime.events import Recorder
from controller.runtime.fights import Fights
from controller.runtime.leader_election import Election
from controller.runtime.metrics import ControllerMetrics, Metrics
from controller.runtime.scheduling import ScheduledQueue, Scheduler
from controller.runtime.tasks import keep_running, name_of
from controller.runtime.webhooks.server import Webhook, WebhookOptions, Webhooks
from controller.runtime.worker import Workers
from informers import InformerFactory
from workqueue import Backoff, Clock, TokenBucket

EVENT_PERMISSION = Permission(Event, "create", "patch")

_LEASE_REQUEST_SECONDS = 5.0
_CHECK_SECONDS = 3.0

Task: TypeAlias = Callable[["Manager"], Awaitable[object]]
Check: TypeAlias = Callable[[], bool | Awaitable[bool]]

_log = structlog.get_logger(component="manager")


class Manager:
    """Runs controllers on one client and one shared cache.

    No reconcile starts before the caches have synced and, with a `lease`, this process leads.
    No write is sent after the Lease may have lapsed.

    - `kubeconfig`: by default $KUBECONFIG, ~/.kube/config, or the pod's service account.
    - `namespace` and `selectors` cache less.
    - `sharding` has all replicas work on the controllers that are `sharded`. It needs a `lease`.
    - `yields_to` is a Lease's name, by default `lease`'s. A namespace in which another manager
      holds one of that name, and serves only that namespace, is left to it.
    - `metrics_address` serves /metrics, and `probe_address` /healthz and /readyz.
    - `request_limit` limits requests to the API server.
    - `drain_seconds` is how long a stop waits for the reconciles in progress.
    """

    def __init__(
        self,
        kubeconfig: str | os.PathLike[str] | None = None,
        *,
        namespace: str | None = None,
        selectors: Mapping[type[Resource], Selector] | None = None,
        lease: str | Election | None = None,
        sharding: bool = False,
        yields_to: str | None = None,
        metrics_address: str | None = None,
        metrics_tls: ssl.SSLContext | None = None,
        probe_address: str | None = None,
        webhook_options: WebhookOptions | None = None,
        request_limit: TokenBucket | None = None,
        drain_seconds: float = 30.0,
        clock: Clock | None = None,
        missing_crd_remedy: str = "Apply the manifest that `api.crd_for(kind)` gives.",
    ) -> None:
        self.metrics = Metrics()
        """Add your own with `counter`, `gauge` or `histogram(name, meaning, *labels)`."""
        self.clock = clock or Clock()
        """Drives `ctx.now` and every requeue. The Lease and timeouts keep the real time."""
        self.namespace = namespace
        self.started = asyncio.Event()
        """Set with `working` or, under sharding, once it has joined the other replicas."""
        self.working = asyncio.Event()
        """Set once the caches have synced and this process leads."""
        election = Election(lease) if isinstance(lease, str) else lease
        self._coordinator = Coordinator(election, sharding, namespace, yields_to, self.working)
        self._metrics_address = metrics_address
        self._metrics_tls = metrics_tls
        self._probe_address = probe_address
        self.webhook_options = webhook_options
        self.webhooks = Webhooks()
        self._request_limit = request_limit
        self._drain_seconds = drain_seconds
        self._missing_crd_remedy = missing_crd_remedy
        counted = self.metrics.count_request
        hooks = Hooks(self._throttle if request_limit else None, self._coordinator.fence, counted)
        self.client = Client(kubeconfig, hooks=hooks)
        """Its writes raise LeadershipLost unless this process leads, or shares the work."""
        # Unfenced, unthrottled, and on connections of its own: no backlog can delay a renewal.
        self._side_client = Client(
            self.client.credentials,
            timeout=_LEASE_REQUEST_SECONDS,
            hooks=Hooks(on_response=counted),
        )
        self.informers = InformerFactory(self.client)
        self.cache = Cache(self.informers, namespace, selectors or {})
        """What its controllers own and watch. `cache.track(kind)` adds a kind."""
        self._scheduler = Scheduler(self.clock)
        self._workers: list[Workers[Any]] = []
        self._running: list[asyncio.Task[None]] = []
        self._tasks: list[tuple[Task, bool]] = []
        self._leader_tasks: list[asyncio.Task[None]] = []
        self._checks: dict[str, Check] = {}
        self._permissions: list[Permission] = []
        self._stopping = asyncio.Event()

    def add(self, part: Controller[Any] | Webhook) -> None:
        """Run this controller, or serve this webhook, from when the manager starts."""
        if isinstance(part, Controller):
            self._add_controller(part)
        else:
            self.webhooks.add(part)

    def _add_controller(self, controller: Controller[Any]) -> None:
        if controller.owns_elsewhere and self.namespace:
            raise SetupError(
                f"the controller {controller.label} has children outside {self.namespace}",
                "Let the manager watch every namespace.",
            )
        if any(workers.controller.label == controller.label for workers in self._workers):
            raise ValueError(f"two controllers are called {controller.label!r}: pass `name`")
        metrics = ControllerMetrics(self.metrics, controller.label, controller.workers)
        queue = ScheduledQueue(
            self._scheduler,
            controller.workers,
            prioritized=controller.priority is not None,
            backoff=Backoff(longest=controller.longest_backoff),
            retry_limit=TokenBucket(rate=10, burst=100, clock=self.clock.monotonic),
            observer=metrics,
        )
        metrics.follow(queue)
        agent = f"{controller.label}-controller"
        recorder = Recorder(
            self.client, self.cache, agent, queue.event_pace, enabled=controller.events
        )
        log = structlog.get_logger(controller=controller.label)
        services = Services(
            agent=agent,
            client=self.client,
            cache=self.cache,
            clock=self.clock,
            log=log,
            queue=queue,
            recorder=recorder,
            enqueue=self.enqueue,
            is_ours=functools.partial(self._coordinator.is_ours, controller.sharded),
            fights=Fights(recorder, log, metrics.fights),
            blocking=BlockingCalls(),
            require_leadership=self._coordinator.fence,
        )
        self._workers.append(Workers(controller, services, metrics))
        for kind in controller.owns_elsewhere:
            self.add(collector_for(controller, kind))

    def add_task(self, task: Task, *, leader_only: bool = True) -> None:
        """Run `task(manager)` once the caches have synced, and cancel it when the manager stops.

        If it raises, that is logged and it starts again. Only on the leader may it write.
        """
        self._tasks.append((task, leader_only))

    def require(self, *permissions: Permission) -> None:
        """Declare what tasks and webhooks need. It is checked at start, and goes in the RBAC."""
        self._permissions += permissions

    def add_readiness_check(self, name: str, check: Check) -> None:
        """/readyz fails while `check()` is false, raises, or takes over 3 s. It may be async."""
        self._checks[name] = check

    def enqueue(self, kind: type[Resource], keys: Iterable[Key]) -> bool:
        """Reconcile these objects, for a change that no watch shows.

        It skips those that another process reconciles, as a standby does all, and then gives False.
        """
        sources = [workers.source for workers in self._workers if workers.controller.kind is kind]
        all_ours = True
        for key in keys:
            for source in sources:
                source.enqueue(key)
                all_ours &= source.reconciles(key)
        return all_ours

    def reconciles(self, kind: type[Resource], key: Key) -> bool:
        """Whether this process, and not another, reconciles that object now."""
        return any(w.controller.kind is kind and w.source.reconciles(key) for w in self._workers)

    def permissions(self) -> list[Permission]:
        """What its controllers need where it watches. Electing also needs rights on a Lease."""
        needs = (need for each in self.controllers for need in each.required_permissions())
        return [EVENT_PERMISSION, *needs, *self._permissions]

    @property
    def controllers(self) -> list[Controller[Any]]:
        return [workers.controller for workers in self._workers]

    @property
    def idle(self) -> bool:
        """Whether no reconcile is due, deferred or running. Timers may still be pending."""
        return all(workers.idle for workers in self._workers)

    def stop(self) -> None:
        """Have `run` finish the reconciles in progress, release the Lease and return."""
        self._stopping.set()

    async def run(self, *, handle_signals: bool = True) -> None:
        """Run until `stop`, SIGTERM or SIGINT. Raises SetupError or LeadershipLost."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                if handle_signals:
                    stack.enter_context(self._stopped_by_signals())
                await stack.enter_async_context(self.client)
                await stack.enter_async_context(self._side_client)
                await self._serve_endpoints(stack)
                await self._supervise()
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            self._coordinator.stop()

    async def _supervise(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            services = [tasks.create_task(self.metrics.sample_loop_lag(), name="loop-lag")]
            services.append(tasks.create_task(self.metrics.retirement.run(), name="retirement"))
            services.append(tasks.create_task(self._start(tasks, services), name="start"))
            await self._stopping.wait()
            drained = await self._drain()  # the Lease is still being renewed meanwhile
            for service in services:
                service.cancel()
        if drained:
            await self._coordinator.hand_over()

    async def _start(self, tasks: asyncio.TaskGroup, services: list[asyncio.Task[None]]) -> None:
        await preflight.retry_startup(self._check_cluster)
        if self.webhooks and (options := self.webhook_options):
            certificate = self.webhooks.keep_certificate(options, self._side_client)
            services.append(tasks.create_task(certificate, name="webhook-certificate"))
        services.append(tasks.create_task(self.informers.run(), name="informers"))
        # Standbys keep warm caches too, so that taking over needs no list.
        await self.informers.wait_until_synced()
        services += self._start_tasks(tasks, leader_only=False)
        waiting = self._workers
        if shards := self._coordinator.shards:
            await shards.join()
            services.append(tasks.create_task(shards.run(), name="shards"))
            services += self._start_workers(tasks, [w for w in waiting if w.controller.sharded])
            waiting = [workers for workers in waiting if not workers.controller.sharded]
        if elector := self._coordinator.elector:
            await elector.acquire()
            services.append(tasks.create_task(elector.keep_renewing(), name="lease"))
        services += self._start_workers(tasks, waiting)
        self._leader_tasks = self._start_tasks(tasks, leader_only=True)
        self._running += self._leader_tasks
        services += self._leader_tasks
        self.working.set()

    def _start_workers(
        self, group: asyncio.TaskGroup, chosen: list[Workers[Any]]
    ) -> list[asyncio.Task[None]]:
        running = [group.create_task(workers.run()) for workers in chosen]
        self._running += running
        self.started.set()
        _log.info("started", controllers=[workers.controller.label for workers in chosen])
        return running

    def _start_tasks(self, group: asyncio.TaskGroup, leader_only: bool) -> list[asyncio.Task[None]]:
        return [
            group.create_task(keep_running(name_of(task), functools.partial(task, self)))
            for task, on_leader in self._tasks
            if on_leader == leader_only
        ]

    async def _drain(self) -> bool:
        for task in self._leader_tasks:
            task.cancel()
        for workers in self._workers:
            workers.stop()
        if not self._running:
            return True
        _log.info("stopping")
        _, unfinished = await asyncio.wait(self._running, timeout=self._drain_seconds)
        if unfinished:
            _log.warning("some reconciles did not finish in time; the Lease is left to lapse")
        return not unfinished

    async def _check_cluster(self) -> None:
        self._coordinator.check_controllers(self.controllers)
        client = self._side_client
        await preflight.check_connection(client)
        kinds = [informer.kind for informer in self.informers]
        await preflight.check_kinds(client, kinds, self._missing_crd_remedy)
        await preflight.check_permissions(client, self.permissions(), self.namespace)
        await self._coordinator.prepare(client, self.informers, self._workers, self.metrics)

    async def _serve_endpoints(self, stack: contextlib.AsyncExitStack) -> None:
        if self.webhooks:
            if self.webhook_options is None:
                raise SetupError("the manager has webhooks", "Give it `webhook_options`.")
            # Unfenced: a standby too may have to ask for a review or a dry run.
            client = await stack.enter_async_context(Client(self.client.credentials))
            listening = self.webhooks.listening(self.webhook_options, client)
            await stack.enter_async_context(listening)
        if address := self._metrics_address:
            routes = metrics_routes(self.metrics.registry)
            await stack.enter_async_context(serving("metrics", address, routes, self._metrics_tls))
        if address := self._probe_address:
            routes = probe_routes(self.why_unready, self._why_unhealthy)
            await stack.enter_async_context(serving("health probe", address, routes))

    async def why_unready(self) -> str:
        """What /readyz would fail with. Empty if it would pass."""
        if self.webhooks and not self.webhooks.serving:
            return "the webhooks have no certificate yet"
        # A list may need a conversion, which only a ready pod is asked for.
        if not (self.informers.current or self.webhooks.converters):
            return "the caches have not synced"
        for name, check in self._checks.items():
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    verdict = check()
                    if not (await verdict if inspect.isawaitable(verdict) else verdict):
                        return f"the check {name} is false"
            except Exception as error:  # whose text is for the log: anyone may ask for /readyz
                _log.warning("a readiness check failed", check=name, error=repr(error))
                return f"the check {name} failed"
        return ""

    def _why_unhealthy(self) -> str:
        stuck = ", ".join(workers.controller.label for workers in self._workers if workers.stuck)
        return stuck and f"every worker of {stuck} runs a reconcile that cannot be cancelled"

    @contextlib.contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
        for number in signals:
            loop.add_signal_handler(number, self.stop)
        try:
            yield
        finally:
            for number in signals:
                loop.remove_signal_handler(number)

    async def _throttle(self) -> None:
        if self._request_limit and (wait := self._request_limit.reserve()):
            await asyncio.sleep(wait)
