"""Paths stay inside the root."""

import ctypes
import threading

from dataplane.sandboxd.errors import CallError
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.root import Root


def test_a_link_that_is_swapped_in_meanwhile_leads_nowhere(tmp_path):
    root, elsewhere = tmp_path / "root", tmp_path / "elsewhere"
    for folder, text in ((root / "box", "mine"), (elsewhere, "secret")):
        folder.mkdir(parents=True)
        (folder / "file").write_text(text)
    (root / "link").symlink_to(elsewhere)
    files, done, seen = Files(Root(str(root))), threading.Event(), set()

    def swap():
        names, exchange = (bytes(root / "box"), bytes(root / "link")), 2
        while not done.is_set():
            ctypes.CDLL(None).renameat2(-1, names[0], -1, names[1], exchange)

    (swapper := threading.Thread(target=swap)).start()
    try:
        for _ in range(1000):
            try:
                with files.reading("box/file") as file:
                    seen.add(file.read())
                files.make_folder("box/made", False, None)
            except CallError:
                seen.add("refused")
    finally:
        done.set()
        swapper.join()
    assert seen == {b"mine", "refused"}
    assert [path.name for path in elsewhere.rglob("*")] == ["file"]


def test_an_alias_of_the_root_counts_only_if_it_leads_there(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "app").symlink_to("root")
    root = Root(f"{tmp_path}/root", aliases=[f"{tmp_path}/app", f"{tmp_path}/other"])
    assert [root.within(f"{tmp_path}/{name}/a") for name in ("app", "other")] == ["a", None]
