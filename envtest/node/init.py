"""`python -m envtest.node.init STATE`: the launcher, PID 1, and the supervisor under it.

Each of the three ends when its parent does. When PID 1 ends, the kernel kills every process in
the namespace, and the mounts and the network go with the last of them.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from api.errors import SetupError
from envtest.node import isolation, syscalls
from envtest.node.plan import PID_FILE, PLAN_FILE, Plan
from envtest.node.supervisor import supervise


def main(state: Path) -> None:
    plan = msgspec.json.decode((state / PLAN_FILE).read_bytes(), type=Plan)
    syscalls.unshare(syscalls.NEW_PIDS)
    if first := os.fork():
        (state / PID_FILE).write_text(str(first))
        _reap_until(first)
    syscalls.die_with_parent()
    isolation.prepare(plan)
    if supervisor := os.fork():
        _reap_until(supervisor)  # containerd's shims are orphans, and land here
    uvloop.run(supervise(plan))


def _reap_until(child: int) -> NoReturn:
    while True:
        pid, status = os.wait()
        if pid == child:
            os._exit(1 if status else 0)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except SetupError as error:
        sys.exit(error.cause)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
