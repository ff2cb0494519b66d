"""What the APIs do to files.

New content is built under a temporary name, and takes its real one in a single step.
"""

import contextlib
import ctypes
import errno
import os
import posixpath
import secrets
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

from dataplane.sandboxd.errors import CallError, Code, concerning, invalid
from dataplane.sandboxd.root import Place, Root

Disposition: TypeAlias = Literal["replace", "create", "append"]

DEFAULT_MODE = 0o644
STAGING_PREFIX = ".sandboxd-staging-"

_LATEST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_NO_REPLACE = 1
_renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


class Entry(NamedTuple):
    name: str
    status: os.stat_result
    """Of the target, if it is a link."""
    is_link: bool

    @property
    def type(self) -> str:
        return "directory" if is_folder(self.status) else "file"

    @property
    def modified(self) -> datetime:
        return datetime.fromtimestamp(min(max(self.status.st_mtime, 0), _LATEST_TIME), UTC)


class Files:
    """Reads and writes inside the root. Every method blocks, so call it with `in_thread`."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self._appending = threading.Lock()

    def stat(self, path: str) -> os.stat_result | None:
        try:
            with self.root.locate(path) as place:
                return place.stat()
        except CallError as error:
            if error.code is Code.NOT_FOUND:
                return None
            raise

    def entry(self, place: Place) -> Entry | None:
        """None for a link that is broken or leads outside."""
        status = place.stat()
        is_link = status is not None and stat.S_ISLNK(status.st_mode)
        if is_link:
            try:
                status = self.stat(place.path)
            except CallError:
                return None
        return status and Entry(place.name, status, is_link)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[BinaryIO]:
        """A file with no name, on the root's disk."""
        with self.root.locate("") as root, staged(root) as draft:
            descriptor = draft.open(os.O_RDWR | os.O_CREAT | os.O_EXCL)
        with concerning("the upload"), open(descriptor, "w+b") as file:
            yield file

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[BinaryIO]:
        with self.root.locate(path) as place, _open_regular(place, os.O_RDONLY, "rb") as file:
            yield file

    @contextlib.contextmanager
    def writing(
        self, path: str, mode: int | None, disposition: Disposition = "replace"
    ) -> Iterator[Callable[[bytes], object]]:
        """The file changes only if the block ends well. With no `mode` it keeps its own."""
        with self.root.locate(path, make_parents=True) as target, staged(target) as draft:
            old = target.stat()
            if is_folder(old):
                raise OSError(errno.EISDIR, "")
            if old and disposition == "create":
                raise _taken(path)
            with open_draft(draft) as content:
                yield content.write
                content.flush()
                if disposition == "append":
                    self._append(content, target, DEFAULT_MODE if mode is None else mode)
                    return
                kept = stat.S_IMODE(old.st_mode) if old else DEFAULT_MODE
                os.fchmod(content.fileno(), kept if mode is None else mode)
                os.fsync(content.fileno())  # some file systems report a full disk only now
                name_draft(content, draft)
            try:
                rename(draft, target, replace=disposition == "replace")
            except FileExistsError:
                raise _taken(path) from None

    def make_folder(self, path: str, parents: bool, mode: int | None) -> None:
        with self.root.locate(path, make_parents=parents) as place:
            try:
                os.mkdir(place.name, 0o755 if mode is None else mode, dir_fd=place.folder)
            except FileExistsError:
                if not is_folder(place.stat()):
                    raise

    def unlock(self, folder: str) -> None:
        with self.root.locate(folder) as place:
            _unlock(place)

    def make_link(self, path: str, target: str) -> None:
        with self._replacing(path) as draft:
            os.symlink(target, draft.name, dir_fd=draft.folder)

    def make_hard_link(self, path: str, existing: str) -> None:
        with self.root.locate(existing) as old, self._replacing(path) as draft:
            os.link(
                old.name,
                draft.name,
                src_dir_fd=old.folder,
                dst_dir_fd=draft.folder,
                follow_symlinks=False,
            )

    def make_pipe(self, path: str) -> None:
        with self._replacing(path) as draft:
            os.mkfifo(draft.name, 0o600, dir_fd=draft.folder)

    def set_attributes(self, path: str, mode: int | None, modified: float) -> None:
        with self.root.locate(path) as place, contextlib.ExitStack() as opened:
            with contextlib.suppress(OverflowError, ValueError):  # a time that no disk can hold
                os.utime(
                    place.name, (modified, modified), dir_fd=place.folder, follow_symlinks=False
                )
            if mode is not None:  # by descriptor, since chmod(2) would follow a link
                opened.callback(os.close, descriptor := place.open(os.O_RDONLY))
                os.fchmod(descriptor, mode)

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[Place]:
        with (
            self.root.locate(path, follow=False, make_parents=True) as place,
            staged(place) as draft,
        ):
            yield draft
            rename(draft, place, replace=True)

    def delete(self, path: str, recursive: bool) -> None:
        """A link is deleted, never its target. The root is only emptied."""
        with self.root.locate(path, follow=False) as place:
            if not place.path:
                self._empty(place, recursive)
            elif recursive or not is_folder(place.stat()):
                remove_tree(place)
            else:
                os.rmdir(place.name, dir_fd=place.folder)

    def move(self, source: str, destination: str, overwrite: bool) -> None:
        with self._transfer(source, destination, overwrite, follow=False) as (old, new):
            try:
                rename(old, new, replace=overwrite)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                _copy_whole(old, new, overwrite)
                remove_tree(old)

    def copy(self, source: str, destination: str, overwrite: bool) -> None:
        with self._transfer(source, destination, overwrite, follow=True) as (old, new):
            _copy_whole(old, new, overwrite)

    @contextlib.contextmanager
    def _transfer(
        self, source: str, destination: str, overwrite: bool, follow: bool
    ) -> Iterator[tuple[Place, Place]]:
        with self.root.locate(source, follow=follow) as old:
            if (moving := old.stat()) is None:
                raise OSError(errno.ENOENT, "")
            _require_outside(old.path, posixpath.normpath(destination))  # before parents are made
            with self.root.locate(destination, follow=False, make_parents=True) as new:
                _require_outside(old.path, new.path)
                if (there := new.stat()) and not overwrite:
                    raise OSError(errno.EEXIST, "")
                if there and (is_folder(there) or is_folder(moving)):
                    message = f"{destination}: only a file can replace a file"
                    raise CallError(Code.CONFLICT, message)
                if there and stat.S_ISLNK(moving.st_mode) and self._leads_to(old, there):
                    raise CallError(
                        Code.CONFLICT, f"{source}: a link cannot replace its own target"
                    )
                yield old, new

    def _leads_to(self, link: Place, file: os.stat_result) -> bool:
        entry = self.entry(link)
        return entry is not None and os.path.samestat(entry.status, file)

    def _append(self, addition: BinaryIO, target: Place, mode: int) -> None:
        addition.seek(0)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with self._appending, _open_regular(target, flags, "ab", mode) as file:
            size = file.tell()
            try:
                # A buffer of its own, so that none of it is written after the truncation.
                with open(file.fileno(), "ab", closefd=False) as buffered:
                    shutil.copyfileobj(addition, buffered)
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def _empty(self, root: Place, recursive: bool) -> None:
        if not recursive:
            raise CallError(Code.CONFLICT, "emptying the root needs recursive=true")
        with root.entered() as folder:
            for name in os.listdir(folder):
                if name != "lost+found":  # a volume's own, which only its administrator can remove
                    remove_tree(root.child(folder, name))


