"""What requests may cost `sandboxd`, and what callers hear when it stops under them."""

import asyncio
import base64
import contextlib
import gzip
import io
import lzma
import os
import re
import tarfile
from pathlib import Path

import grpc
import pytest
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from tests.support.sandboxd import (
    call,
    channel_to,
    execute,
    files_open_in_root,
    pids_in,
    raw,
    running_sandboxd,
    shell,
    until,
)


@pytest.fixture
def own(tmp_path):
    with running_sandboxd(tmp_path) as daemon:
        yield daemon


@contextlib.contextmanager
def growing_by_at_most(daemon, mebibytes):
    def peak():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    before = peak()
    yield
    assert peak() - before < mebibytes


def packed(*members, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as tar:
        for member in members:
            tar.addfile(member, io.BytesIO(bytes(member.size)))
    return content.getvalue()


async def test_a_command_that_the_sandboxs_stop_cuts_short_has_no_result(own):
    script = "echo $$ >> pids; exec sleep 30"
    async with channel_to(own.grpc) as channel:
        stub = process_pb2_grpc.ProcessServiceStub(channel)

        async def streamed():
            return [event async for event in stub.Start(pb.StartRequest(config=shell(script)))]

        calls = asyncio.gather(
            call(own.http, "POST", "/execute", json={"command": script}),
            stub.Execute(pb.ExecuteRequest(config=shell(script))),
            stub.ExecuteWithLimits(pb.ExecuteWithLimitsRequest(config=shell(script))),
            streamed(),
            return_exceptions=True,
        )
        await pids_in(own.root / "pids", 4)
        own.process.terminate()
        over_http, *over_grpc = await calls

    assert over_http.status == 410
    assert "the sandbox stopped" in over_http.json["message"]
    assert [error.code() for error in over_grpc] == [grpc.StatusCode.ABORTED] * 3
    assert all("the sandbox stopped" in error.details() for error in over_grpc)
    assert own.process.wait(10) == 0


async def test_a_command_keeps_its_grace_though_its_caller_is_told_at_once(own):
    script = "trap 'read go < gate; echo > tidied; exit' TERM; echo $$ > pids; sleep 30 & wait"
    os.mkfifo(own.root / "gate")
    running = asyncio.create_task(call(own.http, "POST", "/execute", json={"command": script}))
    await pids_in(own.root / "pids")
    own.process.terminate()
    assert (await running).status == 410
    await asyncio.to_thread((own.root / "gate").write_text, "\n")
    assert own.process.wait(10) == 0
    assert (own.root / "tidied").exists()


async def test_grpc_messages_are_bounded_one_by_one_and_together(own):
    async with channel_to(own.grpc) as channel:
        stub = process_pb2_grpc.ProcessServiceStub(channel)

        def write(size):
            return stub.WriteStdin(pb.WriteStdinRequest(process_id=1, input=bytes(size)))

        with growing_by_at_most(own, 80):
            sent = [write(100 * 2**20), *(write(3 * 2**20) for _ in range(40))]
            huge, *large = await asyncio.gather(*sent, return_exceptions=True)
    assert huge.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert {error.code() for error in large} == {grpc.StatusCode.NOT_FOUND}


async def test_a_message_of_many_tiny_fields_is_charged_for_what_it_decodes_to(own):
    variables = {f"{number:x}": "" for number in range(90_000)}  # bash would take minutes on them
    config = pb.ProcessConfig(command=["sleep", "2"], env_vars=variables)
    async with channel_to(own.grpc) as channel:
        execute = process_pb2_grpc.ProcessServiceStub(channel).Execute
        with growing_by_at_most(own, 100):
            calls = [execute(pb.ExecuteRequest(config=config)) for _ in range(12)]
            codes = [await each.code() for each in calls]
    assert grpc.StatusCode.RESOURCE_EXHAUSTED in codes


async def test_readers_that_lag_hold_up_no_upload_and_no_listing(own):
    (own.root / "large").write_bytes(bytes(32 * 2**20))
    async with channel_to(own.grpc) as channel, contextlib.AsyncExitStack() as stack:
        stub = process_pb2_grpc.ProcessServiceStub(channel)
        deaf = stub.Start(pb.StartRequest(config=shell("sleep 600")))
        pid = (await deaf.read()).init.process_id
        unread = pb.WriteStdinRequest(process_id=pid, input=bytes(4 * 2**20 - 64))
        writes = [stub.WriteStdin(unread) for _ in range(4)]
        for _ in range(40):
            get = b"GET /v1/files/large HTTP/1.1\r\nhost: h\r\n\r\n"
            reader, _ = await stack.enter_async_context(raw(own.rest, get))
            await reader.readline()
        async with asyncio.timeout(20):
            assert (await call(own.rest, "PUT", "/v1/files/a", data=bytes(100_000))).status == 204
            assert (await call(own.rest, "GET", "/v1/files/")).status == 200
        for each in (*writes, deaf):
            each.cancel()


async def test_large_listings_at_once_are_whole_and_cheap(own):
    names = [f"file-{number:05}" for number in range(50_000)]
    (own.root / names[0]).touch()
    for name in names[1:]:
        os.link(own.root / names[0], own.root / name)
    asked = [(own.http, "/list/")] * 2 + [(own.rest, "/v1/files/")] * 3
    with growing_by_at_most(own, 50):
        answers = await asyncio.gather(*(call(port, "GET", path) for port, path in asked))
    assert [entry["name"] for entry in answers[0].json] == names
    assert [entry["name"] for entry in answers[-1].json["entries"]] == names


async def test_many_commands_share_the_room_for_their_output(own):
    script = "echo start; head -c 1200000 /dev/zero | tr '\\0' '\\377'; echo end"
    waiting = f"{script}; echo $$ >> pids; while [ ! -e go ]; do sleep 0.2; done"
    with growing_by_at_most(own, 60):
        running = asyncio.gather(*(execute(own, waiting) for _ in range(80)))
        await pids_in(own.root / "pids", 80)
        (own.root / "go").touch()
        results = await running
    for result in results:
        assert re.fullmatch(r"start\n�+\n\[output truncated: .*\]\n�+end\n", result["stdout"])
    afterwards = base64.b64decode((await execute(own, script))["stdout_base64"])
    assert len(afterwards) > 2**20


async def test_many_large_uploads_at_once_all_arrive(own):
    content = os.urandom(2 * 2**20)
    paths = [f"/v1/files/{number}" for number in range(60)]
    put = await asyncio.gather(*(call(own.rest, "PUT", p, data=io.BytesIO(content)) for p in paths))
    assert {answer.status for answer in put} == {204}
    got = await asyncio.gather(*(call(own.rest, "GET", path) for path in paths))
    assert all(answer.body == content for answer in got)


async def test_an_archive_cannot_ask_for_memory(own):
    padded = tarfile.TarInfo("padded")
    padded.pax_headers = {"comment": "x" * 60 * 2**20}
    greedy = lzma.compress(packed(tarfile.TarInfo("a"), mode="w"), lzma.FORMAT_ALONE, preset=0)
    greedy = greedy[:1] + (2**30 + 2**23).to_bytes(4, "little") + greedy[5:]  # its dictionary
    with growing_by_at_most(own, 20):
        for body in (packed(padded), greedy):
            assert (await call(own.rest, "PUT", "/v1/files/?extract=tar", data=body)).status == 400


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
async def test_an_archive_may_be_compressed_in_any_usual_way(daemon, mode):
    first, second = tarfile.TarInfo("a/" + "long" * 50), tarfile.TarInfo("b")
    first.size, second.size = 700_001, 3
    whole = packed(first, second, mode=mode)
    path = "/v1/files/?extract=tar"
    assert (await call(daemon.rest, "PUT", path, data=whole[: len(whole) // 2])).status == 400
    assert (await call(daemon.rest, "PUT", path, data=whole)).status == 204
    assert [(daemon.root / m.name).stat().st_size for m in (first, second)] == [700_001, 3]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [(lambda body: b"not gzip at all", "is damaged"), (lambda body: body[:-12], "broke off")],
)
async def test_a_bad_gzip_body_is_refused_and_changes_nothing(daemon, damage, complaint):
    plain = b'{"command": "echo inflated"}'
    good, headers = gzip.compress(plain), {"Content-Encoding": "gzip"}
    for port, method, path in (
        (daemon.http, "POST", "/execute"),
        (daemon.rest, "PUT", "/v1/files/a"),
    ):
        answer = await call(port, method, path, data=damage(good), headers=headers)
        assert answer.status == 400
        assert complaint in answer.json["message"]
        assert not (daemon.root / "a").exists()
        assert (await call(port, method, path, data=good, headers=headers)).status in (200, 204)
    assert (daemon.root / "a").read_bytes() == plain


async def test_a_kill_during_an_upload_leaves_nothing_behind(tmp_path):
    with running_sandboxd(tmp_path, wrapper=["env"]) as own:
        head = b"PUT /v1/files/a HTTP/1.1\r\nhost: h\r\ncontent-length: 9\r\n\r\npart"
        async with raw(own.rest, head):
            await until(lambda: files_open_in_root(own))
            own.process.kill()
            own.process.wait()
    assert list(tmp_path.iterdir()) == []


async def test_a_claims_variables_lose_their_prefix_only_for_commands(tmp_path):
    env = {"GIVEN_SANDBOX_EXEC_TIMEOUT_SECONDS": "never", "GIVEN_COLOUR": "red", "COLOUR": "blue"}
    with running_sandboxd(tmp_path, "--command-env-prefix=GIVEN_", env=env) as daemon:
        result = await execute(daemon, "echo $COLOUR $SANDBOX_EXEC_TIMEOUT_SECONDS $GIVEN_COLOUR")
    assert result["stdout"] == "red never\n"
