"""Which program a process runs, and whether any other code may have got into it.

A program is judged at its loader's first system call, before it has loaded anything, so that
nothing can have tidied its environment. The verdict is filed under the auxiliary vector: the kernel
makes that anew, with random addresses, at each execve, and a fork inherits it.
"""

import collections
import contextlib
import functools
import glob
import os
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.sandboxd.landlock import folders_passed
from dataplane.sandboxd.supervisor.callers import Caller

# Each has a loader or a common library load code from where it says.
_PRELOADING = (b"LD_PRELOAD", b"LD_AUDIT")
_SEARCHING = (
    *(b"LD_LIBRARY_PATH", b"LD_ORIGIN_PATH", b"GCONV_PATH", b"GSS_MECH_CONFIG", b"SASL_PATH"),
    *(b"OPENSSL_CONF", b"OPENSSL_ENGINES", b"OPENSSL_MODULES"),
)
_LOADING = re.compile(rb"\0(%s)=([^\0]+)" % b"|".join(_PRELOADING + _SEARCHING))
_MAPPED_CODE = re.compile(rb"^\S+ ..x. \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
INTERPRETER = re.compile(r"(python|node|nodejs|ruby|perl|php|java|bun|deno|(ba|da|z)?sh)[\d.]*")
_GITS_HELPER = re.compile(r"(.*)/lib(?:exec)?/git-core/git-remote-https?")
_LOADER = re.compile(r"ld(-.*)?\.so[.\d]*")
_USUAL_FOLDERS = [f"{prefix}/{s}bin" for prefix in ("", "/usr", "/usr/local") for s in ("", "s")]
_MOST_NAMES = 1000  # BusyBox has 400
_LOADER_ADDRESS = 7  # AT_BASE, which is 0 in a static program
_MOST_PROGRAMS, _MOST_STARTING, _MOST_SOCKETS = 20_000, 4096, 4096


@dataclass(slots=True)
class Program:
    """One execve's program, in every process that was forked from it."""

    path: str
    command: str
    invoked_as: str = ""
    fault: str = ""
    """Why its path says nothing of what it does."""
    sockets: collections.deque[int] | None = field(default=None)
    """The inodes of the connections that were attested to as its own."""

    def note_socket(self, inode: int) -> None:
        self.sockets = self.sockets or collections.deque(maxlen=_MOST_SOCKETS)
        self.sockets.append(inode)


class _Starting(NamedTuple):
    started: int
    """Of its process, since a number is used again."""
    vector: bytes
    """Of the program that it replaces."""
    invoked_as: str
    command: str


class Programs:
    """To forget a program only takes its identity away."""

    def __init__(self) -> None:
        self._known = collections.OrderedDict[int, Program]()
        self._starting: dict[int, _Starting] = {}

    def note_exec(self, caller: Caller, vector: bytes, invoked_as: str, command: str) -> None:
        self._starting.pop(caller.pid, None)
        self._starting[caller.pid] = _Starting(caller.lineage.started, vector, invoked_as, command)
        if len(self._starting) > _MOST_STARTING:
            del self._starting[next(iter(self._starting))]

    def is_starting(self, thread: int) -> bool:
        return thread in self._starting

    def note_loading(self, caller: Caller, vector: bytes) -> Program | None:
        """Returns it, if this is the first that is heard of it since an execve that worked."""
        starting = self._starting.get(caller.pid)
        if starting is None or starting.vector == vector or hash(vector) in self._known:
            return None
        del self._starting[caller.pid]
        if starting.started != caller.lineage.started:
            return None
        path = caller.executable
        fault = _fault_in_file(caller, path) or _fault_in_variables(caller.file("environ"))
        program = self._known[hash(vector)] = Program(
            path, starting.command, starting.invoked_as, fault
        )
        if len(self._known) > _MOST_PROGRAMS:
            self._known.popitem(last=False)
        return program

    def of(self, caller: Caller, vector: bytes) -> Program:
        if (known := self._known.get(hash(vector))) is not None:
            self._known.move_to_end(hash(vector))
            return known
        if _is_static(vector):  # it has no loader, and may have forked before any call of ours
            for each in (caller, Caller(caller.lineage.parent)):
                with contextlib.suppress(OSError):
                    if each.file("auxv") == vector and (program := self.note_loading(each, vector)):
                        return program
        starting = self._starting.get(caller.pid)
        return Program(
            caller.executable, starting.command if starting else "", fault="its start was not seen"
        )


def identity_of(program: Program, caller: Caller) -> tuple[list[str], str]:
    """The paths by which a rule may name it, or else why it has none."""
    if not (program.fault or INTERPRETER.fullmatch(os.path.basename(program.path))):
        mapped = map(os.fsdecode, set(_MAPPED_CODE.findall(caller.file("maps"))))
        if foreign := next((path for path in mapped if not _is_protected_file(path)), None):
            program.fault = f"it has loaded {foreign}, which the sandbox can change"
    return ([], program.fault) if program.fault else (_names(program.path), "")


@functools.lru_cache(maxsize=1024)
def _names(path: str) -> list[str]:
    """They are the file's, however it was started, so that no other link gets past a denial."""
    found = os.stat(path)
    names = [path, *filter(_is_protected, _commands().get((found.st_dev, found.st_ino), ()))]
    if helper := _GITS_HELPER.fullmatch(path):  # git leaves its connections to that
        names.append(f"{helper[1]}/bin/git")
    return list(dict.fromkeys(names))[:_MOST_NAMES]


@functools.cache
def _commands() -> dict[tuple[int, int], list[str]]:
    """What is in the image's PATH and the usual folders, by device and inode."""
    by_file = collections.defaultdict(list)
    for folder in filter(_is_protected, {*os.get_exec_path(), *_USUAL_FOLDERS}):
        for path in glob.glob(f"{glob.escape(os.path.normpath(folder))}/*"):
            with contextlib.suppress(OSError):
                found = os.stat(path)
                by_file[found.st_dev, found.st_ino].append(path)
    return by_file


def _fault_in_file(caller: Caller, path: str) -> str:
    if _LOADER.fullmatch(os.path.basename(path)):
        return "it is the loader, which runs any program"
    if _is_protected_file(path) and os.path.samefile(f"/proc/{caller.thread}/exe", path):
        return ""
    return "it is in a place that the sandbox can change"


def _fault_in_variables(environment: bytes) -> str:
    for name, value in _LOADING.findall(b"\0" + environment):
        places = re.split("[:;]", os.fsdecode(value))
        if name in _PRELOADING or not all("$" not in p and _is_protected(p) for p in places):
            return f"it was started with {name.decode()}"
    return ""


@functools.lru_cache(maxsize=4096)
def _is_protected_file(path: str) -> bool:
    return os.path.isfile(path) and _is_protected(path)


def _is_protected(path: str) -> bool:
    """Whether our user can change neither it, nor the way to it."""
    if not path.startswith("/") or ".." in path.split("/"):
        return False
    with contextlib.suppress(OSError):
        steps = {*folders_passed(path), os.path.realpath(path)}
        return not any(step == "/proc" or _is_ours(step) for step in steps)
    return False


def _is_ours(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.getuid() or os.access(path, os.W_OK)
    except FileNotFoundError:  # then the folder above it decides
        return False


def _is_static(vector: bytes) -> bool:
    return (
        dict(struct.iter_unpack("@QQ", vector[: len(vector) // 16 * 16])).get(_LOADER_ADDRESS) == 0
    )
