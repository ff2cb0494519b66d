"""One pass over a Sandbox: volumes, pod, Service, then status."""

from collections.abc import Callable
from datetime import timedelta

from api import PersistentVolumeClaim, Pod, Sandbox, Service
from api.mergepatch import changes, pruned
from api.sandboxes import names
from api.sandboxes.hibernation import UnreadableRecord
from api.sandboxes.sandbox import SandboxStatus
from controller import Context, Controller, Permission, RetryError, TerminalError
from controller.sandbox.children import Problem
from controller.sandbox.events import announce, announce_changes
from controller.sandbox.hibernation import record_in_force
from controller.sandbox.pods import PodState, sync_pod
from controller.sandbox.priority import deferral_for, priority_of
from controller.sandbox.restarts import Restarts
from controller.sandbox.scheduling_gate import Gate
from controller.sandbox.service import delete_service, sync_service
from controller.sandbox.status import Findings, expired_status, status_of
from controller.sandbox.volumes import disown_retained_volumes, sync_volumes
from controller.sandbox.watches import watches
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.templates.isolation import missing_isolation
from informers import Change, Informer

_RECHECK_HELD_BACK = timedelta(seconds=10)


class SandboxReconciler:
    def __init__(
        self, settings: Settings, sandboxes: Informer[Sandbox], is_leading: Callable[[], bool]
    ) -> None:
        self._settings = settings
        self._is_leading = is_leading
        self._restarts = Restarts()
        self._gate = Gate(settings)
        self._pod_spec_edited: set[str] = set()
        sandboxes.subscribe(self._note_pod_spec_edit)

    def controller(self) -> Controller[Sandbox]:
        return Controller(
            Sandbox,
            self.reconcile,
            owns=[Pod, Service, PersistentVolumeClaim],
            watches=watches(self._settings),
            permissions=[Permission(Sandbox, "patch", "delete")],
            workers=self._settings.sandbox_workers,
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
            stamp = changes(sandbox.annotations, {names.TRACE_CONTEXT: tracer.context_for(sandbox)})
            await ctx.patch(sandbox, pruned({"metadata": {"annotations": stamp}}))
            await self._maintain(sandbox, ctx)

    async def _maintain(self, sandbox: Sandbox, ctx: Context) -> None:
        found = await self._sync_children(sandbox, ctx)
        status = status_of(sandbox, found, self._settings.cluster_domain, ctx.now)
        pod = found.pods.pod
        if (patience := deferral_for(sandbox, status, pod)) is None or not ctx.defer(patience):
            announce_changes(sandbox, await ctx.set_status(sandbox, status), pod, ctx)
        if sandbox.uid in self._pod_spec_edited:
            self._pod_spec_edited.discard(sandbox.uid)
            if pod and not pod.deleting and sandbox.status.pod_ips:
                announce(sandbox, ctx, "PodSpecPending", "The edit will apply to the next Pod")
        if found.pods.held_back:  # what it waits for may be outside the cache's label filter
            ctx.wake_at(ctx.now + _RECHECK_HELD_BACK)
        if found.pods.unconfined and not pod:
            ctx.wake_at(ctx.now + timedelta(seconds=LONGEST_BACKOFF_SECONDS))
        if pod:
            await self._restarts.replace_if_failed(sandbox, pod, ctx)
        _raise_for([*found.problems, *filter(None, [found.pods.drift_problem])])

    async def _sync_children(self, sandbox: Sandbox, ctx: Context) -> Findings:
        """A failure of one kind of child does not stop the next."""
        problems, span = [], self._settings.tracer.span
        try:
            record = record_in_force(sandbox, ctx.cache)
        except UnreadableRecord as error:
            unreadable = Problem(str(error), "InvalidConfiguration", permanent=True)
            return Findings(PodState(undetermined=True), None, (unreadable,))
        try:
            with span("reconcilePVCs"):
                volumes_lack = await sync_volumes(sandbox, ctx, record)
        except Problem as problem:
            problems.append(problem)
            volumes_lack = "a volume was refused"

        def obstacle() -> str:
            return volumes_lack or missing_isolation(sandbox, ctx.cache, self._settings)

        try:
            with span("reconcilePod"):
                pods = await sync_pod(sandbox, ctx, obstacle, self._gate, record.hibernating)
        except Problem as problem:
            problems.append(problem)
            pods = PodState(undetermined=True)
        try:
            has_service = None if pods.rivals else await sync_service(sandbox, pods.pod, ctx)
        except Problem as problem:
            problems.append(problem)
            has_service = None
        return Findings(pods, has_service, tuple(problems), record)

    def _note_pod_spec_edit(self, change: Change[Sandbox]) -> None:
        if not self._is_leading():  # the leader announces it, and the pod may be long replaced
            return
        old, new = change.old, change.new
        if old and not new:
            self._pod_spec_edited.discard(old.uid)
        elif old and new and old.spec.pod_template.spec != new.spec.pod_template.spec:
            self._pod_spec_edited.add(new.uid)


async def _expire(sandbox: Sandbox, ctx: Context) -> None:
    # The status goes first: clients must learn why before anything disappears. Its version check
    # also proves that the deadline was not just postponed.
    marked = await ctx.set_status(sandbox, expired_status(sandbox, ctx.now))
    if sandbox.status.reason("Ready") != "SandboxExpired":
        if sandbox.spec.shutdown_policy == "Retain":
            announce(sandbox, ctx, "SandboxExpired", "Sandbox has expired")
    elif ctx.cache.owned_by(sandbox, Pod) and await ctx.fetch(Sandbox, sandbox.key) != marked:
        return
    for pod in ctx.cache.owned_by(sandbox, Pod):
        await ctx.delete(pod)
    await delete_service(sandbox, ctx)
    await disown_retained_volumes(sandbox, ctx)
    if sandbox.spec.shutdown_policy == "Delete":
        await ctx.delete_if_unchanged(marked)
    else:
        await ctx.set_status(marked, SandboxStatus(conditions=marked.status.conditions))


def _raise_for(problems: list[Problem]) -> None:
    passing = [problem for problem in problems if not problem.permanent]
    if passing:
        raise RetryError(passing[0].event, str(passing[0]))
    if problems:
        raise TerminalError(problems[0].event, str(problems[0]))


def _span_attributes(sandbox: Sandbox) -> dict[str, str]:
    return {
        "sandbox.name": sandbox.name,
        "sandbox.namespace": sandbox.namespace,
        names.CREATED_BY: names.known_creator(sandbox.labels.get(names.CREATED_BY)),
    }
