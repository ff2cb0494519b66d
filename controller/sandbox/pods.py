"""Find, create, adopt, replace or delete a Sandbox's one pod."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from api import Pod, Sandbox
from api.clock import EARLIEST
from api.mergepatch import merge
from api.sandboxes import names
from api.sandboxes.restarts import why_it_went
from api.sandboxes.sandbox import is_service_name, is_unclaimed, tracked_key
from controller import Context, ReconcileError, WaitingError, compat
from controller.podsecurity.pod_names import stem_of
from controller.podsecurity.runtime import is_ready_once_listening
from controller.sandbox.children import (
    child_errors,
    create_or_find,
    patch_child,
    require_ours_or_adoptable,
)
from controller.sandbox.desired import ignored_keys, metadata_patch
from controller.sandbox.events import record_event
from controller.sandbox.exposure import conflict_with, conflicts_of
from controller.sandbox.scheduling_gate import SchedulingGate
from workqueue import Backoff

FINISHED_REASONS = ("PodSucceeded", "PodFailed")

_RESTART_BACKOFF = Backoff(first=5, longest=300)
_FORGIVEN_AFTER = timedelta(minutes=10)


@dataclass(frozen=True)
class PodState:
    pod: Pod | None = None
    """The Sandbox's own."""
    foreign: bool = False
    """Someone else's pod holds the name of a suspended Sandbox."""
    undetermined: bool = False
    duplicates: int = 0
    """How many pods it controls, if more than one."""
    held_back: str = ""
    """Why there is no pod yet."""
    unmet_policy: WaitingError | None = None
    """Why the pod is not as its policy says."""
    label_error: ReconcileError | None = None
    """Its labels could not be updated. It is healthy all the same."""


def has_finished(sandbox: Sandbox) -> bool:
    """Finished work does not run again because its pod was cleaned up. Resuming runs it again."""
    return sandbox.status.reason("Ready") in FINISHED_REASONS and not (
        sandbox.status.reason("Ready") == "PodFailed"
        and sandbox.spec.failed_pod_policy == "Recreate"
    )


async def sync_pod(
    sandbox: Sandbox,
    ctx: Context,
    obstacle: Callable[[], Awaitable[str]],
    gate: SchedulingGate,
    hibernating: bool,
) -> PodState:
    """`obstacle` says why no pod may be started or adopted now."""
    owned = ctx.cache.owned_by(sandbox, Pod)
    if len(owned) > 1:
        return PodState(undetermined=True, duplicates=len(owned))
    pod = owned[0] if owned else compat.annotated_pod(sandbox, ctx.cache)
    name = gate.pod_name(sandbox)
    pod = pod or ctx.cache.get(Pod, sandbox.key)
    if pod is None and name != sandbox.name:
        pod = _pod_of_a_namesake(sandbox, ctx)
    if pod and (owned or pod.controller_ref is None):
        name = pod.name
    await _record_pod_name(sandbox, name, ctx)
    if sandbox.suspended or hibernating:
        ctx.state(sandbox, _LastPod).why_gone = ""
        return await _suspend(sandbox, pod, ctx)
    if owned and owned[0].uid == sandbox.annotations.get(names.OUTDATED_POD):
        ctx.state(sandbox, _LastPod).why_gone = "had an earlier version of its template"
        return await _suspend(sandbox, owned[0], ctx)
    _note_loss(sandbox, owned[0] if owned else None, ctx)
    if not owned:
        if has_finished(sandbox):
            return PodState()
        if held_back := await obstacle():
            return PodState(held_back=held_back)
    try:
        pod = pod or await _create(sandbox, gate, ctx)
    except WaitingError as error:
        return PodState(unmet_policy=error)
    require_ours_or_adoptable(pod, sandbox)
    return await _reviewed(sandbox, await _keep_in_step(sandbox, pod, ctx), gate, ctx)


@dataclass
class _LastPod:
    """A Sandbox's state, from when a pod that had run begins to go until the next is created."""

    why_gone: str | None = None
    """Empty if it was suspended, which is no news to anyone."""


