"""The mounted volumes, each a folder under `volumes`."""

import contextlib
import os
from pathlib import Path

from dataplane.archiver import Failure
from dataplane.filesystem import sync_filesystem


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
    for volume in volumes.glob("*"):
        try:
            sync_filesystem(volume)
        except OSError as error:
            cause = f"cannot flush volume {volume.name}: {error.strerror}"
            raise Failure("HelperFailed", cause) from None
