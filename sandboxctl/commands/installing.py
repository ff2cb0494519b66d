"""`manifests` and `uninstall`."""

import re
import sys

import click

from sandboxctl.connection import Target, asynchronous, cluster_options
from sandboxctl.install.manifests import IMAGE, NAMESPACE, Install, crds
from sandboxctl.install.removal import Removal
from sandboxctl.output import emit, output_option, to_yaml

_namespaced_option = click.option(
    "--namespaced", is_flag=True, help="A controller for the namespace of -n alone, with Roles."
)


@click.command()
@click.option("--crds", "only_crds", is_flag=True, help="Print only the CRDs.")
@click.option("--image", default=IMAGE, show_default=True, help="The controller's image.")
@_namespaced_option
@output_option
@cluster_options
def manifests(
    target: Target, only_crds: bool, image: str, namespaced: bool, output: str | None
) -> None:
    """Print the install, for `kubectl apply --server-side -f -`. It needs no cluster."""
    if not re.fullmatch(r"[^\s]+", image):
        raise click.UsageError(f"{image!r} cannot be the name of an image.")
    objects = crds() if only_crds else _install(target, namespaced, image).everything()
    if output == "json":
        emit({"apiVersion": "v1", "kind": "List", "items": objects}, output)
    else:
        click.echo(to_yaml(objects), nl=False)


@click.command()
@_namespaced_option
@click.option("--finalizers-only", is_flag=True, help="Leave the Deployment and its RBAC in place.")
@click.option(
    "--delete-sandboxes",
    is_flag=True,
    help="Also delete all sandboxes, their volumes and the CRDs.",
)
@click.option("--yes", is_flag=True, help="Do not ask before deleting sandboxes.")
@cluster_options
@asynchronous
async def uninstall(
    target: Target, namespaced: bool, finalizers_only: bool, delete_sandboxes: bool, yes: bool
) -> None:
    """Remove the controller and its finalizers. Sandboxes keep running, and volumes stay."""
    if finalizers_only and delete_sandboxes:
        raise click.UsageError("Give --finalizers-only or --delete-sandboxes, not both.")
    install = _install(target, namespaced)
    async with target.connect() as (client, _):
        if delete_sandboxes and not yes:
            where = f"namespace {install.namespace}" if namespaced else "every namespace"
            _confirm(f"{where} of {(await client.credentials.current()).server}")
        removal = Removal(client, install, click.echo)
        if not finalizers_only:
            await removal.remove_controller()
        await removal.release_policies()
        if delete_sandboxes:
            await removal.delete_sandboxes()
        else:
            click.echo(
                "Sandboxes, their volumes, their network policies and the CRDs are untouched."
            )


def _install(target: Target, namespaced: bool, image: str = IMAGE) -> Install:
    if namespaced and not target.namespace:
        raise click.UsageError("--namespaced needs -n NAMESPACE.")
    return Install(target.namespace or NAMESPACE, image, namespaced)


def _confirm(where: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError("--delete-sandboxes destroys data; add --yes to go ahead.")
    click.confirm(f"Delete all sandboxes and their volumes in {where}?", abort=True)
