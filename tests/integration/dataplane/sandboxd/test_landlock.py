"""`sandboxd --filesystem`, on this machine's kernel; and the command that it can run of its own."""

import ctypes
import json
import os
import sys
import sysconfig

import pytest

from envtest.control_plane import free_ports
from tests.support import ROOT, assert_one_line, run
from tests.support.sandboxd import call, execute, running_sandboxd

SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/etc"]
needs_landlock = pytest.mark.skipif(
    ctypes.CDLL(None).syscall(444, None, 0, 1) < 3 and not os.environ.get("CI"),
    reason="this kernel has no Landlock of version 3",
)


def rules(writable, read_only=SYSTEM):
    listed = {"writable": [*map(str, writable)], "readOnly": [*map(str, read_only)]}
    return f"--filesystem={json.dumps(listed)}"


async def sandboxd(root, *arguments):
    ports = (f"--http-port={free_ports(1)[0]}", "--rest-port=0", "--grpc-port=0")
    return await run(
        "sandboxd", f"--root-dir={root}", "--listen-host=127.0.0.1", *ports, *arguments
    )


@needs_landlock
async def test_commands_and_the_file_api_are_held_to_the_same_paths(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    for path in (root / "kept", tmp_path / "secret"):
        path.write_text("as it was")
    with running_sandboxd(root, rules([root / "out"], [*SYSTEM, root])) as daemon:
        allowed = "cat kept; echo a > out/a; mkdir out/b; mv out/a out/b/; echo > /dev/null"
        assert await execute(daemon, allowed) == {
            "stdout": "as it was",
            "stderr": "",
            "exit_code": 0,
            "timed_out": False,
        }
        for command in (
            "echo x > kept",
            "truncate -s0 kept",
            "rm kept",
            "ln kept out/k",
            "touch new",
            "cat ../secret",
        ):
            assert (await execute(daemon, command))["exit_code"] != 0, command

        assert (await call(daemon.rest, "PUT", "/v1/files/out%2Fc", data=b"c")).status == 204
        assert (await call(daemon.rest, "GET", "/v1/files/kept")).body == b"as it was"
        for method, path in (("PUT", "kept"), ("PUT", "new"), ("DELETE", "kept")):
            assert (await call(daemon.rest, method, f"/v1/files/{path}", data=b"x")).status == 403
    assert sorted(path.name for path in root.iterdir()) == ["kept", "out"]
    assert (root / "kept").read_text() == "as it was"


@needs_landlock
async def test_a_link_left_by_earlier_code_opens_nothing(tmp_path):
    root, elsewhere = tmp_path / "root", tmp_path / "elsewhere"
    for folder in (root, elsewhere):
        folder.mkdir()
    (root / "out").symlink_to(elsewhere)
    with running_sandboxd(root, rules([root, root / "out"])) as daemon:
        assert (await execute(daemon, "touch mine && ! touch out/theirs"))["exit_code"] == 0
    (tmp_path / "alias").symlink_to(root)
    refused = await sandboxd(root, rules([root], [tmp_path / "alias/src"]))
    assert_one_line(refused, 1, "do not fit this image", "cannot be read-only")


async def test_rules_that_cannot_be_read_or_are_given_twice_are_refused(tmp_path):
    for arguments in (
        [rules(["tmp"])],
        ['--filesystem={"writeable": []}'],
        [rules([]), "--filesystem="],
    ):
        refused = await sandboxd(tmp_path, *arguments)
        assert (refused.code, "--filesystem" in refused.err.splitlines()[-1]) == (2, True)


async def test_it_runs_a_command_of_its_own_and_ends_as_that_does(tmp_path):
    ran = await sandboxd(tmp_path, "--", "sh", "-c", "pwd; exit 3")
    assert (ran.code, ran.out) == (3, f"{tmp_path}\n")
    assert (await sandboxd(tmp_path, "echo", "--runtime=wasm")).out == "--runtime=wasm\n"
    missing = await sandboxd(tmp_path, "absent")
    assert (missing.code, missing.err.splitlines()[-1]) == (
        1,
        "sandboxd: cannot run absent: No such file or directory",
    )


@needs_landlock
async def test_it_refuses_to_start_if_commands_could_leave_code_for_its_next_start(tmp_path):
    """As in an image that installs it outside a virtual environment, and starts it plainly."""
    search_path = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])
    ports = ("--http-port=0", "--rest-port=0", "--grpc-port=0")
    ran = await run(
        sys._base_executable,
        *("-m", "dataplane.sandboxd", f"--root-dir={tmp_path}", *ports, rules([tmp_path])),
        "true",
        env={"HOME": str(tmp_path), "PYTHONPATH": search_path},
    )
    assert_one_line(ran, 1, "python -I")
