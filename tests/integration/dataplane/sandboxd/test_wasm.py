"""`sandboxd --runtime=wasm`."""

import pytest
import wasmtime
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from tests.support import wasm as modules
from tests.support.sandboxd import channel_to, execute, running_sandboxd


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wasm")
    (folder / "secret").write_text("outside")
    flags = ("--runtime=wasm", f"--wasm-memory-bytes={64 * 2**20}", "--exec-timeout-seconds=4")
    with running_sandboxd(folder / "root", *flags, env={"TMPDIR": str(folder)}) as started:
        yield started


async def outcome(daemon, source):
    (daemon.root / "main.wasm").write_bytes(wasmtime.wat2wasm(source))
    return await execute(daemon, "main.wasm")


async def over_grpc(daemon, *command, **config):
    async with channel_to(daemon.grpc) as channel:
        request = pb.ExecuteRequest(config=pb.ProcessConfig(command=command, **config))
        return await process_pb2_grpc.ProcessServiceStub(channel).Execute(request, timeout=30)


async def test_a_line_is_split_into_words_and_shell_syntax_is_refused(daemon):
    assert (await execute(daemon, """echo a 'b  |c' "d'$" \\;"""))["stdout"] == "a b  |c d'$ ;\n"
    assert (await execute(daemon, "echo"))["stdout"] == "\n"
    for line in ("echo a | echo", "echo a>b", "echo $HOME", "echo a\necho b"):
        result = await execute(daemon, line)
        assert (result["exit_code"], result["stdout"]) == (1, "")
        assert "has no shell" in result["stderr"]


async def test_only_modules_run(daemon):
    script = daemon.root / "script"
    script.write_text("#!/bin/sh\necho native")
    script.chmod(0o755)
    (daemon.root / "cut.wasm").write_bytes(wasmtime.wat2wasm(modules.SPINNING)[:40])
    expected = {"./script": 126, "cut.wasm": 126, "../secret": 126, "/bin/sh": 127, "ls": 127}
    for command, code in expected.items():
        result = await execute(daemon, command)
        assert (result["exit_code"], result["stdout"]) == (code, ""), command
        assert result["stderr"].startswith(f"{command}: ")


async def test_a_module_is_found_in_bin_and_as_text_saved_on_windows(daemon):
    (daemon.root / "bin").mkdir()
    text = modules.writing("made").replace("\n", "\r\n")
    (daemon.root / "bin/tool.wat").write_bytes(text.encode("utf-8-sig"))
    (daemon.root / "sub").mkdir()
    assert (await over_grpc(daemon, "tool", cwd="sub")).exit_code == 0
    assert (daemon.root / "sub/made").read_text() == "made"


async def test_it_sees_the_workspace_and_nothing_else(daemon):
    (daemon.root / "note").write_text("inside")
    (daemon.root / "link").symlink_to(daemon.root.parent / "secret")
    assert (await outcome(daemon, modules.reading("note")))["stdout"] == "inside"
    for path in ("../secret", "link", "/etc/passwd"):
        result = await outcome(daemon, modules.reading(path))
        assert (result["exit_code"], result["stdout"]) == (modules.NOT_PERMITTED, "")


async def test_it_has_no_sockets(daemon):
    assert (await outcome(daemon, modules.ACCEPTING))["exit_code"] == modules.BAD_DESCRIPTOR
    assert "sock_open" in (await outcome(daemon, modules.CONNECTING))["stderr"]


async def test_memory_and_time_are_limited_and_a_trap_is_reported(daemon):
    assert (await outcome(daemon, modules.growing(60)))["exit_code"] == 0
    assert (await outcome(daemon, modules.growing(64)))["exit_code"] == 1
    assert (await outcome(daemon, modules.module("(call $exit (i32.const 200))")))[
        "exit_code"
    ] == 200
    trapped = await outcome(daemon, modules.TRAPPING)
    assert (trapped["exit_code"], "unreachable" in trapped["stderr"]) == (134, True)
    (daemon.root / "spin.wat").write_text(modules.SPINNING)
    stopped = await over_grpc(daemon, "spin")
    assert (stopped.exit_code, stopped.stderr) == (124, b"spin: stopped at the time limit of 4 s\n")


async def test_a_callers_variables_reach_the_module_but_not_the_process_that_runs_it(daemon):
    (daemon.root / "env.wat").write_text(modules.PRINTING_ITS_VARIABLES)
    (daemon.root / "json.py").write_text("raise SystemExit(99)")
    given = {"LD_PRELOAD": f"{daemon.root}/absent.so", "PYTHONPATH": str(daemon.root)}
    result = await over_grpc(daemon, "env", env_vars=given)
    assert (result.exit_code, result.stderr) == (0, b"")  # the loader would have complained
    assert f"LD_PRELOAD={daemon.root}/absent.so".encode() in result.stdout.split(b"\0")
