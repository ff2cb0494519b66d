# The public names. Python and type checkers both read them from here.
from . import faults as faults
from .campaign.campaign import Campaign as Campaign
from .campaign.campaign import Workload as Workload
from .campaign.command import run_campaign as run_campaign
from .campaign.history import History as History
from .campaign.trial import Launch as Launch
from .campaign.trial import Trial as Trial
from .clock import FakeClock as FakeClock
from .cluster import Cluster as Cluster
from .commands import CommandFailed as CommandFailed
from .env import Env as Env
from .node.host import NodeUnavailable as NodeUnavailable
from .node.plan import PYTHON_IMAGE as PYTHON_IMAGE
from .proxy import Proxy as Proxy
from .simulated import SimulatedNode as SimulatedNode
