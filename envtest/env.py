"""What a test holds: a namespace of its own, a client, and ways to wait without sleeping."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Self, TypeVar

import yaml

from api import (
    EMPTY,
    ApiError,
    Client,
    Event,
    Key,
    Namespace,
    NotFound,
    ObjectMeta,
    Pod,
    Resource,
    SandboxActivity,
    SandboxPolicy,
)
from api.client.apply import apply, discover
from api.model import Json
from api.resource import R
from api.sandboxes import ADDED_KINDS
from controller import (
    Controller,
    Manager,
    Operator,
    Settings,
    Webhook,
    WebhookOptions,
    add_sandbox_controllers,
    owner_uid,
)
from envtest.accounts import Account, OwnerProbe
from envtest.clock import FakeClock
from envtest.cluster import Cluster
from envtest.proxy import Proxy
from envtest.purge import purge
from envtest.simulated import SimulatedNode
from envtest.webhooks import loopback_options, registered
from informers import Informer

T = TypeVar("T")

_FIRST_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.1


class Env:
    """`async with Env(cluster) as env`. The `env` fixture does that for each test."""

    def __init__(self, cluster: Cluster, namespace: str | None = None) -> None:
        self.cluster = cluster
        """The `Cluster`, which other tests share."""
        self.namespace = namespace or f"test-{secrets.token_hex(4)}"
        """The test's own."""
        self.client = Client(cluster.kubeconfig)
        """An administrator's, and not behind the proxy."""
        self.timeout = 60.0 if cluster.real else 15.0
        """Seconds that each wait may take."""
        self.proxy = Proxy(cluster.kubeconfig, cluster.scratch / f"{self.namespace}.kubeconfig")
        """Stands between the API server and the controllers that `start` runs."""
        self.clock = FakeClock()
        """The time of those controllers. `advance` it to reach a deadline without waiting."""
        self._stack = contextlib.AsyncExitStack()
        self._node = SimulatedNode(self.client)
        self._running: dict[Manager, asyncio.Task[None]] = {}
        self._registrations: dict[Manager, contextlib.AsyncExitStack] = {}
        self._created: list[Resource] = []
        self._applied: list[Json] = []
        self._kinds_to_purge: set[type[Resource]] = set()
        self._sees_everything = False

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self.client)
            await stack.enter_async_context(self.proxy.running())
            namespace = await self.client.create(
                Namespace(metadata=ObjectMeta(name=self.namespace))
            )
            stack.callback(self.cluster.finished_namespaces.add, self.namespace)
            stack.push_async_callback(self._purge)
            if self.cluster.real:
                stack.push_async_callback(self._delete_if_there, namespace)  # to free the node
                accounts = f"/api/v1/namespaces/{self.namespace}/serviceaccounts"
                await self.eventually(
                    lambda: self.client.request("GET", accounts), itemgetter("items"), "an account"
                )
            else:
                node = self._direct_manager()
                node.add(self._node.controller())
                await self.run(node)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        for manager in list(self._running):
            self._stack.push_async_callback(self.stop, manager)
        await self._stack.aclose()

    @property
    def node(self) -> SimulatedNode:
        """Decides what the test's pods do."""
        if self.cluster.real:
            raise RuntimeError("a real node decides for itself what its pods do")
        return self._node

    # Controllers

    async def start(self, *parts: Controller[Any] | Webhook | Operator) -> Manager:
        """Run controllers, webhooks and operators in this process, until the test ends.

        They see only the test's namespace, unless a controller is for a cluster-scoped kind or has
        `owns_elsewhere`. An operator gets its CRDs, and only the permissions that it declares.
        """
        operators = [part for part in parts if isinstance(part, Operator)]
        await self.cluster.install(*(crd for each in operators for crd in each.definitions()))
        account = Account(self.proxy.kubeconfig) if operators else None
        plain = [part for part in parts if not isinstance(part, Operator)]

        def filled(manager: Manager) -> Manager:
            for operator in operators:
                operator.add_to(manager)
            for part in plain:
                manager.add(part)
            return manager

        draft = filled(Manager())  # never run: only it can show what an operator's `setup` adds
        everywhere = any(controller.spans_namespaces for controller in draft.controllers)
        manager = self.manager(
            kubeconfig=account.kubeconfig if account else self.proxy.kubeconfig,
            namespace=None if everywhere else self.namespace,
            selectors={kind: s for each in operators for kind, s in each.selectors.items()},
            webhook_options=self.webhook_options() if draft.webhooks else None,
        )
        filled(manager)
        if everywhere:
            await self._clear_the_way(manager)
        if account:
            await self._authorize(account, manager)
        return await self.run(manager)

    async def start_sandbox_controllers(self, settings: Settings | None = None) -> Manager:
        """By default with policies and hibernation, if the cluster has their CRDs."""
        if settings is None:
            served = await discover(self.client, SandboxPolicy.info.api_version)
            plurals = {info.plural for info in served}
            settings = Settings(
                policies=all(kind.info.plural in plurals for kind in ADDED_KINDS),
                hibernation=SandboxActivity.info.plural in plurals,
                resize=True,
            )
        manager = self.manager()
        add_sandbox_controllers(manager, settings)
        return await self.run(manager)

    def manager(self, **options: Any) -> Manager:
        """A manager for this namespace, behind the proxy. Pass it to `run`."""
        options.setdefault("drain_seconds", 2.0)
        options.setdefault("clock", self.clock)
        options.setdefault("namespace", self.namespace)
        options.setdefault("kubeconfig", self.proxy.kubeconfig)
        return Manager(**options)

    def webhook_options(self) -> WebhookOptions:
        """For `manager(webhook_options=...)`. `run` then has the API server call its webhooks."""
        if self.cluster.real:
            raise RuntimeError("the real node's API server cannot reach this process: use `env`")
        return loopback_options(self.namespace, self.cluster.scratch)

    async def run(self, manager: Manager) -> Manager:
        """Run a manager that you built, and return once it is working."""
        self._running[manager] = task = asyncio.create_task(manager.run(handle_signals=False))
        options = manager.webhook_options
        if manager.webhooks:  # first, because its caches may need a conversion
            await self.eventually(lambda: asyncio.sleep(0, manager.webhooks.serving), what="TLS")
        if manager.webhooks and options and options.cert_dir:
            self._registrations[manager] = stack = contextlib.AsyncExitStack()
            await stack.enter_async_context(
                registered(manager, options, self.client, self.eventually)
            )
        working = asyncio.create_task(manager.started.wait())
        await asyncio.wait([task, working], timeout=self.timeout, return_when="FIRST_COMPLETED")
        working.cancel()
        if not manager.started.is_set():
            await self.stop(manager)  # raises whatever stopped it
            raise AssertionError(f"the manager did not start in {self.timeout} s")
        return manager

    async def stop(self, manager: Manager) -> None:
        """Stop a manager before the test ends, as for a restart."""
        task = self._running.pop(manager)
        try:
            if stack := self._registrations.pop(manager, None):
                await stack.aclose()
        finally:
            manager.stop()
            await task

    # Objects

    def key(self, name: str) -> Key:
        """The key of an object in the test's namespace."""
        return Key(self.namespace, name)

    async def add_namespace(self, suffix: str, labels: Mapping[str, str] = EMPTY) -> str:
        """Create one more namespace for this test, and return its name."""
        metadata = ObjectMeta(name=f"{self.namespace}-{suffix}", labels=labels)
        return (await self.create(Namespace(metadata=metadata))).name

    async def create(self, obj: R, extra: Mapping[str, Any] | None = None) -> R:
        """Create it, in the test's namespace unless it names another."""
        if obj.info.namespaced and not obj.namespace:
            obj = obj.replace(metadata=obj.metadata.replace(namespace=self.namespace))
        self._created.append(created := await self.client.create(obj, extra=extra))
        return created

    async def apply(self, manifests: str) -> list[Json]:
        """Apply YAML documents of any kinds, and return what is stored for each."""
        documents = filter(None, yaml.safe_load_all(manifests))
        applied = [await apply(self.client, document, self.namespace) for document in documents]
        self._applied += applied
        return applied

    async def get(self, obj: R) -> R:
        """Its latest version."""
        return await self.client.get(type(obj), obj.key)

    async def find(self, kind: type[R], name: str, namespace: str = "") -> R | None:
        """None if there is no such object in that namespace, by default the test's."""
        return await self.client.find(kind, Key(namespace or self.namespace, name))

    async def patch(self, obj: R, patch: Mapping[str, Any], *, subresource: str = "") -> R:
        """Apply a JSON merge patch."""
        return await self.client.patch(type(obj), obj.key, patch, subresource=subresource)

    async def delete(self, obj: Resource) -> None:
        """Ask for its deletion. `until_gone` waits for that."""
        await self.client.delete(obj)

    async def owned_by(self, owner: Resource, kind: type[R]) -> list[R]:
        """Its children of this kind, in any namespace."""
        everywhere = self._sees_everything or not owner.namespace
        found = await self.client.list(kind, None if everywhere else owner.namespace)
        return [obj for obj in found if owner_uid(obj) == owner.uid]

    async def events(self, obj: Resource) -> list[Event]:
        """The events about it, oldest first."""
        recorded = await self.list(Event, obj.namespace or "default")
        about = [event for event in recorded if event.regarding.uid == obj.uid]
        return sorted(about, key=lambda event: event.event_time or "")

    async def exec(self, pod: str, *command: str) -> str:
        """Run a command in a real pod, and return its output."""
        return await self.cluster.kubectl(
            "exec", "--namespace", self.namespace, pod, "--", *command
        )

    # Waiting

    async def until(self, obj: R, holds: Callable[[R], object]) -> R:
        """Wait for a version of `obj` of which `holds` is true, and return it."""
        return await self.eventually(lambda: self.get(obj), holds)

    async def until_exists(self, kind: type[R], name: str, namespace: str = "") -> R:
        """Wait for an object of that name, and return it."""
        what = f"{kind.__name__} {name}"
        found = await self.eventually(lambda: self.find(kind, name, namespace), what=what)
        assert found is not None
        return found

    async def until_gone(self, obj: Resource) -> None:
        """Wait until this very object has gone."""

        def gone(found: Resource | None) -> bool:
            return found is None or found.uid != obj.uid

        await self.eventually(
            lambda: self.client.find(type(obj), obj.key), gone, f"{obj.key} to go"
        )

    async def until_event(self, obj: Resource, reason: str) -> Event:
        """Wait for an event about `obj` with this reason, and return it."""

        def matching(events: list[Event]) -> list[Event]:
            return [event for event in events if event.reason == reason]

        return matching(await self.eventually(lambda: self.events(obj), matching, reason))[-1]

    async def eventually(
        self, read: Callable[[], Awaitable[T]], holds: Callable[[T], object] = bool, what: str = ""
    ) -> T:
        """Read until `holds` is true of the result. A timeout shows the last one.

        On the real node it also shows the events of each pod that is not Ready.
        """
        loop, pause = asyncio.get_running_loop(), _FIRST_POLL_SECONDS
        deadline = loop.time() + self.timeout
        while not holds(value := await read()):
            for task in self._running.values():
                if task.done():
                    task.result()  # a crashed manager explains more than a timeout would
            if loop.time() > deadline:
                waited = f"waited {self.timeout} s for {what or _source(holds)}; last saw {value!r}"
                pods = await self._unready_pods() if self.cluster.real else []
                raise AssertionError("\n".join([waited, *pods]))
            await asyncio.sleep(pause)
            pause = min(_SLOWEST_POLL_SECONDS, pause * 1.5)
        return value

    async def _unready_pods(self) -> Sequence[str]:
        """With their events, which go with the namespace before anybody could look."""
        lines = []
        with contextlib.suppress(ApiError):
            for pod in await self.list(Pod):
                if not pod.ready:
                    lines.append(f"pod {pod.name} is {pod.status.phase} and not Ready")
                    lines += [f"  {each.reason}: {each.note}" for each in await self.events(pod)]
        return lines

    async def settled(self) -> None:
        """Wait until the controllers have seen everything and have nothing to do, timers aside.

        After this, a test can assert that something did not happen.
        """
        await self.eventually(self._is_settled, what="the controllers to settle")

    @contextlib.asynccontextmanager
    async def history(self, kind: type[R]) -> AsyncIterator[list[R]]:
        """Collect every version of every object of a kind, from now until the block ends."""
        versions: list[R] = []
        manager = self._direct_manager()
        informer = manager.cache.track(kind)
        informer.subscribe(lambda change: versions.extend(filter(None, [change.new])))
        await self.run(manager)
        yield versions
        await self.eventually(lambda: self._is_current(informer), what="the last changes")
        await self.stop(manager)

    async def list(self, kind: type[R], namespace: str = "") -> list[R]:
        """The objects in that namespace, by default the test's."""
        return await self.client.list(kind, namespace or self.namespace)

    async def _authorize(self, account: Account, manager: Manager) -> None:
        permissions = manager.permissions()
        await account.grant(permissions, self.client)
        await self.eventually(lambda: account.is_granted(permissions), what="its permissions")
        if owners := [each.kind for each in manager.controllers if each.children]:
            await (probe := OwnerProbe(self.proxy.kubeconfig, owners)).grant(self.client)
            await self.cluster.wait_for("admission to know the operator's kinds", probe.succeeds)

    async def _clear_the_way(self, manager: Manager) -> None:
        """For a manager that sees every namespace, which would work for earlier tests too."""
        self._sees_everything = True
        for controller in manager.controllers:
            self._kinds_to_purge |= {controller.kind, *controller.children}
            found = await self.client.list(controller.kind)
            left = (obj for obj in found if obj.namespace in self.cluster.finished_namespaces)
            await purge(left, self.client, real=self.cluster.real)

    async def _purge(self) -> None:
        """Or the next test's controllers would meet this one's objects."""
        if not self._sees_everything:
            return
        kinds = self._kinds_to_purge
        found = [obj for kind in kinds for obj in await self.client.list(kind)]
        uids = {o.uid for o in self._created} | {each["metadata"]["uid"] for each in self._applied}
        for _ in kinds:  # children, and theirs
            uids |= {obj.uid for obj in found if owner_uid(obj) in uids}
        made = [*{o.uid: o for o in (*self._created, *found) if o.uid in uids}.values()]
        made.sort(key=lambda obj: isinstance(obj, Namespace))
        await purge(made, self.client, real=self.cluster.real)

    def _direct_manager(self) -> Manager:
        return Manager(self.cluster.kubeconfig, namespace=self.namespace)

    async def _is_settled(self) -> bool:
        everything = (informer for manager in self._running for informer in manager.informers)
        informers = [i for i in everything if not self.proxy.is_holding(i.kind)]
        before = [versions_of(informer.store) for informer in informers]
        for informer in informers:
            if not (all(m.idle for m in self._running) and await self._is_current(informer)):
                return False
        unchanged = before == [versions_of(informer.store) for informer in informers]
        return unchanged and all(manager.idle for manager in self._running)

    async def _is_current(self, informer: Informer[Any]) -> bool:
        scope = informer.scope
        live = await self.client.list(informer.kind, scope.namespace, scope.selector)
        return versions_of(live) == versions_of(informer.store)

    async def _delete_if_there(self, obj: Resource) -> None:
        with contextlib.suppress(NotFound):
            await self.delete(obj)


def versions_of(objects: Iterable[Resource]) -> set[tuple[str, str]]:
    return {(obj.uid, obj.metadata.resource_version) for obj in objects}


def _source(function: Callable[..., object]) -> str:
    with contextlib.suppress(OSError, TypeError):
        return f"`{inspect.getsource(function).strip()}`"
    return "a condition"
