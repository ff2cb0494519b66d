"""The shipped router and runtime on the real node, used by the official SDK and by people."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import termios
from subprocess import DEVNULL, PIPE

import pytest
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.exceptions import SandboxRequestError
from kubernetes import config

from api import Client, Key, Sandbox, SandboxClaim, SandboxWarmPool
from api.client.apply import apply
from envtest import commands
from envtest.node.plan import NODE_ADDRESS
from envtest.programs.kubernetes import kubernetes_program
from hack.bench import dataplane as bench
from hack.bench.accounts import account_token
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.proxies import SERVICE
from sandboxctl.install.sample import sample_pool
from sandboxctl.wait import wait_for
from tests.e2e import sdk_driver
from tests.support import BIN, ROOT, assert_one_line, run
from tests.support.sandboxd import until

GATEWAY_GROUP = "gateway.networking.k8s.io"
GATEWAY_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": f"gateways.{GATEWAY_GROUP}",
        "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
    },
    "spec": {
        "group": GATEWAY_GROUP,
        "scope": "Namespaced",
        "names": {"kind": "Gateway", "plural": "gateways"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="module")
def agent(product):
    """The name of a claim that the tests share."""
    claim = ("claim", "python", "--name=agent", f"--kubeconfig={product.kubeconfig}")
    with asyncio.Runner() as runner:
        assert runner.run(run("sandboxctl", *claim)).code == 0
    return "agent"


@contextlib.asynccontextmanager
async def gateway_in_front(cluster, client):
    """The SDKs send a Gateway no token, so it must hold a right of its own. This one forwards."""
    await cluster.install(GATEWAY_CRD)
    gateway = {
        "apiVersion": f"{GATEWAY_GROUP}/v1",
        "kind": "Gateway",
        "metadata": {"name": "sandboxes"},
    }
    await apply(client, gateway | {"status": {"addresses": [{"value": NODE_ADDRESS}]}})
    forward = (
        "port-forward",
        "-n",
        NAMESPACE,
        f"--address={NODE_ADDRESS}",
        f"svc/{SERVICE}",
        "80:8080",
    )
    kubectl = (await kubernetes_program("kubectl"), f"--cache-dir={cluster.scratch}/kubectl")
    daemons = cluster.new_daemons("front")
    daemons.start("front", cluster.on_node(*kubectl, *forward))
    try:
        await until(lambda: "Forwarding from" in (daemons.logs / "front.log").read_text(), 60)
        yield
    finally:
        daemons.stop_all()


async def drive(cluster, *driver):
    template, pool = sample_pool()
    template["metadata"]["name"] = pool["metadata"]["name"] = "named"
    template["spec"]["service"] = True
    del template["spec"]["volumeClaimTemplates"]
    del template["spec"]["podTemplate"]["spec"]["containers"][0]["volumeMounts"]
    pool["spec"] = {"replicas": 3, "sandboxTemplateRef": {"name": "named"}}
    async with Client(cluster.kubeconfig) as client, gateway_in_front(cluster, client):
        for manifest in (template, pool):
            await apply(client, manifest)
        made = await client.get(SandboxWarmPool, Key("default", "named"))
        await wait_for(client, made, lambda p: p.status.ready_replicas == 3, 90, "full")
        env = {
            "HOME": str(cluster.scratch),
            "SANDBOX_ROUTER_TOKEN": await account_token(client, "default", "agent"),
            "PATH": str((await kubernetes_program("kubectl")).parent),
        }
        command = cluster.on_node(*driver, "named")
        output = await commands.run(*command, env=os.environ | env)
        pool["spec"]["replicas"] = 0
        await apply(client, pool)
    return json.loads(output)


@pytest.fixture(scope="module")
def outcomes(product):
    with asyncio.Runner() as runner:
        return runner.run(drive(product, sys.executable, sdk_driver.__file__))


@pytest.mark.parametrize("case", sdk_driver.CASES)
def test_the_official_sdk(outcomes, case):
    assert outcomes[case] == "ok", outcomes[case]


@pytest.mark.go
async def test_the_official_go_sdk(product, tmp_path):
    await commands.run("go", "build", "-C", ROOT / "tests/e2e/go_sdk", "-o", tmp_path / "driver")
    outcomes = await drive(product, tmp_path / "driver")
    assert "no ready endpoints" in outcomes.pop("no-router-namespace"), "as docs/router.md warns"
    assert set(outcomes.values()) == {"ok"}, outcomes


async def test_the_readmes_agent_and_the_longer_example(at_home):
    snippet = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    assert (await run(sys.executable, "-c", snippet)).out == "42\n\n"
    ran = await run(sys.executable, ROOT / "examples/agent/agent.py")
    assert (ran.code, ran.out.splitlines()[-1]) == (
        0,
        "report.json: {'north': 42.0, 'south': 7.5}",
    ), ran


async def test_one_handle_outlives_a_suspension(product, client, at_home):
    with config.new_client_from_config(str(product.kubeconfig), persist_config=False) as api:
        handle = await asyncio.to_thread(SandboxClient(api_client=api).create_sandbox, "python")
        key = Key("default", handle.sandbox_id)

        def say(command):
            return asyncio.to_thread(lambda: handle.commands.run(command).stdout)

        try:
            job = "trap 'echo told > farewell; exit' TERM; while :; do sleep 0.1; done"
            before = await say(f"({job}) & hostname -i")
            assert (await run("sandboxctl", "suspend", key.name)).code == 0
            with pytest.raises(SandboxRequestError) as refused:
                await say("true")
            assert refused.value.status_code == 409
            resumed = await client.patch(Sandbox, key, {"spec": {"operatingMode": "Running"}})
            await wait_for(client, resumed, lambda s: s.ready, 90, "ready")
            farewell, after = (await say("cat farewell; hostname -i")).split()
            assert (farewell, after == before.strip()) == ("told", False)
        finally:
            await asyncio.to_thread(handle.terminate)


async def test_as_pid_1_it_reaps_orphans_and_is_not_called_python(agent, at_home):
    script = "for i in 1 2 3; do (sleep 0.1 &); done; pkill -f pytho[n]; sleep 0.5; ps -o stat,comm"
    ran = await run("sandboxctl", "exec", agent, "--", "sh", "-c", script)
    states = [line.split() for line in ran.out.splitlines()[1:]]
    assert (states[0][1], [state for state, _ in states if "Z" in state]) == ("sandboxd", [])


async def test_run_passes_on_streams_and_the_exit_code_and_releases(client, at_home):
    script = "wc -c; echo $A $PWD >&2; exit 7"
    flags = ("--env=A=b c", "--", "sh", "-c", script)
    ran = await run("sandboxctl", "run", "python", *flags, stdin=bytes(3_000_000))
    assert ran == (7, "3000000\n", "b c /workspace\n")
    assert not [c for c in await client.list(SandboxClaim) if c.name.startswith("run-")]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 5), (signal.SIGTERM, 143)])
async def test_an_interrupted_run_releases(client, at_home, number, code):
    script = "trap 'exit 5' INT; echo begun; while :; do sleep 0.1; done"
    process = await asyncio.create_subprocess_exec(
        BIN / "sandboxctl", "run", "python", "--", "sh", "-c", script, stdin=DEVNULL, stdout=PIPE
    )
    assert await process.stdout.readline() == b"begun\n"
    process.send_signal(number)
    assert await process.wait() == code
    assert not [c for c in await client.list(SandboxClaim) if c.name.startswith("run-")]


async def test_exec_ends_as_a_shell_would(agent, at_home):
    killed, absent, lost = await asyncio.gather(
        run("sandboxctl", "exec", agent, "--", "sh", "-c", "kill -9 $$"),
        run("sandboxctl", "exec", agent, "--", "absent"),
        run("sandboxctl", "exec", agent, "--router-namespace=default", "--", "true"),
    )
    assert killed == (137, "", "")
    assert_one_line(absent, 127, "absent: No such file")
    assert_one_line(lost, 1, "no sandbox-router is ready")
    piped = await run("/bin/sh", "-c", f"{BIN}/sandboxctl exec {agent} -- yes | head -1")
    assert piped == (0, "y\n", "")


async def test_shell_gives_a_terminal_and_restores_ours(agent, at_home):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    os.set_blocking(ours, False)
    before, screen = termios.tcgetattr(theirs), bytearray()
    process = await asyncio.create_subprocess_exec(
        BIN / "sandboxctl", "shell", agent, stdin=theirs, stdout=theirs
    )

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 4096))
        return text in screen

    try:
        for keys, expected in (
            (b"", b"$ "),
            (b"stty size; sleep 600\r", b"31 97"),
            (b"\x03", b"^C"),
        ):
            os.write(ours, keys)
            await until(lambda expected=expected: shows(expected))
        os.write(ours, b"exit 4\r")
        assert (await process.wait(), termios.tcgetattr(theirs)) == (4, before)
    finally:
        os.close(ours)
        os.close(theirs)


async def test_cp_carries_a_tree_there_and_back(agent, at_home, tmp_path):
    (tmp_path / "src/empty").mkdir(parents=True)
    (tmp_path / "src/a b%41:é?.sh").write_bytes(content := os.urandom(5_000_000))
    (tmp_path / "src/a b%41:é?.sh").chmod(0o750)
    (tmp_path / "src/link").symlink_to("/etc/passwd")
    assert await run("sandboxctl", "cp", "src", f"{agent}:/workspace/in/") == (0, "", "")
    await run("sandboxctl", "exec", agent, "--", "ln", "-s", ".", "in/src/loop")
    assert_one_line(
        await run("sandboxctl", "cp", f"{agent}:/app/in/src", "back"), 0, "skipped link"
    )
    [file, empty, loop] = sorted((tmp_path / "back").iterdir())
    assert str(loop.readlink()) == "."
    assert (file.name, file.read_bytes(), file.stat().st_mode & 0o777) == (
        "a b%41:é?.sh",
        content,
        0o750,
    )
    assert list(empty.iterdir()) == []
    outside, absent, neither = await asyncio.gather(
        run("sandboxctl", "cp", "src", f"{agent}:/tmp"),
        run("sandboxctl", "cp", f"{agent}:none", "."),
        run("sandboxctl", "cp", "src", "./a:b"),
    )
    assert_one_line(outside, 1, "outside the sandbox's workspace")
    assert_one_line(absent, 1, "has no none")
    assert_one_line(neither, 2, "NAME:PATH")


@pytest.mark.slow
async def test_the_benchmarks_run_and_a_transfer_takes_no_memory(product, monkeypatch):
    sizes = {"REQUESTS": 3, "COMMANDS": 3, "COLD_STARTS": 1, "FIRST_OUTPUTS": 1}
    for name, size in (sizes | {"TRANSFER_MEBIBYTES": 128}).items():
        monkeypatch.setattr(bench, name, size)
    await bench.measure_on(product, results := Results(), runs=1)
    assert len(results.figures) == 14
    assert [figure.met for figure in results.figures.values() if figure.in_every_run] == [True] * 3


async def test_the_router_logged_no_error(product):
    logs = await product.kubectl("logs", "-n", NAMESPACE, "-l", "app=sandbox-router", "--tail=-1")
    assert {json.loads(line)["level"] for line in logs.splitlines()} == {"info"}
