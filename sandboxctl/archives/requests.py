"""Ask the controller to archive a sandbox, or to wake one."""

import contextlib

from api import Client, Conflict, Key, NotServed, Sandbox, SandboxActivity, SetupError, ShortSandbox
from api.clock import later, micro_time, time_span, utc_now
from api.sandboxes import names
from api.sandboxes.hibernation import is_held, readable_record_of
from sandboxctl.output import printable
from sandboxctl.wait import wait_for

_ATTEMPTS = 10


async def running_part(client: Client, sandbox: Sandbox | ShortSandbox) -> Sandbox:
    """The Sandbox that has the pod, given a short form or a placeholder for it."""
    if isinstance(sandbox, ShortSandbox):
        return await client.get(Sandbox, sandbox.sandbox_key)
    elsewhere = sandbox.annotations.get(names.RUNS_IN)
    return await client.get(Sandbox, Key(elsewhere, sandbox.name)) if elsewhere else sandbox


async def keep_awake(
    client: Client, sandbox: Sandbox, seconds: float, *, shortening: bool = False
) -> SandboxActivity | None:
    """None if idleness does nothing to it."""
    for _ in range(_ATTEMPTS):
        try:
            activity = await client.find(SandboxActivity, sandbox.key)
        except NotServed:
            return None
        if activity is None or not activity.controlled_by(sandbox):
            return None
        with contextlib.suppress(Conflict):
            version = activity.metadata.resource_version
            until = {"activeUntil": micro_time(later(utc_now(), time_span(seconds)))}
            patch = {"spec": until} if shortening else activity.report(utc_now(), seconds)
            return await client.patch(SandboxActivity, sandbox.key, patch, if_version=version)
    raise SetupError(f"sandboxactivity/{sandbox.name} keeps changing", "Try again.")


async def request_archive(client: Client, sandbox: Sandbox, seconds: float) -> Sandbox:
    """Return it as it was when the archive had been verified."""
    before = readable_record_of(sandbox)
    request = {"uid": sandbox.uid, "annotations": {names.ARCHIVE_REQUESTED: micro_time(utc_now())}}
    asked = await client.patch(Sandbox, sandbox.key, {"metadata": request})
    try:
        done = await wait_for(client, asked, _is_done, seconds, "archived")
    except SetupError as error:
        raise SetupError(error.cause, "The request stands: see `sandboxctl status`.") from None
    after = readable_record_of(done)
    if after.failure is None:
        return done
    remedy = "Its volumes are as they were."
    if not after.hibernating:
        remedy = "It was not stopped."
        if "exceeded quota" in after.failure.message:
            remedy += " Suspend it first, to make room for the archiver pod."
    elif not (before.hibernating or is_held(sandbox, utc_now())):
        await keep_awake(client, sandbox, 0)
        remedy = "Its pod was stopped, and a new one is starting on the same volumes."
    cause = printable(f"{sandbox.name}: {after.failure}")
    raise SetupError(cause, f"{remedy} See docs/hibernation.md.")


def _is_done(sandbox: Sandbox) -> bool:
    return names.ARCHIVE_REQUESTED not in sandbox.annotations
