"""The fault campaign with two sharded replicas: `make faults-sharding`."""

import dataclasses
import sys

from api import Sandbox, SandboxClaim
from envtest import run_campaign
from tests.faults.suite import CAMPAIGN

SHARDED = dataclasses.replace(CAMPAIGN, sharded=(Sandbox, SandboxClaim))

if __name__ == "__main__":
    sys.exit(run_campaign(SHARDED))
