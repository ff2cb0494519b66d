"""`sandboxctl up` and `demo`, and what they leave behind: nothing."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from envtest import Cluster, commands
from envtest.node.enforcer import ENFORCE_ANNOTATION
from envtest.node.host import NodeUnavailable
from envtest.node.plan import READY_FILE
from envtest.plugin import skip_unless_in_ci
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.local.image import build_control_image, build_runtime_image
from tests.support import BIN, ROOT, assert_one_line, is_alive, run
from tests.support.kind import CONTEXT, as_kind
from tests.support.platforms import node_annotated


@contextlib.asynccontextmanager
async def up(folder, *flags, **options):
    command = (BIN / "sandboxctl", "up", "--dir", folder, *flags)
    process = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, start_new_session=True, **options
    )
    try:
        assert (
            f"export KUBECONFIG='{folder}/kubeconfig'".encode()
            in await process.stdout.readuntil(b"Ctrl-C")
        )
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def kubectl(folder, *arguments):
    program = await kubernetes_program("kubectl")
    return await commands.run(
        program,
        "--kubeconfig",
        folder / "kubeconfig",
        *arguments,
        env={"HOME": str(folder / "cluster")},
    )


def descendants(pid):
    children = [
        int(c)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for c in (task / "children").read_text().split()
    ]
    found = []
    for child in children:
        with contextlib.suppress(OSError):  # it has exited meanwhile
            found += [child, *descendants(child)]
    return found


def host_state():
    files = (
        "self/mounts",
        "net/route",
        "sys/net/ipv4/ip_forward",
        "sys/vm/overcommit_memory",
        "sys/kernel/panic",
    )
    listings = ("/sys/class/net", "/var/lib", "/var/log", "/usr/libexec", "/etc/systemd/system")
    return [Path("/proc", name).read_text() for name in files], [
        sorted(Path(name).glob("*")) for name in listings
    ]


async def until_nothing_is_left(folder, processes, cgroups=()):
    def leftovers():
        return [*filter(is_alive, processes), *filter(os.path.exists, (folder, *cgroups))]

    for _ in range(600):
        if leftovers():
            await asyncio.sleep(0.1)
    assert leftovers() == []


@pytest.mark.parametrize(
    "ending",
    [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL],
    ids=["ctrl-c", "kill"],
)
async def test_up_serves_the_samples_and_leaves_nothing_behind(tmp_path, ending):
    folder, own_config, before = tmp_path / "my cluster", tmp_path / "own", host_state()
    own_config.write_text("not: [a kubeconfig")
    async with up(folder, env={**os.environ, "KUBECONFIG": str(own_config)}) as process:
        if not (folder / "cluster" / READY_FILE).exists():
            skip_unless_in_ci("it fell back to the simulated node")
        await kubectl(folder, "apply", "-f", ROOT / "config/samples/claim.yaml")
        await kubectl(
            folder, "wait", "sandboxclaim/agent", "--for=condition=Ready", "--timeout=90s"
        )
        assert "agent-sandbox-controller-" in await kubectl(
            folder, "get", "pods", "-n", "agent-sandbox-system"
        )
        processes = descendants(process.pid)
        cgroups = json.loads((folder / "cluster/cgroups.json").read_text())
        assert len(processes) > 15
        assert all(Path(cgroup).exists() for cgroup in cgroups)
        os.killpg(process.pid, ending)
        assert await process.wait() == (0 if ending == signal.SIGINT else -ending)
    await until_nothing_is_left(folder, processes, cgroups)
    assert host_state() == before
    assert own_config.read_text() == "not: [a kubeconfig"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_a_simulated_cluster_keeps_the_users_files_and_refuses_a_second_up(tmp_path):
    folder = tmp_path / "my cluster"
    folder.mkdir()
    (folder / "kubeconfig").write_text("mine")
    refused = await run("sandboxctl", "up", "--simulated", "--dir", folder)
    assert (refused.code, (folder / "kubeconfig").read_text()) == (1, "mine")
    (folder / "kubeconfig").rename(folder / "notes")

    async with up(folder, "--simulated") as process:
        await kubectl(folder, "apply", "-f", ROOT / "config/samples/python-pool.yaml")
        await kubectl(folder, "wait", "swp/python", "--for=jsonpath={.status.readyReplicas}=2")
        assert "already running" in (await run("sandboxctl", "up", "--dir", folder)).err
        processes = descendants(process.pid)
    await until_nothing_is_left(folder / "kubeconfig", processes)
    assert [path.name for path in folder.iterdir()] == ["notes"]


@pytest.mark.slow
async def test_the_demo():
    ran = await run(BIN / "sandboxctl", "demo")
    assert ran.code == 0, ran
    if "Using the simulated node" in ran.err:
        skip_unless_in_ci(ran.err)
    assert "> remember me" in ran.out
    assert "> Blocked: no response" in ran.out
    assert "Claim to Ready: warm" in ran.out


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="it has no such right")
@pytest.mark.slow
async def test_without_the_right_to_make_namespaces_the_demo_says_why_and_simulates():
    drop_sys_admin = "import ctypes, os, sys; ctypes.CDLL(None).prctl(24, 21);"
    drop_sys_admin += " os.execv(sys.argv[1], sys.argv[1:])"
    ran = await run(sys.executable, "-c", drop_sys_admin, BIN / "sandboxctl", "demo")
    assert_one_line(ran, 0, "simulated node, so no code will run: cannot create namespaces")
    assert "skipped" in ran.out


@pytest.mark.slow
async def test_the_demo_installs_into_a_named_cluster_and_fails_if_that_does_not_isolate(tmp_path):
    try:
        cluster = await (stack := contextlib.AsyncExitStack()).enter_async_context(
            Cluster("real", crds=())
        )
    except NodeUnavailable as error:
        skip_unless_in_ci(error.cause)
    async with stack:
        build_control_image(tmp_path / "control.tar")
        await build_runtime_image(tmp_path / "runtime.tar")
        docker = f"""case "$1" in
            build) test -f "$6/Dockerfile" && ln -f {tmp_path}/$3.tar {tmp_path}/built.tar;;
            save) ln {tmp_path}/built.tar "$3";;
        esac"""
        demo = (BIN / "sandboxctl", "demo", "--context", CONTEXT)
        env = as_kind(cluster, tmp_path, docker)
        ran = await run(*demo, env=env)
        assert ran.code == 0, ran
        assert "> remember me" in ran.out
        assert "> Blocked: no response" in ran.out

        async with node_annotated(cluster, {ENFORCE_ANNOTATION: "false"}):
            ran = await run(*demo, env=env)
        assert "Using the install" in ran.out
        assert "> Connected" in ran.out
        assert_one_line(ran, 1, "the connection was not blocked")


async def test_the_demo_changes_no_cluster_that_it_cannot_give_images():
    async with Cluster(crds=()) as cluster:
        where = (f"--kubeconfig={cluster.kubeconfig}", "--context=agent-sandbox")
        assert_one_line(
            await run("sandboxctl", "demo", *where), 1, "cannot load", "--runtime-image"
        )
        assert await cluster.kubectl("get", "crds", "-o", "name") == ""
