"""Make a cluster that the user names fit for the demo: its images, the install, a namespace."""

import contextlib
import secrets
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import click

from api import Client, Key, Namespace, ObjectMeta, Sandbox, SetupError
from api.client.apply import apply, discover
from api.sandboxes.images import CONTROL_IMAGE, REGISTRY, RUNTIME_IMAGE
from controller.platform import OPENSHIFT_GROUP, api_groups
from envtest.commands import run
from sandboxctl.doctor.install import Deployment
from sandboxctl.install.manifests import NAME, NAMESPACE, Install
from sandboxctl.install.proxies import ROUTER
from sandboxctl.install.sample import sample_pool
from sandboxctl.local.demo import step
from sandboxctl.wait import wait_for

_CLONE = Path(__file__).parents[2]
_START_SECONDS = 300


@dataclass(frozen=True)
class Images:
    control: str = CONTROL_IMAGE
    runtime: str = RUNTIME_IMAGE


@contextlib.asynccontextmanager
async def demo_namespace(client: Client, images: Images) -> AsyncIterator[str]:
    """A new one with the sample pool, deleted afterwards. An existing install is left alone."""
    if found := await client.find(Deployment, Key(NAMESPACE, NAME)):
        click.echo(f"Using the install in namespace {NAMESPACE}")
        runtime = found.flags.get("runtime-image", images.runtime)
    else:
        await _install(client, images)
        runtime = images.runtime
    with step("Waiting for the controller and the router"):
        for name in (NAME, ROUTER):
            await _until_ready(client, Key(NAMESPACE, name))
    metadata = ObjectMeta(name=f"sandbox-demo-{secrets.token_hex(3)}")
    namespace = await client.create(Namespace(metadata=metadata))
    try:
        openshift = OPENSHIFT_GROUP in await api_groups(client)
        for manifest in sample_pool(runtime, openshift=openshift):
            await apply(client, manifest, namespace.name)
        yield namespace.name
    finally:
        await client.delete(namespace)


async def _install(client: Client, images: Images) -> None:
    if await discover(client, Sandbox.info.api_version) and await client.list(Sandbox):
        raise SetupError(
            f"the cluster has sandboxes, but no controller in namespace {NAMESPACE}",
            "Another install may serve them. Run the demo on another cluster.",
        )
    if images == Images() and REGISTRY == "localhost":
        await _build_and_load((await client.credentials.current()).context or "")
    with step(f"Installing into namespace {NAMESPACE}"):
        for manifest in Install(image=images.control, runtime_image=images.runtime).everything():
            await apply(client, manifest)


async def _build_and_load(context: str) -> None:
    loader = _loader_for(context)
    remedy = "Or push the images somewhere, and name them with --image and --runtime-image."
    if loader is None:
        cause = f'we cannot load images into the cluster of context "{context}"'
        raise SetupError(cause, f"Use one of kind, k3d or minikube. {remedy}")
    if missing := [name for name in ("docker", loader[0]) if not shutil.which(name)]:
        raise SetupError(f"{missing[0]} is not on the PATH", f"Install it. {remedy}")
    if not (_CLONE / "Dockerfile").is_file():
        raise SetupError("building the images needs a clone", f"Run `make demo` in one. {remedy}")
    for image, target in ((CONTROL_IMAGE, "control"), (RUNTIME_IMAGE, "runtime")):
        with step(f"Building and loading {image}"):
            await run("docker", "build", "--target", target, "--tag", image, _CLONE)
            await run(*loader, image)


def _loader_for(context: str) -> list[str] | None:
    """By the name that each tool gives its context."""
    tool, _, cluster = context.partition("-")
    if tool == "kind" and cluster:
        return ["kind", "load", "docker-image", "--name", cluster]
    if tool == "k3d" and cluster:
        return ["k3d", "image", "import", "--cluster", cluster]
    return ["minikube", "image", "load"] if context == "minikube" else None


async def _until_ready(client: Client, key: Key) -> None:
    if (deployment := await client.find(Deployment, key)) is None:
        raise SetupError(f"the install has no deployment/{key.name}", "The demo needs it.")
    try:
        await wait_for(client, deployment, lambda d: d.status.ready_replicas, _START_SECONDS, "up")
    except SetupError as error:
        remedy = f"See why: kubectl -n {key.namespace} describe pods -l app={key.name}"
        raise SetupError(error.cause, remedy) from None
