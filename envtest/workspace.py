"""The folder of one cluster: locked while it runs, and gone when it ends."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from api.errors import SetupError
from envtest import janitor
from envtest.programs.cache import cache_dir, try_lock

KUBECONFIG_HEADER = "# A local cluster of agent-sandbox-py. This file is removed when it stops.\n"

_STATE = "cluster"
_LOCK = "envtest.lock"


def state_of(directory: Path) -> Path:
    return directory / _STATE


def is_running(directory: Path) -> bool:
    try:
        with (state_of(directory) / _LOCK).open() as lock:
            return not try_lock(lock.fileno())
    except OSError:
        return False


class Workspace:
    """Takes `kubeconfig` and `cluster/` in a folder, and touches nothing else there."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory.expanduser().resolve() if directory else _temporary_folder()
        self.kubeconfig = self.directory / "kubeconfig"
        self.state = state_of(self.directory)
        ours = directory is None or not self.directory.exists()
        try:
            lock = self._take()
        except OSError as error:
            raise SetupError(
                f"cannot use the folder {self.directory}: {error.strerror}", "Choose another."
            ) from None
        # The janitor holds the lock from here on, until the last file is gone.
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", janitor.__file__, self.state],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock],
            start_new_session=True,
            text=True,
        )
        os.close(lock)
        if ours:
            self.order("remove", str(self.directory))
        self.order("remove", str(self.kubeconfig))

    def order(self, verb: str, target: str | int) -> None:
        assert self._janitor.stdin is not None
        print(json.dumps([verb, target]), file=self._janitor.stdin, flush=True)

    def close(self) -> None:
        self._janitor.communicate()

    def _take(self) -> int:
        if is_running(self.directory):
            raise SetupError(
                f"a cluster is already running in {self.directory}",
                "Stop it, or choose another folder.",
            )
        if (self.state / _LOCK).exists():
            janitor.sweep(self.state)
        for path in (self.state, self.kubeconfig):
            if os.path.lexists(path) and not _is_our_kubeconfig(path):
                raise SetupError(
                    f"{path} exists and was not made by this program",
                    "Move it away, or choose another folder.",
                )
        self.kubeconfig.unlink(missing_ok=True)
        self.state.mkdir(mode=0o700, parents=True)
        lock = os.open(self.state / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        try_lock(lock)
        return lock


def _is_our_kubeconfig(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(KUBECONFIG_HEADER.encode())


def _temporary_folder() -> Path:
    # Not in /tmp, which is often small, or mounted so that containers cannot run from it.
    runs = cache_dir() / "runs"
    runs.mkdir(exist_ok=True)
    for earlier in runs.iterdir():
        if _was_abandoned(earlier):
            janitor.sweep(state_of(earlier))
            janitor.sweep(earlier)
    return Path(tempfile.mkdtemp(dir=runs))


def _was_abandoned(directory: Path) -> bool:
    """By a power cut, or a kill that took the janitor too. One with no logs is just starting."""
    return (state_of(directory) / "logs").exists() and not is_running(directory)
