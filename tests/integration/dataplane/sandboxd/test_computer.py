"""Commands and paths behave as on an ordinary computer."""

import io
import os
import shlex
import stat
import tarfile

import aiohttp
import pytest

from api.sandboxd import RESTART_HEADER
from tests.support.sandboxd import call, execute, running_sandboxd


async def upload(daemon, name, content=b"x"):
    form = aiohttp.FormData(quote_fields=False)
    form.add_field("file", content, filename=name)
    return await call(daemon.http, "POST", "/upload", data=form)


@pytest.mark.parametrize("wrap", [str, lambda text: f"sh -c {shlex.quote(text)}"])
async def test_a_here_document_of_200_kib_runs(daemon, wrap):
    text = 'it\'s $1 ü "quoted" \\\n' * 10_000
    result = await execute(daemon, wrap(f"cat > file <<'END'\n{text}END\necho $#; exit 3"))
    assert (result["exit_code"], result["stdout"], result["stderr"]) == (3, "0\n", "")
    assert (daemon.root / "file").read_text() == text


async def test_commands_run_in_bash_with_default_signals(daemon):
    result = await execute(daemon, "echo x/{a,b}; yes | head -1; grep SigBlk /proc/self/status")
    assert (result["stdout"], result["stderr"]) == (f"x/a x/b\ny\nSigBlk:\t{'0' * 16}\n", "")


async def test_a_path_that_has_lost_its_first_slash_names_the_same_file(daemon):
    own = str(daemon.root).lstrip("/")
    assert (await upload(daemon, f"{own}/a.py")).status == 200
    assert os.listdir(daemon.root) == ["a.py"]  # noqa: PTH208
    for path in (f"{own}/a.py", f"%2F{own}/a.py", "a.py"):
        assert (await call(daemon.http, "GET", f"/download/{path}")).body == b"x"

    (nested := daemon.root / own).mkdir(parents=True)
    (nested / "old").write_text("kept")
    assert (await call(daemon.http, "GET", f"/download/{own}/old")).body == b"kept"
    assert (await call(daemon.http, "GET", f"/exists/{own}/new")).json["exists"] is False
    refused = await upload(daemon, f"{own}/new")
    assert (refused.status, f"{daemon.root}/new or {nested}/new" in refused.json["message"]) == (
        409,
        True,
    )
    assert (await upload(daemon, f"{own}/{own}/new")).status == 200
    assert (nested / "new").exists()


# Root would pass every check of a mode.
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.getuid() == 0 else ()


def folders(names, mode=0o755):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.mode = tarfile.DIRTYPE, mode
            tar.addfile(member)
    return archive.getvalue()


async def test_read_only_folders_can_be_unpacked_again_and_deleted(tmp_path):
    with running_sandboxd(tmp_path / "root", wrapper=UNPRIVILEGED) as daemon:
        for inner in ("mod/a", "mod/b"):
            archive = folders([".", "mod", inner], 0o555)
            assert (
                await call(daemon.rest, "PUT", "/v1/files/?extract=tar", data=archive)
            ).status == 204
        assert stat.S_IMODE((daemon.root / "mod").stat().st_mode) == 0o555
        assert (await call(daemon.rest, "DELETE", "/v1/files/mod?recursive=true")).status == 204
        assert not [*daemon.root.iterdir()]


async def test_an_archive_of_long_folder_names_is_refused(daemon):
    archive = folders(["a/" * 1999 + "a"] * 4200)
    refused = await call(daemon.rest, "PUT", "/v1/files/long?extract=tar", data=archive)
    assert (refused.status, "16 MiB" in refused.json["message"]) == (400, True)


async def test_no_change_to_the_root_locks_its_owner_out(tmp_path):
    with running_sandboxd(tmp_path / "root", wrapper=UNPRIVILEGED) as daemon:
        for harm in ("chmod 644 .", "chmod 0 .", 'rm a; rmdir "$PWD"'):
            assert (await execute(daemon, f"touch a; {harm}"))["exit_code"] == 0
            assert (await execute(daemon, "chmod 755 . && ls"))["exit_code"] == 0


async def test_an_archive_brings_links_pipes_modes_and_times(daemon, tmp_path):
    (tmp_path / "closed").mkdir()
    (tmp_path / "closed/file").write_text("x")
    (tmp_path / "hard").hardlink_to(tmp_path / "closed/file")
    os.mkfifo(tmp_path / "pipe", 0o640)
    os.utime(tmp_path / "hard", (1000, 1000))
    (tmp_path / "closed").chmod(0o1555)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add(tmp_path, ".")
    sent = await call(daemon.rest, "PUT", "/v1/files/to?extract=tar", data=packed.getvalue())
    assert sent.status == 204
    closed, hard, pipe = (
        (daemon.root / "to" / name).lstat() for name in ("closed", "hard", "pipe")
    )
    assert (stat.filemode(closed.st_mode), stat.filemode(pipe.st_mode)) == (
        "dr-xr-xr-t",
        "prw-r-----",
    )
    assert (hard.st_nlink, hard.st_mtime) == (2, 1000)
    (daemon.root / "to/closed").chmod(0o755)


async def test_a_wrapped_command_ends_before_its_caller_gives_up(daemon):
    async def send(command):
        headers = {"X-Sandbox-Timeout": "0.4"}
        return (
            await call(daemon.http, "POST", "/execute", json={"command": command}, headers=headers)
        ).json

    result = await send("sh -c 'echo before; sleep 60'")
    assert (result["exit_code"], result["stdout"], result["timed_out"]) == (124, "before\n", True)
    assert (await send("sleep 0.5"))["exit_code"] == 0


async def test_a_restart_is_told_once_and_never_among_a_frameworks_data(daemon):
    async def errors_of(command):
        headers = {RESTART_HEADER: "it%20restarted"}
        sent = await call(
            daemon.http, "POST", "/execute", json={"command": command}, headers=headers
        )
        return sent.json["stderr"]

    commands = ("sh -c 'echo data'", "sh -c false", "true")
    assert [await errors_of(each) for each in commands] == ["", "sandboxd: it restarted\n", ""]
