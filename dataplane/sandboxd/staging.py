"""New content is built under a temporary name, and takes its real one in a single step."""

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from dataplane.sandboxd.root import Place

STAGING_PREFIX = ".sandboxd-staging-"

_NO_REPLACE = 1
_renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


@contextlib.contextmanager
def staged(target: Place) -> Iterator[Place]:
    """An unused name beside `target`. Whatever still has it at the end is removed."""
    draft = target.beside(STAGING_PREFIX + secrets.token_hex(8))
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            remove_tree(draft)


def open_draft(draft: Place) -> BinaryIO:
    """If possible it has no name until `name_draft`, so that a kill leaves nothing behind."""
    try:
        descriptor = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=draft.folder)
    except OSError:  # NFS, for one, has no such files
        descriptor = draft.open(os.O_RDWR | os.O_CREAT | os.O_EXCL)
    return open(descriptor, "w+b")


def name_draft(content: BinaryIO, draft: Place) -> None:
    if draft.stat() is None:
        os.link(f"/proc/self/fd/{content.fileno()}", draft.name, dst_dir_fd=draft.folder)


def rename(source: Place, target: Place, *, replace: bool) -> None:
    if not replace:
        if _rename_unless_taken(source, target):
            return
        if target.stat():
            raise OSError(errno.EEXIST, "")
    os.rename(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)


def remove_tree(place: Place) -> None:
    if is_folder(place.stat()):
        shutil.rmtree(place.name, dir_fd=place.folder)
    else:
        os.unlink(place.name, dir_fd=place.folder)


def copy_tree(source: Place, target: Place) -> None:
    """Links are copied as links. Pipes, sockets and devices are refused."""
    mode = os.stat(source.name, dir_fd=source.folder, follow_symlinks=False).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(
            os.readlink(source.name, dir_fd=source.folder), target.name, dir_fd=target.folder
        )
    elif stat.S_ISDIR(mode):
        os.mkdir(target.name, 0o700, dir_fd=target.folder)
        with source.entered() as old, target.entered() as new:
            for name in os.listdir(old):
                copy_tree(source.child(old, name), target.child(new, name))
            os.fchmod(new, stat.S_IMODE(mode))
    elif stat.S_ISREG(mode):
        with (
            open(source.open(os.O_RDONLY), "rb") as original,
            open(target.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as copy,
        ):
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fchmod(copy.fileno(), stat.S_IMODE(mode))
    else:
        raise OSError(errno.ENXIO, "")


def is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def _rename_unless_taken(source: Place, target: Place) -> bool:
    """False where the system or the file system cannot do that in one step."""
    if _renameat2 is None:
        return False
    old, new = os.fsencode(source.name), os.fsencode(target.name)
    if _renameat2(source.folder, old, target.folder, new, _NO_REPLACE) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS):
        return False
    raise OSError(number, os.strerror(number))
