"""E2B's own SDK, through the router, against a real sandboxd."""

import asyncio
import gzip
import io
import json
import os
from urllib.parse import urlsplit

import pytest

from api import Sandbox as KubeSandbox
from api import SandboxClaim
from tests.support import pool, said, until_message
from tests.support.e2b import Sandbox, e2b
from tests.support.sandboxd import call, until


async def test_commands(team, tmp_path):
    box = await team.create(envs={"KEPT": "a b\n'ü", "BEATEN": "claim", "LARGE": "x" * 30_000})
    ran = await box.commands.run(
        'echo "$KEPT $BEATEN ${#LARGE}"; pwd >&2', envs={"BEATEN": "own"}, cwd=str(tmp_path)
    )
    assert (ran.stdout, ran.stderr, ran.exit_code) == ("a b\n'ü own 30000\n", f"{tmp_path}\n", 0)
    with pytest.raises(e2b.CommandExitException) as failed:
        await box.commands.run("cat; echo no >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.InvalidArgumentException, match="cannot act as 'root'"):
        await box.commands.run("id", user="root")
    with pytest.raises(e2b.InvalidArgumentException, match="nowhere: no such directory"):
        await box.commands.run("true", cwd="nowhere")

    reading = await box.commands.run(
        "read a; echo got $a; cat", background=True, stdin=True, timeout=0
    )
    await reading.disconnect()
    [listed] = await box.commands.list()
    assert (listed.pid, listed.cmd, listed.envs) == (reading.pid, "/bin/bash", {})
    again = await box.commands.connect(reading.pid)
    await box.commands.send_stdin(reading.pid, "one\n")
    stream = box.commands.stream_input(reading.pid)
    for piece in (b"two ", b"three"):
        await stream.send(piece)
    await stream.close()
    await box.commands.close_stdin(reading.pid)
    assert (await again.wait()).stdout == "got one\ntwo three"

    sleeping = await box.commands.run("sleep 60", background=True)
    assert await sleeping.kill()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        await sleeping.wait()
    assert not await box.commands.kill(sleeping.pid)
    with pytest.raises(e2b.TimeoutException):
        await box.commands.run("sleep 60", timeout=0.3)
    await team.env.eventually(box.commands.list, lambda running: not running)

    screen = bytearray()
    terminal = await box.pty.create(e2b.PtySize(rows=10, cols=30), screen.extend)
    await box.pty.resize(terminal.pid, e2b.PtySize(rows=11, cols=99))
    await box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"11 99" in screen


async def test_a_slow_reader_loses_no_output(team):
    made = await team.create()

    def read():
        box = Sandbox.connect(made.sandbox_id, **team.options())
        running = box.commands.run("seq 3000000; touch done", background=True)
        with pytest.raises(e2b.CommandExitException):  # it waits for us
            box.commands.run("sleep 1; test -e done")
        return running.wait().stdout

    assert await asyncio.to_thread(read) == "".join(f"{n}\n" for n in range(1, 3_000_001))


async def test_files(team, tmp_path):
    box, noise = await team.create(), os.urandom(3 * 2**20)
    home = team.machines.folder_of((await team.claim_of(box)).status.sandbox.name)
    odd = 'a folder/"ü"; %22.txt'
    assert (await box.files.write(odd, "text")).path == f"{home}/{odd}"
    await box.files.write(str(tmp_path / "outside"), io.BytesIO(noise), gzip=True)
    several = [{"path": "~/d/1", "data": "one"}, {"path": "d/e/2", "data": b""}]
    assert [each.name for each in await box.files.write_files(several)] == ["1", "2"]
    assert (await box.files.read(odd), (tmp_path / "outside").read_bytes()) == ("text", noise)
    assert await box.files.read(str(tmp_path / "outside"), format="bytes") == noise

    await box.commands.run("chmod 750 1; ln -s 1 link", cwd="~/d")
    listed = {each.path: each for each in await box.files.list("d", depth=2)}
    assert list(listed) == [f"{home}/d/{name}" for name in ("1", "e", "e/2", "link")]
    one, link = await box.files.get_info("d/1"), listed[f"{home}/d/link"]
    assert (one.size, one.mode, one.permissions, one.type.value) == (3, 0o750, "-rwxr-x---", "file")
    assert (link.type.value, link.symlink_target) == ("symlink", f"{home}/d/1")
    assert [await box.files.make_dir("x/y") for _ in range(2)] == [True, False]
    assert (await box.files.rename("d/e", "x/y/e")).type.value == "dir"
    for _ in range(2):
        await box.files.remove("x")
    assert [await box.files.exists(path) for path in ("x", "d/e", "d")] == [False, False, True]

    for absent in (box.files.read, box.files.list, box.files.get_info):
        with pytest.raises(e2b.FileNotFoundException):
            await absent("absent")
    for refused, cause in (
        (box.files.read("d"), "not a regular file"),
        (box.files.read("/proc/self/environ"), "with a command"),
        (box.files.write("f", "x", user="root"), "cannot act as 'root'"),
        (box.files.write("f", "x", metadata={"a": "b"}), "metadata cannot be stored"),
        (box.files.remove(""), "name what is to be removed"),
    ):
        with pytest.raises(e2b.InvalidArgumentException, match=cause):
            await refused


async def test_watches(team):
    box, streamed = await team.create(), []
    await box.files.make_dir("w")
    watch = await box.files.watch_dir("w", streamed.append, recursive=True, include_entry=True)
    same = await asyncio.to_thread(Sandbox.connect, box.sandbox_id, **team.options())
    polled = await asyncio.to_thread(same.files.watch_dir, "w")
    await box.files.write("w/a", "x")
    await until(lambda: len(streamed) == 2)
    await box.files.remove("w/a")
    expected = [("a", "create"), ("a", "write"), ("a", "remove")]
    await until(lambda: [(each.name, each.type.value) for each in streamed] == expected)
    assert streamed[0].entry.size == 1
    events = await asyncio.to_thread(polled.get_new_events)
    assert [(each.name, each.type.value) for each in events] == expected
    await asyncio.to_thread(polled.stop)
    await watch.stop()


async def test_signed_urls(team):
    box, _ = await team.create(), await team.create()

    async def fetch(url, method="GET", **options):
        parts = urlsplit(url)
        return await call(parts.port, method, f"{parts.path}?{parts.query}", **options)

    packed = {"data": gzip.compress(b"hello"), "headers": {"content-encoding": "gzip"}}
    assert (await fetch(box.upload_url("a+b c"), "POST", **packed)).status == 200
    url = box.download_url("a+b c", use_signature_expiration=60)
    assert (await fetch(url)).body == b"hello"
    for wrong in (
        fetch(url, "POST", data=b"x"),
        fetch(url.replace("a%2Bb", "other")),
        fetch(url.replace("expiration=", "expiration=1")),
        fetch(box.download_url("a+b c", use_signature_expiration=-5)),
    ):
        assert (await wrong).status == 401
    await box.kill()
    assert (await fetch(url)).status == 401


async def test_only_the_api_reaches_files_outside_the_workspace(team):
    name = (await team.claim_of(await team.create())).status.sandbox.name
    asked = await team.api.send(
        "GET", "/e2b/files?path=/etc/passwd", name=name, port=8080, x_sandbox_e2b="true"
    )
    assert asked.status == 403


async def test_a_plain_claim_can_have_variables_and_a_warm_member(team):
    env = team.env
    await env.create(pool("warm", replicas=1))
    await env.eventually(
        lambda: env.list(KubeSandbox), lambda all_: [s.ready for s in all_] == [True]
    )
    [member] = await env.list(KubeSandbox)
    await said(env, "claim", "warm", "--name=agent", "--env=A=$(b) ü", "--env-for-commands")
    claim = await env.find(SandboxClaim, "agent")
    assert claim.sandbox_key == member.key

    async def seen():
        asked = json.dumps({"command": "echo $A"})
        ran = await team.api.send(
            "POST",
            "/execute",
            data=asked,
            name=member.name,
            port=8888,
            x_sandbox_command_env="e30=",
        )
        return ran.json["stdout"]

    assert await seen() == "$(b) ü\n"
    await env.patch(claim, {"spec": {"env": [{"name": "A", "value": "edited"}]}})
    await env.eventually(seen, lambda out: out == "edited\n")
    await env.patch(claim, {"spec": {"env": [{"name": "A", "value": "", "containerName": "main"}]}})
    await until_message(env, claim, "can name no container")
