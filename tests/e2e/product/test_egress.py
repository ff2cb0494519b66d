"""The shipped gateway on the real node, with real curl, git and pip, and origins in the cluster."""

import asyncio
import base64
import json
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from api import Client, Credential, Egress, EgressRule, Key, Pod, SandboxPolicySpec, SandboxWarmPool
from api.client.apply import apply
from envtest import Cluster, Env, commands
from envtest.node.images import (
    DEFAULT_PATH,
    PYTHON_LIBRARY,
    python_files,
    shared_libraries,
    shell_files,
    write_image,
)
from envtest.programs.debian import system_programs
from hack.bench import egress as bench
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import sample_pool
from sandboxctl.local.egress_demo import EgressDemo
from sandboxctl.local.image import library_files
from sandboxctl.local.origins import LocalOrigin, start_origin
from tests.e2e import forge
from tests.support import ROOT, ctl, policy, ready, short_form, under
from tests.support.gateway import secret

TOOLS = "localhost/tools:dev"
GITS_HELPERS = "/usr/local/libexec/git-core"
TOKEN = f"real_{secrets.token_hex(12)}"


class Scene(NamedTuple):
    cluster: Cluster
    forge: LocalOrigin
    public: LocalOrigin


async def load_tools(cluster):
    """This machine's own curl, git and pip."""
    programs = {f"usr/local/bin/{name}": Path(shutil.which(name)) for name in ("curl", "git")}
    helpers = Path((await commands.run("git", "--exec-path")).strip())
    programs[f"{GITS_HELPERS[1:]}/git-remote-https"] = (helpers / "git-remote-https").resolve()
    pip = library_files(["pip"], f"{PYTHON_LIBRARY}/site-packages")
    layers = [python_files(), shell_files((await system_programs())["busybox"]), pip]
    layers.append({**shared_libraries([*programs.values()]), **programs})
    config = {
        "Cmd": ["sleep", "3600"],
        "Env": [DEFAULT_PATH, "HOME=/workspace", f"GIT_EXEC_PATH={GITS_HELPERS}"],
        "WorkingDir": "/workspace",
    }
    write_image(archive := cluster.scratch / "tools.tar", TOOLS, layers, config)
    await cluster.load_image(archive)


@pytest.fixture(scope="module")
def scene(product):
    origins = []

    async def set_up(cluster):
        await load_tools(cluster)
        source = Path(forge.__file__).read_text()
        for number, (name, token) in enumerate({"forge": TOKEN, "public": ""}.items(), 1):
            origins.append(
                await start_origin(
                    cluster, Key("default", name), source, {"TOKEN": token}, number, TOOLS
                )
            )

    with asyncio.Runner() as runner:
        runner.run(set_up(product))
    return Scene(product, *origins)


@pytest.fixture
async def env(scene):
    async with Env(scene.cluster) as fresh:
        await fresh.create(secret("forge", TOKEN + "\n"))
        yield fresh


def egress(scene, **source):
    hosts = (scene.forge.host,)
    return Egress(
        rules=(
            EgressRule(
                name="read",
                hosts=hosts,
                methods=("GET",),
                paths=("/issues/**", "/simple/**", "/app.git/info/refs"),
            ),
            EgressRule(
                name="fetch", hosts=hosts, methods=("POST",), paths=("/app.git/git-upload-pack",)
            ),
            EgressRule(name="public", hosts=(scene.public.host,)),
        ),
        credentials=(Credential(variable="TOKEN", hosts=hosts, **source),) if source else (),
        ca_bundle=scene.forge.ca_bundle,
    )


async def sh(env, pod, script):
    """Its output and its errors, and then its exit code."""
    return await env.exec(pod, "sh", "-c", f'({script}) 2>&1; echo " exit $?"')


async def arrived(scene):
    log = await scene.cluster.kubectl("logs", "-n", "default", "forge")
    return [
        entry for line in log.splitlines() if line.startswith("{") and (entry := json.loads(line))
    ]


async def gateway_log(scene):
    return await scene.cluster.kubectl(
        "logs", "-n", NAMESPACE, "-l", "app=sandbox-egress", "--tail=-1"
    )


