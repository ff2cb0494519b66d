"""sandboxd as process 1: pauses that nothing evades, and copies of the workspace."""

import asyncio
import contextlib
import shlex
import sys

import pytest

from dataplane.ports import TUNNEL_OPENED
from tests.support.hibernation import survey
from tests.support.sandboxd import AS_PROCESS_ONE, call, execute, raw, running_sandboxd, until

COUNT = "while :; do echo >> count; done"
# Has the kernel send it SIGCONT, every so many nanoseconds.
TIMER = """
import ctypes, os, signal, struct, sys, time
signal.signal(signal.SIGCONT, lambda *_: None)  # or the timer would not be set again
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
event = struct.pack("Pii", 0, signal.SIGCONT, 0).ljust(64, b"\\0")
assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
every = int(sys.argv[1])
assert libc.timer_settime(timer, 0, struct.pack("4l", 0, every, 0, every), None) == 0
while True:
    with open("count", "a") as count:
        count.write("\\n")
    if sys.argv[2:]:
        os.kill(os.getpid(), signal.SIGSTOP)
"""
HOPPER = """
import os
for _ in range(200_000):
    with open("count", "a") as count:
        count.write("\\n")
    if os.fork():
        os._exit(0)
    os.setsid()
"""


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def started(name, *flags):
            return stack.enter_context(
                running_sandboxd(tmp_path / name, *flags, wrapper=AS_PROCESS_ONE)
            )

        yield started


@contextlib.asynccontextmanager
async def stream(daemon, path):
    async with raw(
        daemon.rest, f"POST /v1/copies/{path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
    ) as ends:
        assert await ends[0].readexactly(len(TUNNEL_OPENED)) == TUNNEL_OPENED
        yield ends


@contextlib.asynccontextmanager
async def paused(daemon):
    async with stream(daemon, "pause/hold") as (reader, _):
        assert await reader.read(1)
        yield


async def in_background(daemon, command):
    assert (await call(daemon.rest, "POST", "/v1/jobs", json={"command": command})).status == 200


def python(script, *arguments):
    return shlex.join([sys.executable, "-c", script, *arguments])


def names_in(daemon):
    return sorted(path.name for path in daemon.root.iterdir())


def count_of(daemon):
    return (daemon.root / "count").stat().st_size if (daemon.root / "count").exists() else 0


async def stands_still(daemon, seconds=0.6):
    before = count_of(daemon)
    await asyncio.sleep(seconds)
    return count_of(daemon) == before


async def tar_of(daemon):
    async with stream(daemon, "out/send") as (reader, _):
        return await reader.read()


async def stage(daemon, content, name="in"):
    async with stream(daemon, f"{name}/receive") as (reader, writer):
        writer.write(content)
        writer.write_eof()
        await reader.read()


async def commit(daemon, name="in"):
    return await call(daemon.rest, "POST", f"/v1/copies/{name}/commit")


@pytest.mark.parametrize(
    "commands",
    [
        [f"trap '' TSTP TTIN CONT; {COUNT}"],
        [python(HOPPER)],
        [COUNT, *["while :; do kill -CONT -1; done"] * 2],
    ],
    ids=["a loop", "forking", "SIGCONT from friends"],
)
async def test_nothing_runs_during_a_pause_and_all_runs_on_after_it(start, commands):
    daemon = start("box")
    for command in commands:
        await in_background(daemon, command)
    await until(lambda: count_of(daemon) > 20)
    async with paused(daemon):
        await asyncio.sleep(0.1)
        assert await stands_still(daemon)
    before = count_of(daemon)
    await until(lambda: count_of(daemon) > before)


@pytest.mark.parametrize("timer", [["50000"], ["40000000"], ["40000000", "and stops itself"]])
async def test_a_timer_that_sends_sigcont_gains_nothing_and_harms_no_other_process(start, timer):
    daemon = start("box")
    await in_background(daemon, "sleep 1000")
    await in_background(daemon, python(TIMER, *timer))
    await until(lambda: count_of(daemon) > 2)
    async with paused(daemon), asyncio.timeout(20):
        while not await stands_still(daemon):
            pass
    jobs = (await call(daemon.rest, "GET", "/v1/jobs")).json["jobs"]
    # Linux may disarm the timer, if a SIGSTOP overtakes its signal. Otherwise its owner is killed.
    assert [job["exit_code"] for job in jobs] in ([None, -9], [None, None])


async def test_a_shell_does_not_notice_and_a_stopped_process_stays_so(start):
    daemon = start("box")
    await in_background(daemon, f"set -m; sh -c '{COUNT}'; echo noticed > out")
    await execute(daemon, "sleep 1000 & echo $! > pid; kill -STOP $!")
    await until(lambda: count_of(daemon))
    for _ in range(20):
        async with paused(daemon):
            pass
        await call(daemon.rest, "GET", "/v1/copies/pause")
    assert not await stands_still(daemon, 0.2)
    assert not (daemon.root / "out").exists()
    assert (await execute(daemon, "cut -d' ' -f3 /proc/$(cat pid)/stat"))["stdout"] == "T\n"


