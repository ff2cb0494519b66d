"""`sandboxctl demo`. It uses the official SDK, as an agent would."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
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
from dataplane import ports
from envtest import Cluster
from envtest.programs.conda import kubernetes_program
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
"""


@dataclass
class Demo:
    """What every demo has: a running cluster, and the official SDK set up for it."""

    cluster: Cluster
    client: Client

    def require_real_node(self, because: str) -> None:
        if not self.cluster.real:
            cause = f"this demo {because}, which needs the real node"
            raise SetupError(cause, "Run it on Linux, as root.")

    async def sdk(self, stack: contextlib.ExitStack) -> Any:
        # Here, so that no other command waits for these imports.
        from k8s_agent_sandbox.sandbox_client import SandboxClient
        from kubernetes.config import new_client_from_config

        # The SDK reaches the router by running kubectl, which must leave the user's files alone.
        kubectl = await kubernetes_program("kubectl")
        os.environ.update(
            PATH=f"{kubectl.parent}{os.pathsep}{os.defpath}",
            HOME=str(self.cluster.scratch),
            KUBECONFIG=str(self.cluster.kubeconfig),
            no_proxy="*",
        )
        api = new_client_from_config(str(self.cluster.kubeconfig), persist_config=False)  # type: ignore[no-untyped-call]
        return SandboxClient(api_client=stack.enter_context(api))

    async def until_full(self, pool: str) -> None:
        def is_full(latest: SandboxWarmPool) -> bool:
            return latest.status.ready_replicas == latest.spec.replicas

        found = await self.client.get(SandboxWarmPool, Key(HOME, pool))
        await wait_for(self.client, found, is_full, TIMEOUT_SECONDS, "full")

    def connecting_to(self, address: str, port: int) -> str:
        return shlex.join(["python", "-c", _CALL, address, str(port)])


class LifecycleDemo(Demo):
    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            sdk = await self.sdk(stack)
            with step(f"Filling a pool of {POOL_SIZE}"):
                await self.until_full(POOL)
            with step("Claiming a sandbox with the official SDK"):
                handle, warm = await _claim(sdk, POOL)
            stack.callback(handle.close_connection)
            await self._use(handle)
            await self._show_isolation(handle)
            await self.until_full(POOL)
            with step("Claiming from an empty pool, to compare"):
                await self.client.create(_empty_pool())
                _, cold = await _claim(sdk, "empty")
        caveat = "" if self.cluster.real else " (simulated pods start instantly)"
        click.echo(
            f"\n  Claim to Ready: warm {warm * 1000:.0f} ms, cold {cold * 1000:.0f} ms{caveat}\n"
        )

    async def _use(self, handle: Any) -> None:
        sandbox, run = Key(HOME, handle.sandbox_id), handle.commands.run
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
            neighbour = await start_sandbox(self.client, "neighbour", spec)
        call = self.connecting_to(neighbour.status.pod_ips[0], ports.SANDBOXD_HTTP)
        title = "Connecting to it from the first sandbox"
        outcome = await self._show(title, lambda: handle.commands.run(call).stdout)
        if outcome and not outcome.startswith("Blocked"):
            click.echo(
                "    This machine's kernel filters nothing between pods; it needs br_netfilter."
            )

    async def _set_mode(self, sandbox: Key, mode: str) -> Sandbox:
        return await self.client.patch(Sandbox, sandbox, {"spec": {"operatingMode": mode}})

    async def _show(self, title: str, action: Callable[[], str | None]) -> str | None:
        if not self.cluster.real:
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


async def _claim(sdk: Any, pool: str) -> tuple[Any, float]:
    started = time.monotonic()
    handle = await asyncio.to_thread(sdk.create_sandbox, pool, HOME, TIMEOUT_SECONDS)
    return handle, time.monotonic() - started


def _empty_pool() -> SandboxWarmPool:
    spec = SandboxWarmPoolSpec(sandbox_template_ref=LocalReference(name=POOL), replicas=0)
    return SandboxWarmPool(metadata=ObjectMeta(name="empty", namespace=HOME), spec=spec)


async def start_sandbox(client: Client, name: str, spec: ShortSandboxSpec) -> ShortSandbox:
    declared = ShortSandbox(metadata=ObjectMeta(name=name, namespace=HOME), spec=spec)
    return await wait_until_ready(client, await client.create(declared), TIMEOUT_SECONDS)
