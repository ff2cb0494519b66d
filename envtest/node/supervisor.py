"""Inside the namespaces: bring the cluster up, prove that it runs a pod, and keep watch."""

import asyncio
import select
import socket
import sys
from pathlib import Path

from api import Client, ObjectMeta, Pod
from api.client.apply import apply
from api.core import Event
from controller import Manager
from controller.process.program import first_cause
from envtest.control_plane import ControlPlane
from envtest.daemons import DaemonFailed, Daemons
from envtest.node import gvisor
from envtest.node.components import Components
from envtest.node.enforcer import Enforcer
from envtest.node.forwarder import forward
from envtest.node.images import import_image
from envtest.node.plan import CONTAINERD_SOCKET, NODE_ADDRESS, PAUSE_IMAGE, READY_FILE, Plan
from envtest.node.provisioner import STORAGE_CLASS, Provisioner

_CHECK_SECONDS = 0.5
_FIRST_POD_SECONDS = 60


async def supervise(plan: Plan) -> None:
    daemons = Daemons(plan.folder / "logs")
    control_plane = ControlPlane(plan.folder, plan.program_paths(), daemons, NODE_ADDRESS)
    listener = socket.socket(fileno=plan.listener)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_monitor(daemons))
            tasks.create_task(forward(listener, control_plane.port))
            enforcer = Enforcer(Path(plan.programs["nft"]))
            await enforcer.close_everything()
            await _start(plan, control_plane)
            tasks.create_task(_serve_pods(plan, control_plane, enforcer))
            async with Client(control_plane.kubeconfig) as client:
                await apply(client, STORAGE_CLASS)
                if "runsc" in plan.programs:
                    await apply(client, gvisor.RUNTIME_CLASS)
                await _run_a_first_pod(client, daemons)
            outside = f"https://127.0.0.1:{listener.getsockname()[1]}"
            control_plane.authority.write_kubeconfig(Path(plan.kubeconfig), outside, "admin")
            (plan.folder / READY_FILE).touch()
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def _start(plan: Plan, control_plane: ControlPlane) -> None:
    components = Components(plan, control_plane)
    components.start_containerd()
    await asyncio.gather(
        control_plane.start(plan.crds), _import_images(plan, control_plane.daemons)
    )
    components.start_the_rest()


async def _import_images(plan: Plan, daemons: Daemons) -> None:
    async def listening() -> bool:
        return Path(CONTAINERD_SOCKET).exists()

    await daemons.wait_for("containerd", listening)
    for image in plan.images:
        await import_image(Path(plan.programs["ctr"]), CONTAINERD_SOCKET, Path(image))


async def _serve_pods(plan: Plan, control_plane: ControlPlane, enforcer: Enforcer) -> None:
    manager = Manager(control_plane.kubeconfig)
    for controller in (*Provisioner(plan.folder / "volumes").controllers(), enforcer.controller()):
        manager.add(controller)
    await manager.run(handle_signals=False)


async def _run_a_first_pod(client: Client, daemons: Daemons) -> None:
    """A node can be Ready and still unable to start containers. Find out now."""
    pod = Pod(metadata=ObjectMeta(name="first-pod", namespace="kube-system"))
    spec = {"containers": [{"name": "pause", "image": PAUSE_IMAGE}]}
    await daemons.wait_for("a service account", lambda: client.create(pod, extra={"spec": spec}))

    async def ready() -> bool:
        return (await client.get(Pod, pod.key)).ready

    try:
        await daemons.wait_for("the first pod", ready, _FIRST_POD_SECONDS)
    except DaemonFailed as error:
        warnings = [e.note for e in await client.list(Event, pod.namespace) if e.type == "Warning"]
        raise DaemonFailed(": ".join([error.cause, *warnings[-1:]])) from None
    await client.delete(pod, grace_seconds=0)


async def _monitor(daemons: Daemons) -> None:
    # Nothing is ever written to our stdin, so it is readable only when the owner has gone.
    while not select.select([sys.stdin], [], [], 0)[0]:
        daemons.check()
        await asyncio.sleep(_CHECK_SECONDS)
    raise DaemonFailed("the process that started this node has gone")
