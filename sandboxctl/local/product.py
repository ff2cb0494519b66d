"""A local cluster with the controller running in it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from api import Client, Key, Lease, Pod, SetupError
from api.client.apply import apply
from controller import Manager, add_sandbox_controllers, configure_logging
from controller.flags import FLAGS
from controller.runtime.manager import first_cause
from envtest import Cluster, SimulatedNode
from envtest.cluster import NodeChoice
from envtest.daemons import DaemonFailed
from sandboxctl.install.manifests import NAMESPACE, Install
from sandboxctl.local.image import build_controller_image


@contextlib.asynccontextmanager
async def local_product(node: NodeChoice, directory: Path | None) -> AsyncIterator[Cluster]:
    """On a real node, the shipped image and manifests. On a simulated one, in this process."""
    async with (
        Cluster(node, controller_manager=True, directory=directory) as cluster,
        contextlib.AsyncExitStack() as stack,
    ):
        try:
            async with asyncio.TaskGroup() as tasks:
                background = [tasks.create_task(cluster.keep_watch())]
                if cluster.real:
                    await load_controller_image(cluster)
                    await _deploy(cluster)
                else:
                    manager = _simulation(cluster, stack)
                    background.append(tasks.create_task(manager.run(handle_signals=False)))
                    await manager.working.wait()
                yield cluster
                for task in background:
                    task.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None


async def load_controller_image(cluster: Cluster) -> None:
    archive = cluster.scratch / "controller.tar"
    await asyncio.to_thread(build_controller_image, archive)
    await cluster.load_image(archive)
    archive.unlink()


async def _deploy(cluster: Cluster) -> None:
    install, lease_key = Install(), Key(NAMESPACE, FLAGS["leader-election-id"].default)
    async with Client(cluster.kubeconfig) as client:
        for manifest in (install.own_namespace(), *install.rbac(), *install.workload()):
            await apply(client, manifest)

        async def leading() -> bool:
            pods = await client.list(Pod, NAMESPACE)
            return bool(await client.find(Lease, lease_key)) and all(pod.ready for pod in pods)

        try:
            await cluster.wait_for("the controller", leading)
        except SetupError as error:
            troubles = {pod.trouble for pod in await client.list(Pod, NAMESPACE) if pod.trouble}
            raise DaemonFailed(": ".join([error.cause, *troubles])) from None


def _simulation(cluster: Cluster, stack: contextlib.AsyncExitStack) -> Manager:
    log = stack.enter_context((cluster.logs / "controller.log").open("w"))
    configure_logging(logging.INFO, stream=log)
    manager = Manager(cluster.kubeconfig)
    add_sandbox_controllers(manager)
    node = SimulatedNode(manager.client)
    manager.add(node.controller())
    return manager
