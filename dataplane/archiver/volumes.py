"""The mounted volumes, each a folder under `volumes`."""

import contextlib
import ctypes
import os
from pathlib import Path

from dataplane.archiver import Failure


def fingerprint(volumes: Path) -> int:
    """It changes with any write, even by a pod that has come and gone."""
    total = 0
    for folder, _, files in os.walk(volumes):
        for path in (folder, *(f"{folder}/{name}" for name in files)):
            with contextlib.suppress(OSError):  # it has gone, or restic will complain of it
                found = os.lstat(path)
                total += hash((path, found.st_ctime_ns, found.st_size))
    return total


def flush(volumes: Path) -> None:
    """The archive may be removed soon after, so the files must be on the disk."""
    library = ctypes.CDLL(None, use_errno=True)
    for volume in volumes.glob("*"):
        descriptor = os.open(volume, os.O_RDONLY)
        try:
            if library.syncfs(descriptor):
                cause = os.strerror(ctypes.get_errno())
                raise Failure("HelperFailed", f"cannot flush volume {volume.name}: {cause}")
        finally:
            os.close(descriptor)
