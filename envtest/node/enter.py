"""`python -m envtest.node.enter STATE COMMAND...`: run a program on the node's network.

It reaches pods and Services, resolves their names, and has no route out. Its files are the host's.
"""

import os
import sys
from pathlib import Path

from envtest.node import syscalls
from envtest.node.plan import NODE_ADDRESS, PID_FILE


def main(state: Path, command: list[str]) -> None:
    with Path(f"/proc/{(state / PID_FILE).read_text()}/ns/net").open() as network:
        syscalls.join(network.fileno())
    resolver = state / f"resolv-{os.getpid()}.conf"
    resolver.write_text(f"nameserver {NODE_ADDRESS}\n")
    syscalls.unshare(syscalls.NEW_MOUNTS)
    syscalls.mount("", "/", flags=syscalls.RECURSIVE | syscalls.PRIVATE)  # before any other mount
    syscalls.mount(resolver, "/etc/resolv.conf", flags=syscalls.BIND)
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    os.execvpe(command[0], command, env | {"KUBECONFIG": str(state / "admin.kubeconfig")})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
