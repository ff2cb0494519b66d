"""Commands in `sandboxd`, over both APIs, and the daemon's own life."""

import asyncio
import base64
import contextlib
import hashlib
import os
import socket
from pathlib import Path

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from tests.support import is_alive, run
from tests.support.sandboxd import (
    call,
    channel_to,
    execute,
    pids_in,
    running_sandboxd,
    shell,
    until,
)

# A child, and a grandchild in a process group of its own.
FAMILY = "sleep 600 & echo $! >> pids; timeout 600 sh -c 'echo $$ >> pids; exec sleep 600'; true"


async def start(processes, config, **more):
    stream = processes.Start(pb.StartRequest(config=config, **more), timeout=30)
    return stream, (await stream.read()).init.process_id


async def rest_of(stream):
    stdout = stderr = b""
    while (event := await stream.read()).WhichOneof("event") != "exit":
        stdout, stderr = stdout + event.stdout, stderr + event.stderr
    assert await stream.read() is grpc.aio.EOF
    return event.exit.exit_code, stdout, stderr


async def until_dead(pids):
    await until(lambda: not any(map(is_alive, pids)))


async def test_a_command_runs_in_a_shell_at_the_root(daemon):
    result = await execute(
        daemon, r"pwd && printf '%s\r\n' $SANDBOX_COLOUR | tr r R; cat; echo no >&2; exit 3"
    )
    assert result == {
        "stdout": f"{daemon.root}\nRed\r\n",
        "stderr": "no\n",
        "exit_code": 3,
        "timed_out": False,
    }
    assert (await execute(daemon, "kill -TERM $$"))["exit_code"] == -15
    failed = await execute(daemon, "echo \0")
    assert (failed["exit_code"], failed["stderr"][:26]) == (1, "Failed to execute command:")


@pytest.mark.parametrize(
    "body", [b"", b"{", b'{"command": 1}', b'{"command": "x", "timeout_seconds": 0}']
)
async def test_a_bad_request_runs_nothing(daemon, body):
    answer = await call(daemon.http, "POST", "/execute", data=body)
    assert (answer.status, answer.json["message"][:23]) == (400, "cannot read the request")


async def test_binary_output_survives(daemon, processes):
    script = r"printf 'a\377\000b'"
    result = await execute(daemon, script)
    assert (result["stdout"], base64.b64decode(result["stdout_base64"])) == (
        "a\ufffd\0b",
        b"a\xff\0b",
    )
    assert (await processes.Execute(pb.ExecuteRequest(config=shell(script)))).stdout == b"a\xff\0b"


async def test_long_output_keeps_both_ends_and_a_mark(daemon, processes):
    whole = "".join(f"{n}\n" for n in range(1, 100_001))
    expected = (
        f"{whole[:500]}\n[output truncated: {len(whole) - 1000} bytes left out]\n{whole[-500:]}"
    )
    assert (await execute(daemon, "seq 100000 >&2"))["stderr"] == expected
    assert (
        await processes.Execute(pb.ExecuteRequest(config=shell("seq 100000")))
    ).stdout == expected.encode()
    stream, _ = await start(processes, shell("seq 100000"))
    assert await rest_of(stream) == (0, whole.encode(), b"")


async def test_a_timeout_kills_the_whole_family_and_keeps_the_output(daemon):
    result = await execute(daemon, f"echo so far; {FAMILY}", timeout_seconds=1)
    assert (result["stdout"], result["exit_code"], result["timed_out"]) == ("so far\n", 124, True)
    await until_dead(await pids_in(daemon.root / "pids", 2))


@pytest.mark.parametrize("api", ["http", "execute", "start"])
async def test_a_caller_that_leaves_takes_the_whole_family_with_it(daemon, processes, api):
    if api == "http":
        running = asyncio.create_task(execute(daemon, FAMILY))
    elif api == "execute":
        running = processes.Execute(pb.ExecuteRequest(config=shell(FAMILY)))
    else:
        running, _ = await start(processes, shell(FAMILY))
    pids = await pids_in(daemon.root / "pids", 2)
    assert (await call(daemon.http, "GET", "/")).json == {"status": "ok"}
    running.cancel()
    await until_dead(pids)


