"""What the host and the inside of the namespaces must agree on."""

from pathlib import Path

import msgspec

from api.model import Json

NODE_NAME = "local"
NODE_ADDRESS = "10.244.0.1"
POD_RANGE = "10.244.0.0/24"
NODE_LINK = "node0"
POD_LINKS = "veth*"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
PAUSE_IMAGE = "localhost/pause:dev"
PYTHON_IMAGE = "localhost/python:dev"
"""An image that the real node has, with Python and busybox."""

# Files in the state folder
PLAN_FILE = "node.json"
PID_FILE = "node.pid"
READY_FILE = "node.ready"


class Plan(msgspec.Struct):
    """The inside has no network, so the host fetches everything first and lists it here."""

    state: Path
    kubernetes: str
    kubeconfig: Path
    listener: int
    """A socket that listens on the host's loopback, inherited across the namespace boundary."""
    programs: dict[str, Path]
    cni_plugins: Path
    images: list[Path]
    crds: list[Json]
    cgroups: list[Path]
