"""Confine this process, and all that it starts, to some paths."""

import contextlib
import ctypes
import errno
import os
import posixpath
import site
import stat
import struct
import sys
from collections.abc import Iterator, Sequence

import msgspec

from api.sandboxd import OLDEST_LANDLOCK

# The same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 13, 1 << 14
_EVERYTHING = (1 << 15) - 1
_READING = _EXECUTE | _READ_FILE | _READ_FOLDER
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_DEVICES = tuple(
    f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
)
_MOST_LINKS = 40
_FIRST_TO_MOVE_FILES = 2

_libc = ctypes.CDLL(None, use_errno=True)


class Rules(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    read_only: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    best_effort: bool = False

    def __post_init__(self) -> None:
        for path in (*self.read_only, *self.writable):
            if not path.startswith("/") or "\0" in path:
                raise ValueError(f"{path!r} is not an absolute path")


class NoLandlock(Exception):
    pass


class Unenforceable(Exception):
    pass


def confine(rules: Rules) -> None:
    """Call before any thread starts: it binds only the caller, and what that starts later."""
    _require_landlock(OLDEST_LANDLOCK)
    writable = _trusted(rules.writable)
    for path in rules.read_only:
        if holder := _writable_on_the_way(path, writable):
            raise Unenforceable(f"{path} cannot be read-only, as it is within {holder}")
    planted = site.ENABLE_USER_SITE and _writable_on_the_way(site.getusersitepackages(), writable)
    if planted:
        raise Unenforceable(
            f"code left in {planted} would run before them; start it with python -I"
        )
    own_code = [sys.prefix, sys.base_prefix, *filter(os.path.isabs, sys.path)]
    needed = [p for p in (*own_code, "/proc") if not _writable_on_the_way(p, writable)]
    readable = [(path, _READING) for path in (*rules.read_only, *needed)]
    _restrict(_EVERYTHING, [*readable, *((path, _EVERYTHING) for path in (*writable, *_DEVICES))])


def close_other_processes(top_folders: Sequence[str]) -> None:
    """What the calling thread starts cannot write to /proc/PID/mem, nor trace what it did not."""
    _require_landlock(_FIRST_TO_MOVE_FILES)
    rights = _WRITE_FILE | _MOVE_BETWEEN_FOLDERS
    real = {os.path.realpath(each) for each in top_folders}
    _restrict(rights, [(path, rights) for path in real if path.split("/")[1] not in ("", "proc")])


def _restrict(handled: int, allowed: Sequence[tuple[str, int]]) -> None:
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    try:
        for path, rights in allowed:
            _allow(ruleset, path, rights)
        _libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _require_landlock(oldest: int) -> None:
    try:
        version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError as error:
        raise NoLandlock(f"this kernel or runtime has no Landlock ({error.strerror})") from None
    if version < oldest:
        linux = "6.2" if oldest == OLDEST_LANDLOCK else "5.19"
        raise NoLandlock(
            f"Landlock is at version {version}, and {oldest} (Linux {linux}) is needed"
        )


def _trusted(writable: Sequence[str]) -> list[str]:
    """Real paths. One that is reached through another adds nothing, unless code that ran earlier
    has put a link to elsewhere in its place."""
    real = [os.path.realpath(path) for path in writable]
    outermost = [path for path in writable if not set(folders_passed(path)) & (set(real) - {"/"})]
    for path in outermost:
        try:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path)
        except OSError as error:
            print(
                f"sandboxd: cannot make the writable folder {path}: {error.strerror}",
                file=sys.stderr,
            )
    return [os.path.realpath(path) for path in outermost]


def _writable_on_the_way(path: str, writable: Sequence[str]) -> str | None:
    steps = {*folders_passed(path), os.path.realpath(path)}
    return next((folder for folder in writable if folder in steps), None)


def folders_passed(path: str) -> Iterator[str]:
    """Each real folder in which a name is looked up on the way to `path`."""
    here, ahead, links = "/", path.split("/"), 0
    while ahead:
        if (name := ahead.pop(0)) in ("", "."):
            continue
        yield here
        step = posixpath.normpath(posixpath.join(here, name))
        if not os.path.islink(step):
            here = step
        elif (links := links + 1) > _MOST_LINKS:
            return
        else:
            target = os.readlink(step)
            here, ahead = "/" if target.startswith("/") else here, [*target.split("/"), *ahead]


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP):
            return  # then it is not allowed
        raise
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FOR_FILES
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _call(number: int, *arguments: int | bytes | None) -> int:
    widened = (ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))
    if (result := int(_libc.syscall(*widened))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
