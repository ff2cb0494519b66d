"""The moves up and down the ladder. Each returns whether another may follow at once.

The SandboxActivity decides races with the proxies, so it says "asleep" before the record does,
and "awake" after. docs/architecture.md says why the rest is safe wherever the controller stops.
"""

import asyncio
from datetime import datetime, timedelta

from api import IdleRules, PersistentVolumeClaim, SandboxActivity
from api.clock import later, micro_time, utc_now
from api.sandboxes import names
from api.sandboxes.activity import State
from api.sandboxes.hibernation import LASTING_FAILURES, Failure, has_expired
from api.sandboxes.workspace import workspace_outlives_pod
from controller.hibernation import idle_schedule, mounts, records, usage
from controller.hibernation.jobs import Jobs
from controller.hibernation.notices import Notices
from controller.hibernation.objects import in_charge_of
from controller.hibernation.records import Volumes
from controller.hibernation.status import state_of, status_of
from controller.hibernation.subject import Subject

# For the writes that start the pod. Nobody needs to hear "awake" until it is Ready.
_HEAD_START_SECONDS = 0.1


class Steps:
    def __init__(
        self, it: Subject, activity: SandboxActivity, jobs: Jobs, notices: Notices
    ) -> None:
        self._it, self._activity, self._jobs, self._notices = it, activity, jobs, notices
        self._first_version = it.sandbox.metadata.resource_version

    async def run(self) -> None:
        it = self._it
        if self._activity.status.state == "Deleting":
            await self._delete()
            return
        if (
            self._activity.awake == it.record.hibernating
        ):  # a move was cut short, or a cache is behind
            await it.ctx.require_current(it.sandbox)
            await it.ctx.require_current(self._activity)
        if self._starts_afresh():
            self._activity = await it.ctx.patch(self._activity, self._activity.report())
        it.would_lose_files = await self._would_lose_files()
        while await self._step():
            pass
        if self._activity.status.state == "Deleting":
            return
        status = status_of(it, self._activity, state_of(it, self._activity), utc_now())
        if status.state == "Waking" and not self._activity.awake:
            await asyncio.sleep(_HEAD_START_SECONDS)
        await it.ctx.set_status(self._activity, status)

    async def _would_lose_files(self) -> bool:
        it, rules = self._it, self._it.rules
        if rules is None or rules.discard_files or it.held or it.record.hibernating:
            return False
        if not workspace_outlives_pod(it.sandbox):
            return True
        asked = self._activity.status.probe_requested_at  # no suspension comes before that
        near = asked and asked >= self._activity.spec.active_until
        for pod in it.pods if near else ():
            if not await mounts.keeps_workspace(pod, it.sandbox, it.ctx):
                return True
        return False

    def _starts_afresh(self) -> bool:
        """Resuming it counts as a call. So do new rules, because without any nobody reports."""
        it, status = self._it, self._activity.status
        unreported = status.state == "Running" and not status.suspend_after_seconds
        return bool(it.rules and unreported) or (status.held and not it.held)

    async def _step(self) -> bool:
        it = self._it
        if self._has_lost_restored_volumes():
            await it.fetch_volumes()
            if self._has_lost_restored_volumes():
                await it.store(it.record.replace(phase="Restoring"))
            return True
        from_phase = {
            "Running": self._from_running,
            "Suspended": self._from_suspended,
            "Archiving": self._from_archiving,
            "Archived": self._from_archived,
            "Restoring": self._from_restoring,
        }
        if await from_phase[it.record.phase]() or await self._jobs.follow(it):
            return True
        # A failed save's leavings go with the next one.
        tidying = (
            not it.record.hibernating and records.has_garbage(it.record) and (it.ready or it.held)
        )
        return tidying and await self._jobs.begin(it, "remove")

    @property
    def _called(self) -> bool:
        return self._activity.wake_requested and not self._it.held

    async def _from_running(self) -> bool:
        it, state = self._it, self._activity.status.state
        if state == "Suspended" and not self._called:
            await it.store(records.suspended(it.record, utc_now()))
            note = "A person asked for an archive" if it.requested else "Nothing is using it"
            it.ctx.event(it.sandbox, "Hibernating", note)
            return True
        if state == "Suspended" and it.sandbox.metadata.resource_version == self._first_version:
            it.sandbox = await it.ctx.touch(it.sandbox)  # that write may still be on its way
        if it.record.archive and it.ready:
            await self._let_go_of_archive()
            return True
        if it.requested and (why := idle_schedule.why_unarchivable(it.sandbox)):
            return await self._decline(why)
        if not self._activity.awake:
            return False
        if it.record.checked and not it.requested:  # withdrawn, and the next must be checked anew
            await it.store(it.record.replace(checked=False))
            return True
        if it.requested and not (it.record.checked or it.held):
            return await self._jobs.begin(it, "check")
        if it.requested or await self._may_suspend():
            await self._publish("Suspended")
            return True
        return False

    async def _may_suspend(self) -> bool:
        it, rules = self._it, self._it.rules
        if not (rules and await self._has_been_idle(rules)):
            return False
        if it.would_lose_files:
            await self._delete_if_due()
            return False
        # If the rules have changed, that brings another pass.
        return not rules.discard_files or await it.fetch_rules() == rules

    async def _let_go_of_archive(self) -> None:
        it = self._it
        for volume in it.volumes().values():  # from now on it holds the only copy
            if names.RESTORES in volume.annotations:
                await it.ctx.patch(volume, {"metadata": {"annotations": {names.RESTORES: None}}})
        await it.store(it.without_archive())

    async def _has_been_idle(self, rules: IdleRules) -> bool:
        """One that is not Ready may be starting, and someone may be waiting for that."""
        it, activity = self._it, self._activity
        if not (activity.status.state == "Running" and (it.ready or it.held)):
            return False
        span = usage.span_until_stop(rules, it.would_lose_files)
        length = idle_schedule.length_of(span)
        if not (
            length and (due := idle_schedule.due(span, rules, it.sandbox, it.record, activity))
        ):
            return False
        if it.held:  # nothing runs that could be asked
            return await self._notices.has_run_out(it, activity, due)
        asked = activity.status.probe_requested_at
        if asked and asked >= due:
            if (verdict := await self._weigh_answer(asked, rules, length)) is not None:
                return verdict
            due = max(due, later(self._activity.spec.active_until, length))
        if await self._notices.has_run_out(it, self._activity, due):
            await self._request_probe()
        return False

    async def _weigh_answer(
        self, asked: datetime, rules: IdleRules, length: timedelta
    ) -> bool | None:
        """Whether it has gone unused for `length`. None if that takes another probe."""
        it, activity, answer = self._it, self._activity, self._activity.probe_response
        if answer is None or answer.failure:
            if not rules.wait_for_jobs:
                timeout = asked + usage.answer_timeout(activity)
                return await self._notices.has_run_out(it, activity, timeout)
            return None if answer and it.has_come(asked + usage.retry_pause(activity)) else False
        if (now := utc_now()) > asked + usage.FRESH_FOR:
            return None
        use = usage.latest_use(answer, it.sandbox, rules)
        if use is None or use.seconds_ago >= length.total_seconds():
            return True
        used_at = micro_time(now - timedelta(seconds=use.seconds_ago))
        self._activity = await it.ctx.patch(activity, {"spec": {"activeUntil": used_at}})
        return None

    async def _request_probe(self) -> None:
        status = status_of(self._it, self._activity, "Running", now := utc_now())
        status = status.replace(probe_requested_at=now)
        self._activity = await self._it.ctx.set_status(self._activity, status)
        self._it.ctx.wake_at(now + usage.answer_timeout(self._activity) / 2)

    async def _from_suspended(self) -> bool:
        it, rules = self._it, self._it.rules
        if it.pods:  # even a wake waits, or a request could reach the pod that is doomed
            return False
        volumes = it.usable_volumes()
        if it.requested:
            why = idle_schedule.why_unarchivable(it.sandbox)
            if why or volumes is None:
                return await self._decline(why or "one of its PVCs is missing")
            return await self._save(volumes)
        if self._called:
            await it.store(it.record.replace(phase="Running", failure=None))
            return True
        if not (rules and rules.archive_after and it.volumes()):
            await self._delete_if_due()
        elif idle_schedule.why_idleness_cannot_archive(it.sandbox):
            if not rules.keep_archive:
                await self._delete_if_due()
        elif volumes and it.is_due(rules.archive_after, self._activity):
            return await self._save(volumes)
        return False

    async def _save(self, volumes: Volumes) -> bool:
        record = self._it.without_archive().replace(
            phase="Archiving",
            volumes=records.uids_of(volumes),
            capacities=records.capacities_of(volumes),
        )
        return await self._jobs.begin(self._it, "save", record)

    async def _decline(self, why: str) -> bool:
        failure = Failure(verb="save", reason="NotArchivable", message=why, at=utc_now())
        await self._it.store(self._it.record.replace(failure=failure), answering=True)
        return True

    async def _from_archiving(self) -> bool:
        it = self._it
        unwanted = self._called or idle_schedule.why_idleness_cannot_archive(it.sandbox)
        if it.record.job and (it.requested or not unwanted):
            return False
        await it.store(records.abandoned(it.record).replace(phase="Suspended"))
        return True

    async def _from_archived(self) -> bool:
        it, archive = self._it, self._it.record.archive
        if copied := it.copied_volumes():  # even if it is called: a delete may be on its way
            if await self._was_mounted_meanwhile(copied):
                return True
            await self._publish("Archived")
            for volume in copied:
                await it.ctx.delete_if_unchanged(volume)
            return False
        if it.requested and archive and not archive.borrowed:
            return await self._jobs.begin(it, "amend")
        if it.record.job:
            return False
        if it.requested and has_expired(it.sandbox, it.ctx.now):
            return await self._decline("it has expired, and its archive is another sandbox's")
        if it.requested or self._called:
            await it.store(it.record.replace(phase="Restoring", volumes={}, failure=None))
            return True
        await self._delete_if_due()
        return False

    async def _was_mounted_meanwhile(self, copied: list[PersistentVolumeClaim]) -> bool:
        """If an earlier pass recorded the copy but deleted nothing, the volumes can still stay."""
        it = self._it
        intact = len(copied) == len(it.record.volumes) and not any(v.deleting for v in copied)
        resumed = it.sandbox.metadata.resource_version == self._first_version
        if not (intact and resumed and (why := await mounts.why_in_use(it.sandbox, it.ctx))):
            return False
        for volume in copied:  # which defeats any delete that is still on its way
            await it.ctx.touch(volume)
        failure = Failure(verb="save", reason=mounts.VOLUME_IN_USE, message=why, at=utc_now())
        await it.store(it.without_archive().replace(phase="Suspended", failure=failure))
        return True

    async def _from_restoring(self) -> bool:
        it, volumes = self._it, self._it.usable_volumes()
        record, failure = it.record, it.record.failure
        if it.pods or record.job:
            return False
        if it.requested and failure and failure.reason in LASTING_FAILURES:
            await it.store(record, answering=True)
        elif has_expired(it.sandbox, it.ctx.now):  # it gets no more PVCs
            await it.store(record.replace(phase="Archived"))
        elif why := self._why_not_onto_its_volumes():
            if failure and failure.message == why:
                return False
            refusal = Failure(verb="restore", reason="VolumeInTheWay", message=why, at=utc_now())
            await it.store(record.replace(failure=refusal, volumes={}))
        elif failure and failure.reason == "VolumeInTheWay":
            await it.store(record.replace(failure=None))
        elif volumes is None:
            return False
        elif volumes and record.archive:
            return await self._jobs.begin(
                it, "restore", record.replace(volumes=records.uids_of(volumes))
            )
        else:
            await it.store(record.replace(phase="Running", volumes=records.uids_of(volumes)))
        return True

    def _why_not_onto_its_volumes(self) -> str:
        it = self._it
        mark = it.record.archive.mark_for(it.sandbox) if it.record.archive else None
        for volume in it.volumes().values():
            if volume.annotations.get(names.RESTORES) != mark and not volume.deleting:
                return f'PVC "{volume.name}" was there before, and may hold other files; delete it'
        return ""

    def _has_lost_restored_volumes(self) -> bool:
        record, volumes = self._it.record, self._it.usable_volumes()
        intact = volumes is not None and records.uids_of(volumes) == record.volumes
        return bool(record.archive) and record.phase in ("Running", "Suspended") and not intact

    async def _delete_if_due(self) -> None:
        it = self._it
        if it.rules and it.is_due(it.rules.delete_after, self._activity):
            await it.ctx.require_current(it.sandbox)
            if await it.fetch_rules() != it.rules:
                return  # the change brings another pass
            await self._publish("Deleting")  # fails if a call has come
            await self._delete()

    async def _delete(self) -> None:
        it = self._it
        if not (owner := await in_charge_of(it.sandbox, it.ctx)).deleting:
            await it.ctx.delete(owner)
            it.ctx.event(owner, "DeletedForIdleness", "Its policy's deleteAfter has passed")

    async def _publish(self, state: State) -> None:
        status = status_of(self._it, self._activity, state, utc_now())
        self._activity = await self._it.ctx.set_status(self._activity, status)
