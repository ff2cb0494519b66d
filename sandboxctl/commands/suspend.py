"""`suspend` and `resume`."""

import click

from api import (
    Forbidden,
    Sandbox,
    SandboxClaim,
    SetupError,
    ShortSandbox,
    unpack,
)
from api.clock import utc_now
from api.core import WholePod
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVED, IDLE
from api.sandboxes.images import WORKSPACE
from api.sandboxes.sandbox import tracked_key
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod
from dataplane.router.e2b.records import Held, is_id_in
from sandboxctl.archives.requests import keep_awake, running_part
from sandboxctl.connection import Session, Target, cluster_command
from sandboxctl.options import (
    served_name,
    waiting_options,
)
from sandboxctl.output import output_option, printable
from sandboxctl.report import report
from sandboxctl.resolve import in_charge_of, reference, resolve_sandbox
from sandboxctl.wait import wait_for, wait_until_ready

discard_option = click.option(
    "--discard-files", is_flag=True, help="Even if no volume holds its workspace."
)


@cluster_command()
@served_name
@discard_option
@waiting_options
@output_option
async def suspend(
    target: Target, name: str, discard_files: bool, wait: bool, timeout: float, output: str | None
) -> None:
    """Stop the pod of a claim or sandbox. Volumes are kept; memory and other files are not."""
    async with target.connect(Sandbox) as session:
        named = await resolve_sandbox(session, name)
        if not discard_files:
            await require_lasting_workspace(session, named)
        sandbox = await _set_mode(session, named, "Suspended", timeout)
        if wait:
            await wait_for(session.client, sandbox, _is_stopped, timeout, "suspended")
        await report(session, sandbox, "suspended" if wait else "is suspending", output)


@cluster_command()
@served_name
@waiting_options
@output_option
async def resume(target: Target, name: str, wait: bool, timeout: float, output: str | None) -> None:
    """Start a suspended, idle or archived claim or sandbox again, with its files."""
    async with target.connect(Sandbox) as session:
        await _require_unpaused(session, named := await resolve_sandbox(session, name))
        sandbox = await _set_mode(session, named, "Running", timeout)
        if sandbox.status.reason("Ready") in (IDLE, ARCHIVED):
            await keep_awake(session.client, await running_part(session.client, sandbox), 0)
        if wait:
            await wait_until_ready(session.client, sandbox, timeout)
        await report(session, sandbox, "resumed" if wait else "is resuming", output)


async def _require_unpaused(session: Session, named: Sandbox | ShortSandbox) -> None:
    """Only the E2B API can end its own pause, since that also sets a new deadline."""
    if (key := named.controller_key(SandboxClaim)) and is_id_in(key):
        held = Held.of(await session.client.find(SandboxClaim, key), utc_now())
        if held and held.record.paused:
            cause = f"claim/{key.name} was paused through the E2B API"
            raise SetupError(cause, "Resume it with that SDK's connect().")


async def _set_mode(
    session: Session, named: Sandbox | ShortSandbox, mode: str, timeout: float
) -> Sandbox | ShortSandbox:
    found = await in_charge_of(session, named)
    # With the UID, so that a successor of the same name is left alone.
    patch = {"metadata": {"uid": found.uid}, "spec": {"operatingMode": mode}}
    try:
        return await session.client.patch(type(found), found.key, patch)
    except Forbidden:
        if (claim_key := found.controller_key(SandboxClaim)) is None or not found.controller_ref:
            raise
    request = {"uid": found.controller_ref.uid, "annotations": {names.REQUESTED_MODE: mode}}
    asked = await session.client.patch(SandboxClaim, claim_key, {"metadata": request})
    await wait_for(session.client, asked, _has_no_request, timeout, "seen by the controller")
    return await session.client.get(Sandbox, found.key)


def _has_no_request(claim: SandboxClaim) -> bool:
    return names.REQUESTED_MODE not in claim.annotations


def _is_stopped(sandbox: Sandbox | ShortSandbox) -> bool:
    return sandbox.status.is_true("Suspended") or sandbox.status.reason("Ready") == "SandboxExpired"


async def require_lasting_workspace(session: Session, named: Sandbox | ShortSandbox) -> None:
    """Keep `suspend` and `archive` from discarding a workspace that is on no volume."""
    found = await in_charge_of(session, named)
    if isinstance(found, ShortSandbox):  # its pod may be in a namespace that we may not read
        lasts, workspace = bool(found.spec.storage) or found.status.is_true("Suspended"), WORKSPACE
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
