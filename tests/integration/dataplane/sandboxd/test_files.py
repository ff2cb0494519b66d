"""The file APIs of `sandboxd`."""

import asyncio
import contextlib
import gzip
import io
import lzma
import os
import tarfile

import grpc
import pytest
from k8s_agent_sandbox.watcher._watcher_stubs import watcher_pb2, watcher_pb2_grpc

from tests.support.sandboxd import (
    call,
    channel_to,
    files_open_in_root,
    raw,
    running_sandboxd,
    until,
)

EVERY_BYTE = bytes(range(256))


def form(disposition, content, end=b"\r\n--edge--\r\n"):
    head = f"--edge\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode()
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    return {"data": head + content + end, "headers": headers}


async def rest(daemon, method, path, **options):
    return await call(daemon.rest, method, f"/v1/files/{path}", **options)


def tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def outside(daemon, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (daemon.root / "door").symlink_to(tmp_path)
    (daemon.root / "window").symlink_to(tmp_path / "secret")
    (daemon.root / "up").symlink_to("..")
    (daemon.root / "trap").symlink_to(tmp_path / "new")
    yield
    assert tree(tmp_path) == ["secret"]
    assert (tmp_path / "secret").read_text() == "secret"
    assert [path.name for path in daemon.root.parent.iterdir()] == ["root"]


@pytest.mark.parametrize(
    ("sent", "name", "encoded"),
    [
        ("deep/er/a.bin", "deep/er/a.bin", "deep%2Fer%2Fa.bin"),
        ("/rooted", "rooted", "%2Frooted"),
        ("a%41.txt", "a%41.txt", "a%2541.txt"),
        ("say %22hi%22; ok", 'say "hi"; ok', "say%20%22hi%22%3B%20ok"),
        (r"go \"quoted\" \\", 'go "quoted" \\', "go%20%22quoted%22%20%5C"),
        ("back\\slash", "back\\slash", "back%5Cslash"),
        ("naïve + ☃", "naïve + ☃", "na%C3%AFve%20+%20%E2%98%83"),
    ],
)
async def test_an_upload_comes_back_under_its_name(daemon, sent, name, encoded):
    content = EVERY_BYTE * 5000 + b"\r\n--edg\r\n"
    stored = await call(
        daemon.http, "POST", "/upload", **form(f'name="file"; filename="{sent}"', content)
    )
    assert stored.status == 200
    assert (daemon.root / name).read_bytes() == content
    assert (await call(daemon.http, "GET", f"/download/{encoded}")).body == content
    assert (await call(daemon.http, "GET", f"/exists/{encoded}")).json["exists"] is True


async def test_an_upload_keeps_the_mode_of_the_file_that_it_replaces(daemon):
    (daemon.root / "run.sh").touch(0o755)
    await call(daemon.http, "POST", "/upload", **form('name="file"; filename="run.sh"', b""))
    assert (daemon.root / "run.sh").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    "request_",
    [
        form('name="file"; filename="kept"', b"new" * 9000, end=b""),
        form('name="file"; filename="kept"', b"new", end=b"\r\n--ed"),
        form('name="other"; filename="kept"', b"new"),
        form('name="file"', b"new"),
        {"data": b"new"},
    ],
)
async def test_a_bad_form_is_refused_and_changes_nothing(daemon, request_):
    (daemon.root / "kept").write_text("old")
    assert (await call(daemon.http, "POST", "/upload", **request_)).status == 400
    assert (tree(daemon.root), (daemon.root / "kept").read_text()) == (["kept"], "old")


async def test_listings_skip_links_that_are_broken_or_lead_outside(daemon, outside):
    (daemon.root / "b").mkdir()
    (daemon.root / "a").write_text("123")
    os.utime(daemon.root / "a", (0, 86400.5))
    (daemon.root / "c").symlink_to(daemon.root / "a")
    (daemon.root / "dangling").symlink_to("nothing")
    (daemon.root / "loop").symlink_to("loop")
    (daemon.root / os.fsdecode(b"d\xff")).touch()
    for path in ("/list/", "/list/%2E", "/list"):
        listed = (await call(daemon.http, "GET", path)).json
        assert [(e["name"], e["type"]) for e in listed] == [
            ("a", "file"), ("b", "directory"), ("c", "file"), ("d\ufffd", "file"),
        ]  # fmt: skip
    assert listed[0] == {"name": "a", "size": 3, "type": "file", "mod_time": 86400.5}
    entries = (await rest(daemon, "GET", "")).json["entries"]
    assert [entry["name"] for entry in entries] == [entry["name"] for entry in listed]
    assert (entries[0]["modified_at"], entries[0]["mode"]) == (
        "1970-01-02T00:00:00.500000Z",
        "0644",
    )


