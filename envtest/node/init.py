"""`python -m envtest.node.init STATE`: the launcher, PID 1, and the supervisor under it.

Each of the three ends when its parent does. When PID 1 ends, the kernel kills every process in
the namespace, and the mounts and the network go with the last of them.
"""

import asyncio
import os
import select
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from api import ApiError, Client, ObjectMeta, Pod
from api.client.apply import apply
from api.core import Event
from api.errors import SetupError
from controller import Manager
from controller.process.program import first_cause
from envtest.control_plane import ControlPlane
from envtest.daemons import DaemonFailed, Daemons
from envtest.node import gvisor, isolation, syscalls
from envtest.node.components import Components
from envtest.node.enforcer import Enforcer
from envtest.node.forwarder import forward
from envtest.node.images import import_image
from envtest.node.plan import (
    CONTAINERD_SOCKET,
    NODE_ADDRESS,
    PAUSE_IMAGE,
    PID_FILE,
    PLAN_FILE,
    READY_FILE,
    Plan,
)
from envtest.node.provisioner import STORAGE_CLASS, provisioners

_CHECK_SECONDS = 0.5
_FIRST_POD_SECONDS = 60


def main(state: Path) -> None:
    encoded = (state / PLAN_FILE).read_bytes()
    plan = msgspec.json.decode(encoded, type=Plan, dec_hook=lambda _, text: Path(text))
    syscalls.unshare(syscalls.NEW_PIDS)
    if first := os.fork():
        (state / PID_FILE).write_text(str(first))
        _reap_until(first)
    syscalls.die_with_parent()
    isolation.prepare(plan)
    if supervisor := os.fork():
        _reap_until(supervisor)  # containerd's shims are orphans, and land here
    uvloop.run(_supervise(plan))


def _reap_until(child: int) -> NoReturn:
    while True:
        pid, status = os.wait()
        if pid == child:
            os._exit(1 if status else 0)


async def _supervise(plan: Plan) -> None:
    """Bring the cluster up, prove that it runs a pod, and keep watch."""
    daemons = Daemons(plan.state / "logs")
    control_plane = ControlPlane(plan.state, plan.programs, daemons, NODE_ADDRESS)
    listener = socket.socket(fileno=plan.listener)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_monitor(daemons))
            tasks.create_task(forward(listener, control_plane.port))
            enforcer = Enforcer(plan.programs["nft"])
            await enforcer.close_everything()
            components = Components(plan, control_plane)
            components.start_containerd()
            await asyncio.gather(control_plane.start(plan.crds), _import_images(plan, daemons))
            components.start_the_rest()
            manager = Manager(control_plane.kubeconfig)
            for controller in (*provisioners(plan.state / "volumes"), enforcer.controller()):
                manager.add(controller)
            tasks.create_task(manager.run(handle_signals=False))
            async with Client(control_plane.kubeconfig) as client:
                await apply(client, STORAGE_CLASS)
                if "runsc" in plan.programs:
                    await apply(client, gvisor.RUNTIME_CLASS)
                await _run_a_first_pod(client, daemons)
            outside = f"https://127.0.0.1:{listener.getsockname()[1]}"
            control_plane.authority.write_kubeconfig(plan.kubeconfig, outside, "admin")
            (plan.state / READY_FILE).touch()
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def _import_images(plan: Plan, daemons: Daemons) -> None:
    async def listening() -> bool:
        return Path(CONTAINERD_SOCKET).exists()

    await daemons.wait_for("containerd", listening)
    for image in plan.images:
        await import_image(plan.programs["ctr"], CONTAINERD_SOCKET, image)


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


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except SetupError as error:
        sys.exit(error.cause)
    except (ApiError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
