"""Whether this cluster lets the controller do all that it can, and if not, why."""

from collections.abc import Iterable
from dataclasses import replace

from api import Client, Resource, SandboxActivity, Service, SetupError
from api.rbac import Permission
from api.sandboxes import ADDED_KINDS
from controller.builtin import MISSING_CRD_REMEDY, add_sandbox_controllers
from controller.cluster_ranges import RangeSource
from controller.enforcement.monitor import MONITOR_PERMISSIONS
from controller.hibernation.reconciler import ACTIVITY_PERMISSIONS
from controller.process import preflight
from controller.runtime.manager import Manager
from controller.settings import Settings


async def why_no_policies(client: Client, settings: Settings, namespace: str | None) -> str:
    """Empty if it does. An install that kept the original's CRDs or RBAC does not."""
    trial = Manager()  # never run: it only collects what the controllers declare
    add_sandbox_controllers(trial, replace(settings, policies=True, dedicated_namespaces=False))
    return await what_is_lacking(client, ADDED_KINDS, trial.permissions(), namespace)


async def why_no_hibernation(client: Client, namespace: str | None) -> str:
    return await what_is_lacking(client, [SandboxActivity], ACTIVITY_PERMISSIONS, namespace)


async def why_unreadable(client: Client, source: RangeSource) -> str:
    return await what_is_lacking(
        client, [source], [Permission(source, "get", "list", "watch")], None
    )


async def why_no_sandbox_dns(client: Client, namespace: str) -> str:
    return await what_is_lacking(client, [], [Permission(Service, "list", "watch")], namespace)


async def why_no_network_check(client: Client, namespace: str) -> str:
    return await what_is_lacking(client, [], MONITOR_PERMISSIONS, namespace)


async def what_is_lacking(
    client: Client,
    kinds: Iterable[type[Resource]],
    permissions: Iterable[Permission],
    namespace: str | None,
) -> str:
    with preflight.starting_up():
        try:
            await preflight.check_kinds(client, kinds, MISSING_CRD_REMEDY)
            await preflight.check_permissions(client, permissions, namespace)
        except SetupError as error:
            return error.cause
    return ""
