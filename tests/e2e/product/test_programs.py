"""Rules by program and detection, on real pods with real git and curl."""

import asyncio
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from api import (
    Detection,
    DetectionRule,
    Egress,
    EgressRule,
    Event,
    Invalid,
    Key,
    Pod,
    Sandbox,
    SandboxPolicySpec,
)
from api.client.apply import apply
from api.sandboxes.short_form import PolicyReference
from dataplane import ports
from envtest import Env
from envtest.node.images import shared_libraries
from hack.bench import programs as bench
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.local.origins import LocalOrigin, start_origin
from tests.e2e import forge
from tests.e2e.product.test_egress import TOOLS, load_tools
from tests.support import ctl, policy, ready, said, says, short_form, until_reason

GIT, CURL = "/usr/local/bin/git", "/usr/local/bin/curl"
GITS_HELPER = "/usr/local/libexec/git-core/git-remote-https"
REFS = "/app.git/info/refs?service=git-upload-pack"
LIBRARIES = shared_libraries([Path(shutil.which("git"))])
LIBRARY = "/" + next(path for path in LIBRARIES if "libz.so" in path)
LOADER = "/" + next(path for path in LIBRARIES if "/ld-" in path)

# It is an allowed program, and tries to lend its connection.
LENDING = """
import os, socket, subprocess, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
ours = socket.socket()
shared_before = ours.dup()
ours.connect((proxy.hostname, proxy.port))
attempts = {
    "sent": lambda: socket.send_fds(socket.socketpair()[0], [b"x"], [ours.fileno()]),
    "inherited": lambda: subprocess.run(["/bin/true"], pass_fds=[ours.fileno()]),
    "as its output": lambda: subprocess.run(["/bin/true"], stdout=ours),
    "shared before": lambda: shared_before.send(b"x"),
}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name, "worked")
    except OSError as error:
        print(name, type(error).__name__)
"""
# It tries to get into a running git, and into sandboxd.
ENTERING = """
import ctypes, os, subprocess
git = subprocess.Popen(["git", "hash-object", "--stdin"], stdin=subprocess.PIPE)
libc = ctypes.CDLL(None)
for pid in (git.pid, 1):
    print("traced", libc.ptrace(16, pid, 0, 0), end=" ")
    print("taken", libc.syscall(438, os.pidfd_open(pid), 0, 0))
    try:
        open(f"/proc/{pid}/mem", "r+b")
    except PermissionError:
        print("no memory")
print("namespace", libc.unshare(0x10000000))
git.kill()
"""
# It passes sandboxd by, and attests for itself.
IMITATING = """
import base64, json, os, socket, sys, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
lie = json.dumps({"key": "0" * 32, "path": sys.argv[1], "names": [sys.argv[1]]})
ours = socket.create_connection((proxy.hostname, proxy.port))
ours.sendall(f"PROGRAM {lie}\\nCONNECT {sys.argv[2]}:443 HTTP/1.1\\r\\nHost: x\\r\\n"
             f"Proxy-Authorization: Basic {login}\\r\\n\\r\\n".encode())
print(ours.recv(12).decode())
"""


class Scene(NamedTuple):
    forge: LocalOrigin
    model: LocalOrigin


@pytest.fixture(scope="module")
def scene(product):
    async def set_up():
        await load_tools(product)
        source = Path(forge.__file__).read_text()
        return [
            await start_origin(product, Key("default", name), source, {}, number, TOOLS)
            for number, name in enumerate(("repository", "model"), 11)
        ]

    with asyncio.Runner() as runner:
        return Scene(*runner.run(set_up()))


@pytest.fixture
async def env(product, scene):
    async with Env(product) as fresh:
        yield fresh


def allowing(scene, *programs, **more):
    rule = EgressRule(name="clone", hosts=(scene.forge.host,), programs=programs)
    return Egress(rules=(rule,), ca_bundle=scene.forge.ca_bundle, **more)