async def test_a_background_job_neither_delays_the_reply_nor_dies_of_it(daemon):
    job = "until [ -e go ]; do sleep 0.01; done; seq 100000 && touch survived"
    assert (await execute(daemon, f"({job}) & echo begun", timeout_seconds=10))[
        "stdout"
    ] == "begun\n"
    (daemon.root / "go").touch()
    await until((daemon.root / "survived").exists)


async def test_limits_that_the_caller_sets(processes):
    request = pb.ExecuteWithLimitsRequest(
        config=shell("echo 12345; echo e >&2; sleep 600"),
        stdout_limit_bytes=3,
        time_limit=Duration(nanos=5 * 10**8),
    )
    reply = await processes.ExecuteWithLimits(request)
    assert (reply.stdout, reply.stdout_truncated) == (b"123", True)
    assert (reply.stderr, reply.stderr_truncated) == (b"e\n", False)
    assert (reply.exit_code, reply.termination_reason) == (-1, 2)
    assert reply.elapsed_duration.ToMilliseconds() >= 500
    request = pb.ExecuteWithLimitsRequest(config=shell("echo 1"), stdout_limit_bytes=0)
    reply = await processes.ExecuteWithLimits(request)
    assert (reply.stdout, reply.stdout_truncated, reply.termination_reason) == (b"", True, 1)


async def test_variables_folder_and_input(daemon, processes):
    (daemon.root / "sub").mkdir()
    config = shell("echo $SANDBOX_COLOUR $MINE $PWD; sha256sum", env_vars={"MINE": "1"}, cwd="sub")
    stream, pid = await start(processes, config)
    content = os.urandom(3_000_000)
    await processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, input=content))
    await processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, eof={}))
    expected = f"red 1 {daemon.root}/sub\n{hashlib.sha256(content).hexdigest()}  -\n"
    assert await rest_of(stream) == (0, expected.encode(), b"")


async def test_a_terminal_resizes_takes_ctrl_c_and_loses_no_last_words(processes):
    script = "trap 'stty size; seq 3000 >&2; exit 7' INT; stty size; while :; do sleep 0.05; done"
    stream, pid = await start(processes, shell(script), pty=pb.PTY(cols=100, rows=30))
    assert (await stream.read()).stdout.startswith(b"30 100")
    await processes.ResizeTTY(pb.ResizeTTYRequest(process_id=pid, cols=50, rows=10))
    await processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, input=b"\x03"))
    code, stdout, stderr = await rest_of(stream)
    assert (code, stderr) == (7, b"")
    assert b"10 50\r\n" in stdout
    assert stdout.endswith(b"2999\r\n3000\r\n")


async def test_a_signal_reaches_the_group(daemon, processes):
    stream, pid = await start(processes, shell("sleep 600 & echo $! > pids; wait"))
    children = await pids_in(daemon.root / "pids")
    for request, code in [
        (
            processes.ResizeTTY(pb.ResizeTTYRequest(process_id=pid, cols=1, rows=1)),
            "FAILED_PRECONDITION",
        ),
        (processes.SendSignal(pb.SendSignalRequest(process_id=pid)), "INVALID_ARGUMENT"),
        (
            processes.SendSignal(pb.SendSignalRequest(process_id=children[0], signal=15)),
            "NOT_FOUND",
        ),
    ]:
        assert (await request.code()).name == code
    await processes.SendSignal(pb.SendSignalRequest(process_id=pid, signal=15))
    assert await rest_of(stream) == (-1, b"", b"")
    await until_dead(children)


@pytest.mark.parametrize(
    ("config", "code"),
    [
        (pb.ProcessConfig(), "INVALID_ARGUMENT"),
        (shell("\0"), "INVALID_ARGUMENT"),
        (shell("true", env_vars={"A=": ""}), "INVALID_ARGUMENT"),
        (pb.ProcessConfig(command=["no-such-program"]), "NOT_FOUND"),
        (shell("true", cwd="none"), "NOT_FOUND"),
        (shell("true", cwd=".."), "PERMISSION_DENIED"),
    ],
)
async def test_a_command_that_cannot_start(processes, config, code):
    assert (await processes.Execute(pb.ExecuteRequest(config=config)).code()).name == code


