"""The shell around `next_action`: observe, perform the action, and repeat."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime

from api import (
    Forbidden,
    Invalid,
    Key,
    NamespaceTerminating,
    PersistentVolumeClaim,
    Pod,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
    ShortSandbox,
    unpack,
)
from api.clock import micro_time
from api.model import Json
from api.sandboxes import names
from api.sandboxes.activity import State
from api.sandboxes.hibernation import ARCHIVER_ACCOUNT, Failure, Job, Record
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import volume_key
from api.sandboxes.short_form import short_form_of
from controller import Cache, Context
from controller.hibernation import desired, guards, plan, records
from controller.hibernation.observed import Observed
from controller.hibernation.records import Outcome
from controller.hibernation.status import message_changes_at, state_of, status_of
from controller.hibernation.watches import by_archive, by_archived_sandbox, by_unawaited_job
from controller.podsecurity.sandbox_policy import policy_of
from controller.settings import Settings

# Far more than a reconcile needs. It stops a mistake in the plan from holding the event loop.
_MOST_ACTIONS = 30
# For the writes that start the pod. Nobody needs to hear of a wake until the pod is Ready.
_HEAD_START_SECONDS = 0.1
_VOLUME_IN_USE = "VolumeInUse"
_SCHEDULING_FIELDS = ("nodeSelector", "tolerations", "affinity")
_EVENTS = {
    "save": "Archived",
    "amend": "Archived",
    "restore": "Restored",
    "remove": "ArchiveRemoved",
}


@dataclass
class _Countdown:
    """It counts only until the next report of activity, and only for one attempt."""

    generation: int = 0
    started: datetime | None = None


async def create_archiver(create: Callable[..., Awaitable[Pod]], pod: Pod, spec: Json) -> Pod:
    """Under the archiver's own ServiceAccount, if the namespace has that."""
    try:
        return await create(pod, extra={"spec": spec | {"serviceAccountName": ARCHIVER_ACCOUNT}})
    except Forbidden as error:
        if f'serviceaccount "{ARCHIVER_ACCOUNT}" not found' not in error.message:
            raise
    return await create(pod, extra={"spec": spec})


