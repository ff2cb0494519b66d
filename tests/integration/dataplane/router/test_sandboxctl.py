"""`sandboxctl exec` and `cp` against a router at a URL, in the cases that need no real pod."""

import asyncio
import contextlib
import os
import signal
from subprocess import DEVNULL

import pytest

from envtest.pki import Authority
from tests.support import BIN, assert_one_line, is_alive, run
from tests.support.sandboxd import pids_in, raw, running_sandboxd, until


@contextlib.asynccontextmanager
async def served(router, root, *flags, env=None, **options):
    """`sandboxctl` asks for the usual ports, so this `sandboxd` has an address of its own."""
    address = "127.{}.{}.{}".format(*(1 + byte % 250 for byte in os.urandom(3)))
    with running_sandboxd(root, f"--listen-host={address}", env=env, ports=(0, 8080, 9090)):
        await router.start(*flags, address=address, **options)
        yield


@pytest.fixture
async def root(router, tmp_path, monkeypatch, request):
    """Of the sandbox `box`. A parameter is the variables of its `sandboxd`."""
    monkeypatch.setenv("SANDBOX_ROUTER_URL", f"http://127.0.0.1:{router.port}")
    monkeypatch.setenv("SANDBOX_ROUTER_TOKEN", "sesame")
    monkeypatch.chdir(tmp_path)
    environment = {"ROUTER_AUTH_TOKEN": "sesame"}
    env = getattr(request, "param", None)
    async with served(
        router, tmp_path / "root", "--drain-timeout=10s", env=env, environment=environment
    ):
        yield tmp_path / "root"


@pytest.fixture
def ctl(router, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")  # for the shells below
    return (
        "sandboxctl",
        f"--kubeconfig={router.env.cluster.kubeconfig}",
        "-n",
        router.env.namespace,
    )


async def test_exec_names_what_went_wrong(root, ctl):
    (root / "plain").touch()
    to_a_full_disk = ("/bin/sh", "-c", '"$@" > /dev/full', "-")
    undashed, outside, plain, full, stranger = await asyncio.gather(
        run(*ctl, "exec", "box", "df", "-h"),
        run(*ctl, "exec", "box", "--cwd=/etc", "--", "ls"),
        run(*ctl, "exec", "box", "--", "./plain"),
        run(*to_a_full_disk, *ctl, "exec", "box", "--", "echo"),
        run(*ctl, "exec", "box", "--", "true", env=os.environ | {"SANDBOX_ROUTER_TOKEN": "wrong"}),
    )
    assert_one_line(undashed, 2, "Put -- before")
    assert_one_line(outside, 1, "/etc: outside the sandbox's root")
    assert_one_line(plain, 126, "./plain: Permission denied")
    assert_one_line(full, 1, "cannot write the output: No space left")
    assert_one_line(stranger, 1, "Invalid token", "SANDBOX_ROUTER_TOKEN")


async def test_as_a_script_would_call_it(root, ctl, tmp_path):
    (root / "file").write_text("later\n")
    (tmp_path / "log").write_text("earlier\n")
    closed, appended, own_dashes = await asyncio.gather(
        run("/bin/sh", "-c", '"$@" <&-', "-", *ctl, "exec", "box", "--", "wc", "-c"),
        run("/bin/sh", "-c", '"$@" >> log', "-", *ctl, "cp", "box:file", "/dev/stdout"),
        run(*ctl, "exec", "box", "rm", "-i", "--", "file"),
    )
    assert (closed, appended.code) == ((0, "0\n", ""), 0)
    assert (tmp_path / "log").read_text() == "earlier\nlater\n"
    assert_one_line(own_dashes, 2, "Put -- before")


async def test_exec_can_be_stopped_while_nobody_reads_its_output(root, ctl):
    unread, output = os.pipe()
    script = "head -c 200000 /dev/zero; echo $$ > pids; exec yes"
    process = await asyncio.create_subprocess_exec(
        *ctl, "exec", "box", "--", "sh", "-c", script, stdin=DEVNULL, stdout=output
    )
    try:
        [pid] = await pids_in(root / "pids")
        process.send_signal(signal.SIGTERM)
        assert await asyncio.wait_for(process.wait(), 10) == 143
        await until(lambda: not is_alive(pid))
    finally:
        os.close(unread)
        os.close(output)


async def test_exec_outlasts_the_start_of_a_drain(router, root, ctl):
    script = "echo $$ > pids; until [ -e go ]; do sleep 0.01; done; echo done"
    running = asyncio.create_task(run(*ctl, "exec", "box", "--", "sh", "-c", f"cat; {script}"))
    await pids_in(root / "pids")
    router.server.stop()
    async with raw(router.port) as (idle, _):
        assert await idle.read() == b""  # so the drain has begun
    (root / "go").touch()
    assert await running == (0, "done\n", "")


async def test_cp_writes_through_what_is_at_the_destination(root, ctl, tmp_path):
    (root / "file").write_text("new")
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "stream")
    stream = os.open(tmp_path / "stream", os.O_RDONLY | os.O_NONBLOCK)
    ran = await asyncio.gather(*(run(*ctl, "cp", "box:file", to) for to in ("link", "stream")))
    assert (ran, os.read(stream, 10)) == ([(0, "", "")] * 2, b"new")
    os.close(stream)
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "target").read_text()) == (True, "new")


@pytest.mark.parametrize("root", [{"PATH": "/nowhere"}], indirect=True)
async def test_without_tar_cp_goes_on_past_a_file_that_it_cannot_read(root, ctl, tmp_path):
    (tmp_path / "in/private").mkdir(0o700, parents=True)
    (tmp_path / "in/z").touch()
    (tmp_path / "in/link").symlink_to("z")
    assert_one_line(await run(*ctl, "cp", "in/.", "box:"), 0, "skipped in/link")
    os.mkfifo(root / "pipe")
    (root / os.fsdecode(b"caf\xe9")).touch()
    ran = await run(*ctl, "cp", "box:", "out")
    assert (ran.code, "not a regular file" in ran.err, "not UTF-8" in ran.err) == (1, True, True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["private", "z"]
    assert (tmp_path / "out/private").stat().st_mode & 0o777 == 0o700


async def test_exec_and_cp_speak_mutual_tls(router, ctl, tmp_path):
    pki = Authority(tmp_path / "pki")
    pki.issue("both", "both", hosts=["127.0.0.1"])
    (tmp_path / "own.pem").write_text(
        pki.certificate("both").read_text() + pki.key("both").read_text()
    )
    flags = [f"--tls-cert-file={pki.certificate('both')}", f"--tls-key-file={pki.key('both')}"]
    flags += [f"--tls-client-ca-file={pki.certificate('ca')}", "--mtls-mode=required"]
    env = os.environ | {
        "SANDBOX_ROUTER_URL": f"https://127.0.0.1:{router.port}",
        "SSL_CERT_FILE": str(pki.certificate("ca")),
    }
    async with served(router, tmp_path / "root", *flags):
        assert_one_line(
            await run(*ctl, "exec", "box", "--", "true", env=env),
            1,
            "connection to the router or the sandbox failed",
        )
        env["SANDBOX_ROUTER_CLIENT_CERT"] = str(tmp_path / "own.pem")
        assert (await run(*ctl, "cp", tmp_path / "own.pem", "box:", env=env)).code == 0
        assert await run(*ctl, "exec", "box", "--", "ls", env=env) == (0, "own.pem\n", "")
