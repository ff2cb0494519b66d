"""Keep the node, and every pod's cgroup, under one child cgroup that can be removed whole."""

import os
from pathlib import Path
from typing import NamedTuple

from envtest.node import syscalls

_ROOT = Path("/sys/fs/cgroup")


class Hierarchy(NamedTuple):
    mount_point: Path
    controllers: str  # as in /proc/self/cgroup; empty for version 2
    own: Path  # the cgroup that this process is in


def hierarchies() -> list[Hierarchy]:
    memberships = [line.split(":", 2)[1:] for line in _lines("/proc/self/cgroup")]
    found: dict[Path, Hierarchy] = {}
    for line in _lines("/proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        root, point = map(Path, mount.split()[3:5])
        fstype, *_, options = filesystem.split()
        for controllers, path in memberships:
            if controllers:
                match = fstype == "cgroup" and set(controllers.split(",")) <= set(
                    options.split(",")
                )
            else:
                match = fstype == "cgroup2"
            if match and point.is_relative_to(_ROOT) and Path(path).is_relative_to(root):
                found[point] = Hierarchy(point, controllers, point / Path(path).relative_to(root))
    return list(found.values())


def children_named(name: str) -> list[Path]:
    """Where the node's cgroups will be. In version 1 they stay within this process's limits."""
    # In version 2, a cgroup that holds processes cannot pass controllers down. The root can.
    return [(_ROOT if h.mount_point == _ROOT else h.own) / name for h in hierarchies()]


def enter(cgroups: list[Path]) -> None:
    for cgroup in cgroups:
        cgroup.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / "tasks").exists() and (cgroup / setting).exists():  # version 1
                (cgroup / setting).write_text((cgroup.parent / setting).read_text())
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def mount_afresh(mounted: list[Hierarchy]) -> None:
    """Inside the cgroup namespace: make our child cgroup look like the root."""
    if [hierarchy.mount_point for hierarchy in mounted] == [_ROOT]:
        syscalls.mount("cgroup2", _ROOT, "cgroup2")
        _pass_controllers_down()
        return
    syscalls.mount("tmpfs", _ROOT, "tmpfs", options="mode=755")
    for point, controllers, _ in mounted:
        point.mkdir()
        syscalls.mount("cgroup", point, "cgroup" if controllers else "cgroup2", options=controllers)
        for alias in controllers.split(",") if "," in controllers else ():
            (_ROOT / alias).symlink_to(point.name)


def _pass_controllers_down() -> None:
    daemons = _ROOT / "daemons"
    daemons.mkdir()
    (daemons / "cgroup.procs").write_text(str(os.getpid()))
    available = (_ROOT / "cgroup.controllers").read_text().split()
    (_ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def _lines(path: str) -> list[str]:
    return Path(path).read_text().splitlines()
