"""Keep `suspend` and `archive` from discarding a workspace that is on no volume."""

import click

from api import Forbidden, Sandbox, SetupError, ShortSandbox, unpack
from api.core import WholePod
from api.sandboxes.images import WORKSPACE
from api.sandboxes.sandbox import tracked_key
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod
from sandboxctl.connection import Session
from sandboxctl.output import printable
from sandboxctl.resolve import in_charge_of, reference

discard_option = click.option(
    "--discard-files", is_flag=True, help="Even if no volume holds its workspace."
)


async def require_lasting_workspace(session: Session, named: Sandbox | ShortSandbox) -> None:
    found = await in_charge_of(session, named)
    if isinstance(found, ShortSandbox):  # its pod may be in a namespace that we may not read
        lasts, workspace = bool(found.spec.storage) or found.status.holds("Suspended"), WORKSPACE
    else:
        lasts, workspace = await _outlives_its_pod(session, found), workspace_of(found)
    if not lasts:
        raise SetupError(
            printable(f"no volume holds {workspace} of {reference(found)}, so it would be lost"),
            "Copy the files out with `sandboxctl cp`, or give --discard-files.",
        )


async def _outlives_its_pod(session: Session, sandbox: Sandbox) -> bool:
    """By the pod, which lacks a mount that the template gained later."""
    try:
        pod = await session.client.find(WholePod, tracked_key(sandbox))
    except Forbidden:
        return workspace_outlives_pod(sandbox)
    return pod is None or pod.deleting or workspace_outlives_pod(sandbox, unpack(pod.spec))
