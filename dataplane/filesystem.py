"""A system call that Python lacks."""

import ctypes
import os


def sync_filesystem(path: str | os.PathLike[str]) -> None:
    """Write out the one file system that holds `path`. `os.sync` would wait for the whole node."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
    finally:
        os.close(descriptor)
