"""The mounted volumes, each a folder under `volumes`."""

import contextlib
import ctypes
import os
import stat
from pathlib import Path

from dataplane.archiver import Failure


def require_restorable(volumes: Path) -> None:
    """Only root can make a device, or give a file away, so only root may archive such files."""
    if (user := os.geteuid()) == 0:
        return
    groups, pending = {os.getegid(), *os.getgroups()}, [*map(str, volumes.glob("*"))]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    found = entry.stat(follow_symlinks=False)
                    device = stat.S_ISCHR(found.st_mode) or stat.S_ISBLK(found.st_mode)
                    if device or found.st_uid != user or found.st_gid not in groups:
                        _require_disposable(Path(entry.path), volumes, user)
                    elif entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except OSError as error:
            raise Failure("FilesUnreadable", f"some files cannot be read: {error}") from None


def _require_disposable(path: Path, volumes: Path, user: int) -> None:
    if path.name != "lost+found" or path.parent.parent != volumes or any(path.iterdir()):
        raise Failure(
            "FilesUnreadable",
            f"{str(path.relative_to(volumes))!r} is not a file of user {user}'s, and the"
            " namespace's Pod Security does not let the archiver run as root",
        )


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
