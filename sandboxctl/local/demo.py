"""`sandboxctl demo`. It uses the official SDK, as an agent would."""

import asyncio
import contextlib
import os
import shlex
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from api import (
    Client,
    Key,
    LocalReference,
    ObjectMeta,
    Sandbox,
    SandboxPolicySpec,
    SandboxWarmPool,
    SandboxWarmPoolSpec,
    SetupError,
    ShortSandbox,
    ShortSandboxSpec,
)
from api.client.kubeconfig import Login
from api.proxies import proxy_variable
from dataplane import ports
from envtest import Cluster
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.install.sample import POOL, POOL_SIZE
from sandboxctl.wait import wait_for, wait_until_ready

HOME = "default"
TIMEOUT_SECONDS = 90
_NOTE = "remember me"
_GREETING = (
    "import socket, sys; print(f'Python {sys.version.split()[0]} in {socket.gethostname()}')"
)
_CALL = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], sys.argv[2]), timeout=1)
    print("Connected")
except TimeoutError:
    print("Blocked: no response from {}:{}".format(*sys.argv[1:]))
except OSError as error:  # some network plugins reject, and do not drop
    print("Blocked:", error.strerror)
"""


@dataclass
class Demo:
    """What every demo has: a namespace in a running cluster, and the official SDK set up for it."""

    client: Client
    namespace: str = HOME
    runs_code: bool = True

    async def sdk(self, stack: contextlib.ExitStack) -> Any:
        # Here, so that no other command waits for these imports.
        from k8s_agent_sandbox.sandbox_client import SandboxClient
        from kubernetes.client import ApiClient

        # The SDK reaches the router by running kubectl, which must leave the user's files alone.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kubectl = await kubernetes_program("kubectl")
        os.environ.update(
            PATH=f"{kubectl.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            KUBECACHEDIR=str(folder),
            no_proxy=f"127.0.0.1,localhost,{proxy_variable('no_proxy')}",
        )
        login = await self.client.credentials.current()
        api: Any = ApiClient(_configuration_for(login, folder))
        for name, value in login.impersonation:
            api.set_default_header(name, value)
        return SandboxClient(api_client=stack.enter_context(api))

    async def until_full(self, pool: str) -> None:
        def is_full(latest: SandboxWarmPool) -> bool:
            return latest.status.ready_replicas == latest.spec.replicas

        found = await self.client.get(SandboxWarmPool, Key(self.namespace, pool))
        await wait_for(self.client, found, is_full, TIMEOUT_SECONDS, "full")

    def connecting_to(self, address: str, port: int) -> str:
        return shlex.join(["python", "-c", _CALL, address, str(port)])


class LocalDemo(Demo):
    """One that needs the local cluster, with its real node."""

    def __init__(self, cluster: Cluster, client: Client) -> None:
        super().__init__(client, runs_code=cluster.real)
        self.cluster = cluster

    def require_real_node(self, because: str) -> None:
        if not self.runs_code:
            cause = f"this demo {because}, which needs the real node"
            raise SetupError(cause, "Run it on Linux, as root.")


class LifecycleDemo(Demo):
    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            sdk = await self.sdk(stack)
            with step(f"Filling a pool of {POOL_SIZE}"):
                await self.until_full(POOL)
            with step("Claiming a sandbox with the official SDK"):
                handle, warm = await _claim(sdk, Key(self.namespace, POOL))
            stack.callback(handle.close_connection)
            await self._use(handle)
            await self._show_isolation(handle)
            await self.until_full(POOL)
            with step("Claiming from an empty pool, to compare"):
                await self.client.create(_empty_pool(self.namespace))
                _, cold = await _claim(sdk, Key(self.namespace, "empty"))
        caveat = "" if self.runs_code else " (simulated pods start instantly)"
        click.echo(
            f"\n  Claim to Ready: warm {warm * 1000:.0f} ms, cold {cold * 1000:.0f} ms{caveat}\n"
        )

    async def _use(self, handle: Any) -> None:
        sandbox, run = Key(self.namespace, handle.sandbox_id), handle.commands.run
        greet = shlex.join(["python", "-c", _GREETING])
        await self._show("Running Python in it, through the router", lambda: run(greet).stdout)
        await self._show("Uploading a note", lambda: handle.files.write("note", _NOTE))
        with step("Suspending it: the pod goes, the volume stays"):
            asked = await self._set_mode(sandbox, "Suspended")
            await wait_for(
                self.client,
                asked,
                lambda s: s.status.holds("Suspended"),
                TIMEOUT_SECONDS,
                "suspended",
            )
        with step("Resuming it in a new pod"):
            asked = await self._set_mode(sandbox, "Running")
            await wait_until_ready(self.client, asked, TIMEOUT_SECONDS)
        read = await self._show("Reading the note back", lambda: run("cat note").stdout)
        if read not in (_NOTE, None):
            raise SetupError(f"the volume gave back {read!r}", "Please report this as a bug.")

    async def _show_isolation(self, handle: Any) -> None:
        with step("Declaring a neighbour in the short form, with `network: restricted`"):
            spec = ShortSandboxSpec(policy=SandboxPolicySpec(network="restricted"))
            neighbour = await start_sandbox(self.client, Key(self.namespace, "neighbour"), spec)
        call = self.connecting_to(neighbour.status.pod_ips[0], ports.SANDBOXD_HTTP)
        title = "Connecting to it from the first sandbox"
        outcome = await self._show(title, lambda: handle.commands.run(call).stdout)
        if outcome is not None and not outcome.startswith("Blocked"):
            raise SetupError(
                "the connection was not blocked, so this cluster does not isolate sandboxes",
                "It needs a network plugin that enforces NetworkPolicy; see `sandboxctl doctor`.",
            )

    async def _set_mode(self, sandbox: Key, mode: str) -> Sandbox:
        return await self.client.patch(Sandbox, sandbox, {"spec": {"operatingMode": mode}})

    async def _show(self, title: str, action: Callable[[], str | None]) -> str | None:
        if not self.runs_code:
            click.echo(f"{title}: skipped, because the simulated node runs no code")
            return None
        return await shown(title, asyncio.to_thread(lambda: action() or ""))


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    click.echo(f"{title} ... ", nl=False)
    started = time.monotonic()
    try:
        yield
    finally:
        click.echo(f"{time.monotonic() - started:.2f} s")


async def shown(title: str, action: Awaitable[str]) -> str:
    """A step that prints its output."""
    with step(title):
        output = await action
    if output:
        click.echo(f"    > {output.strip()}")
    return output


def _configuration_for(login: Login, folder: Path) -> Any:
    """So that the SDK and its kubectl have our identity and route, whatever its loader would do."""
    from kubernetes.client import Configuration

    settings: Any = Configuration()
    settings.host, settings.proxy, settings.no_proxy = login.server, login.proxy, ""
    settings.verify_ssl, settings.tls_server_name = login.tls_material.verify, login.tls_server_name
    settings.api_key = {"BearerToken": login.authorization} if login.authorization else {}
    files = zip(("ssl_ca_cert", "cert_file", "key_file"), login.tls_material[1:], strict=True)
    for name, content in files:
        if content:
            (folder / name).write_bytes(content)
            setattr(settings, name, str(folder / name))
    return settings


async def _claim(sdk: Any, pool: Key) -> tuple[Any, float]:
    started = time.monotonic()
    handle = await asyncio.to_thread(sdk.create_sandbox, pool.name, pool.namespace, TIMEOUT_SECONDS)
    return handle, time.monotonic() - started


def _empty_pool(namespace: str) -> SandboxWarmPool:
    spec = SandboxWarmPoolSpec(sandbox_template_ref=LocalReference(name=POOL), replicas=0)
    return SandboxWarmPool(metadata=ObjectMeta(name="empty", namespace=namespace), spec=spec)


async def start_sandbox(client: Client, key: Key, spec: ShortSandboxSpec) -> ShortSandbox:
    declared = ShortSandbox(metadata=ObjectMeta(name=key.name, namespace=key.namespace), spec=spec)
    return await wait_until_ready(client, await client.create(declared), TIMEOUT_SECONDS)
