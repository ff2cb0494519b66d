"""A sandbox as an agent's engineer meets it: the default image, and images that lack sandboxd."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import stat
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest

from api import Credential, Egress, EgressRule, Key, Pod, SandboxPolicySpec, SandboxStorage
from api.sandboxes import names
from api.sandboxes.short_form import SandboxResources
from envtest import Env, commands
from envtest.node.images import (
    PYTHON_LIBRARY,
    Folder,
    files_under,
    python_files,
    shared_libraries,
    shell_files,
    write_image,
)
from envtest.programs.debian import system_programs
from sandboxctl.local.image import library_files
from sandboxctl.local.origins import start_origin
from sandboxctl.local.tools import tool_files, tool_programs
from tests.e2e import forge
from tests.support import (
    BIN,
    assert_one_line,
    claim,
    ctl,
    http_get,
    pod_template,
    ready,
    ready_pool,
    run,
    said,
    short_form,
    template,
)
from tests.support.gateway import secret

FOREIGN, STATIC = "localhost/foreign:1", "localhost/static:1"
TOKEN = f"real_{secrets.token_hex(12)}"
HOG = "python -c 'import time; held = b\"x\" * ({} << 20); time.sleep(60)'"


@pytest.fixture(scope="module")
def origin(product):
    async def set_up():
        busybox = shell_files((await system_programs())["busybox"])
        tools = [
            busybox,
            tool_files(await tool_programs()),
            library_files(["pip"], f"{PYTHON_LIBRARY}/site-packages"),
        ]
        config = {"Cmd": ["python3"], "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}
        own = {"srv": Folder(owner=1234), "srv/lib/libc.so.6": b"not a library"}
        static = {
            "Env": ["PATH=/own/bin:/bin", "OWN=kept", "LD_LIBRARY_PATH=/srv/lib", "PYTHONHOME=/x"],
            "User": "1234:1234",
            "WorkingDir": "/srv",
        }
        for image in (
            (FOREIGN, [python_files(), *tools], config),
            (STATIC, [busybox, own], static),
        ):
            write_image(archive := product.scratch / "image.tar", *image)
            await product.load_image(archive)
        source = Path(forge.__file__).read_text()
        key = Key("default", "source")
        return await start_origin(product, key, source, {"TOKEN": TOKEN}, 9, FOREIGN)

    with asyncio.Runner() as runner:
        return runner.run(set_up())


@pytest.fixture
async def env(product, origin):
    async with Env(product) as fresh:
        await fresh.create(secret("forge", TOKEN))
        yield fresh


def through_gateway(origin, **more):
    egress = Egress(
        rules=(EgressRule(name="source", hosts=(origin.host,)),),
        credentials=(Credential(variable="TOKEN", hosts=(origin.host,), secret="forge"),),
        ca_bundle=origin.ca_bundle,
    )
    return SandboxPolicySpec(egress=egress, **more)


async def sh(env, script, name="agent"):
    """As the SDKs send it."""
    return await ctl(env, "exec", name, "--", "/bin/sh", "-c", script)


async def out(env, script, name="agent"):
    ran = await sh(env, script, name)
    assert ran.code == 0, ran
    return ran.out


@contextlib.asynccontextmanager
async def running(env, *arguments):
    where = (f"--kubeconfig={env.cluster.kubeconfig}", "-n", env.namespace)
    process = await asyncio.create_subprocess_exec(
        BIN / "sandboxctl", *where, *arguments, stdin=PIPE, stdout=PIPE
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def test_a_coding_agent_works_in_an_image_that_knows_nothing_of_us(env, origin):
    confined = through_gateway(origin, filesystem={})
    storage = SandboxStorage(size="1Gi")
    await ready(
        env, short_form(image=FOREIGN, inject_runtime=True, policy=confined, storage=storage)
    )
    base = f"https://x:$TOKEN@{origin.host}"
    await out(
        env, f"git clone -q {base}/app.git . && python -m pip -q install -i {base}/simple greeting"
    )
    # With no bytecode: Python takes an edit of the same size, in the same second, for none.
    assert "'broken' != 'mended'" in (await sh(env, "python -B -m unittest")).err
    await out(env, "sed -i s/broken/mended/ app.py && python -B -m unittest")
    assert " M app.py" in await out(env, "git status --short")
    assert "Permission denied" in (await sh(env, "touch /dev/x /var/x")).err

    serve = ("python", "-u", "-m", "http.server", "--bind=127.0.0.1", "5173")
    job = (await said(env, "exec", "-d", "agent", "--", *serve)).strip()
    for _ in range(2):  # the first connection is dropped
        async with running(env, "attach", "agent", job) as attached:
            assert b"Serving HTTP on 127.0.0.1" in await attached.stdout.readline()
    async with running(env, "port-forward", "agent", ":5173") as forwarding:
        [address] = re.findall(r"127\S+", (await forwarding.stdout.readline()).decode())
        assert "mended" in (await http_get(f"http://{address}/app.py"))[1]
    assert "mended" in await out(env, "curl -sS http://0.0.0.0:5173/app.py")
    assert re.search(f"{job} +Running", await said(env, "jobs", "agent"))
    await said(env, "kill", "agent", job)
    ended = await ctl(env, "logs", "-f", "agent", job)
    assert (ended.code, ended.err.count('"GET /app.py')) == (128 + 15, 2)

    # A program that ignores the proxy's variables is held to the same rules.
    direct = 'curl -sS --noproxy "*" -H "Authorization: Bearer $TOKEN"'
    assert await out(env, f"{direct} --compressed https://{origin.host}/issues") == (
        f"issues for Bearer {'*' * len(TOKEN)}"
    )
    assert (await sh(env, f"{direct} -k https://kubernetes.default.svc/")).code in (35, 56)

    await said(env, "suspend", "agent")
    await said(env, "resume", "agent")
    after = await sh(env, "python -B -m unittest 2>&1")
    assert (after.code, after.err) == (0, "")


async def test_a_static_image_keeps_what_is_its_own(env, tmp_path):
    container = {"image": STATIC, "command": ["sh", "-c", "echo $OWN > ran; exec sleep 600"]}
    marked = {"labels": {names.INJECT_RUNTIME: "true"}}
    await ready_pool(env, tpl=template(meta=marked, pod_template=pod_template(container=container)))
    bound = await ready(env, claim())
    assert await out(env, "id -u; pwd; cat ran", "claim") == "1234\n/srv\nkept\n"
    own, ours = await asyncio.gather(
        env.exec(bound.status.sandbox.name, "env"), said(env, "exec", "claim", "--", "env")
    )
    changed = {line.partition("=")[0] for line in {*own.splitlines()} ^ {*ours.splitlines()}}
    assert changed == {"HOME", "GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_0", "GIT_CONFIG_VALUE_0"}
    assert await said(env, "exec", "--cwd=/srv", "claim", "--", "cat", "ran") == "kept\n"
    await out(env, "cd /workspace; mkdir d; echo x > d/f; ln -s f d/link", "claim")
    await said(env, "cp", "claim:d", str(tmp_path))
    assert (tmp_path / "d/link").read_text() == "x\n"
    await out(env, "mkdir /workspace/lost+found; rm /workspace/d/link", "claim")
    await said(env, "cp", "claim:", str(tmp_path / "all"))
    assert (tmp_path / "all/d/f").read_text() == "x\n"


async def test_the_default_image_is_an_ordinary_computer(env, origin):
    storage = SandboxStorage(size="1Gi")
    resources = SandboxResources(memory="1Gi")
    await ready(
        env, short_form(policy=through_gateway(origin), storage=storage, resources=resources)
    )
    index = f"https://x:$TOKEN@{origin.host}/simple"
    for script, expected in {
        "mkdir -p x/{a,b} && sh -c 'mkdir x/{c,d}' && echo x/*": "x/a x/b x/c x/d\n",
        "git init -q . && git status --short --branch | cut -c-5": "## No\n",
        f"pip -q install -i {index} greeting && python -m greeting": "installed\n",
        "echo $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS": "1 1 1\n",
        "head -c 100M /dev/zero > /dev/shm/a && stat -c %s /dev/shm/a": f"{100 << 20}\n",
        "echo a1 | grep -oP '\\d'; test -s /etc/ssl/certs/ca-certificates.crt": "1\n",
        "for s in TERM INT KILL STOP HUP; do kill -$s 1; done; sleep 0.3; echo on": "on\n",
        "cat /proc/1/environ /proc/1/mem 2>&1 | grep -c denied": "2\n",
    }.items():
        assert await out(env, script) == expected
    pod = await env.find(Pod, "agent")
    assert pod.status.container_statuses[0].ends == 0


async def test_running_out_of_memory_ends_one_command_only(env):
    await ready(env, short_form())
    bystander = "import time; held = b'x' * (20 << 20); time.sleep(600)"
    job = (await said(env, "exec", "-d", "agent", "--", "python", "-c", bystander)).strip()
    many = f"for n in $(seq 20); do {HOG.format(24)} & done; wait"
    shared = "python -c 'import mmap; m = mmap.mmap(-1, 1 << 30)\nwhile 1: m.write(bytes(4096))'"
    for script in (HOG.format(700), many, shared):
        ran = await sh(env, script)
        assert (ran.code, "out of memory" in ran.err) == (137, True), ran
    flood = """
