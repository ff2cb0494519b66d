"""The names of an imported image, when `ctr` is containerd 2's, which does not print them."""

import json
import tarfile

import pytest

from api import SetupError
from envtest.node.images import import_image

STORED = "docker.io/library/mine:1 example.com/a/b:2 localhost/pause:dev sha256:00"
NAME, REF = "io.containerd.image.name", "org.opencontainers.image.ref.name"


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"manifest.json": [{"RepoTags": ["mine:1"]}]}, ["docker.io/library/mine:1"]),
        ({"index.json": {"manifests": [{"annotations": {REF: "a/b:2"}}]}}, ["docker.io/a/b:2"]),
        (
            {"index.json": {"manifests": [{"annotations": {NAME: "example.com/a/b:2"}}, {}]}},
            ["example.com/a/b:2"],
        ),
    ],
)
@pytest.mark.parametrize("mode", ["w", "w:gz"])
async def test_they_come_from_the_archive(tmp_path, files, names, mode):
    assert await imported(tmp_path, files, mode) == names


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"./manifest.json": [{"RepoTags": None}]}, "has no name"),
        ({"index.json": {"manifests": [{"annotations": {REF: "latest"}}]}}, "only the tag"),
        ({"etc": {}}, "not an export"),
    ],
)
async def test_an_archive_that_no_pod_could_use_is_refused(tmp_path, files, cause):
    with pytest.raises(SetupError, match=cause):
        await imported(tmp_path, files, "w")


async def imported(tmp_path, files, mode):
    (ctr := tmp_path / "ctr").write_text(f'#!/bin/sh\n[ "$6" = list ] && echo {STORED}; exit 0\n')
    ctr.chmod(0o755)
    with tarfile.open(tmp_path / "image.tar", mode) as archive:
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
            archive.add(tmp_path / name, name)
    return await import_image(ctr, "socket", tmp_path / "image.tar")
