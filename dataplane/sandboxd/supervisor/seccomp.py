"""The seccomp filter that hands some system calls to us, and the notifications that it gives.

It needs no capability. A filter passes to every child and cannot be removed, and if its listener
is closed, those calls fail.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NAMES = (
    *("execve", "execveat", "connect", "sendto", "sendmsg", "sendmmsg", "brk", "ptrace"),
    *("process_vm_writev", "prctl", "personality", "unshare", "clone", "setns", "seccomp"),
)
# Each machine's AUDIT_ARCH, and its numbers for those calls.
_MACHINES = {
    "x86_64": (0xC000003E, (59, 322, 42, 44, 46, 307, 12, 101, 311, 157, 135, 272, 56, 308, 317)),
    "aarch64": (
        0xC00000B7,
        (221, 281, 203, 206, 211, 269, 214, 117, 271, 167, 92, 97, 220, 268, 277),
    ),
}
_ARCHITECTURE, _OWN_NUMBERS = _MACHINES.get(platform.machine(), (0, ()))
_NUMBERS = dict(zip(_NAMES, _OWN_NUMBERS, strict=False))
_NUMBERS |= {"io_uring_setup": 425, "clone3": 435, "pidfd_getfd": 438}
_CALLS = {number: name for name, number in _NUMBERS.items()}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_X32 = 0x40000000
_SET_DUMPABLE, _SET_SECCOMP, _SET_MM, _SET_NO_NEW_PRIVILEGES = 4, 22, 35, 38
_NO_RANDOM_ADDRESSES, _NEW_USER_NAMESPACE = 0x0040000, 0x10000000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_CONTINUE = _IN_PLACE = 1

_libc = ctypes.CDLL(None, use_errno=True)


class Notification(NamedTuple):
    id: int
    thread: int
    call: str
    arguments: list[int]


class Listener:
    """A method that responds raises FileNotFoundError if the caller has been interrupted."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def receive(self) -> Notification:
        """It blocks unless the descriptor is readable."""
        fcntl.ioctl(self.descriptor, _RECEIVE, received := bytearray(_NOTIFICATION.size))
        id_, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
        return Notification(id_, thread, _CALLS[number], arguments)

    def require_waiting(self, call: Notification) -> None:
        """Then what was read under its thread's number was its own."""
        fcntl.ioctl(self.descriptor, _IS_VALID, struct.pack("=Q", call.id))

    def proceed(self, call: Notification) -> None:
        fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call.id, 0, 0, _CONTINUE))

    def finish(self, call: Notification, error: int = 0) -> None:
        """The kernel does not make the call."""
        fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call.id, 0, -error, 0))

    def replace_descriptor(self, call: Notification, theirs: int, ours: int) -> None:
        added = struct.pack("=QIIII", call.id, _IN_PLACE, ours, theirs, os.O_CLOEXEC)
        fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, added)


def install(*, guard_identity: bool) -> Listener:
    """For the calling thread, and what it starts. Raises OSError."""
    if not _ARCHITECTURE:
        raise OSError(errno.ENOSYS, f"the processor is {platform.machine()}")
    code = b"".join(_filter(guard_identity))
    kept = ctypes.create_string_buffer(code)
    program = struct.pack("@HP", len(code) // 8, ctypes.addressof(kept))
    _libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    # From Linux 5.19, a signal need not interrupt a call that we are looking at.
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        numbers = map(ctypes.c_long, (_NUMBERS["seccomp"], _SET_FILTER, flags))
        if (descriptor := _libc.syscall(*numbers, program)) >= 0:
            return Listener(descriptor)
    raise OSError(failure := ctypes.get_errno(), os.strerror(failure))


def _filter(guard_identity: bool) -> Iterator[bytes]:
    absent, refused = _return(_ERRNO | errno.ENOSYS), _return(_ERRNO | errno.EPERM)
    notify, allow = _return(_NOTIFY), _return(_ALLOW)
    # Other calling conventions have other numbers.
    yield from (_step(_LOAD, 4), _step(_IF_EQUAL, _ARCHITECTURE, 1, 0), absent)
    yield from (_step(_LOAD, 0), _step(_IF_AT_LEAST, _X32, 0, 1), absent)
    # A process that is not dumpable hides its memory from us, so that call only seems to work.
    prctl = [_argument(0), *_when(_IF_EQUAL, _SET_DUMPABLE, _return(_ERRNO))]
    prctl += _when(_IF_EQUAL, _SET_MM, refused)
    bodies = {
        **{name: [notify] for name in ("execve", "execveat", "connect", "sendmsg", "sendmmsg")},
        "sendto": _if_null(4, allow, notify),  # its address
        "brk": _if_null(0, notify, allow),  # the first call of a new program's loader
        "io_uring_setup": [absent],  # it connects with no system call
    }
    if guard_identity:
        namespace = [_argument(0), *_when(_IF_ANY_BIT, _NEW_USER_NAMESPACE, refused), allow]
        personality = [_argument(0), *_when(_IF_EQUAL, 0xFFFFFFFF, allow)]  # which only asks
        prctl += _when(_IF_EQUAL, _SET_SECCOMP, refused)
        bodies |= {
            **{name: [refused] for name in ("ptrace", "process_vm_writev", "pidfd_getfd")},
            "seccomp": [refused],  # another filter could keep a loader's call from us
            "personality": [
                *personality,
                *_when(_IF_ANY_BIT, _NO_RANDOM_ADDRESSES, refused),
                allow,
            ],
            # In a namespace of its own, a process can mount any file at any path.
            "unshare": namespace,
            "clone": namespace,
            "clone3": [absent],
            "setns": [refused],
        }
    for name, body in (bodies | {"prctl": [*prctl, allow]}).items():
        yield from _when(_IF_EQUAL, _NUMBERS[name], *body)
    yield allow


def _step(operation: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    """A jump skips that many steps."""
    return struct.pack("=HBBI", operation, if_so, if_not, value)


def _return(action: int) -> bytes:
    return _step(_RETURN, action)


def _when(test: int, value: int, *body: bytes) -> list[bytes]:
    return [_step(test, value, 0, len(body)), *body]


def _argument(index: int, *, high_half: bool = False) -> bytes:
    return _step(_LOAD, 16 + 8 * index + 4 * high_half)


def _if_null(index: int, then: bytes, otherwise: bytes) -> list[bytes]:
    high_half = [_argument(index, high_half=True), *_when(_IF_EQUAL, 0, then)]
    return [_argument(index), *_when(_IF_EQUAL, 0, *high_half), otherwise]
