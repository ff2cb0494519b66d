"""Reconcile a Sandbox: volumes, pod, Service, then status."""

from datetime import timedelta

from api import NetworkPolicy, PersistentVolumeClaim, Pod, Sandbox, Service
from api.mergepatch import changes, pruned
from api.sandboxes import names
from api.sandboxes.hibernation import UnreadableRecord
from api.sandboxes.sandbox import SandboxStatus
from controller import (
    Context,
    Controller,
    Manager,
    Permission,
    ReconcileError,
    RetryError,
    TerminalError,
)
from controller.sandbox.events import record_changes, record_event
from controller.sandbox.hibernation import record_in_force
from controller.sandbox.pods import PodState, replace_if_failed, sync_pod
from controller.sandbox.priority import deferral_for, priority_of
from controller.sandbox.scheduling_gate import SchedulingGate
from controller.sandbox.service import delete_service, sync_service
from controller.sandbox.status import Observed, expired_status, status_of
from controller.sandbox.volumes import disown_retained_volumes, sync_volumes
from controller.sandbox.watches import watches
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.templates.isolation import isolating_policies, missing_isolation
from informers import Change

_RECHECK_HELD_BACK = timedelta(seconds=10)


class _PodSpecEdited:
    """A Sandbox's state, until an event has said when the edit will apply."""


class SandboxReconciler:
    """Runs at most one pod for each Sandbox, and none before its volumes and isolation exist."""

    def __init__(self, settings: Settings, manager: Manager) -> None:
        self._settings = settings
        self._manager = manager
        self._gate = SchedulingGate(settings)
        manager.cache.track(Sandbox).subscribe(self._note_pod_spec_edit)

    def controller(self) -> Controller[Sandbox]:
        return Controller(
            Sandbox,
            self.reconcile,
            owns=[Pod, Service, PersistentVolumeClaim],
            watches=watches(self._settings),
            permissions=[Permission(Sandbox, "patch", "delete")],
            workers=self._settings.sandbox_workers,
            sharded=True,
            priority=priority_of,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
            events=self._settings.sandbox_events,
        )

    async def reconcile(self, sandbox: Sandbox, ctx: Context) -> None:
        tracer, deadline = self._settings.tracer, sandbox.spec.shutdown_time
        with tracer.span("ReconcileSandbox", sandbox, _span_attributes(sandbox)):
            if deadline and ctx.now >= deadline:
                await _expire(sandbox, ctx)
                return
            if deadline:
                ctx.wake_at(deadline)
            trace = changes(sandbox.annotations, {names.TRACE_CONTEXT: tracer.context_for(sandbox)})
            await ctx.patch(sandbox, pruned({"metadata": {"annotations": trace}}))
            await self._maintain(sandbox, ctx)

    async def _maintain(self, sandbox: Sandbox, ctx: Context) -> None:
        found = await self._sync_children(sandbox, ctx)
        status = status_of(sandbox, found, self._settings.cluster_domain, ctx.now)
        pod = found.pods.pod
        if (seconds := deferral_for(sandbox, status, pod)) is None or not ctx.defer(seconds):
            if status.is_true("Ready") and not ctx.writes.versions:
                ctx.ignore_own_writes()  # nothing follows from saying so
            record_changes(
                sandbox, await ctx.set_status(sandbox, status, if_unchanged=True), pod, ctx
            )
        elif seconds and pod and not pod.spec.scheduling_gates:
            ctx.ignore_own_writes()  # the next news is the pod's
        edited = ctx.cache.state.pop(sandbox, _PodSpecEdited)
        if edited and pod and not pod.deleting and sandbox.status.pod_ips:
            record_event(sandbox, ctx, "PodSpecPending", "The edit will apply to the next Pod")
        if found.pods.held_back:  # what it waits for may be outside the cache's label filter
            ctx.wake_at(ctx.now + _RECHECK_HELD_BACK)
        if found.pods.unmet_policy and not pod:
            ctx.wake_at(ctx.now + timedelta(seconds=found.pods.unmet_policy.recheck_seconds))
        if pod:
            await replace_if_failed(sandbox, pod, ctx)
        # The status has them all, in one write. The framework reports one, and retries if it may.
        if errors := [*found.errors, *filter(None, [found.pods.label_error])]:
            raise next((error for error in errors if isinstance(error, RetryError)), errors[0])

    async def _sync_children(self, sandbox: Sandbox, ctx: Context) -> Observed:
        """A failure of one kind of child does not stop the next."""
        errors: list[ReconcileError] = []
        span = self._settings.tracer.span
        try:
            record = record_in_force(sandbox, ctx.cache)
        except UnreadableRecord as error:
            unreadable = TerminalError("InvalidConfiguration", str(error))
            return Observed(PodState(undetermined=True), None, (unreadable,))
        try:
            with span("reconcilePVCs"):
                volumes_lack = await sync_volumes(sandbox, ctx, record)
        except ReconcileError as error:
            errors.append(error)
            volumes_lack = "a volume was refused"

        async def obstacle() -> str:
            return volumes_lack or await self._missing_isolation(sandbox, ctx)

        try:
            with span("reconcilePod"):
                pods = await sync_pod(sandbox, ctx, obstacle, self._gate, record.hibernating)
        except ReconcileError as error:
            errors.append(error)
            pods = PodState(undetermined=True)
        try:
            has_service = None if pods.duplicates else await sync_service(sandbox, pods.pod, ctx)
        except ReconcileError as error:
            errors.append(error)
            has_service = None
        return Observed(pods, has_service, tuple(errors), record)

    async def _missing_isolation(self, sandbox: Sandbox, ctx: Context) -> str:
        """The leader lets a NetworkPolicy go if it finds no Sandbox that needs it.

        Another replica's cache may not show that yet, so it reads the NetworkPolicy live. Either
        this read finds it going, or the leader's search, which is later, finds this Sandbox.
        """
        if not self._manager.working.is_set():
            for policy in isolating_policies(sandbox, ctx.cache):
                await ctx.fetch(NetworkPolicy, policy.key)
        return missing_isolation(sandbox, ctx.cache, self._settings)

    def _note_pod_spec_edit(self, change: Change[Sandbox]) -> None:
        old, new = change.old, change.new
        edited = old and new and old.spec.pod_template.spec != new.spec.pod_template.spec
        # By the time that a standby leads, the pod may be long replaced.
        if new and edited and self._manager.reconciles(Sandbox, new.key):
            self._manager.cache.state.of(new, _PodSpecEdited)