async def test_requests_wait_for_the_end_of_a_pause(start):
    daemon = start("box")
    async with paused(daemon):
        waiting = asyncio.gather(
            execute(daemon, "sleep 0.05; echo > a"),
            call(daemon.rest, "PUT", "/v1/files/b", data="b"),
        )
        await asyncio.sleep(0.5)
        assert names_in(daemon) == []
    await waiting
    assert names_in(daemon) == ["a", "b"]


async def test_a_copy_has_every_sort_of_file_and_replaces_all_that_was_there(start):
    source, target = start("source"), start("target")
    made = await execute(
        source,
        "mkdir -p deep/er shut; head -c 300000 /dev/urandom > deep/er/data; ln deep/er/data twin;"
        " touch -- shut/in -rf $'not-utf8-\\xff\\n' '*'; chmod 500 shut; chmod 4751 twin;"
        " ln -s /etc/passwd outside; ln -s nowhere dangling; mkfifo pipe; truncate -s 64M sparse",
    )
    assert made["exit_code"] == 0, made
    await execute(target, "mkdir -p deep/other locked; touch stale locked/in; chmod 500 locked")
    await in_background(target, COUNT)
    content = await tar_of(source)
    await stage(target, content)
    assert (target.root / "stale").exists()

    assert (await commit(target)).status == 204
    await until(lambda: names_in(target) == names_in(source))
    assert survey(target.root) == survey(source.root)
    assert len(content) < 2**20
    assert "files were replaced" in (await log_of_first_job(target))


async def log_of_first_job(daemon):
    [job] = (await call(daemon.rest, "GET", "/v1/jobs")).json["jobs"]
    return (await call(daemon.rest, "GET", f"/v1/jobs/{job['id']}/log?follow=true")).body.decode()


async def test_a_broken_or_overtaken_copy_changes_nothing(start):
    source, target = start("source"), start("target")
    await execute(source, "head -c 900000 /dev/urandom > new")
    await execute(target, "echo mine > old")
    content = await tar_of(source)
    await stage(target, content[:500_000], "cut")
    assert (await commit(target, "cut")).status == 410
    await stage(target, content, "earlier")
    await stage(target, content, "later")
    assert (await commit(target, "earlier")).status == 410
    await call(target.rest, "DELETE", "/v1/copies/later")
    assert (await commit(target, "later")).status == 410
    await until(lambda: names_in(target) == ["old"])


async def test_a_file_that_cannot_be_read_fails_the_copy_by_name(start):
    source = start("source")
    await execute(source, "touch private; chmod 0 private")
    await tar_of(source)
    failed = await call(source.rest, "GET", "/v1/copies/out")
    assert (failed.status, "./private" in failed.json["message"]) == (412, True)


async def test_the_source_thaws_when_its_reader_goes(start):
    source = start("source")
    await execute(source, "head -c 60M /dev/urandom > large")
    await in_background(source, COUNT)
    await until(lambda: count_of(source))
    async with stream(source, "out/send") as (reader, _):
        await reader.read(1)
        assert await stands_still(source, 0.2)
    assert (await call(source.rest, "GET", "/v1/copies/out")).status == 410
    assert not await stands_still(source, 0.2)


async def test_a_token_guards_copies_and_freezes(start):
    daemon = start("box", f"--auth-token-sha256={'0' * 64}")
    for path in ("/v1/copies/x/send", "/v1/copies/x/receive", "/v1/copies/x/hold", "/v1/freeze"):
        assert (await call(daemon.rest, "POST", path)).status == 401


async def test_beside_other_processes_it_freezes_nothing(tmp_path):
    with running_sandboxd(tmp_path) as daemon:
        refused = await call(daemon.rest, "POST", "/v1/freeze", json={"afterSeconds": 1})
        assert (refused.status, "not process 1" in refused.json["message"]) == (412, True)


async def test_commands_that_come_as_pauses_begin_and_during_them_all_run_and_kill_nothing(start):
    daemon = start("box")
    await in_background(daemon, COUNT)
    commands = []
    async with paused(daemon):
        for _ in range(80):
            commands.append(
                asyncio.ensure_future(execute(daemon, "/bin/true; /bin/true; echo ran"))
            )
            await asyncio.sleep(0.025)
    for _ in range(30):
        commands.append(asyncio.ensure_future(execute(daemon, "sleep 0.01; echo ran")))
        async with paused(daemon):
            pass
    results = await asyncio.wait_for(asyncio.gather(*commands), 20)
    assert {result["stdout"] for result in results} == {"ran\n"}
    assert not await stands_still(daemon, 0.3)


async def test_a_copy_right_after_a_replacement_does_not_meet_the_old_files_going(start):
    daemon = start("box")
    content = await tar_of(daemon)
    await execute(daemon, "mkdir many; cd many; seq 5000 | xargs touch")
    await stage(daemon, content)
    await commit(daemon)
    await tar_of(daemon)
    assert (await call(daemon.rest, "GET", "/v1/copies/out")).status == 200
    assert names_in(daemon) == []
