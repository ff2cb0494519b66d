"""The few system calls that Python 3.11 does not wrap."""

import ctypes
import os
import signal
from pathlib import Path

BIND = 0x1000
RECURSIVE = 0x4000
PRIVATE = 0x40000
SHARED = 0x100000

NEW_MOUNTS = 0x20000
NEW_CGROUPS = 0x2000000
NEW_HOSTNAME = 0x4000000
NEW_IPC = 0x8000000
NEW_PIDS = 0x20000000
NEW_NETWORK = 0x40000000

_DETACH = 2
_SET_PARENT_DEATH_SIGNAL = 1

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "create namespaces")


def join(namespace: int) -> None:
    _check(_libc.setns(namespace, 0), "join a namespace")


def mount(
    source: str | Path, target: str | Path, fstype: str = "", flags: int = 0, options: str = ""
) -> None:
    texts = [os.fsencode(text) or None for text in (source, target, fstype, options)]
    result = _libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3])
    _check(result, f"mount {target}")


def detach(target: str | Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def die_with_parent() -> None:
    _check(_libc.prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0), "prctl")


def _check(result: int, action: str) -> None:
    if result != 0:
        raise OSError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")
