"""What a Sandbox's hibernation record allows. It binds even a controller that cannot hibernate."""

from api import Condition, PersistentVolumeClaim, Sandbox, SandboxActivity
from api.sandboxes.hibernation import ARCHIVED, IDLE, RESTORING, Record, record_of
from api.sandboxes.sandbox import volume_key
from controller import Cache

_READY = {
    "Suspended": (IDLE, "Sandbox is suspended until it is called"),
    "Archiving": (IDLE, "Sandbox is being archived"),
    "Archived": (ARCHIVED, "Sandbox is archived until it is called"),
    "Restoring": (RESTORING, "Sandbox is being restored"),
}


def record_in_force(sandbox: Sandbox, cache: Cache) -> Record:
    """Raises UnreadableRecord."""
    activities = cache.tracked(SandboxActivity)
    activity = activities and activities.store.get(sandbox.key)
    return record_of(sandbox, activity if activity and activity.controlled_by(sandbox) else None)


def may_create_volumes(record: Record) -> bool:
    """An empty one must never pass for one that is in an archive."""
    return record.phase == "Restoring" or not (record.archive or record.phase == "Archiving")


def unrestored(sandbox: Sandbox, record: Record, cache: Cache) -> str:
    """Why its pod must not start on the volumes that it has. Empty if it may."""
    for template in sandbox.spec.volume_claim_templates if record.archive else ():
        volume = cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
        if volume is None or volume.uid != record.volumes.get(template.metadata.name):
            return f'waiting for volume "{template.metadata.name}" to be restored'
    return ""


def readiness(record: Record) -> Condition:
    reason, message = _READY[record.phase]
    trouble = f"; {record.failure}" if record.failure else ""
    return Condition.false("Ready", reason, message + trouble)
