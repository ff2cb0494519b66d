"""Runs the real archiver, which waits for a line of input at the start of each step."""

import sys

from dataplane.archiver import archives, main


def step(name):
    print(f"step: {name}", flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    archives._step = step
    sys.exit(main.main())
