"""`manifests` and `uninstall`."""

import re
import sys
from dataclasses import replace

import click

from api.sandboxes.images import RUNTIME_IMAGE
from api.selectors import is_object_name
from api.yaml import to_yaml
from controller.cmd import flags as controller_flags
from controller.process.flags import UsageError
from dataplane.egress import settings as gateway_settings
from dataplane.router.settings import DEFAULT_AUTHZ_MODE, FLAGS, read_settings
from sandboxctl.connection import Target, cluster_command
from sandboxctl.install.api import api_flags
from sandboxctl.install.manifests import IMAGE, NAMESPACE, Install, crds
from sandboxctl.install.proxies import AUTH_FLAGS
from sandboxctl.install.uninstall import Uninstaller
from sandboxctl.output import emit, output_option

_namespaced_option = click.option(
    "--namespaced", is_flag=True, help="A controller for the namespace of -n alone, with Roles."
)


@cluster_command()
@click.option("--crds", "only_crds", is_flag=True, help="Print only the CRDs.")
@click.option("--image", default=IMAGE, show_default=True, help="Of our own programs.")
@click.option(
    "--runtime-image", default=RUNTIME_IMAGE, show_default=True, help="For the short form."
)
@click.option(
    "--image-pull-secret",
    "pull_secrets",
    multiple=True,
    metavar="NAME",
    help="For both images. Repeat it for more.",
)
@click.option(
    "--dedicated-namespaces", is_flag=True, help="Let a short form have its own namespace."
)
@click.option(
    "--router-auth",
    type=click.Choice(list(AUTH_FLAGS)),
    default=DEFAULT_AUTHZ_MODE,
    show_default=True,
    help="Who may reach sandboxes through the router.",
)
@click.option(
    "--router-flag", "router_flags", multiple=True, metavar="--NAME=VALUE", help="Pass it on."
)
@click.option("--no-router", is_flag=True, help="Leave the router out.")
@click.option("--audit", is_flag=True, help="Have the router log commands, and measure usage.")
@click.option("--api", is_flag=True, help="Have the router serve the E2B API. Implies --audit.")
@click.option(
    "--api-domain", default="", metavar="DOMAIN", help="Whose wildcard leads to that API."
)
@click.option(
    "--api-ingress-class", default="", metavar="NAME", help="Add an Ingress of this class."
)
@click.option("--api-gateway", default="", metavar="NAMESPACE/NAME", help="Add an HTTPRoute on it.")
@click.option("--egress", is_flag=True, help="Add the egress gateway.")
@click.option(
    "--egress-flag", "egress_flags", multiple=True, metavar="--NAME=VALUE", help="Pass it on."
)
@_namespaced_option
@output_option
async def manifests(
    target: Target,
    only_crds: bool,
    image: str,
    runtime_image: str,
    pull_secrets: tuple[str, ...],
    dedicated_namespaces: bool,
    router_auth: str,
    router_flags: tuple[str, ...],
    no_router: bool,
    audit: bool,
    api: bool,
    api_domain: str,
    api_ingress_class: str,
    api_gateway: str,
    egress: bool,
    egress_flags: tuple[str, ...],
    namespaced: bool,
    output: str | None,
) -> None:
    """Print the install, for `kubectl apply --server-side -f -`. It needs no cluster."""
    for name in (image, runtime_image):
        if not re.fullmatch(r"[^\s]+", name):
            raise click.UsageError(f"{name!r} cannot be the name of an image.")
    if namespaced and dedicated_namespaces:
        raise click.UsageError("Give --namespaced or --dedicated-namespaces, not both.")
    if egress_flags and not egress:
        raise click.UsageError("--egress-flag needs --egress.")
    if (audit or api) and no_router:
        raise click.UsageError("--api and --audit need the router.")
    gateway = _checked_exposure(api, api_domain, api_ingress_class, api_gateway)
    if only_crds:
        objects = crds()
    else:
        try:  # now, rather than in a pod that cannot start
            program = "controller"
            controller_flags.FLAGS["image-pull-secrets"].checked(",".join(pull_secrets))
            program = "router"
            ours = [
                *AUTH_FLAGS[router_auth],
                *["--audit"] * audit,
                *(api_flags(api_domain) if api else ()),
            ]
            read_settings(FLAGS.parse([*ours, *router_flags]).given, {})
            program = "gateway"
            gateway_settings.read_settings(gateway_settings.FLAGS.parse(egress_flags).given)
        except UsageError as error:
            raise click.UsageError(f"For the {program}: {error}") from None
        objects = replace(
            _install(target, namespaced),
            image=image,
            runtime_image=runtime_image,
            pull_secrets=pull_secrets,
            dedicated_namespaces=dedicated_namespaces,
            router_auth=None if no_router else router_auth,
            router_flags=router_flags,
            audit=audit,
            api=api,
            api_domain=api_domain,
            api_ingress_class=api_ingress_class,
            api_gateway=gateway,
            egress_flags=egress_flags if egress else None,
        ).everything()
    if output == "json":
        emit({"apiVersion": "v1", "kind": "List", "items": objects}, output)
    else:
        click.echo(to_yaml(objects), nl=False)


@cluster_command()
@_namespaced_option
@click.option("--finalizers-only", is_flag=True, help="Leave the Deployments and their RBAC.")
@click.option(
    "--delete-sandboxes",
    is_flag=True,
    help="Also delete all sandboxes, their volumes and the CRDs.",
)
@click.option("--yes", is_flag=True, help="Do not ask before deleting sandboxes.")
async def uninstall(
    target: Target, namespaced: bool, finalizers_only: bool, delete_sandboxes: bool, yes: bool
) -> None:
    """Remove our programs and our finalizers. Sandboxes and volumes stay."""
    if finalizers_only and delete_sandboxes:
        raise click.UsageError("Give --finalizers-only or --delete-sandboxes, not both.")
    install = _install(target, namespaced)
    async with target.connect() as (client, _):
        if delete_sandboxes and not yes:
            where = f"namespace {install.namespace}" if namespaced else "every namespace"
            _confirm(f"{where} of {(await client.credentials.current()).server}")
        uninstaller = Uninstaller(client, install, click.echo)
        if not finalizers_only:
            await uninstaller.remove_programs()
        await uninstaller.release_policies()
        await uninstaller.release_sandboxes()
        if delete_sandboxes:
            await uninstaller.delete_sandboxes()
        else:
            click.echo(
                "Sandboxes, their volumes, their network policies and the CRDs are untouched."
            )


def _checked_exposure(api: bool, domain: str, ingress: str, gateway: str) -> tuple[str, str] | None:
    """Returns the Gateway's namespace and name."""
    if (domain and not api) or ((ingress or gateway) and not is_object_name(domain)):
        raise click.UsageError(
            "An Ingress or a Gateway needs a valid --api-domain, and that --api."
        )
    namespace, _, name = gateway.partition("/")
    if gateway and not (is_object_name(namespace) and is_object_name(name)):
        raise click.UsageError("--api-gateway is NAMESPACE/NAME.")
    return (namespace, name) if gateway else None


def _install(target: Target, namespaced: bool) -> Install:
    if namespaced and not target.namespace:
        raise click.UsageError("--namespaced needs -n NAMESPACE.")
    return Install(target.namespace or NAMESPACE, namespaced=namespaced)


def _confirm(where: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError("--delete-sandboxes destroys data; add --yes to go ahead.")
    click.confirm(f"Delete all sandboxes and their volumes in {where}?", abort=True)
