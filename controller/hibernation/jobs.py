"""Carry a Sandbox's job, one at a time, from its entry in the record to its outcome."""

from collections.abc import Hashable, Iterable
from datetime import timedelta

from api import Sandbox
from api.clock import utc_now
from api.sandboxes.hibernation import Record, Verb, readable_record_of
from controller.hibernation import helpers, records
from controller.hibernation.idle_schedule import next_attempt
from controller.hibernation.subject import Subject
from controller.settings import Settings

_TURN_POLL = timedelta(seconds=3)
_ON_REQUEST = ("check", "save", "amend")
_EVENTS = {
    "save": "Archived",
    "amend": "Archived",
    "restore": "Restored",
    "remove": "ArchiveRemoved",
}


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._beginning: list[str] = []

    async def begin(self, it: Subject, verb: Verb, record: Record | None = None) -> bool:
        """False if it must wait: for another job, after a failure, or for its turn."""
        record, requested = record or it.record, it.requested and verb in _ON_REQUEST
        failure, awaited = record.failure, requested or verb == "restore"
        if record.job:
            return False
        if failure and failure.verb == verb and not requested:
            retry = next_attempt(failure, awaited or it.sandbox.deleting)
            if not it.has_come(retry):
                return False
        if not (awaited or self._has_its_turn(it)):
            it.ctx.wake_at(utc_now() + _TURN_POLL)
            return False
        self._beginning.append(it.sandbox.namespace)
        try:
            await it.store(records.begun(record, verb, requested))
        finally:
            self._beginning.remove(it.sandbox.namespace)
        return True

    async def follow(self, it: Subject) -> bool:
        """True once the job is over."""
        if (job := it.record.job) is None:
            return False
        volumes = it.usable_volumes()
        if job.verb in ("save", "restore") and (
            it.pods or volumes is None or records.uids_of(volumes) != it.record.volumes
        ):
            await it.store(records.abandoned(it.record))  # its result could not be trusted
            return True
        outcome = await helpers.follow(it.sandbox, it.record, self._settings.archiver_image, it.ctx)
        if outcome is None:
            return False
        after = records.ended(it.record, outcome, utc_now())
        await it.store(
            after, answering=job.requested and (job.verb != "check" or bool(after.failure))
        )
        if after.failure:
            it.ctx.warn(it.sandbox, after.failure.reason, str(after.failure))
        elif job.verb in _EVENTS:
            note = after.archive.id if after.archive else after.family
            it.ctx.event(it.sandbox, _EVENTS[job.verb], f"Archive {note}")
        return True

    def _has_its_turn(self, it: Subject) -> bool:
        """A namespace may always have one, so that no other can hold it up."""
        under_way = it.ctx.cache.lookup(Sandbox, _by_unawaited_job, True)
        busy = [*self._beginning, *(sandbox.namespace for sandbox in under_way)]
        return len(busy) < self._settings.archive_helpers or it.sandbox.namespace not in busy


def _by_unawaited_job(sandbox: Sandbox) -> Iterable[Hashable]:
    job = readable_record_of(sandbox).job
    return (True,) if job and not job.requested and job.verb != "restore" else ()