def _open_regular(place: Place, flags: int, how: Literal["rb", "ab"], mode: int = 0) -> BinaryIO:
    descriptor = place.open(flags, mode)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise invalid(f"{place.path or '.'}: not a regular file")
    return open(descriptor, how, buffering=0)


def _copy_whole(source: Place, target: Place, overwrite: bool) -> None:
    with staged(target) as draft:
        copy_tree(source, draft)
        rename(draft, target, replace=overwrite)


def _require_outside(source: str, destination: str) -> None:
    if not source or destination.startswith(f"{source}/"):
        raise invalid(f"{source or '.'}: cannot be put inside itself")


def _taken(path: str) -> CallError:
    return CallError(Code.FAILED_PRECONDITION, f"{path}: exists already")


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
        try:
            shutil.rmtree(place.name, dir_fd=place.folder)
        except PermissionError:  # a Go module cache, for one, is made of read-only folders
            _unlock_tree(place)
            shutil.rmtree(place.name, dir_fd=place.folder)
    else:
        os.unlink(place.name, dir_fd=place.folder)


def _unlock_tree(folder: Place) -> None:
    _unlock(folder)
    with folder.entered() as inside:
        for name in os.listdir(inside):
            if is_folder((child := folder.child(inside, name)).stat()):
                _unlock_tree(child)


def _unlock(folder: Place) -> None:
    """Give its owner every right to it, if we are that."""
    descriptor = folder.open(os.O_PATH | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):
            os.chmod(f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_mode | stat.S_IRWXU)
    finally:
        os.close(descriptor)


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