async def test_the_default_apis_errors(daemon):
    (daemon.root / "file").touch()
    os.mkfifo(daemon.root / "pipe")
    for path, expected in {
        "/download/none": (404, "File not found"),
        "/download/": (404, "File not found"),
        "/list/file": (404, "Path is not a directory"),
        "/download/pipe": (400, "pipe: not a regular file"),
        "/download/a%00": (400, "a path has no NUL and at most 4096 bytes"),
    }.items():
        answer = await call(daemon.http, "GET", path)
        assert (answer.status, answer.json["message"]) == expected
    assert (await call(daemon.http, "GET", "/exists/file%2Fx")).json == {
        "path": "file/x",
        "exists": False,
    }


@pytest.mark.parametrize(
    "path", ["..%2Fx", "a%2F..%2F..%2Fx", "door%2Fsecret", "window", "up%2Fx", "trap"]
)
async def test_no_path_leaves_the_root(daemon, outside, path):
    (daemon.root / "mine").touch()
    plain = path.replace("%2F", "/")
    answers = [
        *[
            await call(daemon.http, "GET", f"/{api}/{path}")
            for api in ("download", "list", "exists")
        ],
        await call(
            daemon.http, "POST", "/upload", **form(f'name="file"; filename="{plain}"', b"x")
        ),
    ]
    assert [(a.status, a.json) for a in answers] == [(403, {"message": "Access denied"})] * 4
    requests = [("GET", path), ("PUT", path), ("PUT", f"{path}?append=true")]
    requests += [
        ("PUT", f"{path}?type=directory&parents=true"),
        ("POST", f"{path}:copy?destination=b"),
    ]
    if "%2F" in path:  # the rest act on a link itself
        requests += [("DELETE", path), ("POST", f"{path}:move?destination=b")]
        requests += [
            ("POST", f"mine:{how}?destination={path}&overwrite=true") for how in ("move", "copy")
        ]
    for method, target in requests:
        assert (await rest(daemon, method, target)).json["code"] == "PERMISSION_DENIED", target


async def test_put_get_and_head(daemon):
    assert (await rest(daemon, "PUT", "a/b%3Ac?mode=0750", data=EVERY_BYTE)).status == 204
    assert (daemon.root / "a/b:c").stat().st_mode & 0o777 == 0o750
    absolute = str(daemon.root).replace("/", "%2F")
    for path in ("a/b%3Ac", "a%2Fb:c", f"{absolute}/a/b:c", "%2Fa/b:c"):
        assert (await rest(daemon, "GET", path)).body == EVERY_BYTE
    assert (await rest(daemon, "HEAD", "a/b:c")).headers["Content-Length"] == "256"
    assert [(await rest(daemon, "HEAD", path)).status for path in ("a", "none")] == [200, 404]
    for asked, status, body in [
        ("2-4", 206, b"\2\3\4"),
        ("-1", 206, b"\xff"),
        ("254-999", 206, b"\xfe\xff"),
    ]:
        answer = await rest(daemon, "GET", "a/b:c", headers={"Range": f"bytes={asked}"})
        assert (answer.status, answer.body) == (status, body)
    assert answer.headers["Content-Range"] == "bytes 254-255/256"
    beyond = await rest(daemon, "GET", "a/b:c", headers={"Range": "bytes=256-"})
    assert (beyond.status, beyond.headers["Content-Range"]) == (416, "bytes */256")
    await rest(daemon, "PUT", "a/b:c", **form('name="file"; filename="x"', b"from a form"))
    await rest(daemon, "PUT", "a/b:c?append=true", data=b", and more", expect100=True)
    assert (daemon.root / "a/b:c").read_text() == "from a form, and more"
    assert (daemon.root / "a/b:c").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("method", "target", "status", "after"),
    [
        ("PUT", "dir", 400, None),
        ("PUT", "file/x", 409, None),
        ("PUT", "new?mode=4755", 400, None),
        ("PUT", "new?append=maybe", 400, None),
        ("PUT", "new?unzip=true", 400, None),
        ("PUT", "dir?type=directory", 204, None),
        ("PUT", "file?type=directory", 409, None),
        ("PUT", "x/y?type=directory", 404, None),
        ("PUT", "x/y?type=directory&parents=true", 204, "dir dir/in file link x x/y"),
        ("DELETE", "none", 404, None),
        ("DELETE", "dir", 409, None),
        ("DELETE", "", 409, None),
        ("DELETE", "link?recursive=true", 204, "dir dir/in file"),
        ("DELETE", "dir?recursive=true", 204, "file link"),
        ("DELETE", "dir/..?recursive=true", 204, ""),
        ("POST", "file:move?destination=x/y", 204, "dir dir/in link x x/y"),
        ("POST", "dir:copy?destination=x", 204, "dir dir/in file link x x/in"),
        ("POST", "file:copy?destination=dir/in", 409, None),
        ("POST", "file:move?destination=dir/in&overwrite=true", 204, "dir dir/in link"),
        ("POST", "file:move?destination=dir&overwrite=true", 409, None),
        ("POST", "file:copy?destination=file&overwrite=true", 204, None),
        ("POST", "dir:copy?destination=dir/x/y", 400, None),
        ("POST", "dir:move?destination=link/x", 400, None),
        ("POST", "none:move?destination=x/y", 404, None),
        ("POST", "file:move", 400, None),
        ("POST", "file%3Amove?destination=x", 405, None),
    ],
)
async def test_changes_to_a_tree(daemon, method, target, status, after):
    (daemon.root / "dir").mkdir()
    (daemon.root / "dir/in").touch()
    (daemon.root / "file").touch()
    (daemon.root / "link").symlink_to("dir")
    assert (await rest(daemon, method, target)).status == status
    assert " ".join(tree(daemon.root)) == ("dir dir/in file link" if after is None else after)


