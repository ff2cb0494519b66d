"""sandboxd's record and detection rules, on this kernel. Identity needs a pod: see tests/e2e."""

import asyncio
import json
import shlex
import sys

import aiohttp
import pytest

from api.supervision import RECORD_PATH
from tests.support.sandboxd import AS_PROCESS_ONE, call, execute, running_sandboxd

RULES = [
    {"name": "clients", "presets": ["aiClients"], "action": "refuse"},
    {"name": "range", "cidrs": ["127.9.0.0/16"], "action": "refuse"},
]


@pytest.fixture
def daemon(tmp_path):
    asked = json.dumps({"detect": True, "rules": RULES})
    with running_sandboxd(tmp_path, f"--supervise={asked}", wrapper=AS_PROCESS_ONE) as running:
        yield running


async def record(daemon, is_last, position=("", 0)):
    lines, url = [], f"http://127.0.0.1:{daemon.rest}{RECORD_PATH}"
    async with asyncio.timeout(20), aiohttp.request("POST", url, json=position) as response:
        while not (lines and is_last(lines[-1])):
            lines.append(json.loads(await response.content.readline()))
    return lines


async def python(daemon, source):
    return await execute(daemon, shlex.join([sys.executable, "-IS", "-c", source]))


async def test_each_start_is_recorded_with_its_parent_and_command_and_only_once(daemon):
    script = "/bin/echo 'a b' | /bin/cat; /bin/true last; exit"
    assert (await execute(daemon, script))["stdout"] == "a b\n"
    state, shell, *started = await record(daemon, lambda line: "true" in line.get("program", ""))
    assert (shell["parent"], shlex.split(shell["command"])[-1]) == ("sandboxd", script)
    assert sorted((e["arguments"], e["parent_pid"], e["command"]) for e in started) == [
        (arguments, shell["pid"], shell["command"])
        for arguments in ("/bin/cat", "/bin/echo 'a b'", "/bin/true last")
    ]
    resumed = await record(daemon, lambda line: "number" in line, (state["run"], 3))
    assert resumed == [state, started[-1]]


@pytest.mark.parametrize("start", ["./claude", "sh claude", "./link", "env ./claude"])
async def test_a_listed_program_is_refused_however_it_is_started(daemon, start):
    (daemon.root / "claude").write_text("#!/bin/sh\ntouch ran\n")
    (daemon.root / "claude").chmod(0o755)
    (daemon.root / "link").symlink_to("claude")
    assert "Permission denied" in (await execute(daemon, f"{start}; exit"))["stderr"]
    assert not (daemon.root / "ran").exists()
    assert (await record(daemon, lambda line: "rule" in line))[-1]["refused"]


@pytest.mark.parametrize("start", ["bash -ec", "sh -ce", "sh -e -c"])
async def test_code_that_mentions_a_listed_program_runs(daemon, start):
    assert (await execute(daemon, f"{start} 'echo src/llm'"))["stdout"] == "src/llm\n"


@pytest.mark.parametrize(
    ("attempt", "protocol"),
    [
        ("socket().connect(place)", "tcp"),
        ("socket(AF_INET6).connect(('::ffff:' + place[0], 9))", "tcp"),
        ("socket().sendto(b'x', MSG_FASTOPEN, place)", "tcp"),
        ("socket(type=SOCK_DGRAM).sendto(b'x', place)", "udp"),
        ("socket(type=SOCK_DGRAM).sendmsg([b'x'], [], 0, place)", "udp"),
    ],
)
async def test_a_listed_range_is_refused_by_every_call(daemon, attempt, protocol):
    ran = await python(daemon, f"from socket import *; place = '127.9.0.1', 9; {attempt}")
    assert "PermissionError" in ran["stderr"]
    match = (await record(daemon, lambda line: "rule" in line))[-1]
    assert (match["address"], match["port"], match["protocol"]) == ("127.9.0.1", 9, protocol)
    assert "python" in match["program"]


async def test_a_flood_is_counted_and_hides_no_match(daemon):
    flood = """
from socket import *
ours = socket(type=SOCK_DGRAM)
for _ in range(20_000):
    ours.sendto(b"", ("127.0.0.1", 9))
ours.sendto(b"", ("127.9.0.1", 9))
"""
    await python(daemon, flood)
    total = 0

    def is_all(line):
        nonlocal total
        total += line.get("count", line.get("kind") == "connect")
        return total == 20_001

    lines = await record(daemon, is_all)
    assert any(line.get("kind") == "dropped" for line in lines)
    assert [line["rule"] for line in lines if "rule" in line] == ["range"]


async def test_without_the_flag_there_is_no_filter_and_no_record(tmp_path):
    with running_sandboxd(tmp_path, wrapper=AS_PROCESS_ONE) as plain:
        ran = await execute(plain, "grep -h Seccomp_filters /proc/self/status /proc/1/status")
        ours, its = ran["stdout"].splitlines()
        assert ours == its
        refusal = await call(plain.rest, "POST", RECORD_PATH, json=["", 0])
        assert "without --supervise" in refusal.json["message"]
