"""The names of an imported image, when `ctr` is containerd 2's, which does not print them."""

import json
import tarfile

import pytest

from envtest.node.images import import_image

STORED = "docker.io/library/mine:1 example.com/a/b:2 localhost/pause:dev sha256:00"
NAME = "io.containerd.image.name"


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"manifest.json": [{"RepoTags": ["mine:1"]}]}, ["docker.io/library/mine:1"]),
        ({"./manifest.json": [{"RepoTags": None}]}, []),
        (
            {"index.json": {"manifests": [{"annotations": {NAME: "example.com/a/b:2"}}, {}]}},
            ["example.com/a/b:2"],
        ),
    ],
)
async def test_they_come_from_the_archive(tmp_path, files, names):
    (ctr := tmp_path / "ctr").write_text(f'#!/bin/sh\n[ "$6" = list ] && echo {STORED}; exit 0\n')
    ctr.chmod(0o755)
    with tarfile.open(tmp_path / "image.tar", "w") as archive:
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
            archive.add(tmp_path / name, name)
    assert await import_image(ctr, "socket", tmp_path / "image.tar") == names
