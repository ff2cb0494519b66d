"""A local cluster with the controller, the router and the sample pool."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from api import Client, Key, Lease, Pod, SetupError
from api.client.apply import apply
from api.model import Json
from api.sandboxes.egress import GATEWAY
from api.sandboxes.policy import SANDBOX_DNS
from controller import Manager, Settings, add_sandbox_controllers, configure_logging
from controller.cmd.flags import FLAGS
from controller.process.program import first_cause
from envtest import Cluster, SimulatedNode
from envtest.cluster import NodeChoice
from envtest.daemons import DaemonFailed
from envtest.programs.conda import restic_program
from envtest.storage import start_storage_pod
from sandboxctl.install.manifests import NAME, NAMESPACE, Install
from sandboxctl.install.proxies import ROUTER
from sandboxctl.install.sample import e2b_pools, sample_pool
from sandboxctl.local.image import build_control_image, build_interpreter_image, build_runtime_image
from sandboxctl.local.origins import ORIGIN_RANGE

_EGRESS_FLAGS = (f"--private-cidrs={ORIGIN_RANGE}", "--max-requests-per-second=100000")


@contextlib.asynccontextmanager
async def local_product(
    node: NodeChoice,
    directory: Path | None,
    gvisor: bool = False,
    egress: bool = False,
    storage: bool = False,
    api_domain: str = "",
) -> AsyncIterator[Cluster]:
    """On a real node, the shipped image and manifests. On a simulated one, in this process."""
    async with (
        Cluster(node, controller_manager=True, directory=directory, gvisor=gvisor) as cluster,
        contextlib.AsyncExitStack() as stack,
    ):
        try:
            async with asyncio.TaskGroup() as tasks:
                background = [tasks.create_task(cluster.monitor())]
                if cluster.real:
                    await deploy(cluster, egress, storage, api_domain)
                else:
                    manager = _simulation(cluster, stack)
                    background.append(tasks.create_task(manager.run(handle_signals=False)))
                    await manager.working.wait()
                    await _apply(cluster, sample_pool())
                yield cluster
                for task in background:
                    task.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None


async def deploy(
    cluster: Cluster, egress: bool = False, storage: bool = False, api_domain: str = ""
) -> None:
    """On a real node that has the CRDs. `storage` is for the archives of namespace default.

    With `api_domain`, it has the E2B API and its two pools.
    """
    install = Install(
        dedicated_namespaces=True,
        egress_flags=_EGRESS_FLAGS if egress else None,
        api=bool(api_domain),
        api_domain=api_domain,
    )
    await load_control_image(cluster, await restic_program() if storage else None)
    await _apply(cluster, install.without_crds())
    await load_runtime_image(cluster)
    await _apply(cluster, sample_pool())
    if api_domain:
        await _load(cluster, build_interpreter_image)
        await _apply(cluster, e2b_pools())
    if storage:
        await _apply(cluster, [(await start_storage_pod(cluster)).secret("default").manifest()])
    await _until_working(cluster, {NAME, ROUTER, SANDBOX_DNS, *([GATEWAY] if egress else [])})


async def load_control_image(cluster: Cluster, restic: Path | None = None) -> None:
    await _load(cluster, lambda archive: asyncio.to_thread(build_control_image, archive, restic))


async def load_runtime_image(cluster: Cluster) -> None:
    await _load(cluster, build_runtime_image)


async def _load(cluster: Cluster, build: Callable[[Path], Awaitable[None]]) -> None:
    archive = cluster.scratch / "image.tar"
    await build(archive)
    await cluster.load_image(archive)
    archive.unlink()


async def _apply(cluster: Cluster, manifests: list[Json]) -> None:
    async with Client(cluster.kubeconfig) as client:
        for manifest in manifests:
            await apply(client, manifest)


async def _until_working(cluster: Cluster, apps: set[str]) -> None:
    lease_key = Key(NAMESPACE, FLAGS["leader-election-id"].default)
    async with Client(cluster.kubeconfig) as client:

        async def working() -> bool:
            pods = [p for p in await client.list(Pod, NAMESPACE) if p.labels.get("app") in apps]
            there = {pod.labels["app"] for pod in pods} == apps
            return (
                there and all(p.ready for p in pods) and bool(await client.find(Lease, lease_key))
            )

        try:
            await cluster.wait_for("the controller and the router", working)
        except SetupError as error:
            troubles = {pod.trouble for pod in await client.list(Pod, NAMESPACE) if pod.trouble}
            raise DaemonFailed(": ".join([error.cause, *troubles])) from None


def _simulation(cluster: Cluster, stack: contextlib.AsyncExitStack) -> Manager:
    log = stack.enter_context((cluster.logs / "controller.log").open("w"))
    configure_logging(logging.INFO, stream=log)
    manager = Manager(cluster.kubeconfig)
    add_sandbox_controllers(
        manager, Settings(policies=True, dedicated_namespaces=True, hibernation=True)
    )
    node = SimulatedNode(manager.client)
    manager.add(node.controller())
    return manager
