"""Cleans up after a cluster, however its owner ends.

It runs as a script in a session of its own, and reads orders from a pipe. When the pipe closes,
by a clean exit or by a SIGKILL, it carries them out. Standard library only.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

# Inside the state folder, so that a later run can finish the job if the janitor was killed too.
CGROUP_LEDGER = "cgroups.json"

_TIMEOUT_SECONDS = 20


def sweep(state: Path) -> None:
    """Remove a dead cluster's cgroups and files."""
    with contextlib.suppress(FileNotFoundError):
        for cgroup in json.loads((state / CGROUP_LEDGER).read_text()):
            _remove_cgroup(Path(cgroup))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while state.exists() and time.monotonic() < deadline:  # a dying process may still write
        shutil.rmtree(state, ignore_errors=True)
        time.sleep(0.01)


def _remove_cgroup(root: Path) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while root.exists() and time.monotonic() < deadline:  # busy until its last process is gone
        for folder, _, _ in os.walk(root, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
        time.sleep(0.01)


def main(state: Path) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    processes: set[int] = set()
    leftovers: list[Path] = []
    for line in sys.stdin:
        match json.loads(line):
            case ["kill", pid]:
                processes.add(pid)
            case ["spare", pid]:
                processes.discard(pid)
            case ["remove", path]:
                leftovers.append(Path(path))
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    sweep(state)
    for path in reversed(leftovers):
        with contextlib.suppress(OSError):  # a folder that the user has put files in stays
            path.rmdir() if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
