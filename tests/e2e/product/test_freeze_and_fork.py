"""Real pods that freeze, come back with their services, and are forked and rolled back."""

import asyncio
import json
from pathlib import Path

import pytest

from api import (
    DeclaredService,
    IdleRules,
    IgnoredRequest,
    Key,
    Pod,
    Sandbox,
    SandboxActivity,
    SandboxClaim,
    SandboxPolicySpec,
    SandboxSnapshot,
    SandboxStorage,
)
from api.client.apply import apply
from api.kinds.apps_v1 import Deployment
from dataplane import ports
from envtest import commands
from hack.bench import meters
from hack.bench.accounts import account_token
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.proxies import ROUTER, SERVICE
from sandboxctl.install.sample import sample_pool
from tests.e2e.product.test_hibernation import tenant
from tests.support import (
    assert_one_line,
    ctl,
    policy,
    ready,
    ready_policy,
    said,
    short_form,
    under,
    whole,
)
from tests.support.hibernation import until_state

pytestmark = [pytest.mark.usefixtures("at_home"), pytest.mark.slow]

# Its secret is only in its memory. Its thread ticks for as long as it is not frozen.
SERVER = """
import http.server, json, secrets, threading, time
state = {"secret": secrets.token_hex(8), "longest_gap": 0}
def tick():
    while True:
        began = time.monotonic()
        time.sleep(0.02)
        state["longest_gap"] = max(state["longest_gap"], time.monotonic() - began)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.05)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(state).encode())
threading.Thread(target=tick, daemon=True).start()
http.server.ThreadingHTTPServer(("", 3000), Handler).serve_forever()
"""
VOLUME = SandboxStorage(size="1Gi")


async def curl(env, *arguments):
    return await commands.run(*env.cluster.on_node("curl", "-sS", "--max-time", "60", *arguments))


async def browser(env):
    """Gives a function that sends a request through the router, to port 3000 of a sandbox."""
    token = await account_token(env.client, env.namespace, "user", "agent-sandbox-edit")

    async def get(name, path="/"):
        headers = {
            "Authorization": f"Bearer {token}",
            "X-Sandbox-ID": name,
            "X-Sandbox-Namespace": env.namespace,
            "X-Sandbox-Port": 3000,
        }
        url = f"http://{SERVICE}.{NAMESPACE}.svc.cluster.local:{ports.ROUTER}{path}"
        return await curl(env, *(f"-H{name}: {value}" for name, value in headers.items()), url)

    return get


async def sh(env, name, script):
    return await said(env, "exec", name, "--", "sh", "-c", script)


async def cpu_request_becomes(env, pod, wanted):
    def enacted(stored):
        return stored["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"] == wanted

    await env.eventually(lambda: whole(env, pod), enacted)


async def until_message(env, name, text):
    await env.eventually(
        lambda: env.find(SandboxActivity, name),
        lambda found: found and text in found.status.message,
    )


async def variables_outlast_a_freeze_and_ten_forks_go_their_own_ways(env):
    await ready_policy(env, policy(idle=IdleRules(freeze_after="2s", freeze_jobs=True)))
    template, pool = sample_pool()
    template["metadata"] |= under()
    template["spec"]["podTemplate"]["spec"]["containers"][0]["resources"] = {
        "requests": {"cpu": "50m"}
    }
    for manifest in (template, pool):
        await apply(env.client, manifest, env.namespace)
    await said(env, "claim", "python", "--name=source")
    box = await env.client.get(Sandbox, (await env.find(SandboxClaim, "source")).sandbox_key)
    pod, get = await env.find(Pod, box.name), await browser(env)
    await said(env, "exec", "-d", "source", "--", "python", "-c", SERVER)
    await sh(env, "source", "echo original > plan")
    secret = json.loads(await get(box.name))["secret"]

    frozen = await until_state(env, box, "Frozen")
    assert frozen.status.message == "its background jobs are frozen too"
    await cpu_request_becomes(env, pod, "10m")
    await asyncio.sleep(2)
    thawed = json.loads(await get(box.name))
    assert (thawed["secret"], thawed["longest_gap"] > 2) == (secret, True)
    await said(env, "keep-awake", "source", "1h")
    await cpu_request_becomes(env, pod, "50m")

    await said(env, "snapshot", "source", "--name=before")
    forks = (await said(env, "fork", "source", "--name=try", "--count=10")).split()
    assert forks == [f"try-{number}" for number in range(1, 11)]
    for name in forks:
        await sh(env, name, f"echo {name} >> plan")
    for name in forks:
        assert await sh(env, name, "cat plan") == f"original\n{name}\n"
    assert await sh(env, "source", "cat plan") == "original\n"
    assert json.loads(await get(box.name))["secret"] == secret

    bound = (await env.find(SandboxClaim, "try-3")).status.sandbox
    await said(env, "rollback", "try-3", "before")
    assert await sh(env, "try-3", "cat plan") == "original\n"
    assert await sh(env, "try-4", "cat plan") == "original\ntry-4\n"
    assert (await env.find(SandboxClaim, "try-3")).status.sandbox == bound


