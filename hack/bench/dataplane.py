"""Benchmarks of the shipped router and runtime on the real node, with nginx as the baseline."""

import asyncio
import json
import os
import random
import secrets
import sys
import time
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from api import (
    Client,
    Key,
    LocalReference,
    ObjectMeta,
    Pod,
    SandboxClaim,
    SandboxClaimSpec,
    ShortSandbox,
    ShortSandboxSpec,
)
from dataplane import ports
from envtest import Cluster, commands
from envtest.node.plan import NODE_ADDRESS
from envtest.programs.debian import system_programs
from hack.bench import meters
from hack.bench.accounts import account_token
from hack.bench.results import Results
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import POOL
from sandboxctl.remote.errors import ROUTER_TOKEN
from sandboxctl.remote.portforward import ready_router
from sandboxctl.wait import wait_until_ready

REQUESTS = 2000
COMMANDS = 500
COLD_STARTS = 6
FIRST_OUTPUTS = 7
TRANSFER_MEBIBYTES = 1024

_NGINX_ADDRESS = f"{NODE_ADDRESS}:8000"
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    client_max_body_size 0; keepalive_requests 1000000;
    upstream sandbox {{ server {sandbox}; keepalive 8; keepalive_requests 1000000; }}
    server {{
        listen {address};
        location / {{
            proxy_pass http://sandbox; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off; proxy_buffer_size 128k;
            proxy_buffers 4 128k; client_body_buffer_size 128k;
        }}
    }}
}}
"""


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    async with Client(cluster.kubeconfig) as client:
        spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=POOL))
        claim = SandboxClaim(metadata=ObjectMeta(name="bench", namespace="default"), spec=spec)
        claim = await wait_until_ready(client, await client.create(claim), 90)
        sandbox = await client.get(Pod, Key("default", claim.status.sandbox.name))
        router = await client.get(Pod, await ready_router(client, NAMESPACE))
        token = await account_token(client, "default", "bench")
    bench, daemons = _Bench(cluster, results, sandbox, router, token), cluster.new_daemons("nginx")
    config = _NGINX_CONFIG.format(address=_NGINX_ADDRESS, sandbox=bench.addresses["direct"])
    (daemons.logs / "nginx.conf").write_text(config)
    nginx = (await system_programs({"nginx": ("nginx",)}))["nginx"]
    daemons.start(
        "nginx", cluster.on_node(nginx, "-p", daemons.logs, "-c", "nginx.conf", "-e", "stderr")
    )
    try:
        for part in (
            bench.first_outputs,
            bench.commands,
            bench.requests,
            bench.transfers,
            bench.cold_starts,
        ):
            for _ in range(runs):
                await part()
                daemons.check()
    finally:
        daemons.stop_all()


@dataclass
class _Bench:
    cluster: Cluster
    results: Results
    sandbox: Pod
    router: Pod
    token: str

    @property
    def addresses(self) -> dict[str, str]:
        return {
            "direct": f"{self.sandbox.status.pod_ips[0].ip}:{ports.SANDBOXD_HTTP}",
            "the router": f"{self.router.status.pod_ips[0].ip}:{ports.ROUTER}",
            "nginx": _NGINX_ADDRESS,
        }

    async def first_outputs(self) -> None:
        url = f"http://sandbox-router-svc.{NAMESPACE}.svc.cluster.local:{ports.ROUTER}"
        p50 = median(await self._run_client("first_outputs", url, FIRST_OUTPUTS)) * 1000
        self.results.add("SDK: create_sandbox() to a first output, p50", p50, "ms", most=100)

    async def commands(self) -> None:
        seconds = await self._run_client("commands", self.addresses["direct"], COMMANDS)
        added = median(seconds["sandboxd"]) - median(seconds["bash"])
        self.results.add("Command: added to `true` by sandboxd", added * 1000, "ms", most=3)
        resident = meters.resident_mebibytes(meters.process_in(self.sandbox.uid, "sandboxd"))
        self.results.add_limited("Command: sandboxd's RSS afterwards", resident, 40, "MiB")

    async def cold_starts(self) -> None:
        seconds: dict[bool, list[float]] = {False: [], True: []}
        async with Client(self.cluster.kubeconfig) as client:
            for injected in [False, True] * COLD_STARTS:
                await asyncio.sleep(random.random())  # out of step with the kubelet's timers
                metadata = ObjectMeta(name=f"cold-{secrets.token_hex(4)}", namespace="default")
                spec = ShortSandboxSpec(inject_runtime=injected)
                began = time.perf_counter()
                made = await client.create(ShortSandbox(metadata=metadata, spec=spec))
                await wait_until_ready(client, made, 90)
                seconds[injected].append(time.perf_counter() - began)
                await client.delete(made)
                await asyncio.sleep(1)
        plain, with_injection = mean(seconds[False]), mean(seconds[True])
        self.results.add("Cold start of a short form: mean", plain, "s")
        self.results.add("Cold start: added by injection", with_injection - plain, "s", most=1)

    async def requests(self) -> None:
        seconds = await self._run_client("requests", self.sandbox.name, self.addresses, REQUESTS)
        p50 = {way: median(times) * 1000 for way, times in seconds.items()}
        self.results.add("Request: p50, direct", p50["direct"], "ms")
        for way, most in (("the router", 0.3), ("nginx", None)):
            self.results.add(f"Request: added by {way}", p50[way] - p50["direct"], "ms", most)

    async def transfers(self) -> None:
        pods = {"sandbox-router": self.router, "sandboxd": self.sandbox}
        growths = {
            name: meters.growth_meter(meters.process_in(pod.uid, name))
            for name, pod in pods.items()
        }
        for way in ("the router", "nginx"):
            address = self.addresses[way]
            took = await self._run_client(
                "transfers", self.sandbox.name, address, TRANSFER_MEBIBYTES
            )
            for direction, seconds in took.items():
                rate = TRANSFER_MEBIBYTES / seconds
                self.results.add(f"1 GiB: {direction} through {way}", rate, "MiB/s")
        for name, growth in growths.items():
            self.results.add_limited(f"1 GiB: growth of {name}", growth(), 50, "MiB")

    async def _run_client(self, task: str, *arguments: object) -> Any:
        command = (sys.executable, "-m", "hack.bench.dataplane_client", task, json.dumps(arguments))
        env = os.environ | {ROUTER_TOKEN: self.token}
        return json.loads(await commands.run(*self.cluster.on_node(*command), env=env))