def archive(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, kind, value in members:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = kind, 0o4750
            if kind == tarfile.REGTYPE:
                entry.size = len(value)
            else:
                entry.linkname = value
            tar.addfile(entry, io.BytesIO(value) if entry.size else None)
    return packed.getvalue()


async def test_an_archive_is_unpacked_and_can_be_listed_in_depth(daemon):
    members = [
        ("./b/c", tarfile.REGTYPE, b"hi"),
        ("d", tarfile.LNKTYPE, "b/c"),
        ("e", tarfile.SYMTYPE, "b"),
    ]
    assert (await rest(daemon, "PUT", "a?extract=tar", data=archive(*members))).status == 204
    assert tree(daemon.root) == ["a", "a/b", "a/b/c", "a/d", "a/e"]
    entry = (await rest(daemon, "GET", "a/d?stat=true")).json
    assert (entry["name"], entry["size"], entry["mode"]) == ("d", 2, "0750")
    for query, names in (("recursive=true", "b b/c d e"), ("recursive=true&max_depth=1", "b d e")):
        entries = (await rest(daemon, "GET", f"a?{query}")).json["entries"]
        assert " ".join(entry["name"] for entry in entries) == names
    assert (await rest(daemon, "GET", "a?type=file")).status == 400


async def test_a_bad_archive_writes_no_file(daemon, outside):
    good, before = ("good", tarfile.REGTYPE, os.urandom(100_000)), tree(daemon.root)
    packed = archive(good, ("next", tarfile.REGTYPE, b"x"))
    second = (plain := gzip.decompress(packed)).rindex(b"next")
    assert (await rest(daemon, "PUT", "?extract=tar&append=true", data=packed)).status == 400
    for body, status in [
        (b"not an archive", 400),
        (archive(good)[:50_000], 400),
        (archive(good, ("../x", tarfile.REGTYPE, b"x")), 403),
        (plain[:second], 400),
        (plain[:second] + b"?" + plain[second + 1 :], 400),
        (packed[:9000] + bytes([packed[9000] ^ 1]) + packed[9001:], 400),
        (lzma.compress(plain)[:-30] + bytes(30), 400),
        (archive(good, ("l", tarfile.SYMTYPE, "."), ("l/x", tarfile.REGTYPE, b"x")), 403),
        (archive(good, ("x", tarfile.LNKTYPE, "/etc/passwd")), 400),
        (archive(good, ("x", tarfile.CHRTYPE, "")), 400),
        (archive(("door/x", tarfile.REGTYPE, b"x")), 403),
    ]:
        assert (await rest(daemon, "PUT", "?extract=tar", data=body)).status == status
    assert tree(daemon.root) == before


async def test_a_link_cannot_be_moved_over_its_own_target(daemon):
    (daemon.root / "data").write_text("kept")
    (daemon.root / "link").symlink_to("data")
    assert (await rest(daemon, "POST", "link:move?destination=data&overwrite=true")).status == 409
    assert (daemon.root / "data").read_text() == "kept"


async def test_of_many_who_create_a_file_one_wins(daemon):
    puts = (
        rest(daemon, "PUT", "once", data=str(n), headers={"If-None-Match": "*"}) for n in range(10)
    )
    statuses = [answer.status for answer in await asyncio.gather(*puts)]
    assert sorted(statuses) == [204] + [412] * 9
    assert (daemon.root / "once").read_text() == str(statuses.index(204))


@pytest.mark.parametrize("query", ["", "?append=true"])
async def test_an_unfinished_upload_never_shows(daemon, query):
    (daemon.root / "kept").write_text("old")
    start = f"PUT /v1/files/kept{query} HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\nnew"
    async with raw(daemon.rest, start.encode()):
        await until(lambda: files_open_in_root(daemon))
        assert (await rest(daemon, "GET", "kept")).body == b"old"
    await until(lambda: tree(daemon.root) == ["kept"] and not files_open_in_root(daemon))
    assert (daemon.root / "kept").read_text() == "old"


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small disk")
async def test_a_full_disk_is_named_and_keeps_the_old_file(tmp_path):
    mount = f'mount -t tmpfs -o size=1m small {tmp_path} && exec "$@"'
    with running_sandboxd(
        tmp_path, wrapper=["unshare", "--mount", "sh", "-c", mount, "-"]
    ) as daemon:
        old = b"o" * 300_000
        await rest(daemon, "PUT", "kept", data=old)
        answers = [
            await rest(daemon, "PUT", "kept", data=b"n" * 900_000),
            await rest(daemon, "PUT", "kept?append=true", data=b"n" * 500_000),
            await call(
                daemon.http,
                "POST",
                "/upload",
                **form('name="file"; filename="kept"', b"n" * 900_000),
            ),
        ]
        assert {(a.status, a.json["message"]) for a in answers} == {
            (507, "kept: No space left on device")
        }
        assert (await rest(daemon, "GET", "kept")).body == old
        assert len((await rest(daemon, "GET", "")).json["entries"]) == 1


@contextlib.asynccontextmanager
async def watching(daemon, path, recursive):
    async with channel_to(daemon.grpc) as channel:
        request = watcher_pb2.WatchDirRequest(path=path, recursive=recursive)
        stream = watcher_pb2_grpc.FileWatcherServiceStub(channel).WatchDir(request, timeout=15)
        await stream.initial_metadata()

        async def next_change():
            if (event := await stream.read()) is grpc.aio.EOF:
                return None
            kind = watcher_pb2.FileEventType.Name(event.type).removeprefix("FILE_EVENT_TYPE_")
            return f"{kind.lower()} {event.path}"

        yield next_change


async def test_a_watch_reports_each_kind_of_change_and_ends_with_its_folder(daemon):
    (top := daemon.root / "top").mkdir()
    async with watching(daemon, "top", recursive=False) as next_change:
        (top / "a").write_text("x")
        (top / "a").chmod(0o600)
        (top / "a").rename(top / "b")
        await rest(daemon, "PUT", "top/b", data=b"replaced")
        (top / "b").unlink()
        top.rmdir()
        assert [await next_change() for _ in range(9)] == [
            *("create top/a", "write top/a", "chmod top/a", "rename top/a", "create top/b"),
            *("create top/b", "remove top/b", "error top", None),
        ]


async def test_a_recursive_watch_follows_new_and_moved_folders_but_no_link(daemon, tmp_path):
    (daemon.root / "door").symlink_to(tmp_path)
    async with watching(daemon, ".", recursive=True) as next_change:
        (tmp_path / "unseen").touch()
        (daemon.root / "a/b").mkdir(parents=True)
        assert [await next_change() for _ in range(2)] == ["create a", "create a/b"]
        (daemon.root / "a").rename(daemon.root / "z")
        while await next_change() != "create z/b":
            pass
        (daemon.root / "z/b/c").mkdir()
        assert await next_change() == "create z/b/c"
    async with watching(daemon, "door", recursive=False) as next_change:
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            await next_change()
