"""`demo`, `up` and `load`. Only `demo --context` reads the user's own kubeconfig."""

import asyncio
import contextlib
import shlex
import time
from pathlib import Path

import click

from api import Client
from envtest import Cluster
from envtest.cluster import NodeChoice
from envtest.node.host import load_image
from envtest.programs.cache import cache_dir
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.connection import Target, asynchronous, cluster_command, ending_on_signals
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.sample import POOL
from sandboxctl.local.demo import LifecycleDemo
from sandboxctl.local.egress_demo import EgressDemo
from sandboxctl.local.hibernation_demo import HibernationDemo
from sandboxctl.local.named_cluster import Images, demo_namespace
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
@click.argument("topic", type=click.Choice(list(_DEMOS)), required=False)
@_simulated_option
@click.option("--image", help="With --context, our programs' image; by default it is built.")
@click.option("--runtime-image", help="With --context, the sandboxes' image.")
async def demo(
    target: Target, topic: str | None, simulated: bool, image: str | None, runtime_image: str | None
) -> None:
    """Start a local cluster, show a sandbox's life on it, and clean up.

    With --context, install into that cluster, such as kind-kind, and show it there. With `egress`,
    show a sandbox that calls an API without holding its key. With `hibernate`, show one that idles
    down to an archive, and wakes with its files.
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
    click.echo("Starting a local Kubernetes cluster with the controller and the router")
    product = local_product(node, None, egress=topic == "egress", storage=topic == "hibernate")
    async with product as cluster, Client(cluster.kubeconfig) as client:
        click.echo(f"The cluster is up after {time.monotonic() - started:.0f} s\n")
        lifecycle = LifecycleDemo(client, runs_code=cluster.real)
        await (_DEMOS[topic](cluster, client) if topic else lifecycle).run()
    click.echo("Cleaned up. For a cluster that stays, run `sandboxctl up`.")
    if not cluster.real:
        click.echo("To see code run, start kind or k3d, and add --context: kind-kind, for example.")


@click.command()
@_dir_option
@_simulated_option
@click.option("--gvisor", is_flag=True, help="Also offer the RuntimeClass gvisor.")
@click.option("--storage", is_flag=True, help="Also run an S3 server, for archives.")
@asynchronous
async def up(directory: Path | None, simulated: bool, gvisor: bool, storage: bool) -> None:
    """Run a local cluster with a pool `python`, until interrupted. Its data ends with it."""
    if storage and simulated:
        raise click.UsageError("--storage needs real pods.")
    node: NodeChoice = "simulated" if simulated else "real" if storage else "auto"
    click.echo("Starting a local Kubernetes cluster with the controller and the router", err=True)
    with contextlib.suppress(click.exceptions.Exit), ending_on_signals():
        async with local_product(
            node, _folder(directory), gvisor, egress=True, storage=storage
        ) as cluster:
            click.echo(await _instructions(cluster))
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


async def _instructions(cluster: Cluster) -> str:
    kubectl = await kubernetes_program("kubectl")
    if cluster.real:
        pods = "Pods are real, with no route out."
        first = f"sandboxctl run {POOL} -- python -V"
        log = f"kubectl -n {NAMESPACE} logs -l app={NAME}"
    else:
        pods = "The node is simulated: pods turn Ready, but no code runs."
        first = f"sandboxctl claim {POOL}"
        log = str(cluster.logs / "controller.log")
    return f"""
The cluster is ready. In another terminal:

  export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}
  export PATH="$PATH":{shlex.quote(str(kubectl.parent))}  # if you have no kubectl
  {first}

{pods}
The controller's log: {log}
Ctrl-C stops the cluster and deletes everything in it."""
