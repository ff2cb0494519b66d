"""`sandboxctl up --api` on real pods, with each of E2B's SDKs, and `demo interpreter`."""

import asyncio
import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import mcp
import pytest

from envtest import commands
from envtest.node.forwarder import copy_stream
from envtest.pki import Authority
from envtest.plugin import skip_unless_in_ci
from envtest.programs.cache import cached
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.local.packages import downloaded
from tests.support import BIN, run, serving_tls
from tests.support.e2b import AsyncSandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DRIVER = Path(__file__).with_name("e2b_driver.py")
NPM = ("e2b@2.52.0", "@e2b/code-interpreter@2.8.0")


def require_real_node(errors):
    if "the real node cannot run here" in errors:
        skip_unless_in_ci(errors)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    command = [BIN / "sandboxctl", "up", "--api", "--dir", folder]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = ""
            while "Ctrl-C" not in said and (line := process.stdout.readline()):
                said += line
            require_real_node(said)
            assert f"source {folder}/env" in said, said
            assert (folder / "env").stat().st_mode & 0o777 == 0o600
            words = shlex.split((folder / "env").read_text())
            variables = dict(word.split("=") for word in words if word != "export")
            assert re.fullmatch(r"http://127.0.0.1:\d+", variables["E2B_API_URL"])
            yield SimpleNamespace(
                variables=variables, kubeconfig=f"--kubeconfig={folder}/kubeconfig"
            )
        finally:
            process.terminate()
    assert not (folder / "env").exists()


async def drive(*command, **env):
    assert await commands.run(*command, env=env) == "passed\n"


async def test_the_newest_python_sdk(up):
    await drive(sys.executable, DRIVER, version("e2b"), **up.variables)


async def test_the_python_sdk_that_frameworks_pin(up):
    old = await downloaded(["e2b==2.31.0", "e2b-code-interpreter==2.9.0"])
    await drive(sys.executable, DRIVER, "2.31.0", PYTHONPATH=str(old), **up.variables)


async def test_the_npm_sdks(up):
    if not (node := shutil.which("node")):
        skip_unless_in_ci("it needs Node.js")

    async def install(folder):
        await commands.run("npm", "install", "--prefix", folder, "--ignore-scripts", *NPM)

    folder = await cached(re.sub(r"\W", "-", f"npm {' '.join(NPM)}"), install)
    await drive(node, shutil.copy(DRIVER.with_suffix(".mjs"), folder), **up.variables)


async def test_the_lasting_form_by_a_domain_and_tls(up, tmp_path):
    """A proxy stands in for the wildcard's DNS record and for the Ingress."""
    port, authority = up.variables["E2B_API_URL"].rpartition(":")[2], Authority(tmp_path)
    tls = serving_tls(authority, "*.sandboxes.test")

    async def ingress(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(tls)
            inner = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy_stream(reader, inner[1]), copy_stream(inner[0], writer))

    kubectl = (await kubernetes_program("kubectl"), up.kubeconfig, "-n", "agent-sandbox-system")
    flag = {
        "op": "add",
        "path": "/spec/template/spec/containers/0/args/-",
        "value": "--api-domain=sandboxes.test",
    }
    await commands.run(
        *kubectl, "patch", "deploy/sandbox-router", "--type=json", "-p", json.dumps([flag])
    )
    await commands.run(*kubectl, "rollout", "status", "deploy/sandbox-router")
    await asyncio.sleep(6)  # the old replicas accept for 5 s more
    server = await asyncio.start_server(ingress, "127.0.0.1", 0)
    with contextlib.closing(server):
        proxy = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await drive(
            *(sys.executable, DRIVER, version("e2b"), proxy),
            E2B_DOMAIN="sandboxes.test",
            E2B_API_KEY=up.variables["E2B_API_KEY"],
            SSL_CERT_FILE=str(authority.certificate("ca")),
        )


async def test_top_shows_what_the_kubelet_measured(up):
    options = {name[4:].lower(): value for name, value in up.variables.items()}
    async with await AsyncSandbox.create(**options) as box:
        await box.run_code("held = b'x' * (200 << 20)")
        burn = await box.commands.run("timeout 60 sh -c 'while :; do :; done'", background=True)
        async with asyncio.timeout(90):
            while True:
                listed = json.loads(
                    (await run("sandboxctl", up.kubeconfig, "top", "-o", "json")).out
                )
                [used] = [each for each in listed if each["claim"] == box.sandbox_id]
                if used.get("cpu_seconds", 0) > 2 and used["peak_memory_bytes"] > 200 << 20:
                    break
                await asyncio.sleep(1)
        assert re.search(
            rf"default +{box.sandbox_id} +\S+ +\d+m +\d+Mi",
            (await run("sandboxctl", up.kubeconfig, "top")).out,
        )
        await burn.kill()


async def test_mcp_gives_an_assistant_a_sandbox(up):
    arguments = [up.kubeconfig, "mcp", "code-interpreter-v1"]
    kubectl = (await kubernetes_program("kubectl"), up.kubeconfig)
    async with mcp.Client(
        mcp.StdioServerParameters(command=str(BIN / "sandboxctl"), args=arguments)
    ) as client:

        async def call(tool, **given):
            result = await client.call_tool(tool, given)
            return ("error: " if result.is_error else "") + result.content[0].text

        assert len((await client.list_tools()).tools) == 6
        assert "mcp-" not in await commands.run(*kubectl, "get", "sandboxclaims")
        await call("run_command", command="mkdir d; touch d/ü.sh; chmod +x d/ü.sh")
        await call("write_file", path="d/ü.sh", content="echo hello; exit 3")
        assert await call("run_command", command="d/ü.sh") == "hello\n[Exited 3]"
        assert await call("read_file", path="/workspace/d/ü.sh") == "echo hello; exit 3"
        assert await call("list_files", path="d") == "ü.sh 18\n"
        assert (
            await call("run_command", command="echo a; sleep 60", timeout_seconds=1)
            == "a\n[Killed after 1 s]"
        )
        job = (await call("run_command", command="sleep 60", background=True)).split()[-1][:-1]
        assert await call("job_output", job=job) == "[Running]"
        assert re.match("error: .*No such file", await call("read_file", path="absent"))
        assert re.match(
            "error: .*outside the workspace", await call("read_file", path="/etc/passwd")
        )
        drawn = await client.call_tool(
            "run_code", {"code": "import matplotlib.pyplot as plt; plt.plot([1]);"}
        )
        assert [each.type for each in drawn.content] == ["text", "image"]
    assert "mcp-" not in await commands.run(*kubectl, "get", "sandboxclaims")


async def test_the_demo_takes_a_csv_in_and_brings_a_chart_out(tmp_path):
    ran = await run(BIN / "sandboxctl", "demo", "interpreter")
    require_real_node(ran.err)
    assert "Revenue: Jan 200.0, Feb 245.0, Mar 315.0" in ran.out, ran
    image = Path(re.search("As an image: (.*)", ran.out)[1])
    assert image.read_bytes().startswith(b"\x89PNG")
    shutil.rmtree(image.parent)
