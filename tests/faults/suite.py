"""The sandbox controller's fault campaign: `make faults`."""

import sys

from api import NetworkPolicy, PersistentVolumeClaim, Pod, Service
from api.sandboxes import ALL_KINDS, names
from envtest import Campaign, run_campaign
from tests.faults.invariants import INVARIANTS
from tests.faults.workloads import WORKLOADS
from tests.support import ROOT
from tests.support.forked import forking_popen

OBSERVED = (*ALL_KINDS, Pod, Service, PersistentVolumeClaim, NetworkPolicy)


def controller_command(launch, program=("tests.faults.launcher",)):
    return [
        # With cached bytecode, because a campaign starts it over a thousand times.
        *("env", f"PYTHONPATH={ROOT}", "PYTHONDONTWRITEBYTECODE=", sys.executable, "-m", *program),
        f"--kubeconfig={launch.kubeconfig}",
        f"--namespace={launch.namespace}",
        f"--leader-elect={launch.elect}",
        f"--sharding={launch.sharding}",
        f"--leader-election-namespace={launch.namespace}",
        *("--extensions", "--metrics-bind-address=0", "--health-probe-bind-address=0"),
    ]


def run_blows_and_kills(blows, controller, least_kills):
    """With no arguments: every blow, and then the controller's death at every write."""
    if arguments := sys.argv[1:]:
        return run_campaign(blows if "-dies-in-" in arguments[0] else controller, arguments)
    seeds = [each.name for each in blows.workloads]
    failed = run_campaign(blows, [*seeds, "--jobs=4", f"--at-least={len(seeds)}"])
    kills = ["--only=kill", "--jobs=4", f"--at-least={least_kills}"]
    return run_campaign(controller, kills) or failed


CAMPAIGN = Campaign(
    controller_command,
    OBSERVED,
    WORKLOADS,
    invariants=INVARIANTS,
    popen=forking_popen,
    incidental={
        *(names.NAME_HASH, "selector"),  # hashes of generated names
        names.FIRST_READY_AT,  # "unknown" if the controller died just then
        "sandbox.k8s.io/touched-at-version",  # marks a binding that a second reconcile finished
    },
)

if __name__ == "__main__":
    sys.exit(run_campaign(CAMPAIGN))
