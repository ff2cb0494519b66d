"""Moves an image's home folder into the workspace, so that what is installed there lasts."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from dataplane.sandboxd import procfs
from dataplane.sandboxd.commands import is_writable
from dataplane.sandboxd.files import STAGING_PREFIX
from dataplane.sandboxd.root import Root

_NAME = ".home"
# Such as a toolchain, which would slow the start and fill the volume.
_LARGEST_COPY_BYTES = 64 * 2**20


def with_home_in(root: Root, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables for commands. The new home starts as a copy of the image's."""
    old, new = Path(variables.get("HOME", "/")), Path(root.path, _NAME)
    volumes = procfs.mount_points() - {"/"}
    has_volume = any(old.is_relative_to(v) or Path(v).is_relative_to(old) for v in volumes)
    if has_volume or Path(root.path).is_relative_to(old) or not is_writable(str(old)):
        return dict(variables)
    try:
        if not new.is_dir():
            _copy(old, new)
    except OSError as error:
        print(f"sandboxd: the home folder stays outside the volume: {error}", file=sys.stderr)
        return dict(variables)
    moved = {"HOME": str(new)}
    if "PATH" in variables:
        search = variables["PATH"].split(":")
        inside = (Path(each) for each in search if Path(each).is_relative_to(old))
        moved["PATH"] = ":".join([*(str(new / each.relative_to(old)) for each in inside), *search])
    return {**variables, **moved}


def _copy(old: Path, new: Path) -> None:
    draft = new.with_name(STAGING_PREFIX + _NAME)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)
    try:
        for entry in old.iterdir():
            if _is_large(entry):
                (draft / entry.name).symlink_to(entry)
            elif entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, draft / entry.name, symlinks=True)
            else:
                shutil.copy2(entry, draft, follow_symlinks=False)
        draft.rename(new)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_large(entry: Path) -> bool:
    size = entry.lstat().st_size
    for folder, _, names in () if entry.is_symlink() else os.walk(entry):
        size += sum(Path(folder, name).lstat().st_size for name in names)
        if size > _LARGEST_COPY_BYTES:
            break
    return size > _LARGEST_COPY_BYTES
