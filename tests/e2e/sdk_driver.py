"""Drives the official SDK through each way of connecting. Run it on the node's network.

It prints one JSON object: for each way, "ok" or a traceback.
"""

import asyncio
import inspect
import io
import json
import os
import sys
import traceback

from k8s_agent_sandbox import AsyncSandboxClient, SandboxClient, models
from kubernetes import config
from kubernetes_asyncio import config as async_config

WAYS = {
    "tunnel": models.SandboxLocalTunnelConnectionConfig(),
    "direct": models.SandboxDirectConnectionConfig(
        api_url="http://sandbox-router-svc.agent-sandbox-system.svc.cluster.local:8080",
        extra_headers={"Authorization": f"Bearer {os.environ.get('SANDBOX_ROUTER_TOKEN')}"},
    ),
    "gateway": models.SandboxGatewayConnectionConfig(gateway_name="sandboxes"),
    "in-cluster": models.SandboxInClusterConnectionConfig(),
    "sandboxd-pod-tunnel": models.SandboxdPodTunnelConnectionConfig(),
    "sandboxd-router-tunnel": models.SandboxdRouterTunnelConnectionConfig(pod_ip_routing=True),
    "sandboxd-pod-ip": models.SandboxdInClusterConnectionConfig(mode="in-cluster-pod-ip"),
    "sandboxd-service": models.SandboxdInClusterConnectionConfig(mode="in-cluster-service"),
}
# The async client refuses the first.
CASES = [f"sync/{way}" for way in WAYS] + [f"async/{way}" for way in list(WAYS)[1:]]
CONTENT = bytes(range(256)) * 4096


async def do(function, *arguments, **options):
    """Makes the two clients look alike."""
    result = function(*arguments, **options)
    return await result if inspect.isawaitable(result) else result


async def items(iterable):
    if hasattr(iterable, "__aiter__"):
        async for item in iterable:
            yield item
    else:
        for item in iterable:
            yield item


async def use_either_api(sandbox):
    run, files = sandbox.commands.run, sandbox.files
    first = await do(run, "hostname | tr a-z A-Z && id -u; printf '\\377\\r\\n' >&2; exit 3")
    assert first.stdout.split() == [sandbox.sandbox_id.upper(), "1000"], first
    assert (first.stderr, first.exit_code) == ("\ufffd\r\n", 3), first
    late = await do(run, "sleep 600", command_timeout=0.2)
    assert (late.timed_out, late.exit_code) == (True, 124), late

    name = 'a dir/"é"%41:;.bin'
    await do(files.write, name, CONTENT)
    await do(files.write, "streamed", io.BytesIO(CONTENT))
    assert await do(files.read, name) == await do(files.read, "streamed") == CONTENT
    assert [await do(files.exists, path) for path in (name, "none")] == [True, False]
    listed = [(entry.name, entry.type) for entry in await do(files.list, ".")]
    assert listed == [("a dir", "directory"), ("streamed", "file")], listed
    await do(files.write, "main.py", "print(len(open('/app/streamed', 'rb').read()))")
    assert (await do(run, "python main.py")).stdout == f"{len(CONTENT)}\n"


async def use_sandboxd(sandbox):
    run, files = sandbox.commands.run, sandbox.files
    await do(files.mkdir, "x/y", parents=True)
    await do(files.write, "/workspace/x/log", "1", create_only=True)
    await do(files.write, "x/log", "2", append=True)
    await do(files.copy, "x/log", "x/y/copy")
    await do(files.move, "x/y/copy", "x/y/moved")
    assert (await do(run, "cat moved; echo $N", env={"N": "3"}, cwd="x/y")).stdout == "123\n"
    flood = await do(run, "yes | head -c 9000000 | tee /dev/stderr")
    assert "[output truncated: " in flood.stdout

    script = "echo begun; while :; do touch x/y/tick; sleep 0.05; done"
    process = await do(sandbox.commands.start, script, pty=models.PtySize())
    events = items(process.events())
    assert (await anext(events)).data.startswith(b"begun")
    changes = sandbox.watcher.watch("x", recursive=True)
    assert (await anext(items(changes))).path == "x/y/tick"
    await do(getattr(changes, "aclose", None) or changes.close)
    await do(process.signal, "SIGKILL")
    assert [event async for event in events][-1].exit_code == -1
    await do(files.delete, "x", recursive=True)
    assert not await do(files.exists, "x")


async def drive(case, pool):
    manner, way = case.split("/")
    if manner == "sync":
        api = config.new_client_from_config(os.environ["KUBECONFIG"], persist_config=False)
        client = SandboxClient(WAYS[way], api_client=api)
    else:
        api = await async_config.new_client_from_config(
            os.environ["KUBECONFIG"], persist_config=False
        )
        client = AsyncSandboxClient(WAYS[way], cleanup=False, api_client=api)
    sandbox = await do(client.create_sandbox, pool, sandbox_ready_timeout=60)
    try:
        await use_either_api(sandbox)
        if way.startswith("sandboxd"):
            await use_sandboxd(sandbox)
    finally:
        await do(sandbox.terminate)
        await do(api.close)


async def main(pool):
    outcomes = {}
    for case in CASES:
        try:
            await drive(case, pool)
            outcomes[case] = "ok"
        except Exception:
            outcomes[case] = traceback.format_exc()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
