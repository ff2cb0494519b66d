"""A cluster with the controller under test, the floor and a node, each in its own process."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from api import (
    EMPTY,
    Client,
    Key,
    Lease,
    LocalReference,
    Namespace,
    ObjectMeta,
    Sandbox,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxWarmPool,
)
from api.client.apply import apply
from api.client.client import collection_path
from api.model import Json
from api.resource import R
from api.sandboxes import ALL_KINDS
from api.selectors import EVERYTHING
from controller.operator.component import manifest
from envtest import PYTHON_IMAGE, Cluster
from envtest.cluster import Definition, NodeChoice
from envtest.control_plane import free_ports
from hack.bench import meters
from hack.bench.floor import TwinClaim, TwinSandbox, twin_crds
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.sample import sample_pool

ROOT = Path(__file__).parents[2]
TENANT = "bench"
POOL = "python"

_API_SERVER = "kube-apiserver"
_CONTROLLER = "controller"
_QUIET_SECONDS = 0.5
_QUIET_SHARE_OF_A_CORE = 0.1
_TIMEOUT_SECONDS = 600
_CLAIM_SECONDS = 300


class Served(NamedTuple):
    started: float
    ready: float
    claim: SandboxClaim

    @property
    def seconds(self) -> float:
        return self.ready - self.started

    @property
    def warm(self) -> bool:
        return self.claim.status.sandbox.name != self.claim.name


@contextlib.asynccontextmanager
async def watching(
    client: Client, kind: type[R], handle: Callable[[R], None]
) -> AsyncIterator[None]:
    """Call `handle` with each version that is stored during the block."""

    async def follow(after: str) -> None:
        while True:  # the server ends a watch that falls behind in a burst
            async for event in client.watch(kind, TENANT, EVERYTHING, after=after, seconds=3600):
                if event.type == "BOOKMARK":
                    after = json.loads(bytes(event.object))["metadata"]["resourceVersion"]
                else:
                    handle(obj := kind.decode(event.object))
                    after = obj.metadata.resource_version

    async with contextlib.aclosing(client.pages(kind, TENANT, EVERYTHING, 1)) as pages:
        now = (await anext(pages)).metadata.resource_version
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(follow(now))
        yield
        following.cancel()


class Harness:
    """What the claim benchmarks act through. `Harness.running` starts it and cleans up after it."""

    def __init__(self, cluster: Cluster, client: Client, command: Sequence[str]) -> None:
        self.cluster = cluster
        self.client = client
        self.controller_pid = 0
        self.other_replicas: list[int] = []
        """By process ID."""
        self.metrics_address, self.probe_address = (f"127.0.0.1:{port}" for port in free_ports(2))
        self._command = command
        self._daemons = cluster.new_daemons("bench")
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[tuple[float, SandboxClaim]]] = {}
        self._twins: list[str] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls,
        command: Sequence[str],
        node: NodeChoice = "simulated",
        *,
        start_seconds: float = 0,
        collects_garbage: bool = False,
    ) -> AsyncIterator["Harness"]:
        """A simulated pod takes `start_seconds` to turn Ready."""
        crds: list[Definition] = [*ALL_KINDS, *twin_crds()]
        async with (
            Cluster(node, crds=crds, controller_manager=collects_garbage) as cluster,
            Client(cluster.kubeconfig) as client,
        ):
            harness = cls(cluster, client, command)
            try:
                await harness._set_up(start_seconds)
                async with (
                    watching(client, SandboxClaim, harness._see),
                    watching(client, TwinClaim, harness._see),
                ):
                    yield harness
            finally:
                harness._daemons.stop_all()

    # The controller

    def start_controller(self) -> None:
        self.controller_pid = self._start_controller(
            _CONTROLLER, self.metrics_address, self.probe_address
        )

    def add_replica(self) -> None:
        name = f"{_CONTROLLER}-{len(self.other_replicas) + 2}"
        self.other_replicas.append(self._start_controller(name, "0", "0"))

    def _start_controller(self, name: str, metrics: str, probes: str) -> int:
        flags = [
            f"--kubeconfig={self._kubeconfig_of(NAME)}",
            f"--leader-election-namespace={NAMESPACE}",
            f"--metrics-bind-address={metrics}",
            f"--health-probe-bind-address={probes}",
            "--extensions",
        ]
        return self._start(name, [*self._command, *flags])

    async def until_leading(self) -> None:
        async def leads() -> bool:
            leases = await self.client.list(Lease, NAMESPACE)
            return any(lease.spec.holder_identity for lease in leases)

        await self._daemons.wait_for("the controller to lead", leads, _TIMEOUT_SECONDS)

    async def stop_controller(self) -> None:
        async def exited() -> bool:
            return self._daemons.exit_code(_CONTROLLER) is not None

        self._daemons.send_signal(_CONTROLLER, signal.SIGTERM)
        await self.cluster.wait_for("the controller to stop", exited)
        self._daemons.stop(_CONTROLLER)

    def cpu_seconds(self) -> tuple[float, float]:
        """The controller's, and on a simulated cluster the API server's, without etcd."""
        server = 0.0 if self.cluster.real else meters.cpu_seconds(self.cluster.pid_of(_API_SERVER))
        return meters.cpu_seconds(self.controller_pid), server

    async def quiet(self) -> None:
        """Wait until the pool is full, and the controller and the API server are idle."""

        async def is_quiet() -> bool:
            before = sum(self.cpu_seconds())
            await asyncio.sleep(_QUIET_SECONDS)
            share = (sum(self.cpu_seconds()) - before) / _QUIET_SECONDS
            return share < _QUIET_SHARE_OF_A_CORE and await self.is_full(POOL)

        await self._daemons.wait_for("the cluster to go quiet", is_quiet, _TIMEOUT_SECONDS)

    # Pools and claims

    async def add_pool(
        self,
        name: str,
        replicas: int,
        namespace: str = TENANT,
        annotations: Mapping[str, str] = EMPTY,
    ) -> None:
        """The shipped sample's, with an idle container and no volume."""
        template, pool = sample_pool()
        container = {"name": "python", "image": PYTHON_IMAGE}
        pod = {"securityContext": {"runAsUser": 1000, "fsGroup": 1000}, "containers": [container]}
        template["spec"] = {"podTemplate": {"spec": pod}}
        pool["metadata"]["name"], pool["spec"]["replicas"] = name, replicas
        pool["metadata"]["annotations"] = {**annotations}
        for each in (template, pool):
            await apply(self.client, each, namespace)

    async def new_pool(self, replicas: int) -> str:
        """Add a pool, and return its name once it is full."""
        name = f"pool-{next(self._numbers)}"
        await self.add_pool(name, replicas)
        await self._daemons.wait_for(
            f"{name} to fill", lambda: self.is_full(name), _TIMEOUT_SECONDS
        )
        return name

    async def is_full(self, name: str) -> bool:
        pool = await self.client.get(SandboxWarmPool, Key(TENANT, name))
        current = pool.status.observed_generation == pool.metadata.generation
        return current and pool.status.ready_replicas == pool.spec.replicas

    async def claim(self, pool: str = POOL) -> Served:
        return await self._claim(SandboxClaim, f"claim-{next(self._numbers)}", pool)

    async def claim_twin(self) -> Served:
        return await self._claim(TwinClaim, self._twins.pop(), POOL)

    async def _claim(self, kind: type[SandboxClaim], name: str, pool: str) -> Served:
        """Create a claim, and learn by a watch when it is Ready."""
        spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=pool))
        claim = kind(metadata=ObjectMeta(name=name, namespace=TENANT), spec=spec)
        self._waiting[name] = seen = asyncio.get_running_loop().create_future()
        started = time.perf_counter()
        await self.client.create(claim)
        return Served(started, *await asyncio.wait_for(seen, _CLAIM_SECONDS))

    def _see(self, claim: SandboxClaim) -> None:
        if claim.ready and (waiting := self._waiting.pop(claim.name, None)):
            waiting.set_result((time.perf_counter(), claim))

    async def add_twins(self, count: int) -> None:
        """Give the floor this many copies of a real pool member."""
        params = {"labelSelector": "agents.x-k8s.io/warm-pool-sandbox", "limit": "1"}
        path = collection_path(Sandbox.info, TENANT)
        [member] = (await self.client.request("GET", path, params=params))["items"]
        names = [f"twin-{next(self._numbers)}" for _ in range(count)]
        await asyncio.gather(*(self._add_twin(name, member) for name in names))
        self._twins += names

    async def _add_twin(self, name: str, member: Json) -> None:
        kept = ("labels", "annotations", "ownerReferences")
        metadata, kind = {key: member["metadata"][key] for key in kept}, TwinSandbox.info
        twin = manifest(
            kind.api_version, kind.kind, {"name": name, **metadata}, spec=member["spec"]
        )
        await self.client.request("POST", collection_path(kind, TENANT), twin)
        status = {"status": member["status"]}
        await self.client.patch(TwinSandbox, Key(TENANT, name), status, subresource="status")

    # Setting up

    async def _set_up(self, start_seconds: float) -> None:
        for namespace in (NAMESPACE, TENANT):
            await self.client.create(Namespace(metadata=ObjectMeta(name=namespace)))
        shipped = yaml.safe_load_all((ROOT / "config/flowcontrol/flowcontrol.yaml").read_text())
        for each in (*shipped, *meters.counting_schemas()):
            await apply(self.client, each)
        for account in (NAME, "floor"):
            await self._add_account(account)
        self._start_module("floor", self._kubeconfig_of("floor"))
        if not self.cluster.real:
            self._start_module("node", self.cluster.kubeconfig, TENANT, str(start_seconds))
        self.start_controller()
        await self.until_leading()

    async def _add_account(self, name: str) -> None:
        """Priority and Fairness exempts the administrator, and neither side should be."""
        kubectl = self.cluster.kubectl
        await kubectl("create", "serviceaccount", name, "-n", NAMESPACE)
        binding = ("--clusterrole=cluster-admin", f"--serviceaccount={NAMESPACE}:{name}")
        await kubectl("create", "clusterrolebinding", name, *binding)
        token = await kubectl("create", "token", name, "-n", NAMESPACE, "--duration=24h")
        config = yaml.safe_load(self.cluster.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": token.strip()}
        self._kubeconfig_of(name).write_text(yaml.safe_dump(config))

    def _kubeconfig_of(self, account: str) -> Path:
        return self._daemons.logs / f"{account}.kubeconfig"

    def _start_module(self, name: str, *arguments: str | Path) -> None:
        self._start(name, [sys.executable, "-m", f"hack.bench.{name}", *arguments])

    def _start(self, name: str, command: Sequence[str | Path]) -> int:
        # With cached bytecode, as an installed package has it.
        python = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
        return self._daemons.start(name, command, env=os.environ | python)
