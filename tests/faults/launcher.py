"""Runs the real controller. SIGUSR1 blocks its loop, and SIGUSR2 logs how many tasks it has."""

import asyncio
import signal
import sys

from controller.cmd.main import main
from envtest.campaign.launcher import block_on_signal


def launch(arguments):
    block_on_signal()
    signal.signal(signal.SIGUSR2, lambda *_: print("tasks", len(asyncio.all_tasks()), flush=True))
    sys.exit(main(arguments))


if __name__ == "__main__":
    launch(sys.argv[1:])
