"""Changes to the files of a folder, from inotify."""

import collections
import contextlib
import errno
import itertools
import os
import posixpath
import re
from collections.abc import AsyncIterator, Iterator
from enum import IntEnum
from typing import ClassVar, NamedTuple

from asyncinotify import Event, Inotify, Mask, Watch

from dataplane.sandboxd.errors import CallError, Code, concerning, invalid
from dataplane.sandboxd.file_threads import in_thread
from dataplane.sandboxd.files import STAGING_PREFIX, is_folder
from dataplane.sandboxd.root import Place, Root


class Kind(IntEnum):
    CREATE = 1
    WRITE = 2
    REMOVE = 3
    RENAME = 4
    CHMOD = 5
    ERROR = 6


class Change(NamedTuple):
    kind: Kind
    path: str
    error: str = ""
    is_upload: bool = False
    """The file came whole, from an API of ours."""


_KINDS = {
    Mask.CREATE: Kind.CREATE,
    Mask.MOVED_TO: Kind.CREATE,
    Mask.MODIFY: Kind.WRITE,
    Mask.DELETE: Kind.REMOVE,
    Mask.MOVED_FROM: Kind.RENAME,
    Mask.ATTRIB: Kind.CHMOD,
}
_ITSELF = Mask.DELETE_SELF | Mask.MOVE_SELF
_WANTED = Mask(sum(_KINDS)) | _ITSELF | Mask.EXCL_UNLINK
_EVENTS_AT_ONCE = 256
_MOST_FOLDERS = 50_000  # of all watchers together
_MOST_FOUND = 10_000  # reported for a folder that arrives full
_LOST = "changes came too fast, and some were lost"


class Watcher:
    """One caller's watch. If it loses changes, it says so in an ERROR event."""

    _open: ClassVar[list["Watcher"]] = []

    def __init__(self, root: Root, recursive: bool) -> None:
        self._root = root
        self._recursive = recursive
        self._folders: dict[Watch | None, str] = {}
        self.top = ""
        self._staged_move = 0
        with concerning("starting a watch"):
            self._inotify = Inotify(cache_size=_EVENTS_AT_ONCE)
        self._open.append(self)

    def close(self) -> None:
        self._open.remove(self)
        self._inotify.close()

    def begin(self, path: str) -> None:
        """Blocks."""
        with self._root.locate(path) as place:
            if (status := place.stat()) and not is_folder(status):
                raise invalid(f"{path}: not a directory")
            self.top = place.path
            collections.deque(self._cover(place), maxlen=0)

    async def changes(self) -> AsyncIterator[Change]:
        """Ends when the folder is removed or moved."""
        async for event in self._inotify:
            folder = self._folders.get(event.watch)
            if Mask.Q_OVERFLOW in event:
                yield Change(Kind.ERROR, self.top, _LOST)
            elif folder == self.top and event.mask & _ITSELF:
                yield Change(Kind.ERROR, folder, "the watched directory was removed")
                return
            elif Mask.IGNORED in event:
                self._folders.pop(event.watch, None)
            elif _is_staging(event):
                self._staged_move = event.cookie or self._staged_move
            elif folder is not None and event.name:
                for change in await self._follow(event, posixpath.join(folder, event.name)):
                    yield change

    async def _follow(self, event: Event, path: str) -> list[Change]:
        is_upload = bool(event.cookie) and event.cookie == self._staged_move
        changes = [
            Change(kind, path, is_upload=is_upload)
            for mask, kind in _KINDS.items()
            if mask in event
        ]
        if self._recursive and Mask.ISDIR in event:
            if Mask.MOVED_FROM in event:
                self._uncover(path)
            elif event.mask & (Mask.CREATE | Mask.MOVED_TO):
                changes += await in_thread(self._cover_new, path)
        return changes

    def _cover_new(self, path: str) -> list[Change]:
        """Its first files may have come before its watch did."""
        try:
            with self._root.locate(path, follow=False) as place:
                found = self._cover(place)
                changes = [Change(Kind.CREATE, p) for p in itertools.islice(found, _MOST_FOUND)]
                lost = collections.deque(found, maxlen=1)
                return [*changes, Change(Kind.ERROR, path, _LOST)] if lost else changes
        except CallError as error:
            gone = error.code is Code.NOT_FOUND
            return [] if gone else [Change(Kind.ERROR, path, error.message)]

    def _cover(self, place: Place) -> Iterator[str]:
        """Watch a folder and, if recursive, those below it. Yield what is in them."""
        if sum(len(watcher._folders) for watcher in tuple(self._open)) >= _MOST_FOLDERS:
            message = f"{place.path}: {_MOST_FOLDERS} directories are being watched already"
            raise CallError(Code.RESOURCE_EXHAUSTED, message)
        with place.entered() as folder:
            try:
                # By the open folder, which no link can redirect.
                watch = self._inotify.add_watch(f"/proc/self/fd/{folder}", _WANTED)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    message = f"{place.path}: the node's limit on watched directories is reached"
                    raise CallError(Code.RESOURCE_EXHAUSTED, message) from None
                raise
            self._folders[watch] = place.path
            if self._recursive:
                yield from self._cover_children(place, folder)

    def _cover_children(self, place: Place, folder: int) -> Iterator[str]:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(STAGING_PREFIX):
                    continue
                child = place.child(folder, entry.name)
                yield child.path
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    yield from self._cover(child)

    def _uncover(self, path: str) -> None:
        for watch, folder in list(self._folders.items()):
            if watch and f"{folder}/".startswith(f"{path}/"):
                del self._folders[watch]
                with contextlib.suppress(OSError):  # it has been deleted since
                    self._inotify.rm_watch(watch)


def _is_staging(event: Event) -> bool:
    """The kernel calls a file that has no name yet # and its inode's number."""
    name = str(event.name)
    unnamed = re.fullmatch("#[0-9]+", name) and Mask.ATTRIB in event
    return bool(unnamed) or name.startswith(STAGING_PREFIX)
