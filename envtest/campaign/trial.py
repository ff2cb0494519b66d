"""One run of a workload: a namespace, controller processes behind proxies, and an observer."""

import asyncio
import contextlib
import math
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from api import Client, Namespace, Resource
from api.client.transport import Hooks
from api.core import Lease
from envtest import faults
from envtest.campaign.history import History, Observer, Step
from envtest.campaign.shards import are_all_held
from envtest.cluster import Cluster
from envtest.daemons import Daemons, Popen
from envtest.env import Env
from envtest.proxy import Call, Proxy
from envtest.simulated import SimulatedNode

_QUIET_SECONDS = 0.4
_POLL_SECONDS = 0.02
# How long a process takes to start depends on the machine's load, and not on the workload.
_START_SECONDS = 30


class Launch(NamedTuple):
    """What a controller's command line must say."""

    kubeconfig: Path
    namespace: str
    """Where the Lease goes, and the only one to watch unless the campaign is cluster-wide."""
    elect: bool
    sharding: bool = False


Command: TypeAlias = Callable[[Launch], Sequence[str | Path]]


@dataclass(eq=False)
class ControllerProcess:
    """It has a proxy of its own, so its requests are known."""

    name: str
    pid: int
    proxy: Proxy
    daemons: Daemons
    may_exit: bool = False
    """Otherwise its exit is a violation."""

    @property
    def exit_code(self) -> int | None:
        return self.daemons.exit_code(self.name)

    @property
    def log(self) -> str:
        return self.daemons.log_of(self.name).read_text(errors="replace")

    @property
    def leases(self) -> list[Call]:
        """The times that it took or renewed a Lease."""
        stored = (c for c in self.proxy.writes if c.is_for(Lease) and c.code in (200, 201))
        return [call for call in stored if call.json().get("spec", {}).get("holderIdentity")]

    def send_signal(self, number: signal.Signals) -> None:
        self.may_exit = True
        self.daemons.send_signal(self.name, number)


def work_of(calls: Iterable[Call]) -> list[Call]:
    """The writes that are not for the election."""
    return [call for call in calls if call.is_write and not call.is_for(Lease)]


def writes_without_the_lease(processes: Sequence[ControllerProcess]) -> Iterable[str]:
    terms = [(call, process) for process in processes for call in process.leases]
    terms.sort(key=lambda term: term[0].received)
    for process in processes:
        for write in work_of(process.proxy.calls):
            earlier = (term for term in reversed(terms) if term[0].received < write.received)
            lease, holder = next(earlier, (None, None))
            if lease is None or holder is not process:
                yield f"{process.name} sent {write} without holding the Lease"
            elif write.received - lease.received > lease.json()["spec"]["leaseDurationSeconds"]:
                yield f"{process.name} sent {write} after its Lease had lapsed"


