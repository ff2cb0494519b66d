"""Replaces all of the workspace's files with others, so that a kill leaves the old or the new.

The new ones are put in a staging folder first. Each step of the swap then shows in that folder's
names, and the next start finishes a swap that was cut short. Every method blocks.
"""

import contextlib
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dataplane.sandboxd import procfs
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.files import STAGING_PREFIX, remove_tree
from dataplane.sandboxd.root import Root

_TRASH = f"{STAGING_PREFIX}trash-"
_LOST_AND_FOUND = "lost+found"  # root's, on every new ext4 volume


class Replacement:
    def __init__(self, root: Root) -> None:
        self._root, self._top = root, Path(root.path)
        self._staging = self._top / f"{STAGING_PREFIX}copy"
        self.staged = self._staging / "new"
        self._old, self._incoming = self._staging / "old", self._staging / "incoming"

    def foreign(self) -> list[str]:
        """What lies in the workspace but is no part of it, such as another volume."""
        mounts = (Path(each) for each in procfs.mount_points())
        inside = (m.relative_to(self._top) for m in mounts if self._top in m.parents)
        return [_LOST_AND_FOUND, *map(str, inside)]

    def begin(self) -> None:
        self.settle()
        for path in self.foreign():
            if "/" in path:  # it would move with its parent, and be emptied with it
                cause = (
                    f"another volume is mounted at {self._top / path}, below a folder of its own"
                )
                raise CallError(Code.FAILED_PRECONDITION, f"its files cannot be replaced: {cause}")
        self._staging.mkdir(mode=0o700)
        self.staged.mkdir()

    def swap(self) -> None:
        self._old.mkdir()
        self.settle()

    def settle(self) -> None:
        """Finish a swap that has begun, or else discard what was staged."""
        os.close(self._root.open())
        if not self._staging.exists():
            return
        if self._old.exists() and self.staged.exists():
            self._move_out()
        if self._incoming.exists():
            self._incoming.chmod(0o700)
            coming = self._names_in(self._incoming)
            if in_the_way := [name for name in coming if os.path.lexists(self._top / name)]:
                _move(in_the_way, self._top, Path(tempfile.mkdtemp(dir=self._staging)))
            _move(coming, self._incoming, self._top)
        self._discard()

    def empty_trash(self) -> None:
        for path in self._top.glob(f"{_TRASH}*"):
            with contextlib.suppress(CallError), self._root.locate(path.name, follow=False) as it:
                remove_tree(it)

    def _move_out(self) -> None:
        try:
            _move(self._names_in(self._top), self._top, self._old)
        except OSError:  # another user's folder, for one
            _move(self._names_in(self._old), self._old, self._top)
            self._discard()
            raise
        self.staged.rename(self._incoming)

    def _discard(self) -> None:
        self._staging.rename(self._top / f"{_TRASH}{secrets.token_hex(4)}")

    def _names_in(self, folder: Path) -> list[str]:
        foreign = self.foreign()
        return [n for n in os.listdir(folder) if not (n in foreign or n.startswith(STAGING_PREFIX))]


def settle_or_warn(root: Root) -> None:
    try:
        Replacement(root).settle()
    except (OSError, CallError) as error:
        print(f"sandboxd: cannot finish replacing the files: {error}", file=sys.stderr)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        mode = (source / name).lstat().st_mode
        # A folder that gets a new parent must be writable.
        if locked := stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
            (source / name).chmod(mode | stat.S_IWUSR)
        (source / name).rename(target / name)
        if locked:
            (target / name).chmod(mode)