async def _expire(sandbox: Sandbox, ctx: Context) -> None:
    # The status goes first: clients must learn why before anything disappears. Its version check
    # also proves that the deadline was not just postponed.
    marked = await ctx.set_status(sandbox, expired_status(sandbox, ctx.now), if_unchanged=True)
    if sandbox.status.reason("Ready") != "SandboxExpired":
        if sandbox.spec.shutdown_policy == "Retain":
            record_event(sandbox, ctx, "SandboxExpired", "Sandbox has expired")
    elif ctx.cache.owned_by(sandbox, Pod) and await ctx.fetch(Sandbox, sandbox.key) != marked:
        return
    for pod in ctx.cache.owned_by(sandbox, Pod):
        await ctx.delete(pod)
    await delete_service(sandbox, ctx)
    await disown_retained_volumes(sandbox, ctx)
    if sandbox.spec.shutdown_policy == "Delete":
        await ctx.delete_if_unchanged(marked)
    else:
        await ctx.set_status(
            marked, SandboxStatus(conditions=marked.status.conditions), if_unchanged=True
        )


def _span_attributes(sandbox: Sandbox) -> dict[str, str]:
    return {
        "sandbox.name": sandbox.name,
        "sandbox.namespace": sandbox.namespace,
        names.CREATED_BY: names.known_creator(sandbox.labels.get(names.CREATED_BY)),
    }
