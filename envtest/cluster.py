"""A local Kubernetes cluster that leaves nothing behind."""

import asyncio
import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, Self, TypeAlias

from api import Client, Resource, crd_for
from api.model import Json
from api.sandboxes import ALL_KINDS
from envtest import control_plane
from envtest.commands import run
from envtest.control_plane import ControlPlane, install_crds
from envtest.daemons import Daemons, Popen
from envtest.node.host import NodeUnavailable, load_image, start_real_node
from envtest.programs.kubernetes import DEFAULT_VERSION, NotBuilt, kubernetes_program
from envtest.simulated import register_node
from envtest.workspace import Workspace

NodeChoice: TypeAlias = Literal["real", "simulated", "auto"]
Definition: TypeAlias = type[Resource] | Json

_CHECK_SECONDS = 0.5


class Cluster:
    """`async with Cluster() as cluster` gives an API server at `cluster.kubeconfig`.

    - node: "real" runs pods, "simulated" does not, and "auto" is real wherever it can be.
    - crds: kinds, or CRD manifests, to install. By default, all the sandbox kinds.
    - controller_manager: garbage collection and namespace deletion. A real node always has it.
    - gvisor: give a real node the RuntimeClass "gvisor".
    - kubernetes: its version, from "1.30" to "1.34".
    """

    def __init__(
        self,
        node: NodeChoice = "simulated",
        *,
        crds: Iterable[Definition] = ALL_KINDS,
        controller_manager: bool = False,
        directory: str | os.PathLike[str] | None = None,
        gvisor: bool = False,
        kubernetes: str = DEFAULT_VERSION,
    ) -> None:
        if node not in ("real", "simulated", "auto"):
            raise ValueError(f'node must be "real", "simulated" or "auto", not {node!r}')
        self.real = node != "simulated"
        """Whether pods run code. Final once the cluster has started."""
        self._may_fall_back = node == "auto"
        self._gvisor, self._version = gvisor, kubernetes
        self._crds = _manifests(crds)
        self.collects_garbage = controller_manager or self.real
        """Whether kube-controller-manager runs. Some machines have none to run."""
        self.finished_namespaces: set[str] = set()
        self._directory = Path(directory) if directory else None
        self._control_plane: ControlPlane | None = None

    @property
    def kubeconfig(self) -> Path:
        """An administrator's."""
        return self._workspace.kubeconfig

    @property
    def scratch(self) -> Path:
        """A private folder that goes with the cluster."""
        return self._workspace.state

    @property
    def logs(self) -> Path:
        """A folder with each program's log, for as long as the cluster runs."""
        return self._daemons.logs

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except NodeUnavailable as error:
            if not self._may_fall_back:
                raise
            print(f"Using the simulated node, so no code will run: {error.why}.", file=sys.stderr)
            self.real = False
            await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()

    async def install(self, *crds: Definition) -> None:
        """Add CRDs. Garbage collection may take 30 s to notice them; `crds=` avoids that."""
        if not crds:
            return
        async with Client(self.kubeconfig) as client:
            await install_crds(client, _manifests(crds), self._daemons)

    async def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> str:
        """Run the real kubectl against this cluster, and return what it prints."""
        # A home of its own keeps its cache, and its search for preferences, out of the user's.
        env = {"HOME": str(self.scratch), "PATH": os.defpath}
        kubectl = await kubernetes_program("kubectl", self._version)
        return await run(kubectl, "--kubeconfig", self.kubeconfig, *arguments, stdin=stdin, env=env)

    async def load_image(self, archive: str | os.PathLike[str]) -> list[str]:
        """Import a `docker save` archive into the real node, and return its image names."""
        return await load_image(self._workspace.directory, Path(archive))

    def on_node(self, *command: str | Path) -> list[str | Path]:
        """A command line that runs `command` on the real node's network, with its KUBECONFIG."""
        return [sys.executable, "-m", "envtest.node.enter", self.scratch, *command]

    async def restart_api_server(self, *, with_etcd: bool = False) -> None:
        """Kill kube-apiserver and start it again, on a simulated cluster."""
        plane = self._loopback_plane()
        self._daemons.stop("kube-apiserver")
        if with_etcd:
            self._daemons.stop("etcd")
            plane.start_etcd()
        await plane.start_api_server()

    async def back_up_etcd(self, backup: Path) -> None:
        """Stop a simulated cluster, copy etcd's data to a new folder, and start it again."""
        async with self._stopped() as data:
            await asyncio.to_thread(shutil.copytree, data, backup)

    async def restore_etcd(self, backup: Path) -> None:
        """Go back to what `back_up_etcd` saved, resourceVersions and all."""
        async with self._stopped() as data:
            await asyncio.to_thread(shutil.rmtree, data)
            await asyncio.to_thread(shutil.copytree, backup, data)

    @contextlib.asynccontextmanager
    async def _stopped(self) -> AsyncIterator[Path]:
        plane = self._loopback_plane()
        for program in reversed(control_plane.PROGRAMS):
            self._daemons.stop(program)
        yield plane.state / "etcd"
        plane.start_etcd()
        await plane.start_api_server()

    @property
    def etcd_url(self) -> str:
        return self._loopback_plane().etcd_url

    def pid_of(self, program: str) -> int:
        """Of a simulated cluster's "etcd" or "kube-apiserver"."""
        return self._daemons.pid_of(program)

    def new_daemons(self, name: str, popen: Popen = subprocess.Popen) -> Daemons:
        """For programs that must not outlive this process, even if it is killed."""
        return Daemons(self.scratch / name, self._workspace.order, popen)

    async def wait_for(self, what: str, done: Callable[[], Awaitable[object]]) -> None:
        """Poll `done` for up to 90 s. Raises SetupError then, or if the cluster dies first."""
        await self._daemons.wait_for(what, done)

    async def monitor(self) -> None:
        """Wait until a program of the cluster exits, and raise SetupError to say which."""
        while True:
            self._daemons.check()
            await asyncio.sleep(_CHECK_SECONDS)

    def _loopback_plane(self) -> ControlPlane:
        if self._control_plane is None:
            raise RuntimeError("only a simulated cluster gives access to its etcd and API server")
        return self._control_plane

    async def _start(self) -> None:
        self._workspace = Workspace(self._directory)
        self._daemons = Daemons(self._workspace.state / "logs", self._workspace.order)
        try:
            if self.real:
                await start_real_node(
                    self._workspace, self._daemons, self._crds, self._gvisor, self._version
                )
            else:
                await self._start_on_loopback()
        except BaseException:
            self._stop()
            raise

    async def _start_on_loopback(self) -> None:
        fetch = functools.partial(kubernetes_program, version=self._version)
        programs = {name: await fetch(name) for name in control_plane.PROGRAMS}
        try:
            if self.collects_garbage:
                name = control_plane.CONTROLLER_MANAGER
                programs[name] = await fetch(name)
        except NotBuilt as error:
            self.collects_garbage = False
            print(f"What a deleted object owns will stay, as {error.cause}.", file=sys.stderr)
        self._control_plane = plane = ControlPlane(self._workspace.state, programs, self._daemons)
        await plane.start(self._crds)
        async with Client(plane.kubeconfig) as client:
            await register_node(client)
        plane.authority.write_kubeconfig(self.kubeconfig, plane.server, "admin")

    def _stop(self) -> None:
        try:
            self._daemons.stop_all()
        finally:
            self._workspace.close()


def _manifests(crds: Iterable[Definition]) -> Sequence[Json]:
    return [crd if isinstance(crd, dict) else crd_for(crd) for crd in crds]
