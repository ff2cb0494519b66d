"""All that hibernation's decisions may depend on, besides the time. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeAlias

from api import IdleRules, PersistentVolumeClaim, Pod, Sandbox, SandboxActivity
from api.sandboxes import names
from api.sandboxes.hibernation import Record, is_held

Volumes: TypeAlias = Mapping[str, PersistentVolumeClaim]


@dataclass(frozen=True)
class Observed:
    """A Sandbox and its surroundings at one moment, with this reconcile's own writes in them."""

    sandbox: Sandbox
    record: Record
    activity: SandboxActivity
    rules: IdleRules | None = None
    pods: Sequence[Pod] = ()
    archiver_pods: Sequence[Pod] = ()
    volumes: Volumes = field(default_factory=dict)
    """Those of its PVCs that exist, by the name of their template."""
    would_lose_files: bool = False
    """A suspension would empty its workspace, and its rules do not allow that."""
    archive_is_shared: bool = False
    """A copy of this Sandbox has yet to restore the same archive."""
    has_job_slot: bool = True
    """The limit on archiver pods leaves room for a job that nobody waits for."""
    countdown_started: datetime | None = None
    """When the API server was last seen to respond during the present silence."""
    cpu_trouble: str = ""
    """Why its pod's CPU request does not follow the freeze."""
    sandbox_written: bool = False
    """This reconcile has written the Sandbox, so no earlier write to it can still land."""

    def held(self, now: datetime) -> bool:
        return is_held(self.sandbox, now)

    def should_wake(self, now: datetime) -> bool:
        return self.activity.wake_requested and not self.held(now)

    @property
    def archive_requested(self) -> bool:
        """Whether a user is waiting for an archive."""
        return names.ARCHIVE_REQUESTED in self.sandbox.annotations

    @property
    def ready(self) -> bool:
        """The Sandbox's status alone may still describe the previous pod."""
        serving = any(pod.ready and not pod.deleting for pod in self.pods)
        return self.sandbox.ready and serving and not self.record.hibernating

    @property
    def job_pod(self) -> Pod | None:
        return next((pod for pod in self.archiver_pods if pod.name == self.record.pod_name), None)

    @property
    def usable_volumes(self) -> Volumes | None:
        """None unless it has them all, and they are its own."""
        sandbox, digest = self.sandbox, names.name_hash(self.sandbox.name)
        usable = [
            volume
            for volume in self.volumes.values()
            if not volume.deleting
            and volume.labels.get(names.NAME_HASH) == digest
            and (volume.controller_ref is None or volume.controlled_by(sandbox))
        ]
        return self.volumes if len(usable) == len(sandbox.spec.volume_claim_templates) else None

    @property
    def recorded_volumes(self) -> list[PersistentVolumeClaim]:
        """The PVCs whose UIDs the record names."""
        return [v for v in self.volumes.values() if v.uid in self.record.volumes.values()]

    @property
    def volumes_match_record(self) -> bool:
        return self.usable_volumes is not None and uids_of(self.volumes) == self.record.volumes

    @property
    def lost_restored_volumes(self) -> bool:
        """Whether a PVC went after its restore, while the archive can still replace it."""
        restored = self.record.archive and self.record.phase in ("Running", "Suspended")
        return bool(restored) and not self.volumes_match_record

    def record_without_archive(self) -> Record:
        """The archive becomes garbage, unless another Sandbox still needs it."""
        record = self.record
        if record.archive and not record.archive.borrowed and self.archive_is_shared:
            record = record.replace(swept=record.last_written)
        return record.replace(archive=None, volumes={}, capacities={})


def uids_of(volumes: Volumes) -> dict[str, str]:
    return {name: volume.uid for name, volume in volumes.items()}
