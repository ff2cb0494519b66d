"""Whether this cluster lets the controller serve the short form and policies."""

from dataclasses import replace

from api import Client, SetupError
from api.sandboxes import ADDED_KINDS
from controller.builtin import MISSING_CRD_REMEDY, add_sandbox_controllers
from controller.runtime import preflight
from controller.runtime.manager import Manager
from controller.settings import Settings


async def why_no_policies(client: Client, settings: Settings, namespace: str | None) -> str:
    """Empty if it does. An install that kept the original's CRDs or RBAC does not."""
    trial = Manager()  # never run: it only collects what the controllers declare
    add_sandbox_controllers(trial, replace(settings, policies=True, dedicated_namespaces=False))
    with preflight.starting_up():
        try:
            await preflight.check_kinds(client, ADDED_KINDS, MISSING_CRD_REMEDY)
            await preflight.check_permissions(client, trial.permissions(), namespace)
        except SetupError as error:
            return error.cause
    return ""
