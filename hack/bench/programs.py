"""What rules by program and detection cost, against a sandbox whose policy asks for neither."""

import json
import sys
from statistics import median

from api import (
    Client,
    Detection,
    DetectionRule,
    Egress,
    EgressRule,
    Key,
    SandboxPolicySpec,
    ShortSandboxSpec,
)
from envtest import Cluster, commands
from hack.bench.results import Results
from sandboxctl.local.demo import start_sandbox

TIMES, BUILD_PROGRAMS = 300, 1000

_TURNS = 5
_HOST = "origin.example.com"  # it is inspected, so a CONNECT dials nothing
_CLIENT = """
import base64, json, os, socket, subprocess, sys, time, urllib.parse
times, programs, host = json.loads(sys.argv[1])
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
head = f"CONNECT {host}:443 HTTP/1.1\\r\\nHost: x\\r\\n"
head += f"Proxy-Authorization: Basic {login}\\r\\n\\r\\n"
server = socket.create_server(("127.0.0.1", 0), backlog=times)

def start():
    os.waitpid(os.posix_spawn("/bin/true", ["true"], os.environ), 0)

def direct():
    with socket.socket() as ours:
        ours.connect(server.getsockname())

def gateway():
    with socket.socket() as ours:
        ours.connect((proxy.hostname, proxy.port))
        ours.sendall(head.encode())
        assert ours.recv(4096).startswith(b"HTTP/1.1 200")

def build():
    loop = f'for n in $(seq {programs}); do "$@"; done'
    step = f"compile(open({os.__file__!r}).read(), '', 'exec')"
    subprocess.run(["sh", "-ec", loop, "-", sys.executable, "-IS", "-c", step], check=True)

def timed(work):
    time.sleep(0.002)  # for what the last one left to do
    began = time.perf_counter()
    work()
    return time.perf_counter() - began

def filters(pid):
    return int(open(f"/proc/{pid}/status").read().partition("Seccomp_filters:")[2].split()[0])

seconds = {work.__name__: [timed(work) for _ in range(times)] for work in (start, direct, gateway)}
print(json.dumps(seconds | {"build": [timed(build)], "filters": [filters("self") - filters(1)]}))
"""
_ADDED = {
    "start": "a program's start",
    "direct": "a direct connection",
    "gateway": "a connection to the gateway",
}


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    rule = EgressRule(name="origin", hosts=(_HOST,), inspect=True)
    egress = Egress(rules=(rule,), requests_per_second=100_000)
    listed = DetectionRule(name="ai", action="refuse", presets=("aiClients", "modelEndpoints"))
    policies = {
        "unwatched": SandboxPolicySpec(egress=egress),
        "watched": SandboxPolicySpec(
            egress=egress.replace(rules=(rule.replace(programs=("/usr/local/bin/python*",)),)),
            detection=Detection(rules=(listed,)),
        ),
    }
    async with Client(cluster.kubeconfig) as client:
        for name, policy in policies.items():
            await start_sandbox(client, Key("default", name), ShortSandboxSpec(policy=policy))
    for _ in range(runs):
        taken: dict[str, dict[str, list[float]]] = {name: {} for name in policies}
        for turn in range(_TURNS):  # so that the machine's drift falls on both
            for name in sorted(policies, reverse=bool(turn % 2)):
                for what, values in (await _one_turn(cluster, name)).items():
                    taken[name].setdefault(what, []).extend(values)
        plain, watched = taken.values()
        for what, title in _ADDED.items():
            added = (median(watched[what]) - median(plain[what])) * 1000
            results.add(f"Programs: added to {title}", added, "ms", 1)
        results.add("Programs: a build, unwatched", sum(plain["build"]), "s")
        slower = (sum(watched["build"]) / sum(plain["build"]) - 1) * 100
        results.add("Programs: added to that build", slower, "%", 10)
        results.add_limited("Programs: filters where none is asked for", max(plain["filters"]), 0)


async def _one_turn(cluster: Cluster, name: str) -> dict[str, list[float]]:
    """Through sandboxd, since `kubectl exec` is not supervised."""
    arguments = json.dumps([TIMES // _TURNS, BUILD_PROGRAMS // _TURNS, _HOST])
    sandboxctl = (sys.executable, "-m", "sandboxctl.main", f"--kubeconfig={cluster.kubeconfig}")
    command = ("exec", "-n", "default", name, "--", "python", "-c", _CLIENT, arguments)
    taken: dict[str, list[float]] = json.loads(await commands.run(*sandboxctl, *command))
    return taken