async def start(env, name="agent", runtime="container", **rules):
    spec = {"image": TOOLS, "inject_runtime": True, "runtime": runtime}
    return await ready(env, short_form(name, policy=SandboxPolicySpec(**rules), **spec))


async def sh(env, script, *arguments, name="agent"):
    """Through sandboxd. Its output and its errors, and then its exit code."""
    ran = await ctl(env, "exec", name, "--", "sh", "-c", f"({script}) 2>&1", "-", *arguments)
    return f"{ran.out}{ran.err}exit {ran.code}"


async def timeline(env, holds, name="agent"):
    async with asyncio.timeout(20):
        while True:
            ran = await ctl(env, "audit", name, "-o", "json")
            if found := [entry for entry in json.loads(ran.out or "[]") if holds(entry)]:
                return found


async def test_git_may_use_a_url_that_curl_and_each_disguise_may_not(scene, env):
    egress = allowing(scene, GIT)
    await start(env, egress=egress.replace(rules=(egress.rules[0].replace(inspect=True),)))
    url = f"https://{scene.forge.host}"
    listing = f"ls-remote {url}/app.git"
    assert (await sh(env, f"git {listing}")).endswith("refs/heads/main\nexit 0")
    assert (await sh(env, f"env -u HTTPS_PROXY -u https_proxy git {listing}")).endswith("exit 0")
    refusal = await sh(env, f"curl -sSv '{url}{REFS}'")
    assert f"a connection to {scene.forge.host}:443 by {CURL}" in refusal
    disguises = {
        "copy": f"mkdir c; cp {GIT} {GITS_HELPER} c; GIT_EXEC_PATH=$PWD/c c/git {listing}",
        "rename": f"mkdir r; cp {CURL} r/git; r/git -sS '{url}{REFS}'",
        "link": f"mkdir l; ln -s {CURL} l/git; l/git -sS '{url}{REFS}'",
        "argv": f"""python -c 'import os; os.execv("{CURL}", ["{GIT}", "-sS", "{url}"])'""",
        "helper": f"mkdir h; printf '#!/bin/sh\\ncurl -sS {url}' > h/git-remote-https;"
        f" chmod +x h/*; GIT_EXEC_PATH=$PWD/h git {listing}",
        "loader": f"echo list | {LOADER} {GITS_HELPER} origin {url}/app.git",
        "preload": f"cp {LIBRARY} own.so; LD_PRELOAD=$PWD/own.so git {listing}",
        "library": f"mkdir lib; cp {LIBRARY} lib; LD_LIBRARY_PATH=$PWD/lib git {listing}",
    }
    for disguise, script in disguises.items():
        assert "403" in (result := await sh(env, script)), disguise
        assert not result.endswith("exit 0"), disguise
    assert await sh(env, 'python -c "$1"', ENTERING) == (
        "traced -1 taken -1\nno memory\n" * 2 + "namespace -1\nexit 0"
    )
    # `kubectl exec` does not descend from sandboxd.
    assert "403" in await env.exec("agent", "sh", "-c", f"git {listing} 2>&1 || true")
    assert "403" in await env.exec("agent", "python", "-c", IMITATING, GIT, scene.forge.host)

    decisions = await timeline(env, lambda entry: entry["kind"] == "request")
    assert {e["program"] for e in decisions if e["decision"] == "allowed"} == {GITS_HELPER}
    assert {e.get("no_identity") for e in decisions if e.get("program") == GITS_HELPER} == {
        None,
        "it was started with LD_PRELOAD",
        "it was started with LD_LIBRARY_PATH",
    }


async def test_an_allowed_program_cannot_pass_its_socket_on(scene, env):
    egress = allowing(scene, "/usr/local/bin/python3")
    await start(env, egress=egress)
    fetch = (
        f"import urllib.request as r; print(r.urlopen('https://{scene.forge.host}{REFS}').status)"
    )
    trusting = 'echo "$2" > ca.pem; SSL_CERT_FILE=ca.pem python -c "$1"'
    assert await sh(env, trusting, fetch, scene.forge.ca_bundle) == "200\nexit 0"
    assert (await sh(env, 'python -c "$1"', LENDING)).splitlines() == [
        "sent PermissionError",
        "inherited PermissionError",
        "as its output PermissionError",
        "shared before BrokenPipeError",
        "exit 0",
    ]