async def test_real_tools_use_a_token_that_the_sandbox_never_has(scene, env):
    host, curl = scene.forge.host, 'curl -sS -m 10 -H "Authorization: Bearer $TOKEN"'
    await asyncio.gather(
        ready(
            env,
            short_form(image=TOOLS, policy=SandboxPolicySpec(egress=egress(scene, secret="forge"))),
        ),
        ready(
            env, short_form("second", image=TOOLS, policy=SandboxPolicySpec(egress=egress(scene)))
        ),
    )
    said = {
        name: await sh(env, "agent", script)
        for name, script in {
            "read": f"{curl} -i --compressed https://{host}/issues | tee reply",
            "clone": f"git clone -q https://x:$TOKEN@{host}/app.git && git -C app log --format=%s",
            "pip": f"python -m pip -q install --target . -i https://x:$TOKEN@{host}/simple"
            " greeting && python -m greeting",
            "wget": f'wget -qO- --header "Authorization: Bearer $TOKEN" https://{host}/issues',
            "create": f"{curl} -d title=x https://{host}/issues",
            "push": "cd app && git -c user.name=a -c user.email=a@example.com"
            " commit -qm x --allow-empty && git push",
            "unlisted": f"{curl} https://kubernetes.default.svc/",
            "direct": f"curl -sSk -m 2 --noproxy '*' https://{scene.forge.address}:8443/issues",
            "dns": f"timeout 2 nslookup {host}",
            "search": "env; cat /proc/[0-9]*/environ;"
            " find /workspace /tmp /etc /dev/shm -type f | xargs cat",
        }.items()
    }
    assert f"issues for Bearer {'*' * len(TOKEN)} exit 0" in said["read"]
    assert said["wget"].startswith("issues for Bearer ****")
    assert said["clone"].endswith("the first commit\n exit 0\n")
    assert said["pip"].endswith("installed\n exit 0\n")
    assert "allows POST /issues" in said["create"]
    assert "403" in said["push"]
    assert "403" in said["unlisted"]
    assert "timed out" in said["direct"].lower() or "timeout" in said["direct"].lower()
    assert not any(
        said[name].endswith(" exit 0\n") for name in ("push", "unlisted", "direct", "dns")
    )
    assert "TOKEN=sandbox-placeholder-TOKEN" in said["search"]
    everything = "".join(said.values()) + await gateway_log(scene)
    assert TOKEN not in everything
    assert base64.b64encode(f"x:{TOKEN}".encode()).decode() not in everything
    seen = await arrived(scene)
    assert {(each["method"], each["path"]) for each in seen if each["token"] == TOKEN} >= {
        ("GET", "/issues"),
        ("POST", "/app.git/git-upload-pack"),
        ("GET", f"/simple/{forge.WHEEL}"),
    }
    assert {each["path"] for each in seen if each["method"] == "POST"} == {
        "/app.git/git-upload-pack"
    }

    # The second sandbox, with the first's placeholder, and then with its proxy login too.
    login = (await env.exec("agent", "sh", "-c", "echo $https_proxy")).strip()
    borrowing = f"TOKEN=sandbox-placeholder-TOKEN; {curl} https://{host}/issues"
    assert "TOKEN is not a credential" in await sh(env, "second", borrowing)
    assert "response 403" in await sh(env, "second", f"{borrowing} --proxy {login}")
    assert len(await arrived(scene)) == len(seen)

    # A host that needs no inspection keeps its own certificate.
    trusting = f"echo '{scene.public.ca_bundle}' > ca.crt; curl -sS --compressed --cacert ca.crt"
    assert (
        await sh(env, "second", f"{trusting} https://{scene.public.host}/")
        == "issues for None exit 0\n"
    )
    lines = [json.loads(line) for line in (await gateway_log(scene)).splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    assert {line["sandbox"] for line in lines if line.get("tunnel")} == {f"{env.namespace}/second"}


async def test_a_claim_brings_its_secret_to_a_warm_pod_and_needs_the_gateway(scene, env):
    await env.create(policy(egress=egress(scene, from_claim=True)))
    template, pool = sample_pool()
    template["metadata"] |= under()
    for manifest in (template, pool):
        await apply(env.client, manifest, env.namespace)
    await env.until(
        await env.find(SandboxWarmPool, "python"), lambda p: p.status.ready_replicas == 2
    )
    warm = {pod.name for pod in await env.list(Pod)}

    call = (
        "import os, urllib.request as u; h = {'Authorization': 'Bearer ' + os.environ['TOKEN']};"
        f" r = u.Request('https://{scene.forge.host}/issues', headers=h);"
        " print(u.urlopen(r, timeout=3).read())"
    )
    claimed = await ctl(env, "claim", "python", "--name=mine", "--secret=forge", "-o", "json")
    assert json.loads(claimed.out)["status"]["sandbox"]["name"] in warm
    assert (
        "issues for Bearer ****" in (await ctl(env, "exec", "mine", "--", "python", "-c", call)).out
    )
    assert "403" in (await ctl(env, "run", "python", "--", "python", "-c", call)).err
    assert '"claim": "mine", "user": "admin"' in await gateway_log(scene)
    assert (await ctl(env, "doctor", "--no-canaries")).out.count("ok Gateway") == 3

    # As good as down: nothing is behind its Service.
    selector = ("patch", "-n", NAMESPACE, "service/sandbox-egress", "-p")
    await env.cluster.kubectl(*selector, '{"spec": {"selector": {"app": "none"}}}')
    try:
        await env.eventually(
            lambda: ctl(env, "exec", "mine", "--", "python", "-c", call),
            lambda ran: "URLError" in ran.err,
        )
    finally:
        await env.cluster.kubectl(*selector, '{"spec": {"selector": {"app": "sandbox-egress"}}}')


async def test_the_example_is_served(scene, env):
    await env.create(secret("github"))
    await env.cluster.kubectl(
        "apply", "-n", env.namespace, "-f", ROOT / "examples/egress/triage.yaml"
    )
    await env.cluster.kubectl(
        "wait", "-n", env.namespace, "sbx/triage", "--for=condition=Ready", "--timeout=90s"
    )
    script = (ROOT / "examples/egress/triage.py").read_text()
    said = await env.exec("triage", "python", "-c", script)
    assert "cannot resolve api.github.com" in said  # allowed, on a node with no route out
    assert "no rule of SandboxPolicy" in said


@pytest.mark.slow
async def test_the_demos_tour(scene, capsys):
    async with Client(scene.cluster.kubeconfig) as client:
        await EgressDemo(scene.cluster, client).run()
    shown = capsys.readouterr().out
    for outcome in (
        "> 200 3 open issues",
        "Bearer ****",
        "allows POST /issues",
        "> Blocked",
        "refused CONNECT",
    ):
        assert outcome in shown


@pytest.mark.slow
async def test_the_benchmark_runs(scene, monkeypatch):
    monkeypatch.setattr(bench, "REQUESTS", 20)
    monkeypatch.setattr(bench, "DOWNLOAD_MEBIBYTES", 64)
    await bench.measure_on(scene.cluster, results := Results(), runs=1)
    assert results.figures["1 GiB: growth of sandbox-egress"].met
    assert results.figures["Egress: added to an inspected request"].median > 0
