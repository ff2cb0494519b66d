"""How long the next claim waits when the leader goes. Run it to print the figures."""

import signal
import statistics
import time

import uvloop

from api import Lease
from controller import configure_logging
from envtest import Cluster, Trial
from tests.faults.suite import OBSERVED, controller_command
from tests.faults.workloads import stocked
from tests.support import claim, ready

RUNS = 5


async def seconds_to_next_claim(cluster, number):
    """The signal comes at the worst time: after the standby has looked, or the leader renewed."""
    async with Trial(cluster, controller_command, OBSERVED, elect=True) as trial:
        trial.timeout = 30
        leader, standby = await trial.start_controller(), await trial.start_controller()
        await stocked(2)(trial)
        await trial.settled()
        calls = (standby if number == signal.SIGTERM else leader).proxy.calls
        earlier = len(calls)
        await trial.wait_for(lambda: any(c.is_for(Lease) and c.code for c in calls[earlier:]), "it")
        before, started = len(standby.proxy.calls), time.monotonic()
        leader.send_signal(number)
        await ready(trial, claim())
        seconds = time.monotonic() - started
        assert not [c for c in standby.proxy.calls[before:] if c.is_watch], "it had no warm cache"
        return seconds


async def main():
    configure_logging(40)
    async with Cluster() as cluster:
        for number in (signal.SIGTERM, signal.SIGKILL):
            times = [await seconds_to_next_claim(cluster, number) for _ in range(RUNS)]
            spread = f"{min(times):.2f} to {max(times):.2f}"
            print(f"{number.name}: {statistics.median(times):.2f} s ({spread}, {RUNS} runs)")


if __name__ == "__main__":
    uvloop.run(main())
