"""The finalizer: a deleted Sandbox's archive goes with it, unless it is to be kept."""

from api import NamespaceTerminating, SandboxActivity
from api.sandboxes import names
from controller.hibernation import helpers, records
from controller.hibernation.jobs import Jobs
from controller.hibernation.retention import fetch_keeps_archive
from controller.hibernation.subject import Subject

# While one of these is there, the garbage collector would take a new helper pod.
_COLLECTING = {"orphan", "foregroundDeletion"}


async def finalize(it: Subject, jobs: Jobs) -> None:
    finalizers = it.sandbox.metadata.finalizers
    if names.ARCHIVE_FINALIZER not in finalizers or _COLLECTING.intersection(finalizers):
        return
    if it.record.uid != it.sandbox.uid or await _is_to_be_kept(it):
        await _leave_in_storage(it)
        return
    for pod in it.pods:  # or storage that is down would keep it running
        await it.ctx.delete(pod)
    if it.record.archive or (it.record.job and it.record.job.verb != "remove"):
        await it.store(records.abandoned(it.without_archive()))
    try:
        while records.has_garbage(it.record):
            await helpers.clear_away(it.sandbox, it.record, it.ctx)
            if not (await jobs.follow(it) or await jobs.begin(it, "remove")):
                return
        await it.ctx.remove_finalizer(it.sandbox, names.ARCHIVE_FINALIZER)
    except NamespaceTerminating:  # no helper can start there, and the Secret is going
        await _leave_in_storage(it)


async def _is_to_be_kept(it: Subject) -> bool:
    if it.record.archive is None:
        return False
    activity = await it.ctx.fetch(SandboxActivity, it.sandbox.key)
    orphaned = activity is not None and activity.controller_ref is None
    keep = await fetch_keeps_archive(it.sandbox, it.ctx)
    by_policy = it.record.keep if keep is None else keep  # the record outlives the policy
    return by_policy or it.requested or orphaned or it.sandbox.retains_volumes


async def _leave_in_storage(it: Subject) -> None:
    it.ctx.log.info("leaving archives in storage", family=it.record.family)
    await it.ctx.remove_finalizer(it.sandbox, names.ARCHIVE_FINALIZER)
