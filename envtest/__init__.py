"""Real Kubernetes clusters for tests and for trying things out."""

from envtest import faults
from envtest.campaign.campaign import Campaign, Workload
from envtest.campaign.command import run_campaign
from envtest.campaign.history import History
from envtest.campaign.trial import Launch, Trial
from envtest.clock import FakeClock
from envtest.cluster import Cluster
from envtest.commands import CommandFailed
from envtest.env import Env
from envtest.node.host import NodeUnavailable
from envtest.node.plan import PYTHON_IMAGE
from envtest.proxy import Proxy
from envtest.simulated import SimulatedNode

__all__ = [
    "PYTHON_IMAGE",
    "Campaign",
    "Cluster",
    "CommandFailed",
    "Env",
    "FakeClock",
    "History",
    "Launch",
    "NodeUnavailable",
    "Proxy",
    "SimulatedNode",
    "Trial",
    "Workload",
    "faults",
    "run_campaign",
]