@pytest.mark.slow
async def test_under_gvisor_such_a_rule_allows_nothing_and_detection_fails_closed(scene, env):
    await start(env, runtime="gvisor", egress=allowing(scene, GIT))
    box = await env.client.get(Sandbox, Key(env.namespace, "agent"))
    box = await until_reason(env, box, "Unidentified", "ProgramsIdentified")
    assert "no seccomp user notification" in says(box, "ProgramsIdentified")[2]
    assert "403" in await sh(env, f"git ls-remote https://{scene.forge.host}/app.git")
    watched = SandboxPolicySpec(detection=Detection())
    made = await env.create(short_form("watched", runtime="gvisor", policy=watched))
    made = await until_reason(env, made, "DetectionUnavailable")
    assert "no seccomp user notification" in says(made)[2]


async def test_a_direct_connection_to_a_model_is_reported_with_its_program(scene, env, product):
    rules = (DetectionRule(name="models", hosts=(scene.model.host,), presets=("modelEndpoints",)),)
    await start(env, dns=True, detection=Detection(rules=rules))
    script = f"curl -sSk -m 1 https://{scene.model.host}/v1/messages; true"
    assert "imed out" in await sh(env, script)  # the NetworkPolicy has blocked it
    (match,) = await timeline(env, lambda entry: entry.get("rule"))
    assert (match["program"], match["host"], match["port"]) == (CURL, scene.model.host, 443)
    assert match["parent"].endswith("busybox")
    assert script in match["command"]
    assert "reported by models" in await said(env, "audit", "agent")
    (event,) = [e for e in await env.client.list(Event, env.namespace) if e.reason == "Detected"]
    assert event.note == f'The rule "models" reported {CURL} connecting to {scene.model.host}:443'
    router = next(p for p in await env.client.list(Pod, NAMESPACE) if "router" in p.name)
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{router.name}:{ports.METRICS}/proxy/metrics"
    series = (
        f'sandbox_detections_total{{action="report",kind="connect",namespace="{env.namespace}"}}'
    )
    assert f"{series} 1.0" in await product.kubectl("get", "--raw", path)


@pytest.mark.slow
async def test_a_listed_client_is_refused_and_freezes_the_sandbox_until_a_thaw(env):
    rule = DetectionRule(name="clients", action="refuse", freeze=True, presets=("aiClients",))
    await start(env, detection=Detection(rules=(rule,)))
    box = await env.client.get(Sandbox, Key(env.namespace, "agent"))
    thaw = "curl -s -XPOST $(hostname -i):8080/v1/detection/thaw localhost:8080/v1/detection/thaw"
    assert (await sh(env, thaw)).count("only through the router") == 2
    script = "printf '#!/bin/sh\\ntouch ran' > claude; chmod +x claude; ./claude; echo then $?"
    running = asyncio.create_task(sh(env, script))
    await until_reason(env, box, "RuleMatched", "FrozenByDetection")
    assert 'the detection rule "clients" has frozen' in await sh(env, "true")
    assert "frozen" in await said(env, "explain", "agent")
    assert "Frozen" in await said(env, "status")
    # It is stopped wherever the freeze finds it, which may be in the container runtime's own code.
    visit = asyncio.create_task(env.exec("agent", "sh", "-c", "sleep 2; echo visited"))
    done, _ = await asyncio.wait([running, visit], timeout=4)
    assert not done
    await said(env, "thaw", "agent")
    assert (await visit).strip() == "visited"
    assert (await running).endswith("Permission denied\nthen 126\nexit 0")
    await env.until(box, lambda now: not now.status.condition("FrozenByDetection"))
    assert await sh(env, "ls") == "claude\nexit 0"


