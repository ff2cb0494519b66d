"""Real pods: what keeps an idle sandbox up, and what its callers and commands are given."""

import asyncio
import contextlib
import re
from subprocess import PIPE

import pytest
from k8s_agent_sandbox import SandboxClient, models
from k8s_agent_sandbox.exceptions import SandboxRequestError
from kubernetes import config

from api import (
    EnvVar,
    FilesystemRules,
    IdleRules,
    Peer,
    Pod,
    SandboxActivity,
    SandboxPolicySpec,
    SandboxStorage,
)
from api.client.apply import apply
from envtest import Env, commands
from sandboxctl.install.sample import sample_pool
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    policy,
    ready,
    ready_policy,
    said,
    short_form,
    under,
)
from tests.support.hibernation import until_state
from tests.support.sandboxd import raw

pytestmark = pytest.mark.usefixtures("at_home")

STORAGE = SandboxStorage(size="1Gi")
# From another sandbox, as the in-cluster SDK modes do.
POLL = """
import sys, time, urllib.request as web
while True:
    try: web.urlopen(f"http://{sys.argv[1]}:8888/exists/a", timeout=2).close()
    except OSError: pass
    time.sleep(0.5)
"""


@contextlib.asynccontextmanager
async def kubectl(env, *arguments):
    process = await asyncio.create_subprocess_exec(
        "kubectl", "-n", env.namespace, *arguments, stdin=PIPE, stdout=PIPE
    )
    try:
        yield process
    finally:
        process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def kubectl_exec(env, pod, *command):
    """With the kubectl that `at_home` has put on the PATH."""
    return await commands.run("kubectl", "-n", env.namespace, "exec", pod, "--", *command)


async def start(env, *, storage=STORAGE, rules=None, runtime=None, **more):
    spec = SandboxPolicySpec(idle=IdleRules(suspend_after="1h", **rules or {}), **more)
    return await ready(env, short_form(storage=storage, policy=spec, **runtime or {}))


async def stays_up(env, box, why):
    """Shorten its time, and see it outlast two probes on the same pod."""
    pod, probes = await env.find(Pod, box.name), set()
    await said(env, "keep-awake", box.name, "1s")
    await env.patch(box, {"spec": {"policy": {"idle": {"suspendAfter": "4s"}}}})

    def has_lasted(activity):
        assert activity.awake, f"suspended in spite of {why}"
        if why in activity.status.message:
            probes.add(activity.status.probe_requested_at)
        return len(probes) > 2 or "never suspended" in activity.status.message

    activity = await env.eventually(lambda: env.find(SandboxActivity, box.name), has_lasted)
    assert why in activity.status.message
    assert not (await env.get(pod)).deleting


async def a_background_job(env, runtime=None):
    box = await start(env, runtime=runtime)
    await said(env, "cp", __file__, "agent:")
    await said(env, "exec", "agent", "--", "sh", "-c", "sleep 600 > /dev/null 2>&1 & echo $! > pid")
    await stays_up(env, box, "a background job")
    await said(env, "exec", "agent", "--", "sh", "-c", "kill $(cat pid)")
    await until_state(env, box, "Suspended")


async def a_job_under_gvisor(env):
    await a_background_job(env, {"runtime": "gvisor"})


async def a_kubectl_session(env):
    box = await start(env, rules={"wait_for_jobs": False})
    async with kubectl(env, "exec", "-i", "agent", "--", "sh", "-c", "echo in; cat") as session:
        await session.stdout.readline()
        await stays_up(env, box, "kubectl exec")
        session.stdin.close()
        await session.wait()
    await until_state(env, box, "Suspended")


async def brief_kubectl_commands(env):
    async def poke():
        while True:
            await kubectl_exec(env, "agent", "true")
            await asyncio.sleep(0.5)

    box = await start(env)
    poking = asyncio.create_task(poke())
    try:
        await stays_up(env, box, "kubectl exec")
    finally:
        poking.cancel()
    await until_state(env, box, "Suspended")


async def a_forwarded_port(env):
    box = await start(env, rules={"wait_for_jobs": False})
    serve = "python -m http.server 3000 > /dev/null 2>&1 &"
    wait = "until python -c 'import socket as s; s.create_connection((\"127.0.0.1\", 3000))'"
    await said(env, "exec", "agent", "--", "sh", "-c", f"{serve} {wait}; do sleep 0.2; done")
    async with kubectl(env, "port-forward", "--address=127.0.0.1", "pod/agent", ":3000") as forward:
        port = int(re.search(rb":(\d+) ", await forward.stdout.readline())[1])
        async with raw(port):
            await stays_up(env, box, "a forwarded port")
    await until_state(env, box, "Suspended")  # though the server still runs


