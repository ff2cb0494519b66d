"""A frozen pod gives back its CPU request, by a resize in place.

An annotation of the pod keeps the request. It is written before the resize down, and removed after
the resize up, so a controller that stops in between never forgets it.
"""

from dataclasses import dataclass

from api import ApiError, Conflict, Pod, Sandbox, unpack
from api.client.client import object_path
from api.core import WholePod
from api.errors import Forbidden, Invalid, NotFound, NotServed
from api.model import Json
from api.quantities import parse_quantity
from api.sandboxes.names import CPU_REQUEST
from controller import Context, Permission

RESIZE_PERMISSIONS = [Permission(Pod, "patch", subresource="resize")]

# Enough for sandboxd to thaw it promptly on a busy node.
_WHILE_FROZEN = "10m"
_REFUSALS = (Forbidden, Invalid, NotFound, NotServed)


@dataclass
class _Request:
    """A pod's state, so that each freeze costs one try."""

    lowered: bool = False
    why_kept: str = ""


async def follow_freeze(sandbox: Sandbox, pod: Pod, frozen: bool, ctx: Context) -> str:
    """Returns why its request is not as it should be. Call it again later, unless it is frozen."""
    if not frozen:
        ctx.cache.state.pop(pod, _Request)
        return await _raise_request(sandbox, pod, ctx) if CPU_REQUEST in pod.annotations else ""
    request = ctx.state(pod, _Request)
    if not (request.lowered or request.why_kept):
        request.why_kept = await _lower_request(sandbox, pod, ctx)
        request.lowered = not request.why_kept
    return request.why_kept and f"it keeps its CPU request: {request.why_kept}"


async def _lower_request(sandbox: Sandbox, pod: Pod, ctx: Context) -> str:
    whole = await ctx.fetch(WholePod, pod.key)
    if whole is None or whole.uid != pod.uid:
        raise Conflict(f"pod {pod.key} has been replaced", 409)
    name = _container_name(sandbox)
    container: Json = next((c for c in unpack(whole.spec)["containers"] if c["name"] == name), {})
    cpu = container.get("resources", {}).get("requests", {}).get("cpu", "0")
    if parse_quantity(cpu) <= parse_quantity(_WHILE_FROZEN):
        return ""
    if {"resourceName": "cpu", "restartPolicy": "RestartContainer"} in container.get(
        "resizePolicy", ()
    ):
        return "its resizePolicy would restart it"
    pod = await ctx.patch(pod, {"metadata": {"annotations": {CPU_REQUEST: cpu}}})
    try:
        await _resize(pod, name, _WHILE_FROZEN, ctx)
    except _REFUSALS as error:
        await ctx.patch(pod, {"metadata": {"annotations": {CPU_REQUEST: None}}})
        return _cause(error)
    return ""


async def _raise_request(sandbox: Sandbox, pod: Pod, ctx: Context) -> str:
    try:
        await _resize(pod, _container_name(sandbox), pod.annotations[CPU_REQUEST], ctx)
    except _REFUSALS as error:
        return f"it runs without its CPU request: {_cause(error)}"
    if (resized := await ctx.fetch(Pod, pod.key)) and resized.uid == pod.uid:
        await ctx.patch(resized, {"metadata": {"annotations": {CPU_REQUEST: None}}})
    return ""


async def _resize(pod: Pod, container: str, cpu: str, ctx: Context) -> None:
    change = {"name": container, "resources": {"requests": {"cpu": cpu}}}
    patch = {"metadata": {"uid": pod.uid}, "spec": {"containers": [change]}}
    path, by_name = f"{object_path(Pod.info, pod.key)}/resize", "strategic-merge-patch+json"
    await ctx.client.request("PATCH", path, patch, content_type=f"application/{by_name}")


def _container_name(sandbox: Sandbox) -> str:
    return str(unpack(sandbox.spec.pod_template.spec)["containers"][0]["name"])


def _cause(error: ApiError) -> str:
    unsupported = isinstance(error, NotFound | NotServed)
    return "this cluster cannot resize pods" if unsupported else error.message[:300]
