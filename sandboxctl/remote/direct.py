"""Reach a sandbox's own pod, for a user who may forward ports in their namespace alone."""

from api import Client, Key, Pod, Sandbox, SetupError, ShortSandbox
from api.sandboxes.sandbox import tracked_key
from controller import Permission
from controller.process.preflight import check_permissions
from sandboxctl.archives.requests import keep_awake, running_part
from sandboxctl.remote.failures import Refused
from sandboxctl.waiting import wait_for, wait_until_ready

_FORWARDING = [Permission(Pod, "list"), Permission(Pod, "get", "create", subresource="portforward")]
_WAKE_SECONDS = 120


async def may_forward(client: Client, namespace: str) -> bool:
    try:
        await check_permissions(client, _FORWARDING, namespace)
    except SetupError:
        return False
    return True


async def serving_pod(client: Client, named: Sandbox | ShortSandbox) -> Key:
    """Wakes an idle sandbox, as the router would."""
    sandbox = await running_part(client, named)
    if sandbox.spec.operating_mode == "Suspended":
        suspended = Refused(f"The sandbox is suspended: {sandbox.name}", "Suspended")
        raise suspended.explained(named.key)
    activity = await keep_awake(client, sandbox, 0)
    if activity and not (activity.awake or activity.status.held):
        # Until then, the Sandbox's Ready may still be that of the pod which is going.
        await wait_for(client, activity, lambda now: now.awake, _WAKE_SECONDS, "woken")
        sandbox = await client.get(Sandbox, sandbox.key)
    return tracked_key(await wait_until_ready(client, sandbox, _WAKE_SECONDS))
