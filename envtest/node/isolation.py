"""Prepare fresh namespaces so that kubelet runs in them, and changes nothing on the host."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from envtest.control_plane import SERVICE_RANGE
from envtest.node import cgroups, syscalls
from envtest.node.plan import NODE_ADDRESS, NODE_LINK, NODE_NAME, Plan

# kubelet, containerd and CNI write here, at paths that cannot all be configured.
_COVERED = (Path("/run"), Path("/var/lib"), Path("/var/log"))

# kubelet insists on these values, and they are not namespaced. It gets look-alike files.
_PRETENDED_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def prepare(plan: Plan) -> None:
    """Call as the first process of a new PID namespace."""
    mounted = cgroups.hierarchies()
    cgroups.enter(plan.cgroups)
    syscalls.unshare(
        syscalls.NEW_MOUNTS
        | syscalls.NEW_CGROUPS
        | syscalls.NEW_HOSTNAME
        | syscalls.NEW_IPC
        | syscalls.NEW_NETWORK
    )
    syscalls.mount("", "/", flags=syscalls.RECURSIVE | syscalls.PRIVATE)  # before any other mount
    socket.sethostname(NODE_NAME)
    syscalls.mount("proc", "/proc", "proc")
    syscalls.detach("/sys")
    syscalls.mount("sysfs", "/sys", "sysfs")
    cgroups.mount_afresh(mounted)
    _pretend_sysctls(plan.state / "sysctls")
    _cover_system_folders(plan)
    syscalls.mount("", "/", flags=syscalls.RECURSIVE | syscalls.SHARED)  # among ourselves only
    _build_network(plan.programs["busybox"])


def _pretend_sysctls(folder: Path) -> None:
    folder.mkdir()
    for name, value in _PRETENDED_SYSCTLS.items():
        real, stand_in = Path("/proc/sys", name), folder / name.replace("/", ".")
        if real.exists():
            stand_in.write_text(f"{value}\n")
            syscalls.mount(stand_in, real, flags=syscalls.BIND)


def _cover_system_folders(plan: Plan) -> None:
    """Hide them behind empty ones, but keep in sight what we ourselves have under them."""
    needed = [plan.state.parent, plan.cni_plugins, sys.prefix, sys.base_prefix, *sys.path]
    needed += [path.resolve().parent.parent for path in plan.programs.values()]
    hidden = {
        path: os.open(path, os.O_PATH)
        for path in sorted({Path(str(entry)).resolve() for entry in needed})
        if path.is_dir() and any(folder in path.parents for folder in _COVERED)
    }
    covers = {folder: plan.state / "-".join(folder.parts[1:]) for folder in _COVERED[1:]}
    for cover in covers.values():
        cover.mkdir()
    handles = {folder: os.open(cover, os.O_PATH) for folder, cover in covers.items()}
    syscalls.mount("tmpfs", _COVERED[0], "tmpfs", options="mode=755")
    for target, handle in (handles | hidden).items():
        target.mkdir(parents=True, exist_ok=True)
        syscalls.mount(f"/proc/self/fd/{handle}", target, flags=syscalls.BIND)
        os.close(handle)


def _build_network(busybox: Path) -> None:
    """No default route. Each pod gets a link of its own, so the bridge only holds our address."""
    for command in (
        "link set lo up",
        f"link add {NODE_LINK} type bridge",
        f"addr add {NODE_ADDRESS}/24 dev {NODE_LINK}",
        f"link set {NODE_LINK} up",
        f"route add {SERVICE_RANGE} dev {NODE_LINK}",
    ):
        subprocess.run([busybox, "ip", *command.split()], check=True)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
