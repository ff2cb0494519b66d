"""A fault campaign with two sharded replicas: `make faults-sharding`.

A first argument of `hibernation` or `snapshots` chooses that campaign.
"""

import dataclasses
import sys

from api import Sandbox, SandboxClaim
from envtest import run_campaign
from tests.faults import hibernation, snapshots
from tests.faults.suite import CAMPAIGN

OTHERS = {"hibernation": hibernation.CONTROLLER, "snapshots": snapshots.CONTROLLER}


def sharded(campaign):
    return dataclasses.replace(campaign, sharded=(Sandbox, SandboxClaim))


def main(arguments):
    if arguments and arguments[0] in OTHERS:
        return run_campaign(sharded(OTHERS[arguments[0]]), arguments[1:])
    return run_campaign(sharded(CAMPAIGN), arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
