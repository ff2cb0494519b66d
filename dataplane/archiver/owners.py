"""Whether this process could give a volume's files their owners back, and if not, who could.

Root can, unless the storage forbids it, as EFS access points and NFS with root_squash do. Another
user can make only files of its own, and restic then changes their owners without a word. A save
asks the same question as a restore, so that no volume is deleted that could not come back.
"""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dataplane.archiver import Failure

_MOST_GROUPS = 32
_NOBODY = 65532
_LOST_AND_FOUND = "lost+found"  # root's, on every new ext4 volume


@dataclass
class Owners:
    """Of the files in one volume."""

    users: dict[int, str] = field(default_factory=dict)
    """Each with the path of one of its files."""
    groups: set[int] = field(default_factory=set)
    folder_user: int = 0
    """Who owns the volume's own folder."""
    device: str = ""
    unreadable: str = ""

    def add(self, path: str, user: int, group: int, *, is_device: bool = False) -> None:
        """`path` starts with the volume's name."""
        if not (inside := path.partition("/")[2]):
            self.folder_user = user
        elif inside != _LOST_AND_FOUND:
            self.users.setdefault(user, path)
            self.groups.add(group)
            self.device = path if is_device else self.device


class _NewFile(NamedTuple):
    """What happens to a file that this process makes in a volume."""

    user: int
    group: int
    can_be_given_away: bool


def require_restorable(
    volumes: Path, owners: Callable[[], Mapping[str, Owners]], reason: str, *, adopt: bool
) -> None:
    """`owners` gives them by volume. With `adopt`, one user's files may become this user's."""
    made = {volume.name: _new_file_in(volume) for volume in volumes.glob("*")}
    if all(each.can_be_given_away for each in made.values()):
        return
    limited = {
        name: found
        for name, found in owners().items()
        if name in made and not made[name].can_be_given_away
    }
    for name, found in limited.items():
        _require_own(found, made[name], reason, adopt)
    for name, found in limited.items():
        _require_own_folder(name, found, reason)


def owners_on_disk(volumes: Path) -> dict[str, Owners]:
    found = {volume.name: Owners() for volume in volumes.glob("*")}
    for name, owners in found.items():
        owners.folder_user, pending = (volumes / name).stat().st_uid, [name]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(volumes / folder) as entries:
                    for entry in entries:
                        it, path = entry.stat(follow_symlinks=False), f"{folder}/{entry.name}"
                        is_device = stat.S_ISCHR(it.st_mode) or stat.S_ISBLK(it.st_mode)
                        owners.add(path, it.st_uid, it.st_gid, is_device=is_device)
                        pending += [path] if stat.S_ISDIR(it.st_mode) else []
            except OSError as error:
                owners.unreadable = str(error)
                with contextlib.suppress(OSError):  # its owner could read it
                    it = (volumes / folder).stat()
                    owners.add(folder if "/" in folder else f"{folder}/.", it.st_uid, it.st_gid)
    return found


def _require_own(found: Owners, made: _NewFile, reason: str, adopt: bool) -> None:
    me = os.geteuid()
    limit = "the volume's storage" if me == 0 else "the namespace's Pod Security"
    if found.device or len(found.users) > 1:
        files = ", and ".join(f"{path!r} is user {u}'s" for u, path in [*found.users.items()][:2])
        what = f"{found.device!r} is a device" if found.device else files
        raise Failure(reason, f"{what}. That needs root's rights, which {limit} does not allow")
    for user, path in found.users.items():
        groups = {made.group, os.getegid(), *os.getgroups()}
        is_mine = user == me == made.user and found.groups <= groups
        is_remapped = me != 0 and (made.user != me or (adopt and user != 0))
        if not (is_mine or is_remapped):
            cause = f"{path!r} is user {user}'s, and {limit} does not let user {me} make it again"
            rerun = user and len(found.groups) <= _MOST_GROUPS
            identity = {"user": user, "groups": sorted(found.groups)} if rerun else {}
            raise Failure(reason, cause, **identity)
    if found.unreadable:
        raise Failure(reason, f"some files cannot be read: {found.unreadable}")


def _require_own_folder(name: str, found: Owners, reason: str) -> None:
    """restic sets the owner of the volume's own folder too, and forgives only others than root."""
    if os.geteuid() == 0 and (found.folder_user or not found.users):
        cause = f"the storage of volume {name!r} does not let root set its folder's owner"
        identity = {} if found.users else {"user": found.folder_user or _NOBODY, "groups": []}
        raise Failure(reason, cause, **identity)


def _new_file_in(volume: Path) -> _NewFile:
    me, group = os.geteuid(), os.getegid()
    try:
        with tempfile.TemporaryFile(dir=volume) as file:
            made = os.fstat(file.fileno())
            with contextlib.suppress(OSError):
                os.fchown(file.fileno(), 1 if made.st_uid != 1 else 2, -1)
            return _NewFile(made.st_uid, made.st_gid, os.fstat(file.fileno()).st_uid != made.st_uid)
    except OSError as error:  # a volume that is full says nothing against root
        return _NewFile(me, group, me == 0 and error.errno not in (errno.EACCES, errno.EPERM))
