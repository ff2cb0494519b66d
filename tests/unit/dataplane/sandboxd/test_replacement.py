"""Swapping the workspace's files, however it is cut short, and moving the home folder there."""

import itertools
import os
from pathlib import Path

import pytest

from dataplane.sandboxd import procfs
from dataplane.sandboxd.errors import CallError
from dataplane.sandboxd.home import with_home_in
from dataplane.sandboxd.replacement import Replacement
from dataplane.sandboxd.root import Root

OLD = {"both": "old", "gone/in": "old", "lost+found/x": "stays"}
NEW = {"both": "new", "added/in": "new"}


class Killed(BaseException):
    pass


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def staged(folder):
    write(folder, OLD)
    (replacement := Replacement(Root(str(folder)))).begin()
    write(replacement.staged, NEW)
    return replacement


def restart(folder):
    (replacement := Replacement(Root(str(folder)))).settle()
    replacement.empty_trash()
    return read(folder)


def test_a_kill_at_any_rename_is_made_good(tmp_path, monkeypatch):
    rename = Path.rename
    for fatal in itertools.count():
        replacement, calls = staged(tmp_path / str(fatal)), itertools.count()

        def dying(path, target, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise Killed
            return rename(path, target)

        with monkeypatch.context() as patched:
            patched.setattr(Path, "rename", dying)
            try:
                replacement.swap()
            except Killed:
                pass
            else:
                break
        assert restart(tmp_path / str(fatal)) == NEW | {"lost+found/x": "stays"}
    assert fatal == 6


def test_what_was_only_staged_is_discarded(tmp_path):
    staged(tmp_path)
    assert restart(tmp_path) == OLD


def test_an_entry_that_cannot_move_leaves_the_old_files(tmp_path, monkeypatch):
    replacement, rename, moved = staged(tmp_path), Path.rename, []

    def refusing_the_second(path, target):
        if len(moved) == 1 and path.parent == tmp_path and path.name in ("both", "gone"):
            raise PermissionError
        moved.append(path)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", refusing_the_second)
    with pytest.raises(PermissionError):
        replacement.swap()
    assert restart(tmp_path) == OLD


def test_other_volumes_are_left_alone(tmp_path, monkeypatch):
    mounts = {"/", str(tmp_path), str(tmp_path / "gone")}
    monkeypatch.setattr(procfs, "mount_points", lambda: mounts)
    staged(tmp_path).swap()
    assert restart(tmp_path)["gone/in"] == "old"
    mounts.add(str(tmp_path / "added/below"))
    with pytest.raises(CallError, match="another volume is mounted"):
        Replacement(Root(str(tmp_path))).begin()


def test_the_home_folder_is_copied_once_and_what_is_large_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "mount_points", lambda: {"/"})
    old, root = tmp_path / "home", tmp_path / "workspace"
    write(old, {".profile": "image's", ".local/bin/tool": "small", ".rustup/rustc": ""})
    os.truncate(old / ".rustup/rustc", 65 * 2**20)
    root.mkdir()
    given = {"HOME": str(old), "PATH": f"{old}/.local/bin:/bin"}
    moved = with_home_in(Root(str(root)), given)
    assert moved == {"HOME": f"{root}/.home", "PATH": f"{root}/.home/.local/bin:{given['PATH']}"}
    assert (root / ".home/.rustup").readlink() == old / ".rustup"
    (root / ".home/.profile").write_text("user's")
    assert with_home_in(Root(str(root)), given) == moved
    assert (root / ".home/.profile").read_text() == "user's"
    monkeypatch.setattr(procfs, "mount_points", lambda: {"/", str(old / ".ssh")})
    assert with_home_in(Root(str(root)), given) == given


def test_what_was_made_after_a_swap_was_cut_short_gives_way(tmp_path):
    write(tmp_path, {".sandboxd-staging-copy/incoming/added/in": "new", "added/other": "late"})
    assert restart(tmp_path) == {"added/in": "new"}