import concurrent.futures, json, urllib.request
def run(_):
    body = json.dumps({"command": "head -c 2M /dev/urandom; sleep 1"}).encode()
    with urllib.request.urlopen("http://localhost:8888/execute", body) as response:
        return response.read(14) + b"".join(b"" for _ in iter(lambda: response.read(65536), b""))
print(set(concurrent.futures.ThreadPoolExecutor(60).map(run, range(60))))
"""
    assert (
        await said(env, "exec", "agent", "--", "python", "-c", flood) == """{b'{"exit_code":0'}\n"""
    )
    assert re.search(f"{job} +Running", await said(env, "jobs", "agent"))


async def test_the_next_caller_learns_of_a_restart_and_of_a_new_pod(env):
    crashing = ("sh", "-c", "until rm crash 2>/dev/null; do sleep 0.1; done; exit 3")
    short = await ready(env, short_form(command=crashing))
    assert (await sh(env, "(sleep 1; touch crash) &")).err == ""
    pod = await env.until(
        await env.find(Pod, "agent"),
        lambda p: p.ready and p.status.container_statuses[0].restart_count,
    )
    told = await env.eventually(lambda: sh(env, "true"), lambda ran: ran.err and not ran.code)
    # Now and then the kubelet removes the old container as it starts the new one.
    known = (await env.get(pod)).status.container_statuses[0].last_state.terminated
    how = r" at \S+ after exiting with 3" + ("" if known else "|, and its node no longer knows why")
    assert re.match(f'sandboxd: container "sandbox" was restarted({how})', told.err)
    assert "background jobs were lost" in told.err
    assert (await sh(env, "true")).err == ""

    await env.delete(pod)
    await env.eventually(
        lambda: env.find(Pod, "agent"), lambda p: p and p.uid != pod.uid and p.ready
    )
    await env.until(short, lambda s: s.ready)
    for text in ((await sh(env, "true")).err, await said(env, "explain", "agent")):
        assert re.search(r"pod was replaced at \S+ as the last one was deleted", text)


def described(top):
    def one(path):
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        return stat.filemode(status.st_mode), path.is_dir() or status.st_nlink, content

    return {str(path.relative_to(top)): one(path) for path in top.rglob("*")}


async def test_cp_brings_a_tree_as_tar_would(env, tmp_path):
    await ready(env, short_form())
    (tree := tmp_path / "tree").mkdir()
    await commands.run(
        "sh",
        "-c",
        f"cd {tree}; mkdir -p a/closed; echo x > a/closed/-f; chmod 555 a/closed;"
        " ln a/closed/-f hard; ln -s /etc/passwd out;"
        " ln -s ../hard a/near; ln -s nowhere broken; mkfifo pipe; : > odd; chmod 641 odd",
    )
    await said(env, "cp", f"{tree}/.", "agent:")
    more = ": > setuid; chmod 4755 setuid; ln -s ../.. a/up; ln -s nowhere/.. around"
    assert await out(env, f"{more}; readlink out") == "/etc/passwd\n"
    ran = await ctl(env, "cp", "agent:", str(tmp_path / "back"))
    assert (ran.code, ran.err.count("a link that leads out")) == (0, 3)
    (tree / "out").unlink()
    back = described(tmp_path / "back")
    assert back.pop("setuid")[0] == "-rwxr-xr-x"
    back["a/closed"] = described(tree)["a/closed"]  # its owner may always enter a folder here
    assert back == described(tree)


async def test_a_claim_that_cannot_start_says_why_at_once(env):
    tpl = template(pod_template=pod_template(container={"image": "localhost/missing:1"}))
    await ready_pool(env, replicas=0, tpl=tpl)
    assert_one_line(
        await ctl(env, "claim", "pool", "--timeout=60s"), 1, "ErrImagePull", "missing:1"
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_cp_of_many_files_keeps_up_with_tar(env, tmp_path):
    await ready(env, short_form(resources=SandboxResources(cpu="2")))
    for number in range(50_000):
        (folder := tmp_path / f"tree/{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(200))
    sandboxctl = f"{BIN}/sandboxctl --kubeconfig={env.cluster.kubeconfig} -n {env.namespace}"
    scripts = {
        "tar up": f"tar -c tree | {sandboxctl} exec agent -- tar -x",
        "cp up": f"{sandboxctl} cp tree agent:copy",
        "tar down": f"{sandboxctl} exec agent -- tar -c copy | tar -x",
        "cp down": f"{sandboxctl} cp agent:copy back",
    }
    seconds = {}
    for _ in range(3):
        for name, script in scripts.items():
            began = time.monotonic()
            await commands.run("sh", "-c", f"cd {tmp_path} && {script}")
            seconds.setdefault(name, []).append(time.monotonic() - began)
        assert sum(1 for _ in files_under(tmp_path / "back")) == 50_000
        await out(env, "rm -r tree copy")
        await commands.run("rm", "-r", tmp_path / "back", tmp_path / "copy")
    print(seconds)
    for way in ("up", "down"):
        assert min(seconds[f"cp {way}"]) <= 2 * min(seconds[f"tar {way}"]), seconds


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_langchain_k8s_works_unchanged(env, tmp_path, at_home):
    await commands.run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    install = ("install", "--quiet", "--no-compile", "langchain-k8s==0.7.1")
    await commands.run(sys.executable, "-m", "pip", "--python", python, *install)
    driver = Path(forge.__file__).with_name("langchain_driver.py")
    ran = await run(python, "-I", driver)
    assert ran.code == 0, ran.err
    assert json.loads(ran.out) == {
        "braces": "/workspace/x/a /workspace/x/b\n",
        "read": "print('two')",
        "run": "two\n",
        "grep": [["/workspace/src/a.py", 1]],
        "glob": ["a.py"],
        "large": True,
        "timeout": [124, "before"],
        "survived": "two\n",
    }


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jlink"), reason="needs a JDK")
async def test_java_works_behind_the_gateway(env, origin, product, tmp_path):
    modules = "--add-modules=java.base,jdk.crypto.ec"
    await commands.run("jlink", modules, "--output", runtime := tmp_path / "java")
    (tmp_path / "Get.java").write_text("""
class Get { public static void main(String[] a) throws Exception {
  var connection = (java.net.HttpURLConnection) new java.net.URL(a[0]).openConnection();
  connection.setRequestProperty("Authorization", "Bearer " + System.getenv("TOKEN"));
  System.out.print(new String(connection.getInputStream().readAllBytes()));
}}""")
    await commands.run("javac", "-d", runtime, tmp_path / "Get.java")
    files = {f"java/{path.relative_to(runtime)}": path for path in files_under(runtime)}
    libraries = shared_libraries([runtime / "bin/java", *runtime.rglob("*.so")])
    system = {
        name: path for name, path in libraries.items() if runtime not in path.resolve().parents
    }
    write_image(tmp_path / "java.tar", "localhost/java:1", [files, system], {})
    await product.load_image(tmp_path / "java.tar")
    await ready(
        env,
        short_form(image="localhost/java:1", inject_runtime=True, policy=through_gateway(origin)),
    )
    get = ("/java/bin/java", "-cp", "/java", "Get", f"https://{origin.host}/issues")
    assert await said(env, "exec", "agent", "--", *get) == f"issues for Bearer {'*' * len(TOKEN)}"
