"""Runs the real controller. SIGUSR1 blocks its loop, and SIGUSR2 logs how many tasks it has."""

import asyncio
import signal
import sys
import time

from controller.cmd.main import main

PAST_THE_LEASE_SECONDS = 20


def launch(arguments):
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(PAST_THE_LEASE_SECONDS))
    signal.signal(signal.SIGUSR2, lambda *_: print("tasks", len(asyncio.all_tasks()), flush=True))
    sys.exit(main(arguments))


if __name__ == "__main__":
    launch(sys.argv[1:])
