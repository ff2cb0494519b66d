"""Builders and waits that many tests share."""

import asyncio
import contextlib
import ssl
import sys
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import aiohttp
import yaml
from aiohttp import web

from api import (
    LocalReference,
    ObjectMeta,
    Pod,
    PodMetadata,
    PodTemplate,
    Sandbox,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxPolicy,
    SandboxPolicySpec,
    SandboxSpec,
    SandboxTemplate,
    SandboxTemplateSpec,
    SandboxWarmPool,
    SandboxWarmPoolSpec,
    ShortSandbox,
    ShortSandboxSpec,
    VolumeClaimTemplate,
    VolumeMetadata,
)
from api.client.client import object_path
from api.clock import utc_now
from api.sandboxes import names
from envtest import PYTHON_IMAGE, commands
from envtest.programs.conda import conda_prefix
from tests.support.forked import run_forked

ROOT = Path(__file__).parents[2]
CHART = ROOT / "config/helm/agent-sandbox-py"
BIN = Path(sys.executable).parent


def pod_template(labels=None, annotations=None, container=None, **spec):
    main = {"name": "main", "image": PYTHON_IMAGE, **(container or {})}
    metadata = PodMetadata(labels=labels or {}, annotations=annotations or {})
    return PodTemplate(spec={"containers": [main], **spec}, metadata=metadata)


def volume(name="data", size="1Gi", **metadata):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return VolumeClaimTemplate(metadata=VolumeMetadata(name=name, **metadata), spec=spec)


def sandbox(name="box", meta=None, **spec):
    spec.setdefault("pod_template", pod_template())
    return Sandbox(metadata=ObjectMeta(name=name, **(meta or {})), spec=SandboxSpec(**spec))


def template(name="tpl", meta=None, **spec):
    spec.setdefault("pod_template", pod_template())
    return SandboxTemplate(
        metadata=ObjectMeta(name=name, **(meta or {})), spec=SandboxTemplateSpec(**spec)
    )


def pool(name="pool", template="tpl", **spec):
    spec = SandboxWarmPoolSpec(sandbox_template_ref=LocalReference(name=template), **spec)
    return SandboxWarmPool(metadata=ObjectMeta(name=name), spec=spec)


def claim(name="claim", pool="pool", meta=None, **spec):
    spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=pool), **spec)
    return SandboxClaim(metadata=ObjectMeta(name=name, **(meta or {})), spec=spec)


def policy(name="tight", **spec):
    return SandboxPolicy(metadata=ObjectMeta(name=name), spec=SandboxPolicySpec(**spec))


def under(name="tight", allowed=None):
    """Metadata that names a policy and, for a template, the others that a claim may choose."""
    choices = {names.ALLOWED_POLICIES: allowed} if allowed else {}
    return {"labels": {names.POLICY: name}, "annotations": choices}


def short_form(name="agent", **spec):
    return ShortSandbox(metadata=ObjectMeta(name=name), spec=ShortSandboxSpec(**spec))


def in_seconds(seconds):
    return utc_now() + timedelta(seconds=seconds)


def says(obj, type_="Ready"):
    condition = obj.status.condition(type_)
    return condition and (condition.status, condition.reason, condition.message)


async def until_reason(env, obj, reason, type_="Ready"):
    return await env.until(obj, lambda o: o.status.reason(type_) == reason)


async def until_message(env, obj, text):
    return await env.until(obj, lambda o: says(o) and text in says(o)[2])


async def ready(env, obj):
    """Create a Sandbox or claim, and wait for it."""
    return await env.until(await env.create(obj), lambda o: o.ready)


async def ready_policy(env, made):
    return await env.until(await env.create(made), lambda p: p.status.holds("Ready"))


async def ready_pool(env, replicas=1, tpl=None, **spec):
    tpl = await env.create(tpl or template())
    created = await env.create(pool(template=tpl.name, replicas=replicas, **spec))
    await env.until(
        created, lambda p: p.status.observed_generation and p.status.ready_replicas == replicas
    )
    await env.settled()
    return await env.get(created)


async def sandbox_of(env, bound):
    return await env.client.get(Sandbox, bound.sandbox_key)


async def pod_of(env, box):
    return await env.until_exists(Pod, box.name)


async def plain_pod(env, name, **metadata):
    spec = {"containers": [{"name": "main", "image": PYTHON_IMAGE}]}
    return await env.create(Pod(metadata=ObjectMeta(name=name, **metadata)), {"spec": spec})


async def whole(env, obj):
    """With the fields that its type does not model."""
    return await env.client.request("GET", object_path(obj.info, obj.key))


async def members(env, of_pool, holds):
    return await env.eventually(lambda: env.owned_by(of_pool, Sandbox), holds)


def writes(env, since=0):
    return [str(call) for call in env.proxy.calls[since:] if call.is_write]


def write_to(kind, method, subresource=""):
    return lambda call: (
        call.is_for(kind) and (call.method, call.subresource) == (method, subresource)
    )


class Ran(NamedTuple):
    code: int
    out: str
    err: str


async def run(program, *arguments, stdin="", **options):
    """Run one of our commands to its end. `BIN / "sandboxctl"` starts that one afresh too."""
    if program == "sandboxctl" and not stdin and options.keys() <= {"env", "cwd"}:
        code, out, err = await run_forked([*map(str, arguments)], **options)
        return Ran(code, out.decode(), err.decode())
    process = await asyncio.create_subprocess_exec(
        BIN / program, *map(str, arguments), stdin=PIPE, stdout=PIPE, stderr=PIPE, **options
    )
    try:
        out, err = await process.communicate(stdin.encode() if isinstance(stdin, str) else stdin)
    finally:
        if process.returncode is None:
            process.kill()
    return Ran(process.returncode, out.decode(), err.decode())


async def ctl(env, *arguments):
    """`sandboxctl`, in the test's cluster and namespace."""
    where = (f"--kubeconfig={env.cluster.kubeconfig}", "-n", env.namespace)
    return await run("sandboxctl", *where, *arguments)


async def said(env, *arguments):
    """What it prints, if it succeeds."""
    ran = await ctl(env, *arguments)
    assert ran.code == 0, ran
    return ran.out


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def assert_one_line(ran, code, *parts):
    assert ran.code == code, ran
    assert len(ran.err.strip().splitlines()) == 1, ran.err
    for part in parts:
        assert part in ran.err


async def http_get(url, **options):
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with aiohttp.ClientSession() as session, session.get(url, **options) as response:
            return response.status, await response.text()
    return None, ""


async def restricted_kubeconfig(env, folder, account, namespace=None):
    """Logs in as a ServiceAccount of the test's namespace."""
    token = await env.cluster.kubectl("create", "token", account, "-n", namespace or env.namespace)
    config = yaml.safe_load(env.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token.strip()}
    (folder / account).write_text(yaml.safe_dump(config))
    return folder / account


async def helm(cluster, *arguments):
    program = await conda_prefix("Helm", ("kubernetes-helm==4.2.0",)) / "bin/helm"
    home = {"HOME": str(cluster.scratch)}
    return await commands.run(program, "--kubeconfig", cluster.kubeconfig, *arguments, env=home)


def serving_tls(authority, *hosts):
    authority.issue("server", "server", hosts=hosts)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority.certificate("server"), authority.key("server"))
    return tls


@contextlib.asynccontextmanager
async def serving(handler, tls=None):
    """An HTTP server on loopback. It yields the port."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
