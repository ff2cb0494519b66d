"""Paths that cannot leave one folder.

A path is walked one name at a time, each opened relative to the last and never through a link.
Links are read and followed here. So a link that is swapped in at any moment leads nowhere.
"""

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dataplane.sandboxd.errors import CallError, Code, concerning, invalid

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_WALK_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_LINKS = 40
_LONGEST_PATH = 4096


class Escape(CallError):
    def __init__(self, path: str) -> None:
        super().__init__(Code.PERMISSION_DENIED, f"{path}: outside the sandbox's root")


class Place(NamedTuple):
    """A name, which need not exist, in an open folder. Use it without following links."""

    folder: int
    name: str
    path: str
    """From the root, with no links in it. The root's own is empty."""

    def stat(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def open(self, flags: int, mode: int = 0o600) -> int:
        # Non-blocking, or opening a named pipe would wait for its other end.
        return os.open(self.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=self.folder)

    def beside(self, name: str) -> "Place":
        return Place(self.folder, name, posixpath.join(posixpath.dirname(self.path), name))

    @contextlib.contextmanager
    def entered(self) -> Iterator[int]:
        descriptor = self.open(FOLDER_FLAGS)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def child(self, entered: int, name: str) -> "Place":
        return Place(entered, name, posixpath.join(self.path, name))


class Root:
    """The folder that the APIs serve. No Place that `locate` gives is outside it."""

    def __init__(self, path: str, aliases: Sequence[str] = ()) -> None:
        """An alias counts only if it leads to the same folder now."""
        self.path = os.path.realpath(path)
        same = [name for name in (self.path, path, *aliases) if os.path.realpath(name) == self.path]
        self._spellings = [_names(posixpath.abspath(name)) for name in same]

    def open(self) -> int:
        """Undoes a `chmod` or an `rmdir` of the root that would shut out every later request."""
        if not os.access(self.path, os.R_OK | os.X_OK):
            with contextlib.suppress(OSError):
                os.makedirs(self.path, exist_ok=True)
                os.chmod(self.path, os.stat(self.path).st_mode | stat.S_IRUSR | stat.S_IXUSR)
        return os.open(self.path, _WALK_FLAGS)

    def absolute(self, path: str) -> str:
        return posixpath.join(self.path, path) if path else self.path

    def as_home(self, path: str) -> str:
        """Absolute, for a path that may start at a home folder, which the root stands for."""
        relative = path[2:] if path == "~" or path.startswith("~/") else path
        return "/" + "/".join(_names(posixpath.join(self.path, relative)))

    def within(self, path: str) -> str | None:
        """An absolute path from the root on, or None if it starts elsewhere."""
        names = _names(path)
        for prefix in self._spellings:
            if names[: len(prefix)] == prefix:
                return "/".join(names[len(prefix) :])
        return None

    def interpret(self, path: str) -> str:
        """An absolute path inside the root means itself. Any other starts at the root."""
        inner = self.within(path) if path.startswith("/") else None
        return path.lstrip("/") if inner is None else inner

    @contextlib.contextmanager
    def locate(
        self, path: str, *, follow: bool = True, make_parents: bool = False
    ) -> Iterator[Place]:
        """`follow` is about a link at the very end. Errors in the block name `path`."""
        if "\0" in path or len(path) > _LONGEST_PATH:
            raise invalid(f"a path has no NUL and at most {_LONGEST_PATH} bytes")
        if posixpath.normpath("/".join(_names(path))).partition("/")[0] == "..":
            raise Escape(path)
        with concerning(path), contextlib.closing(_Walk(self, path, make_parents)) as walk:
            yield walk.finish(follow)


class _Walk:
    def __init__(self, root: Root, path: str, make_parents: bool) -> None:
        self._root, self._asked, self._make_parents = root, path, make_parents
        self._folders = [root.open()]
        self._behind: list[str] = []
        self._ahead = _names(path)
        self._links = 0

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.pop())

    def finish(self, follow: bool) -> Place:
        while self._ahead:
            name = self._ahead.pop(0)
            if name == "..":
                self._go_up()
            elif (self._ahead or follow) and (target := self._link_at(name)):
                self._follow(target)
            elif self._ahead:
                self._go_into(name)
            else:
                return self._place(name)
        return self._place(self._go_up()) if self._behind else Place(self._folders[0], ".", "")

    def _place(self, name: str) -> Place:
        return Place(self._folders[-1], name, "/".join([*self._behind, name]))

    def _link_at(self, name: str) -> str | None:
        try:
            return os.readlink(name, dir_fd=self._folders[-1])
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT):
                return None
            raise

    def _follow(self, target: str) -> None:
        self._links += 1
        if self._links > _MOST_LINKS:
            raise OSError(errno.ELOOP, "")
        if target.startswith("/"):
            if (inner := self._root.within(target)) is None:
                raise Escape(self._asked)
            target = inner
            while self._behind:
                self._go_up()
        self._ahead[:0] = _names(target)

    def _go_into(self, name: str) -> None:
        making = self._make_parents and ".." not in self._ahead
        if making:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=self._folders[-1])
        try:
            self._folders.append(os.open(name, _WALK_FLAGS, dir_fd=self._folders[-1]))
        except NotADirectoryError:
            if making:
                raise CallError(
                    Code.CONFLICT, f"{self._asked}: {name} is not a directory"
                ) from None
            raise
        self._behind.append(name)

    def _go_up(self) -> str:
        """Back along the way that we came: the real `..` of a moved folder may be anywhere."""
        if not self._behind:
            raise Escape(self._asked)
        os.close(self._folders.pop())
        return self._behind.pop()


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]
