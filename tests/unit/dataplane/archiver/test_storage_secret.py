"""How the archiver reads its Secret."""

import pytest

from dataplane.archiver import Failure
from dataplane.archiver.storage import read_storage


def mounted(folder, **changes):
    given = {"url": "https://s3.test/b/p/", "accessKeyId": "i", "secretAccessKey": "k"}
    for name, value in (given | {"password": "pass word"} | changes).items():
        (folder / name).write_bytes(value if isinstance(value, bytes) else value.encode())
    return folder


@pytest.mark.parametrize(
    "saved", ["pass word\n", "\ufeffpass word\r\n", "pass word\r\n".encode("utf-16")]
)
def test_a_secret_as_people_save_it(tmp_path, saved):
    storage = read_storage(mounted(tmp_path, password=saved), "team")
    assert (storage.password, storage.bucket, storage.prefix) == ("pass word", "b", "p/team")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"password": "\n"}, "lacks password"),
        ({"password": b"\xff\x00"}, "not text"),
        ({"url": "s3.test/b"}, "must look like"),
        ({"url": "https://s3.test"}, "must look like"),
        ({"url": "https://me:hidden@s3.test/b"}, "must look like"),
        ({"url": "https://s3.test/b/../c"}, "must look like"),
        ({"tenant": "../other"}, "one word"),
    ],
)
def test_a_secret_that_cannot_work(tmp_path, changes, complaint):
    with pytest.raises(Failure, match=complaint) as raised:
        read_storage(mounted(tmp_path, **changes), "team")
    assert "hidden" not in str(raised.value)
