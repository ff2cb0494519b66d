"""The client of the data plane's benchmarks. It runs on the node's network, and prints JSON."""

import http.client
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from k8s_agent_sandbox.models import SandboxDirectConnectionConfig
from k8s_agent_sandbox.sandbox_client import SandboxClient
from kubernetes.client import CustomObjectsApi
from kubernetes.config import new_client_from_config

from api import SandboxWarmPool
from dataplane import ports
from sandboxctl.install.sample import POOL, POOL_SIZE
from sandboxctl.remote.errors import ROUTER_TOKEN

_MEBIBYTE = 2**20
_WARM_UP_REQUESTS = 100
_SETTLE_SECONDS = 3
_MOST_POLLS = 600


def requests(sandbox: str, addresses: dict[str, str], count: int) -> dict[str, list[float]]:
    """By turns, so that drift strikes each way alike."""
    connections = {way: http.client.HTTPConnection(address) for way, address in addresses.items()}
    seconds: dict[str, list[float]] = {way: [] for way in addresses}
    headers = {"X-Sandbox-ID": sandbox, **_login()}
    orders = itertools.cycle(itertools.permutations(connections))
    for order in itertools.islice(orders, _WARM_UP_REQUESTS + count):
        for way in order:
            began = time.perf_counter()
            _exchange(connections[way], "GET", "/", headers)
            seconds[way].append(time.perf_counter() - began)
    return {way: times[_WARM_UP_REQUESTS:] for way, times in seconds.items()}


def commands(address: str, count: int) -> dict[str, list[float]]:
    """`true` through sandboxd, and in the same bash started from here, by turns."""
    connection, body = http.client.HTTPConnection(address), b'{"command": "true"}'
    headers = {"Content-Length": str(len(body))}
    ways: dict[str, Callable[[], object]] = {
        "sandboxd": lambda: _exchange(connection, "POST", "/execute", headers, body),
        "bash": lambda: os.waitpid(os.posix_spawn("/bin/bash", ["bash", "-c", "true"], {}), 0),
    }
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for way in [*ways] * count:
        began = time.perf_counter()
        ways[way]()
        seconds[way].append(time.perf_counter() - began)
    return seconds


def transfers(sandbox: str, address: str, mebibytes: int) -> dict[str, float]:
    """Seconds for an upload as the SDKs' default API takes it, and for the download."""
    connection = http.client.HTTPConnection(address)
    headers = {"X-Sandbox-ID": sandbox, "X-Sandbox-Port": str(ports.SANDBOXD_HTTP), **_login()}
    form = itertools.chain(
        [b'--edge-of-file\r\nContent-Disposition: form-data; name="file"; filename="big"\r\n\r\n'],
        itertools.repeat(os.urandom(_MEBIBYTE), mebibytes),
        [b"\r\n--edge-of-file--\r\n"],
    )
    form_type = {"Content-Type": "multipart/form-data; boundary=edge-of-file"}
    began = time.perf_counter()
    _exchange(connection, "POST", "/upload", headers | form_type, form)
    uploaded = time.perf_counter()
    assert _exchange(connection, "GET", "/download/big", headers) == mebibytes * _MEBIBYTE
    return {"upload": uploaded - began, "download": time.perf_counter() - uploaded}


def first_outputs(url: str, count: int) -> list[float]:
    api = new_client_from_config(os.environ["KUBECONFIG"], persist_config=False)  # type: ignore[no-untyped-call]
    config = SandboxDirectConnectionConfig(api_url=url, extra_headers=_login())
    client: Any = SandboxClient(config, api_client=api)
    seconds = []
    for _ in range(count):
        _until_refilled(CustomObjectsApi(api))
        began = time.perf_counter()
        sandbox = client.create_sandbox(POOL)
        output = sandbox.commands.run("echo hello").stdout
        seconds.append(time.perf_counter() - began)
        assert (output, sandbox.sandbox_id.startswith(f"{POOL}-")) == ("hello\n", True)
        sandbox.terminate()
    return seconds


def _login() -> dict[str, str]:
    return {"Authorization": f"Bearer {os.environ[ROUTER_TOKEN]}"}


def _until_refilled(objects: Any) -> None:
    time.sleep(_SETTLE_SECONDS)
    kind = SandboxWarmPool.info
    for _ in range(_MOST_POLLS):
        pool = objects.get_namespaced_custom_object(
            kind.group, kind.version, "default", kind.plural, POOL
        )
        if pool["status"].get("readyReplicas") == POOL_SIZE:
            return
        time.sleep(0.1)
    raise AssertionError("the pool did not refill")


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    headers: dict[str, str],
    body: bytes | Iterable[bytes] | None = None,
) -> int:
    """Returns the size of the response."""
    connection.request(method, path, body, headers)
    response, size = connection.getresponse(), 0
    assert response.status == 200, response.read()
    while chunk := response.read(_MEBIBYTE):
        size += len(chunk)
    return size


if __name__ == "__main__":
    tasks: list[Callable[..., object]] = [requests, commands, transfers, first_outputs]
    [task] = (task for task in tasks if task.__name__ == sys.argv[1])
    print(json.dumps(task(*json.loads(sys.argv[2]))))
