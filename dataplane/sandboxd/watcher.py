"""Changes to the files of a folder, from inotify."""

import contextlib
import errno
import os
import posixpath
from collections.abc import AsyncIterator, Iterator
from enum import IntEnum
from typing import NamedTuple

from asyncinotify import Event, Inotify, Mask, Watch

from dataplane.sandboxd.errors import Code, Refused, concerning
from dataplane.sandboxd.root import Place, Root
from dataplane.sandboxd.staging import STAGING_PREFIX, is_folder
from dataplane.sandboxd.threads import in_thread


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


class Watcher:
    def __init__(self, root: Root, recursive: bool) -> None:
        self._root = root
        self._recursive = recursive
        self._folders: dict[Watch | None, str] = {}
        self._top = ""
        with concerning("starting a watch"):
            self._inotify = Inotify(cache_size=_EVENTS_AT_ONCE)

    def close(self) -> None:
        self._inotify.close()

    def begin(self, path: str) -> None:
        """Blocks."""
        with self._root.locate(path) as place:
            if (status := place.stat()) and not is_folder(status):
                raise Refused(Code.INVALID_ARGUMENT, f"{path}: not a directory")
            self._top = place.path
            self._cover(place)

    async def changes(self) -> AsyncIterator[Change]:
        """Ends when the folder is removed or moved."""
        async for event in self._inotify:
            folder = self._folders.get(event.watch)
            if Mask.Q_OVERFLOW in event:
                yield Change(Kind.ERROR, self._top, "changes came too fast, and some were lost")
            elif folder == self._top and event.mask & _ITSELF:
                yield Change(Kind.ERROR, folder, "the watched directory was removed")
                return
            elif Mask.IGNORED in event:
                self._folders.pop(event.watch, None)
            elif folder is not None and event.name and not _is_staging(event):
                for change in await self._follow(event, posixpath.join(folder, event.name)):
                    yield change

    async def _follow(self, event: Event, path: str) -> list[Change]:
        changes = [Change(kind, path) for mask, kind in _KINDS.items() if mask in event]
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
                return [Change(Kind.CREATE, found) for found in self._cover(place)]
        except Refused as refusal:
            gone = refusal.code is Code.NOT_FOUND
            return [] if gone else [Change(Kind.ERROR, path, refusal.message)]

    def _cover(self, place: Place) -> list[str]:
        """Watch a folder and, if recursive, those below it. Return what is in them."""
        with place.entered() as folder:
            try:
                # By the open folder, which no link can redirect.
                watch = self._inotify.add_watch(f"/proc/self/fd/{folder}", _WANTED)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    message = f"{place.path}: the node's limit on watched directories is reached"
                    raise Refused(Code.RESOURCE_EXHAUSTED, message) from None
                raise
            self._folders[watch] = place.path
            return list(self._cover_children(place, folder)) if self._recursive else []

    def _cover_children(self, place: Place, folder: int) -> Iterator[str]:
        for name in os.listdir(folder):
            if not name.startswith(STAGING_PREFIX):
                child = place.child(folder, name)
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
    return str(event.name).startswith(STAGING_PREFIX)