async def services_come_back_and_health_checks_neither_keep_it_up_nor_wake_it(env):
    ignored = (IgnoredRequest(path="/ping", port=3000),)
    idle = IdleRules(freeze_after="2s", suspend_after="1h", ignore_requests=ignored)
    web = DeclaredService(name="web", command="sleep 2; exec python -m http.server 3000", port=3000)
    made = short_form(storage=VOLUME, services=(web,), policy=SandboxPolicySpec(idle=idle))
    box, get = await ready(env, made), await browser(env)
    await sh(env, "agent", "echo fine > ping; echo page > page")
    await said(env, "service", "add", "agent", "mark", "--", "sh", "-c", "echo started >> marks")
    assert_one_line(await ctl(env, "service", "add", "agent", "bad", "nosuch"), 1, "No such file")
    await said(env, "service", "remove", "agent", "bad")

    async def pinged_until(text):
        await env.eventually(lambda: get("agent", "/ping"), lambda answer: text in answer)

    async def ping_while_in_use():
        await get("agent", "/page")
        return await get("agent", "/ping")

    # One step at a time, so that a busy machine cannot pass one by.
    await env.eventually(ping_while_in_use, lambda answer: answer == "fine\n")
    await pinged_until("is Frozen,")
    await env.patch(box, {"spec": {"policy": {"idle": {"suspendAfter": "6s"}}}})
    await pinged_until("is Suspended,")
    await env.eventually(lambda: env.find(Pod, "agent"), lambda pod: pod is None)
    assert "is Suspended," in await get("agent", "/ping")
    assert (await env.find(SandboxActivity, "agent")).status.state == "Suspended"

    assert await get("agent", "/page") == "page\n"
    await env.eventually(
        lambda: sh(env, box.name, "cat marks"), lambda text: text == "started\n" * 2
    )


async def a_job_keeps_it_from_freezing_and_every_route_thaws_it(env):
    rules = SandboxPolicySpec(idle=IdleRules(freeze_after="2s"))
    web = DeclaredService(name="web", command="exec python -m http.server 3000", port=3000)
    box = await ready(env, short_form(services=(web,), policy=rules))
    job = (await said(env, "exec", "-d", "agent", "--", "sleep", "1000")).strip()
    await until_message(env, "agent", "kept from freezing by a background job")
    await said(env, "kill", "agent", job)
    address = (await env.find(Pod, "agent")).status.pod_ips[0].ip
    for use in (
        lambda: env.exec("agent", "curl", "-sS", "--max-time", "20", "localhost:3000"),
        lambda: curl(env, f"http://{address}:3000/"),
        lambda: sh(env, "agent", "curl -sS --max-time 20 localhost:3000"),
    ):
        await until_state(env, box, "Frozen")
        assert "Directory listing" in await use()
        await until_state(env, box, "Running")


async def a_backup_restores_as_any_archive_and_its_source_runs_on(env):
    await ready(env, short_form(storage=VOLUME))
    await sh(env, "agent", "echo kept > file; sleep 1000 & echo $! > /tmp/pid")
    await said(env, "snapshot", "agent", "--name=nightly", "--archive")
    await sh(env, "agent", "kill -0 $(cat /tmp/pid)")
    taken = await env.find(SandboxSnapshot, "nightly")
    await env.delete(taken)
    await said(env, "restore", taken.status.archive, "--name=again")
    assert await sh(env, "again", "cat file") == "kept\n"
    await env.eventually(lambda: env.list(Sandbox), lambda left: len(left) == 2)


def freezes_and_forks(**spec):
    async def story(env):
        rules = SandboxPolicySpec(idle=IdleRules(freeze_after="2s", freeze_jobs=True))
        box = await ready(env, short_form(storage=VOLUME, policy=rules, **spec))
        await said(env, "exec", "-d", "agent", "--", "python", "-c", SERVER)
        await sh(env, "agent", "echo kept > /workspace/file")
        await until_state(env, box, "Frozen")
        await asyncio.sleep(2)
        assert json.loads(await sh(env, "agent", "curl -sS localhost:3000"))["longest_gap"] > 2
        await said(env, "fork", "agent", "--name=twin")
        assert await sh(env, "twin", "cat /workspace/file") == "kept\n"

    return story


@pytest.mark.parametrize(
    "stories",
    [
        [variables_outlast_a_freeze_and_ten_forks_go_their_own_ways],
        [
            services_come_back_and_health_checks_neither_keep_it_up_nor_wake_it,
            a_job_keeps_it_from_freezing_and_every_route_thaws_it,
            a_backup_restores_as_any_archive_and_its_source_runs_on,
        ],
        [freezes_and_forks(runtime="gvisor"), freezes_and_forks(inject_runtime=True)],
    ],
    ids=["ten forks", "idleness and backups", "other runtimes"],
)
async def test_freeze_and_fork(product, stories):
    async def tell(story):
        async with tenant(product) as env:
            await story(env)

    async with asyncio.TaskGroup() as tasks:
        for story in stories:
            tasks.create_task(tell(story))


async def test_a_freeze_ends_with_the_routers_and_the_next_ones_take_it_up(product):
    async with tenant(product) as env:
        rules = SandboxPolicySpec(idle=IdleRules(freeze_after="2s", freeze_jobs=True))
        box = await ready(env, short_form(policy=rules))
        await said(env, "exec", "-d", "agent", "--", "python", "-c", SERVER)
        await until_state(env, box, "Frozen")

        server = meters.process_in((await env.find(Pod, "agent")).uid, "python")

        def state():
            return asyncio.sleep(0, Path(f"/proc/{server}/stat").read_text().split()[2])

        deployment = await env.client.get(Deployment, Key(NAMESPACE, ROUTER))
        assert await state() == "T"
        try:
            await env.client.scale(deployment, 0)
            await env.eventually(state, lambda shown: shown != "T")
        finally:
            await env.client.scale(deployment, deployment.spec.replicas)
        await env.eventually(state, lambda shown: shown == "T")
        await env.until(deployment, lambda d: d.status.ready_replicas == deployment.spec.replicas)
