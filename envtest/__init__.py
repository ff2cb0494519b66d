"""Real Kubernetes clusters for tests and for trying things out."""

from envtest import faults
from envtest.cluster import Cluster
from envtest.commands import CommandFailed
from envtest.env import Env
from envtest.node.host import NodeUnavailable
from envtest.node.plan import PYTHON_IMAGE
from envtest.proxy import Proxy
from envtest.simulated import SimulatedNode

__all__ = [
    "PYTHON_IMAGE",
    "Cluster",
    "CommandFailed",
    "Env",
    "NodeUnavailable",
    "Proxy",
    "SimulatedNode",
    "faults",
]