async def requests_that_bypass_the_router(env):
    box = await start(env, allow_from=(Peer(sandbox="caller", ports=(8888,)),))
    address = (await env.find(Pod, "agent")).status.pod_ips[0].ip
    outward = SandboxPolicySpec(allow_to=(Peer(sandbox="agent", ports=(8888,)),))
    caller = short_form("caller", policy=outward, command=("python", "-c", POLL, address))
    caller = await ready(env, caller)
    await stays_up(env, box, "a request")
    await env.delete(caller)
    await until_state(env, box, "Suspended")


async def files_with_no_volume_and_an_archive_with_no_secret(env):
    box = await start(env, storage=None)
    await said(env, "exec", "agent", "--", "sh", "-c", "echo kept > note")
    await stays_up(env, box, "no volume holds /workspace")
    refused = await ctl(env, "archive", "agent", "--discard-files")
    assert_one_line(refused, 1, "StorageNotConfigured", "It was not stopped")
    assert await said(env, "exec", "agent", "--", "cat", "note") == "kept\n"


async def cold_pool(env, **spec):
    template, pool = sample_pool()
    template["metadata"] |= under()
    template["spec"] |= spec
    pool["spec"]["replicas"] = 0
    for manifest in (template, pool):
        await apply(env.client, manifest, env.namespace)


async def a_deleted_pod_is_an_error_and_the_command_ran_once(env):
    await ready_policy(env, policy())
    await cold_pool(env)
    await ready(env, claim(pool="python"))
    api = config.new_client_from_config(str(env.cluster.kubeconfig))
    over_grpc = models.SandboxdRouterTunnelConnectionConfig()
    with SandboxClient(api_client=api) as one, SandboxClient(over_grpc, api_client=api) as other:
        handles = [
            await asyncio.to_thread(sdk.get_sandbox, "claim", env.namespace) for sdk in (one, other)
        ]
        running = asyncio.gather(
            *(asyncio.to_thread(h.commands.run, "echo >> runs; sleep 30") for h in handles),
            return_exceptions=True,
        )
        count = ("sh", "-c", "touch runs; wc -l < runs")
        await env.eventually(lambda: kubectl_exec(env, "claim", *count), lambda n: int(n) == 2)
        await env.delete(pod := await env.find(Pod, "claim"))
        http_error, grpc_error = await running

        assert isinstance(http_error, SandboxRequestError), http_error
        assert "the sandbox stopped" in http_error.response.text
        assert "the sandbox stopped" in str(grpc_error)
        await env.eventually(
            lambda: env.find(Pod, "claim"), lambda new: new and new.uid != pod.uid and new.ready
        )
        assert int(await kubectl_exec(env, "claim", *count)) == 2


async def a_claims_variables_reach_its_commands_and_not_sandboxd(env):
    await ready_policy(env, policy(filesystem=FilesystemRules()))
    await cold_pool(env, envVarsInjectionPolicy="Overrides")
    given = {"COLOUR": "red", "SANDBOX_EXEC_TIMEOUT_SECONDS": "never", "LD_BIND_NOW": "1"}
    variables = tuple(EnvVar(name=name, value=value) for name, value in given.items())
    made = await env.create(claim(pool="python", env=variables))
    show = ("sh", "-c", "echo " + ",".join(f"${name}" for name in given))
    await env.until(made, lambda c: c.ready or c.status.reason("Ready").endswith("Rejected"))

    assert await said(env, "exec", "claim", "--", *show) == "red,never,1\n"
    assert await kubectl_exec(env, "claim", *show) == ",3600,\n"  # as sandboxd has them


@pytest.mark.slow
@pytest.mark.parametrize(
    "stories",
    [
        [a_background_job, a_kubectl_session, brief_kubectl_commands],
        [a_forwarded_port, requests_that_bypass_the_router, a_job_under_gvisor],
        [
            files_with_no_volume_and_an_archive_with_no_secret,
            a_deleted_pod_is_an_error_and_the_command_ran_once,
            a_claims_variables_reach_its_commands_and_not_sandboxd,
        ],
    ],
    ids=["processes", "connections", "results"],
)
async def test_in_use(product, stories):
    """Side by side, each in its own namespace, because they mostly wait."""

    async def tell(story):
        async with Env(product) as env:
            env.timeout = 120
            await story(env)

    outcomes = await asyncio.gather(*map(tell, stories), return_exceptions=True)
    if failures := [each for each in outcomes if each]:
        raise BaseExceptionGroup("some stories failed", failures)
