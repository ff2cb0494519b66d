"""`demo`, `up` and `load`. Only `demo --context` reads the user's own kubeconfig."""

import asyncio
import contextlib
import os
import shlex
import sys
import time
from pathlib import Path

import click

from api import Client, SetupError
from envtest import Cluster
from envtest.cluster import NodeChoice
from envtest.node.host import load_image
from envtest.programs.cache import cache_dir
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.connection import Target, asynchronous, cluster_command, ending_on_signals
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.sample import POOL
from sandboxctl.local import interpreter_demo
from sandboxctl.local.api import domain_of, env_file, forwarded, loopback_listener
from sandboxctl.local.demo import LifecycleDemo
from sandboxctl.local.egress_demo import EgressDemo
from sandboxctl.local.hibernation_demo import HibernationDemo
from sandboxctl.local.named_cluster import Images, demo_namespace
from sandboxctl.local.packages import packages_path
from sandboxctl.local.product import local_product

_DEMOS: dict[str, type[EgressDemo | HibernationDemo]] = {
    "egress": EgressDemo,
    "hibernate": HibernationDemo,
}
_simulated_option = click.option(
    "--simulated",
    is_flag=True,
    help="Use the simulated node, which needs no root and runs no code.",
)
_dir_option = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="The cluster's folder; by default `up` in the cache folder.",
)


@cluster_command()
@click.argument("topic", type=click.Choice([*_DEMOS, "interpreter"]), required=False)
@_simulated_option
@click.option("--image", help="With --context, our programs' image; by default it is built.")
@click.option("--runtime-image", help="With --context, the sandboxes' image.")
async def demo(
    target: Target, topic: str | None, simulated: bool, image: str | None, runtime_image: str | None
) -> None:
    """Start a local cluster, show a sandbox's life on it, and clean up.

    With --context, install into that cluster, such as kind-kind, and show it there. With `egress`,
    show a sandbox that calls an API without holding its key. With `hibernate`, show one that idles
    down to an archive, and wakes with its files. With `interpreter`, analyse a CSV file through
    E2B's SDK.
    """
    if topic and simulated:
        raise click.UsageError(f"The {topic} demo needs real pods.")
    if target.context and (topic or simulated):
        raise click.UsageError(f"{topic or '--simulated'} is only for the local cluster.")
    if (image or runtime_image) and not (image and runtime_image and target.context):
        raise click.UsageError("--image and --runtime-image need each other, and --context.")
    with contextlib.suppress(click.exceptions.Exit), ending_on_signals():
        if target.context:
            await _demo_in(
                target, Images(image, runtime_image) if image and runtime_image else Images()
            )
        elif topic == "interpreter":
            await _interpreter_demo()
        else:
            await _local_demo(topic, "simulated" if simulated else "auto")
        return
    raise click.Abort


async def _demo_in(target: Target, images: Images) -> None:
    async with target.connect() as (client, _), demo_namespace(client, images) as namespace:
        click.echo()
        await LifecycleDemo(client, namespace).run()
    uninstall = shlex.join(["sandboxctl", "uninstall", f"--context={target.context}"])
    click.echo(f"The demo's namespace is going. The install stays until you run `{uninstall}`.")


async def _local_demo(topic: str | None, node: NodeChoice) -> None:
    started = time.monotonic()
    click.echo("Starting a local Kubernetes cluster with the product")
    product = local_product(node, None, egress=topic == "egress", storage=topic == "hibernate")
    async with product as cluster, Client(cluster.kubeconfig) as client:
        click.echo(f"The cluster is up after {time.monotonic() - started:.0f} s\n")
        lifecycle = LifecycleDemo(client, runs_code=cluster.real)
        await (_DEMOS[topic](cluster, client) if topic else lifecycle).run()
    click.echo("Cleaned up. For a cluster that stays, run `sandboxctl up`.")
    if not cluster.real:
        click.echo("To see code run, start kind or k3d, and add --context: kind-kind, for example.")


