"""Which changes bring a Sandbox to the hibernation reconciler, and the indexes that it reads."""

from collections.abc import Hashable, Iterable
from typing import Any

from api import (
    IdleRules,
    Key,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxActivity,
    SandboxPolicy,
    ShortSandbox,
)
from api.sandboxes import names
from api.sandboxes.hibernation import readable_record_of
from api.sandboxes.sandbox import by_volume, is_unclaimed
from controller import Cache, Watch, generation_changed, same_key
from controller.podsecurity.sandbox_policy import by_policy, policy_of
from informers import Change


def watches() -> list[Watch[Any]]:
    return [
        Watch(SandboxActivity, same_key),
        Watch(SandboxPolicy, _sandboxes_under, when=_idle_rules_changed),
        Watch(ShortSandbox, _sandboxes_made_for, when=generation_changed),
        Watch(Pod, _sandbox_served_by),
        Watch(PersistentVolumeClaim, _sandboxes_mounting),
    ]


def concerns_hibernation(cache: Cache, change: Change[Sandbox]) -> bool:
    return any(
        _has_our_annotations(sandbox)
        or names.ARCHIVE_FINALIZER in sandbox.metadata.finalizers
        or rules_for(sandbox, cache)
        for sandbox in change.versions
    )


def rules_for(sandbox: Sandbox, cache: Cache) -> IdleRules | None:
    policy = policy_of(sandbox, cache)
    return policy.spec.idle if policy and not is_unclaimed(sandbox) else None


def by_archived_sandbox(pod: Pod) -> Iterable[Key]:
    """The Sandbox that an archiver pod works for."""
    if names.ARCHIVER not in pod.labels or pod.controller_ref:
        return ()
    owners = pod.metadata.owner_references
    return [Key(pod.namespace, owner.name) for owner in owners if owner.is_a(Sandbox)]


def by_archive(sandbox: Sandbox) -> Iterable[Hashable]:
    archive = readable_record_of(sandbox).archive
    return [(sandbox.namespace, archive.id)] if archive else []


def by_unawaited_job(sandbox: Sandbox) -> Iterable[Hashable]:
    job = readable_record_of(sandbox).job
    return (True,) if job and not job.requested and job.verb != "restore" else ()


def _has_our_annotations(sandbox: Sandbox) -> bool:
    annotations = sandbox.annotations
    return names.HIBERNATION in annotations or names.ARCHIVE_REQUESTED in annotations


def _idle_rules_changed(change: Change[SandboxPolicy]) -> bool:
    old, new = (p and p.spec.idle and (p.spec.idle, p.deleting) for p in (change.old, change.new))
    return old != new


def _sandboxes_under(policy: SandboxPolicy, cache: Cache) -> Iterable[Key]:
    return (sandbox.key for sandbox in cache.lookup(Sandbox, by_policy, policy.key))


def _sandboxes_made_for(short: ShortSandbox, cache: Cache) -> Iterable[Key]:
    return (each.key for each in cache.owned_by(short, Sandbox) if _has_our_annotations(each))


def _sandbox_served_by(pod: Pod, cache: Cache) -> Iterable[Key]:
    key = pod.controller_key(Sandbox)
    if key and cache.track(SandboxActivity).store.get(key):
        return (key,)
    return by_archived_sandbox(pod)


def _sandboxes_mounting(volume: PersistentVolumeClaim, cache: Cache) -> Iterable[Key]:
    return (s.key for s in cache.lookup(Sandbox, by_volume, volume.key) if _has_our_annotations(s))
