"""On the host: gather what the node needs, start it, and reach into it."""

import json
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from api.errors import SetupError
from api.model import Json
from envtest import control_plane, janitor
from envtest.daemons import Daemons
from envtest.node import cgroups, gvisor
from envtest.node.images import base_images, import_image
from envtest.node.plan import CONTAINERD_SOCKET, PID_FILE, PLAN_FILE, READY_FILE, Plan
from envtest.programs.conda import node_prefix
from envtest.programs.debian import system_programs
from envtest.programs.kubernetes import NotBuilt, kubernetes_program
from envtest.workspace import Workspace, is_running, state_of

_KUBERNETES = (
    *control_plane.PROGRAMS,
    control_plane.CONTROLLER_MANAGER,
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
)
_START_SECONDS = 240


class NodeUnavailable(SetupError):
    """This machine cannot run the real node."""

    def __init__(self, why: str) -> None:
        super().__init__(f"the real node cannot run here: {why}", "Use the simulated one.")
        self.why = " ".join(why.split()).rstrip(".")


async def start_real_node(
    workspace: Workspace, daemons: Daemons, crds: Sequence[Json], with_gvisor: bool, version: str
) -> None:
    if sys.platform != "linux":
        raise NodeUnavailable("it needs Linux")
    if os.geteuid() != 0:
        raise NodeUnavailable("it needs root")
    try:  # any other error would stop the simulated node too, so it passes through
        programs = {name: await kubernetes_program(name, version) for name in _KUBERNETES}
    except NotBuilt as error:
        raise NodeUnavailable(error.cause) from None

    async def ready() -> bool:
        return (workspace.state / READY_FILE).exists()

    try:
        if with_gvisor:
            programs |= await system_programs(gvisor.PACKAGE)
        prefix = await node_prefix()
        programs |= await system_programs()
        programs |= {name: prefix / "bin" / name for name in ("runc", "coredns")}
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            plan = Plan(
                state=workspace.state,
                kubernetes=version,
                kubeconfig=workspace.kubeconfig,
                listener=listener.fileno(),
                programs=programs,
                cni_plugins=prefix / "lib/cni",
                images=await base_images(programs["busybox"]),
                crds=list(crds),
                cgroups=cgroups.children_named(f"agent-sandbox-{secrets.token_hex(4)}"),
            )
            (plan.state / janitor.CGROUP_LEDGER).write_text(json.dumps(plan.cgroups, default=str))
            (plan.state / PLAN_FILE).write_bytes(msgspec.json.encode(plan, enc_hook=str))
            command = [sys.executable, "-m", "envtest.node.init", str(workspace.state)]
            daemons.start("node", command, env=_environment(), pass_fds=[listener.fileno()])
        await daemons.wait_for("the node", ready, _START_SECONDS)
    except SetupError as error:
        raise NodeUnavailable(error.cause.removeprefix("node exited with 1: ")) from None


def _environment() -> dict[str, str]:
    """Only what Python needs to find us again: no proxy settings, and no credentials."""
    passed = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    search_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return passed | {"PYTHONPATH": search_path, "PYTHONUTF8": "1"} | control_plane.go_tuning()


async def load_image(directory: Path, archive: Path) -> list[str]:
    """Import an image into the cluster that runs in `directory`."""
    state = state_of(directory)
    if not archive.is_file():
        raise SetupError(
            f"there is no file {archive}", "Make one with `docker save -o FILE IMAGE`."
        )
    if not is_running(directory):
        raise SetupError(
            f"no cluster is running in {directory}",
            "Start one with `sandboxctl up`, and give both commands the same --dir.",
        )
    if not (state / READY_FILE).exists():
        raise SetupError(
            f"the cluster in {directory} is simulated, or is still starting",
            "Images need the real node: Linux, as root.",
        )
    inside = f"/proc/{(state / PID_FILE).read_text()}/root"
    return await import_image(state / "bin/ctr", inside + CONTAINERD_SOCKET, archive.resolve())