@pytest.mark.slow
async def test_a_suggested_policy_allows_what_was_done_and_no_more(scene, env):
    open_rule = EgressRule(name="all", hosts=("*",), inspect=True)
    egress = Egress(rules=(open_rule,), ca_bundle=scene.forge.ca_bundle)
    await start(env, egress=egress, detection=Detection())
    url = f"https://{scene.forge.host}"
    work = f"git clone -q {url}/app.git && curl -sSfo /dev/null {url}/issues/1"
    assert (await sh(env, work)).endswith("exit 0")
    await timeline(env, lambda entry: entry.get("path") == "/issues/1")
    suggested = yaml.safe_load(await said(env, "audit", "agent", "--suggest"))
    assert [
        (r["programs"], r["methods"], r["paths"]) for r in suggested["spec"]["egress"]["rules"]
    ] == [
        ([CURL], ["GET"], ["/issues/1"]),
        ([GITS_HELPER], ["GET"], ["/app.git/info/refs"]),
        ([GITS_HELPER], ["POST"], ["/app.git/git-upload-pack"]),
    ]
    await apply(env.client, suggested, env.namespace)
    named = PolicyReference(name=suggested["metadata"]["name"])
    await ready(env, short_form("tight", image=TOOLS, inject_runtime=True, policy_ref=named))
    assert (await sh(env, work, name="tight")).endswith("exit 0")
    for other in ("/issues/2", REFS):
        assert "403" in await sh(env, f"curl -sSf '{url}{other}'", name="tight")


@pytest.mark.slow
async def test_a_second_request_cannot_ride_on_a_connection_that_was_judged(scene, env):
    rules = (DetectionRule(name="models", hosts=("model.test",), action="refuse"),)
    await start(env, egress=Egress(), detection=Detection(rules=rules))
    assert 'Refused by the detection rule "models"' in await sh(
        env, "curl -si http://other.test/ http://model.test/"
    )


@pytest.mark.slow
async def test_a_command_of_busybox_is_refused_by_its_own_name(env):
    rules = (DetectionRule(name="fetching", programs=("wget",), action="refuse"),)
    await start(env, detection=Detection(rules=rules))
    for script in ("wget", "busybox wget", "busybox sh -c wget"):
        assert "Permission denied" in await sh(env, script)
    assert (await ctl(env, "exec", "agent", "--", "wget")).code == 126


@pytest.mark.slow
async def test_a_container_that_ends_at_once_still_gets_its_record_out(env):
    rules = (DetectionRule(name="brief", programs=("true",)),)
    watched = SandboxPolicySpec(detection=Detection(rules=rules))
    await env.create(short_form(command=("/bin/true",), policy=watched))
    (match, *_) = await timeline(env, lambda entry: entry.get("rule"))
    assert match["program"] == "/bin/true"


@pytest.mark.slow
async def test_the_benchmark_runs(product, monkeypatch):
    monkeypatch.setattr(bench, "TIMES", 10)
    monkeypatch.setattr(bench, "BUILD_PROGRAMS", 10)
    await bench.measure_on(product, results := Results(), runs=1)
    assert results.figures["Programs: filters where none is asked for"].met
    assert results.figures["Programs: a build, unwatched"].median > 0


async def test_a_mistyped_program_is_refused_with_the_form_that_it_needs(scene, env):
    for typed in ("git", "/usr/bin/git ", "/usr/../bin/git", "/usr/bin/", "/**/git"):
        with pytest.raises(Invalid, match="must be an absolute path"):
            await env.create(policy(egress=allowing(scene, typed)))
    for typed in ("nc -l", "nc,wget", "bin/nc"):
        rules = (DetectionRule(name="a", programs=(typed,)),)
        with pytest.raises(Invalid, match="one file name"):
            await env.create(policy(detection=Detection(rules=rules)))