async def _interpreter_demo() -> None:
    started, path = time.monotonic(), await packages_path(["e2b-code-interpreter"])
    click.echo("Starting a local Kubernetes cluster with the E2B API")
    with loopback_listener() as listener:
        async with (
            local_product("real", None, api_domain=domain_of(listener)) as cluster,
            forwarded(cluster, listener) as variables,
        ):
            click.echo(f"The cluster is up after {time.monotonic() - started:.0f} s\n")
            env = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, path))}
            agent = await asyncio.create_subprocess_exec(
                sys.executable, "-P", interpreter_demo.__file__, env=env
            )
            if await agent.wait():
                raise SetupError("the demo's program failed", "Its own words are above.")
    click.echo("Cleaned up. For a cluster that stays, run `sandboxctl up --api`.")


@click.command()
@_dir_option
@_simulated_option
@click.option("--gvisor", is_flag=True, help="Also offer the RuntimeClass gvisor.")
@click.option("--storage", is_flag=True, help="Also run an S3 server, for archives.")
@click.option("--api", is_flag=True, help="Also serve the E2B API on loopback, and write DIR/env.")
@asynchronous
async def up(
    directory: Path | None, simulated: bool, gvisor: bool, storage: bool, api: bool
) -> None:
    """Run a local cluster with a pool `python`, until interrupted. Its data ends with it."""
    if (storage or api) and simulated:
        raise click.UsageError(f"{'--storage' if storage else '--api'} needs real pods.")
    node: NodeChoice = "simulated" if simulated else "real" if storage or api else "auto"
    click.echo("Starting a local Kubernetes cluster with the product", err=True)
    with contextlib.suppress(click.exceptions.Exit), ending_on_signals():
        async with contextlib.AsyncExitStack() as stack:
            folder, listener = (
                _folder(directory),
                stack.enter_context(loopback_listener()) if api else None,
            )
            domain = domain_of(listener) if listener else ""
            product = local_product(node, folder, gvisor, True, storage, domain)
            cluster = await stack.enter_async_context(product)
            if listener:
                variables = await stack.enter_async_context(forwarded(cluster, listener))
                stack.enter_context(env_file(folder / "env", variables))
            click.echo(await _instructions(cluster, folder / "env" if api else None))
            await asyncio.Event().wait()
    click.echo("Stopped, and cleaned up.")


@click.command()
@click.argument("archive", metavar="IMAGE.tar", type=Path)
@_dir_option
@asynchronous
async def load(archive: Path, directory: Path | None) -> None:
    """Import a `docker save` archive into the cluster of `sandboxctl up`."""
    for name in await load_image(_folder(directory), archive):
        hint = "; as it is tagged latest, set imagePullPolicy: Never"
        click.echo(f"Loaded {name}{hint if name.endswith(':latest') else ''}")


def _folder(directory: Path | None) -> Path:
    return directory.expanduser().resolve() if directory else cache_dir() / "up"


async def _instructions(cluster: Cluster, env: Path | None) -> str:
    kubectl = await kubernetes_program("kubectl")
    if cluster.real:
        pods = "Pods are real, with no route out."
        first = f"sandboxctl run {POOL} -- python -V"
        log = f"kubectl -n {NAMESPACE} logs -l app={NAME}"
    else:
        pods = "The node is simulated: pods turn Ready, but no code runs."
        first = f"sandboxctl claim {POOL}"
        log = str(cluster.logs / "controller.log")
    for_sdk = f"\n  source {shlex.quote(str(env))}  # for E2B's SDKs" if env else ""
    return f"""
The cluster is ready. In another terminal:

  export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}
  export PATH="$PATH":{shlex.quote(str(kubectl.parent))}  # if you have no kubectl
  {first}{for_sdk}

{pods}
The controller's log: {log}
Ctrl-C stops the cluster and deletes everything in it."""
