"""A Sandbox, its record and its SandboxActivity, as one pass has left them so far."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime

from api import IdleRules, Key, PersistentVolumeClaim, Pod, Sandbox, SandboxActivity, SandboxPolicy
from api.clock import utc_now
from api.sandboxes import names
from api.sandboxes.hibernation import Record, is_held, readable_record_of
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import volume_key
from controller import Context
from controller.hibernation import idle_schedule
from controller.hibernation.records import Volumes, needs_finalizer


@dataclass
class Subject:
    ctx: Context
    sandbox: Sandbox
    record: Record
    rules: IdleRules | None
    would_lose_files: bool = False
    """A suspension would empty its workspace, and its rules do not allow that."""

    @property
    def requested(self) -> bool:
        """Whether a person is waiting for an archive."""
        return names.ARCHIVE_REQUESTED in self.sandbox.annotations

    @property
    def held(self) -> bool:
        return is_held(self.sandbox, self.ctx.now)

    @property
    def pods(self) -> list[Pod]:
        return self.ctx.cache.owned_by(self.sandbox, Pod)

    @property
    def ready(self) -> bool:
        """The status alone may still describe the pod before."""
        serving = any(pod.ready and not pod.deleting for pod in self.pods)
        return self.sandbox.ready and serving and not self.record.hibernating

    def volumes(self) -> Volumes:
        """By name, those of its PVCs that exist."""
        found = {
            template.metadata.name: self.ctx.cache.get(
                PersistentVolumeClaim, volume_key(self.sandbox, template)
            )
            for template in self.sandbox.spec.volume_claim_templates
        }
        return {name: volume for name, volume in found.items() if volume}

    async def fetch_volumes(self) -> None:
        """Bring the cache up to date on them."""
        for template in self.sandbox.spec.volume_claim_templates:
            await self.ctx.fetch(PersistentVolumeClaim, volume_key(self.sandbox, template))

    async def fetch_rules(self) -> IdleRules | None:
        """As they are now, for a step that cannot be taken back."""
        if self.ctx.cache.tracked(SandboxPolicy) and (name := policy_named_by(self.sandbox)):
            await self.ctx.fetch(SandboxPolicy, Key(self.sandbox.namespace, name))
        return idle_schedule.rules_for(self.sandbox, self.ctx.cache)

    def copied_volumes(self) -> list[PersistentVolumeClaim]:
        return [v for v in self.volumes().values() if v.uid in self.record.volumes.values()]

    def without_archive(self) -> Record:
        """Its record, with the archive as garbage, unless a copy of it is waiting for that."""
        record, cache = self.record, self.ctx.cache
        if record.archive and not record.archive.borrowed:
            users = cache.lookup(Sandbox, _by_archive, (self.sandbox.namespace, record.archive.id))
            if any(user.uid != self.sandbox.uid for user in users):
                record = record.replace(swept=record.last_written)
        return record.replace(archive=None, volumes={}, capacities={})

    def usable_volumes(self) -> Volumes | None:
        """None unless it has them all, and they are its own."""
        volumes, digest = self.volumes(), names.name_hash(self.sandbox.name)
        usable = [
            volume
            for volume in volumes.values()
            if not volume.deleting
            and volume.labels.get(names.NAME_HASH) == digest
            and (volume.controller_ref is None or volume.controlled_by(self.sandbox))
        ]
        return volumes if len(usable) == len(self.sandbox.spec.volume_claim_templates) else None

    def has_come(self, moment: datetime | None) -> bool:
        """If it has not, this also books a pass for when it does."""
        if moment and moment > utc_now():
            self.ctx.wake_at(moment)
            return False
        return moment is not None

    def is_due(self, span: str | None, activity: SandboxActivity) -> bool:
        if self.rules is None:
            return False
        return self.has_come(
            idle_schedule.due(span, self.rules, self.sandbox, self.record, activity)
        )

    async def store(self, record: Record, *, answering: bool = False) -> None:
        """One write holds the record, its finalizer, and the end of a person's request."""
        patch, current = record.patch(), self.sandbox.metadata.finalizers
        if (needed := needs_finalizer(record)) != (names.ARCHIVE_FINALIZER in current):
            others = [name for name in current if name != names.ARCHIVE_FINALIZER]
            patch["metadata"]["finalizers"] = (
                [*others, names.ARCHIVE_FINALIZER] if needed else others
            )
        if answering:
            patch["metadata"]["annotations"][names.ARCHIVE_REQUESTED] = None
        self.sandbox, self.record = await self.ctx.patch(self.sandbox, patch), record


def _by_archive(sandbox: Sandbox) -> Iterable[Hashable]:
    archive = readable_record_of(sandbox).archive
    return [(sandbox.namespace, archive.id)] if archive else []