async def test_commands_leave_no_open_files_behind(daemon, processes):
    def open_pipes():
        targets = []
        for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # closed since it was listed
                targets.append(fd.readlink())
        return [target for target in targets if "socket" not in str(target)]

    async def one_of_each():
        await execute(daemon, "echo")
        await rest_of((await start(processes, shell("echo"), pty=pb.PTY()))[0])
        await processes.Execute(pb.ExecuteRequest(config=pb.ProcessConfig(command=["none"]))).code()

    before = len(open_pipes())
    await asyncio.gather(*(one_of_each() for _ in range(20)))
    await until(lambda: len(open_pipes()) <= before)


async def test_health_and_metadata(daemon):
    health = (await call(daemon.rest, "GET", "/v1/health")).json
    assert (health["status"], type(health["uptime_seconds"])) == ("ok", int)
    assert (await call(daemon.rest, "GET", "/v1/metadata")).json == {
        "env": {"SANDBOX_COLOUR": "red"}
    }


async def test_the_operators_limits_and_a_gentle_stop(tmp_path):
    env = {"SANDBOX_EXEC_TIMEOUT_SECONDS": "0.2"}
    with running_sandboxd(tmp_path, "--max-processes=1", env=env) as daemon:
        result = await execute(daemon, "sleep 600", timeout_seconds=60)
        assert (result["exit_code"], result["timed_out"]) == (1, True)
        assert result["stderr"].startswith("Failed to execute command: it ran for longer than")
        script = "trap 'touch told; read line; exit 5' TERM; echo; while :; do sleep 0.05; done"
        async with channel_to(daemon.grpc) as channel:
            processes = process_pb2_grpc.ProcessServiceStub(channel)
            stream, pid = await start(processes, shell(script))
            await stream.read()
            assert (
                await call(daemon.http, "POST", "/execute", json={"command": "true"})
            ).status == 429
            daemon.process.terminate()
            await until((tmp_path / "told").exists)
            assert (await call(daemon.rest, "GET", "/v1/health")).status == 503
            await processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, eof={}))
            with pytest.raises(grpc.aio.AioRpcError, match="the sandbox stopped"):
                await rest_of(stream)
        assert daemon.process.wait(10) == 0


@pytest.mark.parametrize("given", ["file", "sha256"])
async def test_a_token_guards_every_api_but_the_probes(tmp_path, given):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    value = tmp_path / "token" if given == "file" else hashlib.sha256(b"sesame").hexdigest()
    with running_sandboxd(tmp_path / "root", f"--auth-token-{given}={value}") as daemon:
        for headers, admitted in [
            ({}, False),
            ({"authorization": "Bearer wrong"}, False),
            ({"authorization": "sesame"}, False),
            ({"authorization": "Bearer sesame"}, True),
            ({"x-sandboxd-token": "sesame"}, True),
        ]:
            for port, path in (
                (daemon.http, "/list/"),
                (daemon.rest, "/v1/metadata"),
                (daemon.rest, "/v1/files/"),
            ):
                assert (await call(port, "GET", path, headers=headers)).status == (
                    200 if admitted else 401
                )
            async with channel_to(daemon.grpc) as channel:
                execution = process_pb2_grpc.ProcessServiceStub(channel).Execute
                ran = execution(
                    pb.ExecuteRequest(config=shell("true")), metadata=[*headers.items()]
                )
                assert (await ran.code()).name == ("OK" if admitted else "UNAUTHENTICATED")
        assert (await call(daemon.http, "GET", "/")).status == 200
        assert (await call(daemon.rest, "GET", "/v1/health")).status == 200


async def test_a_bad_start_names_its_cause(tmp_path):
    (tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag, code, cause in [
            (f"--grpc-port={taken.getsockname()[1]}", 1, "Address already in use"),
            (f"--root-dir={tmp_path}/empty", 1, "empty as the root"),
            (f"--auth-token-file={tmp_path}/empty", 2, "one word of printable ASCII"),
            ("--rest-port=70000", 2, "expected a port"),
        ]:
            ran = await run("sandboxd", "--listen-host=127.0.0.1", f"--root-dir={tmp_path}", flag)
            assert (ran.code, cause in ran.err.splitlines()[-1]) == (code, True), ran
