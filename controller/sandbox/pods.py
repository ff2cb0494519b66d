"""Find, create, adopt or delete a Sandbox's one pod."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from api import Pod, Sandbox
from api.mergepatch import merge
from api.sandboxes import names
from api.sandboxes.sandbox import tracked_key
from controller import Context
from controller.sandbox.children import (
    Problem,
    create_or_find,
    patch_child,
    reported_as,
    require_ours_or_adoptable,
)
from controller.sandbox.desired import ignored_keys, metadata_patch
from controller.sandbox.events import announce
from controller.sandbox.exposure import Unconfined, conflict_with, conflicts_of
from controller.sandbox.scheduling_gate import Gate

FINISHED_REASONS = ("PodSucceeded", "PodFailed")


@dataclass(frozen=True)
class PodState:
    pod: Pod | None = None
    """The Sandbox's own."""
    stranger: bool = False
    """Someone else's pod holds the name of a suspended Sandbox."""
    undetermined: bool = False
    rivals: int = 0
    """How many pods it controls, if more than one."""
    held_back: str = ""
    """Why there is no pod yet."""
    unconfined: Unconfined | None = None
    drift_problem: Problem | None = None
    """Its labels could not be updated. It is healthy all the same."""


def has_run_its_course(sandbox: Sandbox) -> bool:
    """Finished work does not run again because its pod was cleaned up. Resuming runs it again."""
    return sandbox.status.reason("Ready") in FINISHED_REASONS and not (
        sandbox.status.reason("Ready") == "PodFailed"
        and sandbox.spec.failed_pod_policy == "Recreate"
    )


async def sync_pod(
    sandbox: Sandbox, ctx: Context, obstacle: Callable[[], str], gate: Gate, asleep: bool
) -> PodState:
    """`obstacle` says why no pod may be started or adopted now."""
    owned = ctx.cache.owned_by(sandbox, Pod)
    if len(owned) > 1:
        return PodState(undetermined=True, rivals=len(owned))
    pod = owned[0] if owned else _holder_of_name(sandbox, ctx)
    await _correct_tracked_name(sandbox, pod, ctx)
    if sandbox.suspended or asleep:
        return await _suspend(sandbox, pod, ctx)
    if not owned:
        if has_run_its_course(sandbox):
            return PodState()
        if held_back := obstacle():
            return PodState(held_back=held_back)
    try:
        pod = pod or await _create(sandbox, gate, ctx)
    except Unconfined as fault:
        return PodState(unconfined=fault)
    require_ours_or_adoptable(pod, sandbox)
    return await _reviewed(sandbox, await _keep_in_step(sandbox, pod, ctx), gate, ctx)


async def _reviewed(sandbox: Sandbox, state: PodState, gate: Gate, ctx: Context) -> PodState:
    if state.pod and not state.pod.deleting:
        try:
            with reported_as("SandboxPodUpdateFailed"):
                await gate.review(sandbox, state.pod, ctx)
        except Unconfined as fault:
            return replace(state, unconfined=fault)
    return state


def _holder_of_name(sandbox: Sandbox, ctx: Context) -> Pod | None:
    tracked = ctx.cache.get(Pod, tracked_key(sandbox))
    if tracked is not None and tracked.controller_ref is None and not sandbox.suspended:
        return tracked
    return ctx.cache.get(Pod, sandbox.key)


async def _correct_tracked_name(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> None:
    """Clients find the pod by this annotation. We write it only for a pod of another name."""
    if tracked_key(sandbox).name != (pod or sandbox).name:
        name = pod.name if pod and pod.name != sandbox.name else None
        await ctx.patch(sandbox, {"metadata": {"annotations": {names.POD_NAME: name}}})


async def _suspend(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> PodState:
    if pod is None or not pod.controlled_by(sandbox):
        return PodState(stranger=pod is not None)
    if not pod.deleting:  # it may be the pod of a wake that the cache has missed
        await ctx.require_current(sandbox)
    with reported_as("SandboxPodDeleteFailed"):
        return PodState(await ctx.delete(pod))


async def _create(sandbox: Sandbox, gate: Gate, ctx: Context) -> Pod:
    pod, spec = gate.plan(sandbox, ctx)
    with reported_as("SandboxPodCreateFailed"):
        pod = await create_or_find(pod, ctx, {"spec": spec})
    if pod.controlled_by(sandbox):
        announce(sandbox, ctx, "SandboxPodCreated", f'Created Pod "{pod.name}"')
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
            return PodState(pod, unconfined=conflict_with(sorted(added)))
    try:
        with reported_as("SandboxPodUpdateFailed"):
            return PodState(await patch_child(pod, patch, sandbox, ctx))
    except Problem as problem:
        if not pod.controlled_by(sandbox):
            raise
        return PodState(pod, drift_problem=problem)
