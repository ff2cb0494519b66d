"""Everything a reconciler does to the world goes through its Context."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, cast

from structlog.typing import FilteringBoundLogger

from api.client.client import Client, Propagation
from api.conditions import Condition, Status
from api.errors import Conflict
from api.model import Model
from api.resource import Key, ObjectVersion, R, Resource, object_version
from api.selectors import EVERYTHING, Selector
from controller.runtime import status as statuses
from controller.runtime.blocking import BlockingCalls
from controller.runtime.cache import Cache
from controller.runtime.ensure import ensure
from controller.runtime.events import Recorder
from controller.runtime.fights import Fights
from controller.runtime.ownership import check_child
from controller.runtime.scheduling import ScheduledQueue
from controller.runtime.status import status_of
from controller.runtime.writer import Writer
from workqueue import Clock

P = ParamSpec("P")
T = TypeVar("T")

_TOUCHED_AT_VERSION = "sandbox.k8s.io/touched-at-version"
_STATUS_ATTEMPTS = 5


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
    enqueue: Callable[[type[Resource], Iterable[Key]], bool]
    is_ours: Callable[[Key], bool]
    """False for an object that another replica or another manager reconciles."""
    fights: Fights
    blocking: BlockingCalls
    require_leadership: Callable[[], None]
    state_classes: set[Callable[..., Any]] = field(default_factory=set)
    """What its reconciles have passed to `ctx.state`."""


class Context:
    """One reconcile of one object.

    Patches are conditional on the version that was read, and are skipped if they are empty.
    A lost race raises Conflict, AlreadyExists or NotFound. Let it go, and the reconcile runs again.
    """

    def __init__(
        self, key: Key, services: Services, enqueue_after: Callable[[Key, float], None]
    ) -> None:
        self.cache = services.cache
        """What the manager has cached, with this process's own writes."""
        self.client = services.client
        """For calls that the methods below lack. Its writes reach the cache only by the watch."""
        self.clock = services.clock
        """`clock.now()` is the present time, which a test can move."""
        self.now = services.clock.now()
        """When the reconcile began."""
        self._key = key
        self._services = services
        self._enqueue_after = enqueue_after
        pace = services.queue.pace(key)
        self._writer = Writer(self.client, self.cache, services.agent, pace, services.fights)
        self.writes = self._writer.writes
        self._successors: dict[ObjectVersion, Resource] = {}
        # Where a status write went on top of someone's change, which the author has not seen.
        self._status_successors: dict[ObjectVersion, Resource] = {}
        self._conditions_set: dict[str, set[str]] = {}

    @functools.cached_property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger that names the controller and the object."""
        return self._services.log.bind(namespace=self._key.namespace, name=self._key.name)

    async def begin(self, kind: type[R]) -> R | None:
        # For the worker: the object to reconcile, once it is known what earlier calls did.
        await self._services.blocking.wait_for_earlier(self._key)
        if (obj := self.cache.get(kind, self._key)) is None:
            return None
        await self._writer.confirm_earlier_writes(obj)
        confirmed = self.cache.get(kind, self._key)
        return confirmed if confirmed and confirmed.uid == obj.uid else await self.begin(kind)

    def state(self, obj: Resource, make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """What is kept in memory for `obj` until it is deleted: at first, `make(*args)`."""
        self._services.state_classes.add(make)
        return self.cache.state.of(obj, make, *args, **kwargs)

    async def run_blocking(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function that blocks, such as an SDK's, in a thread.

        A timeout cannot stop the thread. The object's next reconcile waits until it has ended.
        """
        self._services.require_leadership()
        call = functools.partial(function, *args, **kwargs)
        return await self._services.blocking.run(self._key, call)

    # Running again

    def wake_at(self, moment: datetime) -> None:
        """Run again at this time at the latest, even if this reconcile goes on to fail."""
        self._enqueue_after(self._key, (moment - self.clock.now()).total_seconds())

    def enqueue(self, kind: type[Resource], key: Key) -> bool:
        """Have another object reconciled now, even if it waits for a retry.

        False if another replica has it. `touch` then does the same, by a write.
        """
        return self._services.enqueue(kind, (key,))

    def defer(self, seconds: float = 0.0) -> bool:
        """Put off work that nobody waits for: `if not ctx.defer(): await ...`.

        True means that a background reconcile will follow, `seconds` after the first one that put
        the work off. Changes that come meanwhile then share one write.
        """
        return self._services.queue.defer(self._key, seconds)

    def ignore_own_writes(self) -> None:
        """Spare the reconcile that this one's writes would cause, which would find no work."""
        self.writes.need_no_reconcile = True

    # Live reads

    async def fetch(self, kind: type[R], key: Key) -> R | None:
        """Read from the API server, where acting on a stale cache would do harm."""
        return await self._writer.fetch(kind, key)

    async def fetch_all(
        self, kind: type[R], namespace: str | None, selector: Selector = EVERYTHING
    ) -> list[R]:
        """List from the API server. A namespace of None means all."""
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
        """Create it. `extra` is merged in, for fields that the type does not model.

        With `strict`, a field that the API server does not know raises Invalid, and is not dropped.
        """
        check_child(obj, self.cache)
        return await self._writer.create(obj, extra, strict)

    async def patch(self, obj: R, patch: Mapping[str, Any]) -> R:
        """Apply a JSON merge patch."""
        return await self._patch(self.latest(obj), patch, "")

    async def touch(self, obj: R) -> R:
        """Move its version, so that any conditional write still in flight for it fails."""
        obj = self.latest(obj)
        mark = {_TOUCHED_AT_VERSION: obj.metadata.resource_version}
        return await self.patch(obj, {"metadata": {"annotations": mark}})

    async def set_status(self, obj: R, status: Model, *, if_unchanged: bool = False) -> R:
        """Write the status, if it differs. Conditions stay as they are, unless you give some.

        If someone has changed the object meanwhile, the write goes on top of that change. It raises
        Conflict only if both changed one field of the status, or with `if_unchanged`.
        """
        statuses.require_status_class(obj, status)
        latest = status_of(self._status_head(obj))
        singly = self._conditions_set.get(obj.uid, ())
        status = statuses.stamped(status, latest, obj.metadata.generation, self.now)
        status = statuses.intended(status, status_of(obj), latest, singly)
        return await self._write_status(obj, status, if_unchanged)

    async def set_condition(self, obj: R, condition: Condition) -> R:
        """Set one condition, for the generation of `obj`, and leave the rest of the status."""
        status = status_of(self._status_head(obj))
        if not isinstance(status, Status):
            raise TypeError(f"{type(obj).__name__}.status must be a Status to hold conditions")
        self._conditions_set.setdefault(obj.uid, set()).add(condition.type)
        updated = status.with_conditions([condition], obj.metadata.generation, self.now)
        return await self._write_status(obj, updated, False)

    def _status_head(self, obj: R) -> R:
        obj = self.latest(obj)
        return cast(R, self._status_successors.get(object_version(obj), obj))

    async def _write_status(self, obj: R, status: Model, if_unchanged: bool) -> R:
        seen, attempts = self.latest(obj), 1 if if_unchanged else _STATUS_ATTEMPTS
        head = seen if if_unchanged else self._status_head(obj)
        while True:
            try:
                patch = statuses.status_patch(status_of(head), status, status_of(obj))
                patched = await self._patch(head, patch, "status")
                break
            except Conflict:
                if not (attempts := attempts - 1):
                    raise
                newer = await self.fetch(type(obj), obj.key)
                if newer is None or newer.uid != obj.uid:
                    raise
                if (merged := statuses.rebased(status, status_of(head), status_of(newer))) is None:
                    raise
                head, status = newer, merged
        if object_version(head) == object_version(seen):
            return patched
        # It keeps its old version, so that other writes that rest on it still fail.
        self._status_successors[object_version(seen)] = patched
        self._successors[object_version(seen)] = seen = seen.replace(status=status_of(patched))
        return seen

    async def add_finalizer(self, obj: R, name: str) -> R:
        """Call it before the side effects that the finalizer guards."""
        obj = self.latest(obj)
        if name in obj.metadata.finalizers or obj.deleting:
            return obj
        return await self.patch(obj, {"metadata": {"finalizers": [*obj.metadata.finalizers, name]}})

    async def remove_finalizer(self, obj: Resource, name: str) -> None:
        """Take one finalizer off, and leave the others."""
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
        """Create a child or bring it in line, by server-side apply, and return what is stored.

        It sets the fields that you wrote, removes those that you have stopped writing, and leaves
        the rest to others. It raises a RetryError, NameTaken, if the object is someone else's.
        """
        return await ensure(desired, self.cache, self._writer)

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
