"""Reads a system call's arguments, and what /proc says of the process that is waiting in it."""

import contextlib
import errno
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from api.supervision import LONGEST_TEXT

_PATH_BYTES, _MOST_ARGUMENTS = 4096, 32
_MESSAGE = struct.Struct("@PIPNPNi")  # msghdr
_MESSAGE_STRIDE, _MOST_MESSAGES = 64, 1024
_CONTROL = struct.Struct("@Nii")  # cmsghdr
_LARGEST_CONTROL_BYTES = 2**17  # the kernel's default limit


class Destination(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


class Message(NamedTuple):
    destination: Destination | None
    descriptors: list[int]


class Lineage(NamedTuple):
    parent: int
    session: int
    started: int


class Caller:
    """A thread that waits for our response. Its methods raise OSError if it hides or has gone."""

    def __init__(self, thread: int) -> None:
        self.thread, self._memory = thread, -1

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)

    def file(self, name: str) -> bytes:
        with open(f"/proc/{self.thread}/{name}", "rb", buffering=0) as opened:
            return opened.read()

    def vector_if_shown(self) -> bytes:
        try:
            return self.file("auxv")
        except PermissionError:
            return b""

    @functools.cached_property
    def pid(self) -> int:
        if _leads_its_threads(self.thread):
            return self.thread
        return int(self.file("status").partition(b"\nTgid:")[2].split(maxsplit=1)[0])

    @functools.cached_property
    def lineage(self) -> Lineage:
        fields = Caller(self.pid).file("stat").rpartition(b") ")[2].split()
        return Lineage(int(fields[1]), int(fields[3]), int(fields[19]))

    @property
    def executable(self) -> str:
        return os.readlink(f"/proc/{self.thread}/exe")

    def read(self, at: int, size: int) -> bytes:
        """It may end early, at the end of what is mapped."""
        if self._memory < 0:
            self._memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(self._memory, size, at)
        except (OverflowError, OSError):
            raise OSError(errno.EFAULT, "") from None

    def text(self, at: int, most: int = _PATH_BYTES) -> str:
        return os.fsdecode(self.read(at, most).partition(b"\0")[0])

    def texts(self, at: int) -> list[str]:
        """The start of an argv."""
        table, found, left = self.read(at, 8 * _MOST_ARGUMENTS) if at else b"", [], LONGEST_TEXT
        for pointer in memoryview(table[: len(table) // 8 * 8]).cast("Q"):
            if not pointer or left <= 0:
                break
            found.append(self.text(pointer, left))
            left -= len(found[-1]) + 1
        return found

    def absolute(self, path: str, folder: int | None = None) -> str:
        """As we can name it. `folder` is a descriptor of its own."""
        if not path.startswith("/"):
            base = os.readlink(f"/proc/{self.thread}/{'cwd' if folder is None else f'fd/{folder}'}")
            return os.path.join(base, path) if path else base
        return path

    def destination(self, at: int, size: int) -> Destination | None:
        """None unless it is an address of the Internet's."""
        raw = self.read(at, min(size & 0xFFFFFFFF, 28)) if at and size else b""
        family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4])
        # A datagram takes AF_UNSPEC for AF_INET.
        if len(raw) >= 8 and (family == socket.AF_INET or (family == socket.AF_UNSPEC and port)):
            return Destination(ipaddress.IPv4Address(raw[4:8]), port)
        if len(raw) >= 24 and family == socket.AF_INET6:
            address = ipaddress.IPv6Address(raw[8:24])
            return Destination(address.ipv4_mapped or address, port)
        return None

    def messages(self, at: int, count: int) -> Iterator[Message]:
        for index in range(min(count & 0xFFFFFFFF, _MOST_MESSAGES)):
            head = self.read(at + index * _MESSAGE_STRIDE, _MESSAGE.size).ljust(
                _MESSAGE.size, b"\0"
            )
            name, name_size, _, _, control, control_size, _ = _MESSAGE.unpack(head)
            extra = (
                self.read(control, min(control_size, _LARGEST_CONTROL_BYTES))
                if control_size
                else b""
            )
            yield Message(self.destination(name, name_size), list(_descriptors_in(extra)))

    def protocol(self, descriptor: int) -> str:
        """As the kernel names it: TCP, UDPv6 and so on."""
        name = os.getxattr(f"/proc/{self.thread}/fd/{descriptor}", "system.sockprotoname")
        return name.rstrip(b"\0").decode()

    def flags(self, descriptor: int) -> int:
        return int(self.file(f"fdinfo/{descriptor}").partition(b"flags:")[2].split()[0], 8)

    def inode(self, descriptor: int) -> int:
        """0 unless it is a socket."""
        with contextlib.suppress(FileNotFoundError):
            kind, _, number = os.readlink(f"/proc/{self.thread}/fd/{descriptor}").partition(":[")
            return int(number[:-1]) if kind == "socket" else 0
        return 0

    def descriptors(self) -> list[int]:
        return list(map(int, os.listdir(f"/proc/{self.thread}/fd")))


def _leads_its_threads(thread: int) -> bool:
    """Far quicker than reading its status."""
    try:
        os.close(os.pidfd_open(thread))
    except OSError:
        return False
    return True


def _descriptors_in(control: bytes) -> Iterator[int]:
    at = 0
    while at + _CONTROL.size <= len(control):
        size, level, kind = _CONTROL.unpack_from(control, at)
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            data = control[at + _CONTROL.size : at + size]
            yield from memoryview(data[: len(data) // 4 * 4]).cast("i")
        at += max(_CONTROL.size, (size + 7) & ~7)
