"""Under a ResourceQuota, unclaimed members give way to a claim, a wake or any other Sandbox.

While one waits for something that a pool's members use, that pool adds none. It deletes one member
for each that waits, has them try again, and repeats if that was not enough.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

from api import Key, Pod, Sandbox, SandboxClaim, SandboxSpec, SandboxWarmPool, unpack
from api.quantities import EXCEEDED, shortage_in
from api.sandboxes.hibernation import readable_record_of
from api.sandboxes.sandbox import is_unclaimed
from controller import Cache, Context, Watch
from controller.warmpool.plan import Member
from informers import Change

Waiting: TypeAlias = Sandbox | SandboxClaim

_KINDS: tuple[type[Waiting], ...] = (Sandbox, SandboxClaim)
# A quota's count follows a deletion by a moment, and nothing that we watch shows when.
_RECOUNT = timedelta(seconds=5)
_RETRY = timedelta(seconds=0.5)
_LONGEST_DELETION = timedelta(minutes=1)
# A quota on CPU or memory refuses a pod that names none, so each member has some.
_USED_BY_ALL = {"pods", "count/pods", "cpu", "memory", f"count/{Sandbox.info.qualified_name}"}


class Refusal(NamedTuple):
    obj: Waiting
    resources: frozenset[str]
    at: datetime | None
    """When it was last tried, if it keeps a schedule of its own."""


def _refusal_of(obj: Waiting) -> Refusal | None:
    ready, at = obj.status.condition("Ready"), None
    if ready is None or EXCEEDED not in ready.message or obj.deleting:
        return None
    if isinstance(obj, SandboxClaim):
        if obj.sandbox_key:  # it only mirrors its Sandbox
            return None
    elif is_unclaimed(obj) or obj.suspended:
        return None
    elif ready.reason != "ReconcilerError":
        failure = readable_record_of(obj).failure
        if not (failure and failure.verb == "restore"):
            return None
        at = failure.at
    shortage = shortage_in(ready.message)
    return Refusal(obj, shortage.resources, at) if shortage and shortage.could_fit else None


def _by_namespace_if_refused(obj: Waiting) -> Iterable[Hashable]:
    return (obj.namespace,) if _refusal_of(obj) else ()


def _is_or_was_refused(change: Change[Any]) -> bool:
    return any(map(_refusal_of, change.versions))


def _pools_beside(obj: Waiting, cache: Cache) -> list[Key]:
    return [pool.key for pool in cache.list(SandboxWarmPool, obj.namespace)]


def refusal_watches() -> list[Watch[Any]]:
    return [Watch(kind, _pools_beside, when=_is_or_was_refused) for kind in _KINDS]


def refusals_in(namespace: str, cache: Cache) -> list[Refusal]:
    found = (o for kind in _KINDS for o in cache.lookup(kind, _by_namespace_if_refused, namespace))
    return [*filter(None, map(_refusal_of, found))]


def competes(spec: SandboxSpec, resources: frozenset[str]) -> bool:
    """Whether a Sandbox with this spec uses all that a refused object lacks."""
    return all(_uses(spec, resource) for resource in resources)


def _uses(spec: SandboxSpec, resource: str) -> bool:
    storage_class, _, name = resource.rpartition(".storageclass.storage.k8s.io/")
    name = name.removeprefix("requests.").removeprefix("limits.")
    if name in _USED_BY_ALL:
        return True
    if name.removeprefix("count/") == "services":
        return bool(spec.service)
    if name.removeprefix("count/") in ("persistentvolumeclaims", "storage"):
        classes = (unpack(v.spec).get("storageClassName") for v in spec.volume_claim_templates)
        return any(not storage_class or each in (None, storage_class) for each in classes)
    pod = unpack(spec.pod_template.spec)
    containers = [*(pod.get("containers") or ()), *(pod.get("initContainers") or ())]
    stated = (container.get("resources") or {} for container in containers)
    return any(name in (each.get(side) or ()) for each in stated for side in ("limits", "requests"))


def _pods_of(member: Member, ctx: Context) -> list[Pod]:
    return ctx.cache.owned_by(member.sandbox, Pod)


@dataclass
class Preemption:
    """One round of deletions in a namespace. Its pools share it, so that only one gives way."""

    elsewhere: list[Waiting] = field(default_factory=list)
    """Those that should try again now, and that other replicas reconcile."""
    _leaving: set[Key] = field(default_factory=set)
    _began: datetime | None = None
    _freed: datetime | None = None

    def choose(
        self, members: Sequence[Member], refusals: Sequence[Refusal], ctx: Context
    ) -> list[Member]:
        """The members to delete now. One with no pod yet would take the room that is made."""
        self.elsewhere = []
        shortages = {refusal.resources for refusal in refusals}
        rivals = [m for m in members if any(competes(m.sandbox.spec, short) for short in shortages)]
        chosen = [member for member in rivals if not _pods_of(member, ctx)]
        if wanted := self._count_still_refused(refusals, ctx):
            started = [member for member in rivals if _pods_of(member, ctx)]
            started.sort(key=lambda m: (m.ready, not m.stale, ctx.now - m.sandbox.created))
            chosen += started[:wanted]
        if chosen:
            self._leaving.update(member.sandbox.key for member in chosen)
            self._began, self._freed = ctx.now, None
            ctx.wake_at(ctx.now + _RETRY)
        return chosen

    def spared(self, member: Member) -> None:
        """Its deletion failed, most likely because it was claimed."""
        self._leaving.discard(member.sandbox.key)

    def _count_still_refused(self, refusals: Sequence[Refusal], ctx: Context) -> int:
        """How many have tried the room that the last round made, and need more."""
        if self._began is None:
            return len(refusals)
        self._leaving = {key for key in self._leaving if ctx.cache.get(Sandbox, key)}
        if not self._leaving or ctx.now > self._began + _LONGEST_DELETION:
            self._freed = self._freed or ctx.now
            counted = self._freed + _RECOUNT
            if still := sum((refusal.at or ctx.now) > counted for refusal in refusals):
                return still
            waiting = (refusal.obj for refusal in refusals)
            self.elsewhere = [obj for obj in waiting if not ctx.enqueue(type(obj), obj.key)]
        ctx.wake_at(ctx.now + _RETRY)
        return 0
