import asyncio
from typing import NamedTuple

import pytest

from envtest.control_plane import free_ports
from tests.support import BIN, http_get


class Process(NamedTuple):
    process: asyncio.subprocess.Process
    metrics: str
    probes: str
    log: object


@pytest.fixture
async def launch(env, tmp_path):
    """Starts `agent-sandbox-controller` for the test's namespace, and kills it afterwards."""
    started = []

    async def start(*flags, wait=True, environment=None):
        metrics, probes = (f"127.0.0.1:{port}" for port in free_ports(2))
        log = tmp_path / f"controller-{len(started)}.log"
        with log.open("w") as stream:
            process = await asyncio.create_subprocess_exec(
                BIN / "agent-sandbox-controller",
                f"--kubeconfig={env.proxy.kubeconfig}",
                f"--namespace={env.namespace}",
                f"--metrics-bind-address={metrics}",
                f"--health-probe-bind-address={probes}",
                *("--extensions", "--leader-elect=false", *flags),
                stderr=stream,
                env=environment,
            )
        started.append(process)
        if wait:
            await env.eventually(lambda: http_get(f"http://{probes}/readyz"), lambda r: r[0] == 200)
        return Process(process, f"http://{metrics}/metrics", f"http://{probes}", log)

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()
