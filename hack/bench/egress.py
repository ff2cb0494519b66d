"""Benchmarks of the shipped egress gateway on the real node."""

import json
from statistics import median
from typing import Any

from api import (
    Client,
    Credential,
    Egress,
    EgressRule,
    Key,
    NetworkPolicy,
    ObjectMeta,
    Pod,
    SandboxPolicySpec,
    Secret,
    Selector,
    ShortSandboxSpec,
    Variable,
)
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY
from envtest import Cluster
from hack.bench import meters
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.local.demo import start_sandbox
from sandboxctl.local.origins import LocalOrigin, start_origin

REQUESTS = 2000
DOWNLOAD_MEBIBYTES = 1024

_NAME = "egress-bench"
_ORIGIN = """
import http.server, os
MEBIBYTE = os.urandom(2**20)

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 2**16

    def do_GET(self):
        parts = [MEBIBYTE] * int(self.path[1:]) or [bytes(200)]
        self.send_response(200)
        self.send_header("Content-Length", sum(map(len, parts)))
        self.end_headers()
        self.wfile.writelines(parts)

    def log_message(self, *_):
        pass
"""
_CLIENT = """
import base64, http.client, json, os, ssl, sys, time, urllib.parse
host, address, count, mebibytes = json.loads(sys.argv[1])
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
own = ssl.create_default_context(cadata=os.environ["ORIGIN_CA"])
own.check_hostname = False
ways = {
    "direct": http.client.HTTPSConnection(address, 8443, context=own),
    "gateway": http.client.HTTPSConnection(proxy.hostname, proxy.port),
}
ways["gateway"].set_tunnel(host, 443, {"Proxy-Authorization": "Basic " + login})
seconds = {way: [] for way in ways}
for turn in range(count):
    for way in sorted(ways, reverse=turn % 2):
        began = time.perf_counter()
        ways[way].request("GET", f"/{mebibytes}", headers={"Authorization": os.environ["TOKEN"]})
        response, size = ways[way].getresponse(), 0
        while chunk := response.read(2**20):
            size += len(chunk)
        seconds[way].append(time.perf_counter() - began)
        assert (response.status, size) == (200, mebibytes * 2**20 or 200)
print(json.dumps(seconds))
"""


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    origin = await start_origin(cluster, Key("default", f"{_NAME}-origin"), _ORIGIN, {}, number=100)
    async with Client(cluster.kubeconfig) as client:
        await _start_sandbox(client, origin)
        replicas = await client.list(Pod, NAMESPACE, Selector.of({"app": GATEWAY}))
    pids = [meters.process_in(pod.uid, GATEWAY) for pod in replicas]

    async def timed(count: int, mebibytes: int) -> Any:
        arguments = json.dumps([origin.host, origin.address, count, mebibytes])
        command = ("python", "-c", _CLIENT, arguments)
        return json.loads(await cluster.kubectl("exec", "-n", "default", _NAME, "--", *command))

    for _ in range(runs):
        p50 = {way: median(times) * 1000 for way, times in (await timed(REQUESTS, 0)).items()}
        results.add("Egress: p50, direct", p50["direct"], "ms")
        results.add(
            "Egress: added to an inspected request", p50["gateway"] - p50["direct"], "ms", 2
        )
        growths = [meters.growth_meter(pid) for pid in pids]
        took = {way: seconds for way, [seconds] in (await timed(1, DOWNLOAD_MEBIBYTES)).items()}
        for way, seconds in took.items():
            results.add(f"1 GiB: egress download, {way}", DOWNLOAD_MEBIBYTES / seconds, "MiB/s")
        results.add("1 GiB: egress time over direct", took["gateway"] / took["direct"], "x", 2)
        growth = max(each() for each in growths)
        results.add_limited(f"1 GiB: growth of {GATEWAY}", growth, 50, "MiB")


async def _start_sandbox(client: Client, origin: LocalOrigin) -> None:
    metadata, hosts = ObjectMeta(name=_NAME, namespace="default"), (origin.host,)
    labelled = metadata.replace(labels={names.CREDENTIAL: "true"})
    await client.create(
        Secret(metadata=labelled, data={"token": b"a-token-of-forty-letters-or-thereabouts"})
    )
    # For the baseline, this one sandbox may also go around the gateway.
    around = {
        "podSelector": {"matchLabels": {names.PEER_NAME: _NAME}},
        "policyTypes": ["Egress"],
        "egress": [{"to": [{"ipBlock": {"cidr": f"{origin.address}/32"}}]}],
    }
    await client.create(NetworkPolicy(metadata=metadata, spec=around))
    egress = Egress(
        rules=(EgressRule(name="read", hosts=hosts, methods=("GET",), paths=("/*",)),),
        credentials=(Credential(variable="TOKEN", hosts=hosts, secret=_NAME),),
        requests_per_second=100_000,
        ca_bundle=origin.ca_bundle,
    )
    spec = ShortSandboxSpec(
        policy=SandboxPolicySpec(accept_network_policies=(_NAME,), egress=egress),
        env=(Variable(name="ORIGIN_CA", value=origin.ca_bundle),),
    )
    await start_sandbox(client, Key("default", _NAME), spec)
