"""The tour that `sandboxctl demo` gives."""

import contextlib
import time
from collections.abc import Iterator

import click

from api import (
    Client,
    Key,
    LocalReference,
    ObjectMeta,
    PodTemplate,
    Sandbox,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxTemplate,
    SandboxTemplateSpec,
    SandboxWarmPool,
    SandboxWarmPoolSpec,
    SetupError,
    VolumeClaimTemplate,
    VolumeMetadata,
)
from envtest import PYTHON_IMAGE, Cluster
from sandboxctl.waiting import wait_for, wait_until_ready

_NAMESPACE = "default"
_PATIENCE_SECONDS = 90
_POOL_SIZE = 2
_NOTE = "remember me"
_GREETING = (
    "import socket, sys; print(f'Python {sys.version.split()[0]} in {socket.gethostname()}')"
)


class Tour:
    def __init__(self, cluster: Cluster, client: Client) -> None:
        self._cluster = cluster
        self._client = client

    async def give(self) -> None:
        await self._client.create(_template())
        with step(f"Filling a pool of {_POOL_SIZE}"):
            pool = await self._client.create(_pool("python", _POOL_SIZE))
            await self._until_full(pool)
        with step("Claiming a sandbox"):
            sandbox, warm = await self._claim("agent", "python")
        await self._python("Running Python in it", sandbox, _GREETING)
        write = f"print(open('/workspace/note', 'w').write({_NOTE!r}), 'bytes written')"
        await self._python("Writing /workspace/note", sandbox, write)
        with step("Suspending it: the pod goes, the volume stays"):
            stopping = await self._set_mode(sandbox, "Suspended")
            await wait_for(
                self._client,
                stopping,
                lambda s: s.status.holds("Suspended"),
                _PATIENCE_SECONDS,
                "suspended",
            )
        with step("Resuming it in a new pod"):
            await wait_until_ready(
                self._client, await self._set_mode(sandbox, "Running"), _PATIENCE_SECONDS
            )
        read = await self._python(
            "Reading the note back", sandbox, "print(open('/workspace/note').read())"
        )
        if read not in (_NOTE, None):
            raise SetupError(f"the volume gave back {read!r}", "Please report this as a bug.")
        await self._until_full(await self._client.get(SandboxWarmPool, pool.key))
        with step("Claiming from an empty pool, to compare"):
            await self._client.create(_pool("empty", 0))
            _, cold = await self._claim("latecomer", "empty")
        caveat = "" if self._cluster.real else " (simulated pods start instantly)"
        click.echo(
            f"\n  Claim to Ready: warm {warm * 1000:.0f} ms, cold {cold * 1000:.0f} ms{caveat}\n"
        )

    async def _until_full(self, pool: SandboxWarmPool) -> None:
        await wait_for(
            self._client,
            pool,
            lambda p: p.status.ready_replicas == _POOL_SIZE,
            _PATIENCE_SECONDS,
            "full",
        )

    async def _claim(self, name: str, pool: str) -> tuple[Key, float]:
        spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=pool))
        started = time.monotonic()
        claim = await self._client.create(SandboxClaim(metadata=_named(name), spec=spec))
        claim = await wait_until_ready(self._client, claim, _PATIENCE_SECONDS)
        return Key(_NAMESPACE, claim.status.sandbox.name), time.monotonic() - started

    async def _set_mode(self, sandbox: Key, mode: str) -> Sandbox:
        return await self._client.patch(Sandbox, sandbox, {"spec": {"operatingMode": mode}})

    async def _python(self, title: str, sandbox: Key, code: str) -> str | None:
        if not self._cluster.real:
            click.echo(f"{title}: skipped, because the simulated node runs no code")
            return None
        with step(title):
            output = await self._cluster.kubectl("exec", sandbox.name, "--", "python", "-c", code)
        click.echo(f"    > {output.strip()}")
        return output.strip()


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    click.echo(f"{title} ... ", nl=False)
    started = time.monotonic()
    try:
        yield
    finally:
        click.echo(f"{time.monotonic() - started:.2f} s")


def _named(name: str) -> ObjectMeta:
    return ObjectMeta(name=name, namespace=_NAMESPACE)


def _template() -> SandboxTemplate:
    mount = {"name": "workspace", "mountPath": "/workspace"}
    pod = {
        "securityContext": {"runAsUser": 1000},
        "containers": [{"name": "python", "image": PYTHON_IMAGE, "volumeMounts": [mount]}],
    }
    volume = VolumeClaimTemplate(
        metadata=VolumeMetadata(name="workspace"),
        spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    )
    spec = SandboxTemplateSpec(pod_template=PodTemplate(spec=pod), volume_claim_templates=(volume,))
    return SandboxTemplate(metadata=_named("python"), spec=spec)


def _pool(name: str, replicas: int) -> SandboxWarmPool:
    spec = SandboxWarmPoolSpec(
        sandbox_template_ref=LocalReference(name="python"), replicas=replicas
    )
    return SandboxWarmPool(metadata=_named(name), spec=spec)