def _note_loss(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> None:
    if pod and not (pod.deleting or pod.ended):
        ctx.cache.state.pop(sandbox, _LastPod)
    elif sandbox.status.pod_ips and not is_unclaimed(sandbox):
        last = ctx.state(sandbox, _LastPod)
        if last.why_gone is None and sandbox.status.reason("Suspended") != "PodTerminating":
            last.why_gone = why_it_went(pod) if pod else "was deleted"


def _pod_of_a_namesake(sandbox: Sandbox, ctx: Context) -> Pod | None:
    """An earlier Sandbox of this name had the same volumes. Its pod's name has its own UID."""
    wanted = (sandbox.namespace, stem_of(sandbox), names.name_hash(sandbox.name))
    return next(iter(ctx.cache.lookup(Pod, _by_stem, wanted)), None)


def _by_stem(pod: Pod) -> list[Hashable]:
    return [(pod.namespace, pod.name.rsplit("-", 2)[0], pod.labels.get(names.NAME_HASH))]


async def _record_pod_name(sandbox: Sandbox, name: str, ctx: Context) -> None:
    """Clients find the pod by it. We write it only for a pod of another name."""
    if tracked_key(sandbox).name != name:
        recorded = name if name != sandbox.name else None
        await ctx.patch(sandbox, {"metadata": {"annotations": {names.POD_NAME: recorded}}})


async def _reviewed(
    sandbox: Sandbox, state: PodState, gate: SchedulingGate, ctx: Context
) -> PodState:
    if state.pod and not state.pod.deleting:
        try:
            with child_errors("SandboxPodUpdateFailed"):
                await gate.review(sandbox, state.pod, ctx)
        except WaitingError as error:
            return replace(state, unmet_policy=error)
    return state


async def _suspend(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> PodState:
    if pod is None or not pod.controlled_by(sandbox):
        return PodState(foreign=pod is not None)
    if not pod.deleting:  # it may be the pod of a wake that the cache has missed
        await ctx.require_current(sandbox)
    with child_errors("SandboxPodDeleteFailed"):
        return PodState(await ctx.delete(pod))


async def _create(sandbox: Sandbox, gate: SchedulingGate, ctx: Context) -> Pod:
    pod, spec = gate.plan(sandbox, ctx)
    annotations = dict(pod.annotations)
    if (last := ctx.cache.state.find(sandbox, _LastPod)) and last.why_gone:
        annotations[names.REPLACES] = last.why_gone
    if is_ready_once_listening(
        spec, gate.runtime_image
    ):  # the router then need not wait a second for the probe
        annotations[names.READY_ONCE_LISTENING] = "true"
    pod = pod.replace(metadata=pod.metadata.replace(annotations=annotations))
    if pod.name != sandbox.name and is_service_name(sandbox.name):
        spec.setdefault("hostname", sandbox.name)
    with child_errors("SandboxPodCreateFailed"):
        pod = await create_or_find(pod, ctx, {"spec": spec})
    if pod.controlled_by(sandbox):
        record_event(sandbox, ctx, "SandboxPodCreated", f'Created Pod "{pod.name}"')
        if ignored := ignored_keys(sandbox):
            ctx.warn(sandbox, "ReservedKeysIgnored", f"Not copied to the Pod: {', '.join(ignored)}")
    return pod


async def _keep_in_step(sandbox: Sandbox, pod: Pod, ctx: Context) -> PodState:
    if pod.deleting:
        if pod.controlled_by(sandbox):
            return PodState(pod)
        return PodState(held_back=f'waiting for pod "{pod.name}" to be deleted')
    patch = metadata_patch(sandbox, pod)
    if pod.controlled_by(sandbox) and (labels := patch.get("metadata", {}).get("labels")):
        # A claim chooses labels too, and must not choose its way under another NetworkPolicy.
        after = conflicts_of(sandbox, merge(pod.labels, labels), ctx.cache)
        if after and (added := {*after} - {*conflicts_of(sandbox, pod.labels, ctx.cache)}):
            return PodState(pod, unmet_policy=conflict_with(sorted(added)))
    try:
        with child_errors("SandboxPodUpdateFailed"):
            return PodState(await patch_child(pod, patch, sandbox, ctx))
    except ReconcileError as error:
        if not pod.controlled_by(sandbox):
            raise
        return PodState(pod, label_error=error)


@dataclass
class _Restarts:
    """A Sandbox's state. A new leader starts again from the shortest delay."""

    count: int = 0
    failed_pod_uid: str = ""
    replace_at: datetime = EARLIEST


async def replace_if_failed(sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
    """`failedPodPolicy: Recreate` replaces a failed pod, more slowly each time."""
    if sandbox.spec.failed_pod_policy != "Recreate" or pod.status.phase != "Failed" or pod.deleting:
        return
    restarts = ctx.state(sandbox, _Restarts)
    if restarts.failed_pod_uid != pod.uid:
        earlier = 0 if ctx.now - pod.created > _FORGIVEN_AFTER else restarts.count
        delay = _RESTART_BACKOFF.delay(earlier)
        restarts.count, restarts.failed_pod_uid = earlier + 1, pod.uid
        restarts.replace_at = ctx.now + timedelta(seconds=delay)
        ctx.warn(sandbox, "SandboxPodRecreateBackoff", f"Pod failed; replacing it in {delay:.0f}s")
    if ctx.now < restarts.replace_at:
        ctx.wake_at(restarts.replace_at)
    else:
        await ctx.delete(pod)