class JobSlots:
    """Limits the jobs that nobody waits for. A namespace always gets one, so none is starved."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.starting: list[str] = []
        """The namespace of each job whose record is being written, and so is not yet cached."""

    def has_room(self, namespace: str, cache: Cache) -> bool:
        running = cache.lookup(Sandbox, by_unawaited_job, True)
        busy = [*self.starting, *(sandbox.namespace for sandbox in running)]
        return len(busy) < self._limit or namespace not in busy


@dataclass
class Executor:
    """Performs the actions of one reconcile.

    Each write to the Sandbox or its SandboxActivity is conditional on the version that the action
    was decided from. An action that writes elsewhere, or that rests on another object, calls its
    guard first.
    """

    ctx: Context
    settings: Settings
    slots: JobSlots
    seen: Observed

    async def run(self) -> None:
        """Act until the plan says to wait, or an action ends the reconcile."""
        first_version = self.seen.sandbox.metadata.resource_version
        for _ in range(_MOST_ACTIONS):
            seen = self.observe()
            written = seen.sandbox.metadata.resource_version != first_version
            match action := plan.next_action(replace(seen, sandbox_written=written), self._now):
                case plan.Wait(until):
                    return self.ctx.wake_at(until) if until else None
                case plan.Delete():
                    return await self._delete()
                case plan.RequestProbe():
                    # Its write brings another reconcile, in which `would_lose_files` reads the pod.
                    return await self._perform(action)
            await self._perform(action)
        raise RuntimeError(f"hibernation does not settle: its last action was {action}")

    def observe(self) -> Observed:
        """Bring `seen` up to date with the cache, and with this reconcile's writes."""
        cache, archive = self.ctx.cache, self.seen.record.archive
        sandbox, activity = self.ctx.latest(self.seen.sandbox), self.ctx.latest(self.seen.activity)
        volumes = {
            template.metadata.name: cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
            for template in sandbox.spec.volume_claim_templates
        }
        users = archive and cache.lookup(Sandbox, by_archive, (sandbox.namespace, archive.id))
        countdown = cache.state.find(activity, _Countdown) or _Countdown()
        still_silent = countdown.generation == activity.metadata.generation
        self.seen = replace(
            self.seen,
            sandbox=sandbox,
            activity=activity,
            pods=cache.owned_by(sandbox, Pod),
            archiver_pods=cache.lookup(Pod, by_archived_sandbox, sandbox.key),
            volumes={name: volume for name, volume in volumes.items() if volume},
            archive_is_shared=any(user.uid != sandbox.uid for user in users or ()),
            has_job_slot=self.slots.has_room(sandbox.namespace, cache),
            countdown_started=countdown.started if still_silent else None,
        )
        return self.seen

    async def _perform(self, action: plan.Action) -> None:  # noqa: C901 (one case for each action)
        ctx, seen, job = self.ctx, self.seen, self.seen.record.job
        sandbox, activity = seen.sandbox, seen.activity
        match action:
            case plan.WriteRecord(record, ends_request):
                await self.write_record(record, ends_request=ends_request)
            case plan.StartCountdown():
                await ctx.require_alive(activity)
                countdown = ctx.state(activity, _Countdown)
                countdown.generation, countdown.started = activity.metadata.generation, self._now
            case plan.RequestProbe():
                ctx.cache.state.pop(activity, _Countdown)
                status = status_of(seen, "Running", now := self._now)
                await ctx.set_status(
                    activity, status.replace(probe_requested_at=now), if_unchanged=True
                )
            case plan.RecordUse(at):
                await ctx.patch(activity, {"spec": {"activeUntil": micro_time(at)}})
            case plan.Suspend(discards_files):
                ctx.cache.state.pop(activity, _Countdown)
                if discards_files:
                    await guards.require_current_rules(seen, ctx)
                await self._announce("Suspended")
            case plan.StopPod():
                await self.write_record(records.suspended(seen.record, self._now))
                asked = "A person asked for an archive" if seen.archive_requested else ""
                ctx.event(sandbox, "Hibernating", asked or "Nothing is using it")
            case plan.CancelSuspension():
                await ctx.touch(sandbox)
            case plan.MarkForDeletion():
                ctx.cache.state.pop(activity, _Countdown)
                await ctx.require_current(sandbox)
                await guards.require_current_rules(seen, ctx)
                await self._announce("Deleting")
            case plan.StartJob(record):
                self.slots.starting.append(sandbox.namespace)
                try:
                    await self.write_record(record)
                finally:
                    self.slots.starting.remove(sandbox.namespace)
            case plan.CreateArchiverPod() if job:
                await self._start_archiver(job)
            case plan.UngateArchiverPod(pod):
                await ctx.require_current(sandbox)  # A second restore would wipe newer files.
                gates = [gate for gate in pod.spec.scheduling_gates if gate.name != names.ARCHIVER]
                await ctx.patch(pod, {"spec": {"schedulingGates": gates or None}})
            case plan.EndJob(outcome) if job:
                await self._end_job(job, outcome)
            case plan.DeleteVolumes():
                await self._delete_volumes(action)
            case plan.RestoreAgain():
                await guards.refresh_volumes(sandbox, ctx)
                if self.observe().lost_restored_volumes:
                    await self.write_record(seen.record.replace(phase="Restoring"))
            case plan.ReleaseArchive():
                await self._release_archive()
            case plan.DeletePods(pods):
                for pod in pods:
                    await ctx.delete(pod)
            case _:
                raise AssertionError(f"the plan asks for {action}, which cannot be performed")

    @property
    def _now(self) -> datetime:
        return self.ctx.clock.now()

    async def write_record(self, record: Record, *, ends_request: bool = False) -> None:
        sandbox = self.ctx.latest(self.seen.sandbox)
        sandbox = await self.ctx.patch(sandbox, records.patch_for(sandbox, record, ends_request))
        self.seen = replace(self.seen, sandbox=sandbox, record=record)

    async def write_status(self) -> None:
        seen, now = self.observe(), self._now
        status = status_of(seen, state_of(seen, now), now)
        if moment := message_changes_at(seen, now):
            self.ctx.wake_at(moment)
        if status.state == "Waking" and not seen.activity.awake:
            await asyncio.sleep(_HEAD_START_SECONDS)
        await self.ctx.set_status(seen.activity, status, if_unchanged=True)

    async def _announce(self, state: State) -> None:
        """This fails if a proxy has reported activity, or asked for a wake, since the decision."""
        await self.ctx.set_status(
            self.seen.activity, status_of(self.seen, state, self._now), if_unchanged=True
        )

    async def _start_archiver(self, job: Job) -> None:
        sandbox, ctx = self.seen.sandbox, self.ctx
        if job.verb in ("check", "save") and (why := await guards.why_volumes_in_use(sandbox, ctx)):
            await self._end_job(job, Outcome(reason=_VOLUME_IN_USE, message=why, untouched=True))
            return
        try:
            await self._create_archiver_pod(job)
        except NamespaceTerminating:
            raise
        except (Forbidden, Invalid) as error:
            why = f"the archiver pod was refused: {error.message[:500]}"
            await self._end_job(job, records.pod_failed(why, untouched=True))

    async def _create_archiver_pod(self, job: Job) -> Pod:
        sandbox, record, ctx = self.seen.sandbox, self.seen.record, self.ctx
        objects = await self._objects_to_archive() if job.verb in ("save", "amend") else []
        pod = Pod(metadata=desired.archiver_metadata(sandbox, record, objects))
        spec = desired.job_spec(sandbox, record, job, self.settings)
        if job.mounts_volumes:
            spec |= await self._runtime_scheduling(pod, spec)
        if job.mounts_volumes and not job.user:
            desired.run_as_root(as_root := copy.deepcopy(spec))
            try:
                return await create_archiver(ctx.create, pod, as_root)
            except NamespaceTerminating:
                raise
            except (Forbidden, Invalid):
                pass  # Pod Security, or the like, refused root. The archiver may do without.
        policy = policy_of(sandbox, ctx.cache)
        desired.run_as_owner(
            spec, sandbox, job, policy.spec.process.run_as_user if policy else None
        )
        return await create_archiver(ctx.create, pod, spec)

    async def _runtime_scheduling(self, pod: Pod, spec: Json) -> Json:
        """What admission adds for the sandbox's RuntimeClass, which the archiver does not use."""
        name = unpack(self.seen.sandbox.spec.pod_template.spec).get("runtimeClassName")
        if not name:
            return {}
        trial = {"spec": spec | {"runtimeClassName": name}}
        admitted = (await self.ctx.client.dry_run(pod, extra=trial))["spec"]
        return {field: admitted[field] for field in _SCHEDULING_FIELDS if field in admitted}

    async def _end_job(self, job: Job, outcome: Outcome) -> None:
        sandbox, ctx = self.seen.sandbox, self.ctx
        saved = job.verb == "save" and not outcome.reason
        if saved and (why := await guards.why_volumes_in_use(sandbox, ctx)):
            outcome = Outcome(reason=_VOLUME_IN_USE, message=why)
        after = records.ended(self.seen.record, outcome, self._now)
        if after.job:  # It runs again, as another user.
            await self.write_record(after)
            return
        last_step = job.verb != "check" or after.failure is not None
        await self.write_record(after, ends_request=job.requested and last_step)
        if after.failure:
            ctx.warn(sandbox, after.failure.reason, str(after.failure))
        elif job.verb in _EVENTS:
            name = after.archive.id if after.archive else after.family
            ctx.event(sandbox, _EVENTS[job.verb], f"Archive {name}")

    async def _delete_volumes(self, action: plan.DeleteVolumes) -> None:
        ctx = self.ctx
        if action.check_mounts and (why := await guards.why_volumes_in_use(self.seen.sandbox, ctx)):
            for volume in action.volumes:  # This defeats any delete that is still on its way.
                await ctx.touch(volume)
            failure = Failure(verb="save", reason=_VOLUME_IN_USE, message=why, at=self._now)
            record = self.observe().record_without_archive()
            await self.write_record(record.replace(phase="Suspended", failure=failure))
            return
        await self._announce("Archived")
        for volume in action.volumes:
            await ctx.delete_if_unchanged(volume)

    async def _release_archive(self) -> None:
        for volume in self.seen.volumes.values():  # No restore may wipe what is now the only copy.
            if names.RESTORES in volume.annotations:
                await self.ctx.patch(volume, {"metadata": {"annotations": {names.RESTORES: None}}})
        await self.write_record(self.observe().record_without_archive())

    async def _delete(self) -> None:
        if not (owner := await self._fetch_owner()).deleting:
            await self.ctx.delete(owner)
            self.ctx.event(owner, "DeletedForIdleness", "Its policy's deleteAfter has passed")

    async def _fetch_owner(self) -> Resource:
        """Its claim or short form, which would replace it if it went alone; or else itself."""
        sandbox, ctx = self.seen.sandbox, self.ctx
        if key := sandbox.controller_key(SandboxClaim):
            claim = await ctx.fetch(SandboxClaim, key) if ctx.cache.tracked(SandboxClaim) else None
            if claim and sandbox.controlled_by(claim) and claim.sandbox_key == sandbox.key:
                return claim
        elif key := short_form_of(sandbox):
            short = await ctx.fetch(ShortSandbox, key)
            if short and short.sandbox_key == sandbox.key:
                return short
        return sandbox

    async def _objects_to_archive(self) -> list[Resource]:
        """Those that the others need come first. Secrets are never among them."""
        owner, sandbox, cache = await self._fetch_owner(), self.seen.sandbox, self.ctx.cache
        found: list[Resource | None] = []
        if policy_name := policy_named_by(sandbox):
            policy = cache.get(SandboxPolicy, Key(sandbox.namespace, policy_name))
            found.append(policy if policy and not policy.controlled_by(owner) else None)
        if isinstance(owner, SandboxClaim) and sandbox.template_name:
            found.append(cache.get(SandboxTemplate, Key(sandbox.namespace, sandbox.template_name)))
        found += [owner, sandbox] if isinstance(owner, SandboxClaim) else [owner]
        return [each for each in found if each]