class Trial(Env):
    """An `Env` whose controllers are processes, each behind a proxy. Workloads act through it.

    Every wait fails at once if a controller exits unexpectedly. No process outlives the trial.
    """

    def __init__(
        self,
        cluster: Cluster,
        command: Command,
        kinds: Collection[type[Resource]],
        *,
        elect: bool = False,
        sharding: bool = False,
        cluster_wide: bool = False,
        popen: Popen = subprocess.Popen,
    ) -> None:
        super().__init__(cluster)
        self.elect, self.sharding = elect or sharding, sharding
        self.controllers: list[ControllerProcess] = []
        """Every process that was started, oldest first."""
        self.on_launch: list[Callable[[ControllerProcess], None]] = []
        self.injections: list[tuple[float, str]] = []
        self.late_writes: list[Call] = []
        self.follow_ups: list[asyncio.Event] = []
        """The second halves of faults. A fault has struck only once its own is set."""
        self.terminating = asyncio.Event()
        """Set once its namespace is being deleted."""
        self._command = command
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self.client = Client(cluster.kubeconfig, hooks=Hooks(throttle=self._unpaused.wait))
        self._node = SimulatedNode(self.client)
        self._observer_client = Client(cluster.kubeconfig)
        self._sees_everything, self._kinds_to_purge = cluster_wide, {*kinds}
        observed = None if cluster_wide else self.namespace
        self.observer = Observer(self._observer_client, observed, kinds)
        self._daemons = cluster.new_daemons(self.namespace, popen)
        self._background: list[asyncio.Future[Any]] = []
        self._watched: set[str] = set()
        self._deleted_uids: set[str] = set()
        self._namespace_deleted_at = math.inf
        self._contested = False

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        try:
            await self._stack.enter_async_context(self._observer_client)
            self._created.append(await self.client.get(Namespace, self.key(self.namespace)))
            await self.observer.start()
        except BaseException:
            await self.__aexit__()
            raise
        self._observing = asyncio.create_task(self.observer.run())
        self._stack.push_async_callback(cancel_all, [self._observing])
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel_all(self._background)
        self._daemons.stop_all()
        self._unpaused.set()
        self._created += {step.obj.uid: step.obj for step in self.observer.steps()}.values()
        await super().__aexit__()

    # Processes

    @property
    def running(self) -> list[ControllerProcess]:
        return [process for process in self.controllers if process.exit_code is None]

    async def start_controller(self) -> ControllerProcess:
        """Start one more process, and wait until it watches or stands by."""
        name = f"controller-{len(self.controllers) + 1}"
        proxy = Proxy(self.cluster.kubeconfig, self._daemons.logs / f"{name}.kubeconfig")
        await self._stack.enter_async_context(proxy.running())
        proxy.inject(lambda _: not self._unpaused.is_set(), faults.drop, math.inf)
        self._contested |= not self.elect and any(not p.may_exit for p in self.running)
        command = self._command(Launch(proxy.kubeconfig, self.namespace, self.elect, self.sharding))
        try:
            pid = self._daemons.start(name, command)
        except OSError as error:
            raise AssertionError(f"cannot run {command[0]}: {error.strerror}") from None
        process = ControllerProcess(name, pid, proxy, self._daemons)
        self.controllers.append(process)
        for hook in self.on_launch:
            hook(process)
        timeout = max(self.timeout, _START_SECONDS)
        await self.wait_for(lambda: self._is_working(process), f"{name} to start", timeout)
        return process

    # What the harness does beside the workload

    def in_background(self, task: Awaitable[object]) -> None:
        """Run it in the background. The trial is not settled until it has ended."""
        self._background.append(asyncio.ensure_future(task))

    async def delete(self, obj: Resource) -> None:
        self._deleted_uids.add(obj.uid)
        await super().delete(obj)

    async def delete_namespace(self) -> None:
        namespace = await self.client.get(Namespace, self.key(self.namespace))
        self.terminating.set()
        deleted = await self.client.delete(namespace) or namespace
        self._namespace_deleted_at = int(deleted.metadata.resource_version)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Cut the controllers off and pause the workload, so that the observer misses nothing."""
        self._unpaused.clear()
        try:
            await asyncio.sleep(_QUIET_SECONDS)
            await self.eventually(self.observer.is_current, what="the observer")
            yield
            await self.eventually(self.observer.is_current, what="the observer")
        finally:
            self._unpaused.set()

    # Waiting

    async def until_quiet(self, seconds: float = _QUIET_SECONDS) -> None:
        """Wait until no controller has written for this long."""
        start = time.monotonic()
        await self.wait_for(
            lambda: time.monotonic() - max(start, self._last_write()) >= seconds, "writes to cease"
        )

    async def settled(self, seconds: float = _QUIET_SECONDS) -> None:
        """Wait until every fault is over, every watch flows, and writes have ceased."""
        while True:
            await self.wait_for(self._is_undisturbed, "the faults to end and the watches to reopen")
            await self.until_quiet(seconds)
            if self._is_undisturbed():
                break
        for process in self.running:
            self._watched |= process.proxy.watched

    async def wait_for(self, holds: Callable[[], object], what: str, seconds: float = 0) -> None:
        seconds = seconds or self.timeout
        deadline = time.monotonic() + seconds
        while not holds():
            self._raise_if_broken()
            if time.monotonic() > deadline:
                raise AssertionError(f"waited {seconds:.0f} s for {what}")
            await asyncio.sleep(_POLL_SECONDS)

    def history_so_far(self) -> History:
        def deleted_by_test(step: Step[Any]) -> bool:
            return step.obj.uid in self._deleted_uids or step.version > self._namespace_deleted_at

        return History(self.observer.steps(), deleted_by_test, self._contested, self.late_writes)

    def _is_undisturbed(self) -> bool:
        self._raise_if_broken()
        over = all(task.done() for task in self._background)
        if self.sharding and not self.is_shared_out(self.running):
            return False
        return over and all(map(self._is_working, self.running))

    def is_shared_out(self, among: Sequence[ControllerProcess]) -> bool:
        """Under sharding, whether these have all the shards, and one of them leads."""
        leads = any(process.leases for process in among)
        return leads and are_all_held(process.proxy.calls for process in among)

    def _is_working(self, process: ControllerProcess) -> bool:
        if self.elect and not (self.sharding or process.leases):
            return len(self.controllers) > 1 and any(
                c.is_for(Lease) for c in process.proxy.calls if c.name
            )
        return bool(process.proxy.watched) and process.proxy.watched >= self._watched

    def _raise_if_broken(self) -> None:
        for task in (self._observing, *self._background):
            if task.done():
                task.result()
        for process in self.controllers:
            if not process.may_exit and (code := process.exit_code) is not None:
                last_log_line = self._daemons.last_log_line(process.name)
                raise AssertionError(f"{process.name} exited with {code}: {last_log_line}")

    def _last_write(self) -> float:
        writes = (work_of(process.proxy.calls[-50:]) for process in self.controllers)
        return max((calls[-1].received for calls in writes if calls), default=0.0)


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
