"""Everything a reconciler does to the world goes through its Context."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, cast

import msgspec
from structlog.typing import FilteringBoundLogger

from api.client.client import Client, Propagation
from api.conditions import Condition, Status
from api.errors import Conflict
from api.mergepatch import changes, diff, pruned
from api.model import Json, Model, to_json
from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from controller.runtime.cache import Cache
from controller.runtime.errors import RetryError
from controller.runtime.events import Recorder
from controller.runtime.scheduling import ScheduledQueue
from controller.runtime.writer import ObjectVersion, Writer, object_version
from workqueue import Clock

P = ParamSpec("P")
T = TypeVar("T")

_TOUCHED_AT_VERSION = "sandbox.k8s.io/touched-at-version"


@dataclass(frozen=True)
class Services:
    """What the manager gives one controller, and all of its reconciles share."""

    agent: str
    """Its name as a field manager, and in events."""
    client: Client
    cache: Cache
    clock: Clock
    log: FilteringBoundLogger
    queue: ScheduledQueue
    recorder: Recorder
    enqueue: Callable[[type[Resource], Iterable[Key]], None]


@dataclass
class _Ensured:
    """A child's resourceVersion, and a digest of what `ensure` had asked of that version."""

    match: tuple[str, bytes] | None = None


class Context:
    """One reconcile of one object.

    Patches are conditional on the version that was read, and are skipped if they are empty.
    A lost race raises Conflict, AlreadyExists or NotFound. Let it go, and the reconcile runs again.
    """

    def __init__(
        self, key: Key, services: Services, enqueue_after: Callable[[Key, float], None]
    ) -> None:
        self.cache = services.cache
        self.client = services.client
        """For calls that the methods below lack. Its writes reach the cache only by the watch."""
        self.clock = services.clock
        self.now = services.clock.now()
        """When the reconcile began."""
        self.log = services.log.bind(namespace=key.namespace, name=key.name)
        self._key = key
        self._services = services
        self._enqueue_after = enqueue_after
        self._writer = Writer(self.client, self.cache, services.agent, services.queue.pace(key))
        self.written = self._writer.written
        self._successors: dict[ObjectVersion, Resource] = {}

    async def begin(self, kind: type[R]) -> R | None:
        """For the worker: the object to reconcile, once it is known what earlier writes did."""
        if (obj := self.cache.get(kind, self._key)) is None:
            return None
        await self._writer.confirm_earlier_writes(obj)
        confirmed = self.cache.get(kind, self._key)
        return confirmed if confirmed and confirmed.uid == obj.uid else await self.begin(kind)

    def state(self, obj: Resource, make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """What is kept in memory for `obj` until it is deleted: at first, `make(*args)`."""
        return self.cache.state.of(obj, make, *args, **kwargs)

    # Running again

    def wake_at(self, moment: datetime) -> None:
        """Run again at this time at the latest, even if this reconcile goes on to fail."""
        self._enqueue_after(self._key, (moment - self.clock.now()).total_seconds())

    def enqueue(self, kind: type[Resource], key: Key) -> None:
        """Have another object reconciled now, even if it waits for a retry."""
        self._services.enqueue(kind, (key,))

    def defer(self, seconds: float = 0.0) -> bool:
        """Put off work that nobody waits for: `if not ctx.defer(): await ...`.

        True means that a background reconcile will follow, `seconds` after the first one that put
        the work off. Changes that come meanwhile then share one write.
        """
        return self._services.queue.defer(self._key, seconds)

    # Live reads

    async def fetch(self, kind: type[R], key: Key) -> R | None:
        """Read from the API server, where acting on a stale cache would do harm."""
        return await self._writer.fetch(kind, key)

    async def fetch_all(
        self, kind: type[R], namespace: str | None, selector: Selector = EVERYTHING
    ) -> list[R]:
        return await self._writer.fetch_all(kind, namespace, selector)

    async def require_alive(self, owner: Resource) -> None:
        """Raise Conflict if it is being deleted. Call it before adopting a child.

        An orphaning delete frees children before the cache hears that their owner is going.
        """
        live = await self.fetch(type(owner), owner.key)
        if live is None or live.uid != owner.uid or live.deleting:
            raise Conflict(f"{owner.info.kind} {owner.key} is being deleted", 409)

    async def require_current(self, obj: Resource) -> None:
        """Raise Conflict if it has changed. Call it before a write to another that rests on it.

        That write's version check cannot show that the cache lacks an edit of this object.
        """
        live = await self.fetch(type(obj), obj.key)
        if live is None or object_version(live) != object_version(self.latest(obj)):
            raise Conflict(f"{obj.info.kind} {obj.key} has changed", 409)

    # Writes

    def latest(self, obj: R) -> R:
        """`obj` as this reconcile's own patches have left it."""
        while (successor := self._successors.get(object_version(obj), obj)) is not obj:
            obj = cast(R, successor)
        return obj

    async def create(
        self, obj: R, extra: Mapping[str, Any] | None = None, *, strict: bool = False
    ) -> R:
        """`extra` is merged in, for fields that the type does not model.

        With `strict`, a field that the API server does not know raises Invalid, and is not dropped.
        """
        return await self._writer.create(obj, extra, strict)

    async def patch(self, obj: R, patch: Mapping[str, Any]) -> R:
        """Apply a JSON merge patch."""
        return await self._patch(self.latest(obj), patch, "")

    async def touch(self, obj: R) -> R:
        """Move its version, so that any conditional write still in flight for it fails."""
        obj = self.latest(obj)
        mark = {_TOUCHED_AT_VERSION: obj.metadata.resource_version}
        return await self.patch(obj, {"metadata": {"annotations": mark}})

    async def set_status(self, obj: R, status: Model) -> R:
        obj = self.latest(obj)
        current = _status_of(obj)
        if status == current:
            return obj
        changed = diff(to_json(current) or {}, to_json(status))
        return await self._patch(obj, {"status": changed} if changed else {}, "status")

    async def set_condition(self, obj: R, condition: Condition) -> R:
        status = _status_of(self.latest(obj))
        if not isinstance(status, Status):
            raise TypeError(f"{type(obj).__name__}.status must be a Status to hold conditions")
        updated = status.with_conditions([condition], obj.metadata.generation, self.now)
        return await self.set_status(obj, updated)

    async def add_finalizer(self, obj: R, name: str) -> R:
        """Call it before the side effects that the finalizer guards."""
        obj = self.latest(obj)
        if name in obj.metadata.finalizers or obj.deleting:
            return obj
        return await self.patch(obj, {"metadata": {"finalizers": [*obj.metadata.finalizers, name]}})

    async def remove_finalizer(self, obj: Resource, name: str) -> None:
        # The patch replaces the whole list. Its version check keeps other people's entries right.
        if name in (finalizers := self.latest(obj).metadata.finalizers):
            rest = [finalizer for finalizer in finalizers if finalizer != name]
            await self.patch(obj, {"metadata": {"finalizers": rest}})

    async def delete(self, obj: R, propagation: Propagation = "Background") -> R | None:
        """Delete this very object, never a successor. Return it if it is still terminating."""
        if obj.deleting:
            return obj
        return await self._writer.delete(obj, if_unchanged=False, propagation=propagation)

    async def delete_if_unchanged(self, obj: R, propagation: Propagation = "Background") -> None:
        """Delete it only if it is still exactly what the decision was based on."""
        if not obj.deleting:
            await self._writer.delete(self.latest(obj), if_unchanged=True, propagation=propagation)

    async def ensure(self, desired: R) -> R:
        """Create a child, or bring it in line. Others' labels and unmodelled fields stay."""
        current = self.cache.get(type(desired), desired.key)
        digest = hashlib.sha256(msgspec.json.encode(desired)).digest()
        if current is None:
            current = await self.create(desired)
        else:
            _require_same_controller(current, desired)
            if self.state(current, _Ensured).match == (current.metadata.resource_version, digest):
                return current
            current = await self.patch(current, _alignment(current, desired))
        # Server defaults can make the two differ for ever. Remember that this version is right.
        self.state(current, _Ensured).match = current.metadata.resource_version, digest
        return current

    # Events

    def event(self, obj: Resource, reason: str, note: str, *, action: str = "Reconciling") -> None:
        """Record a Normal event, in the background."""
        self._services.recorder.record(obj, "Normal", reason, action, note)

    def warn(self, obj: Resource, reason: str, note: str, *, action: str = "Reconciling") -> None:
        """Record a Warning event, in the background."""
        self._services.recorder.record(obj, "Warning", reason, action, note)

    async def _patch(self, obj: R, patch: Mapping[str, Any], subresource: str) -> R:
        if not patch:
            return obj
        patched = await self._writer.patch(obj, patch, subresource)
        self._successors[object_version(obj)] = patched
        return patched


def _status_of(obj: Resource) -> object:
    return cast(Any, obj).status


def _require_same_controller(current: Resource, desired: Resource) -> None:
    actual, wanted = current.controller_ref, desired.controller_ref
    if (actual and actual.uid) != (wanted and wanted.uid):
        holder = f"belongs to another {actual.kind}, {actual.name}" if actual else "has no owner"
        raise RetryError(
            "NameTaken", f"{current.info.kind} {current.key} already exists and {holder}"
        )


def _alignment(current: Resource, desired: Resource) -> Json:
    metadata = {
        "labels": changes(current.labels, desired.labels),
        "annotations": changes(current.annotations, desired.annotations),
    }
    return diff(_body(current), _body(desired)) | pruned({"metadata": metadata})


def _body(obj: Resource) -> Json:
    return {k: value for k, value in to_json(obj).items() if k not in ("metadata", "status")}
