"""Declare a controller: the kind it is for, what it owns, and what else it watches."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeAlias

from api.rbac import Permission as Permission
from api.resource import Key, R, Resource
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.errors import ErrorHandler
from informers import Change
from workqueue import Priority


@dataclass(frozen=True)
class RequeueAfter:
    """Return this from a reconciler to run again after so many seconds."""

    seconds: float


Reconciler: TypeAlias = Callable[[R, Context], Awaitable[RequeueAfter | None]]
KeySource: TypeAlias = Callable[[Cache], AsyncIterable[Key]]
Predicate: TypeAlias = Callable[[Change[R]], bool]


@dataclass(frozen=True)
class Finalizer(Generic[R]):
    """Holds an object's deletion until `cleanup` has returned None.

    Deleting an object that has a finalizer only marks it. The API server removes it once its
    finalizers are gone, so `cleanup` runs even if the controller was down at the time. It may
    run many times, and returns RequeueAfter, or raises, while it is not finished.
    """

    name: str
    """Such as `example.com/bucket`."""
    cleanup: Reconciler[R]
    when: Callable[[R, Cache], bool] = lambda obj, cache: True
    """Which objects get it. Once added, it stays until `cleanup` is done."""

    async def around(self, reconcile: Reconciler[R], obj: R, ctx: Context) -> RequeueAfter | None:
        if not obj.deleting:
            if self.when(obj, ctx.cache):  # first, so that no side effect is ever unguarded
                obj = await ctx.add_finalizer(obj, self.name)
            return await reconcile(obj, ctx)
        if self.name not in obj.metadata.finalizers:
            return None
        if isinstance(unfinished := await self.cleanup(obj, ctx), RequeueAfter):
            return unfinished
        await ctx.remove_finalizer(obj, self.name)
        return None


def always(change: Change[Any]) -> bool:
    return True


def generation_changed(change: Change[Any]) -> bool:
    """Accept adds, deletes and spec edits; skip changes to status or metadata alone."""
    if change.old is None or change.new is None:
        return True
    return bool(change.old.metadata.generation != change.new.metadata.generation)


def same_key(obj: Resource, cache: Cache) -> Iterable[Key]:
    """Reconcile the object that has this one's namespace and name."""
    return (obj.key,)


def no_keys(obj: Resource, cache: Cache) -> Iterable[Key]:
    return ()


@dataclass(frozen=True)
class Watch(Generic[R]):
    """Cache another kind. When one changes, reconcile the keys that `keys` gives for it."""

    kind: type[R]
    keys: Callable[[R, Cache], Iterable[Key]] = no_keys
    when: Predicate[R] = always


@dataclass(frozen=True)
class Controller(Generic[R]):
    """Runs `reconcile` for an object of `kind` whenever it or something related has changed."""

    kind: type[R]
    reconcile: Reconciler[R]
    _: KW_ONLY
    owns: Sequence[type[Resource]] = ()
    """The kinds of its children. They are cached, and a change to one reconciles its owner."""
    owns_elsewhere: Sequence[type[Resource]] = ()
    """As `owns`, for children outside their owner's namespace. They too go with their owner."""
    watches: Sequence[Watch[Any]] = ()
    """Other kinds to cache, and which objects to reconcile when one changes."""
    sources: Sequence[KeySource] = ()
    """Async generators of keys to reconcile, as from an outside queue. They run on the leader."""
    resync_seconds: float | None = None
    """Reconcile every object this often, to find changes that nothing announces."""
    when: Predicate[R] = always
    """Which changes to its own kind count, such as `generation_changed`."""
    on_error: ErrorHandler[R] | None = None
    """Puts a ReconcileError in the object's status. `report_not_ready` is the usual one."""
    finalizer: Finalizer[R] | None = None
    """Holds deletion until its cleanup is done."""
    include_deleting: bool = False
    """Also call `reconcile` for terminating objects, for those who manage finalizers by hand."""
    workers: int = 10
    """How many reconciles may run at once."""
    sharded: bool = False
    """Under sharding, replicas divide its objects among them. Otherwise the leader has all."""
    priority: Callable[[R, Cache], Priority] | None = None
    """HIGH if someone waits for this object, and LOW if its work can give way to all else."""
    rest_seconds: Callable[[R], float] | None = None
    """The least time between an object's reconciles, if they are costly and its children many."""
    longest_backoff: float = 1000.0
    """The most seconds between retries."""
    timeout_seconds: float | None = 120.0
    """A reconcile that runs longer is cancelled and retried. None lets it run for ever."""
    name: str = ""
    """Its name in logs, metrics and managedFields. By default, its kind's in lower case."""
    permissions: Sequence[Permission] = ()
    """What it needs beyond reading what it watches, and writing its status and its children."""
    writes_status: bool = True
    """False spares it the permission to, as when its kind is someone else's."""
    events: bool = True
    """False drops its Kubernetes events."""

    def __post_init__(self) -> None:
        if self.finalizer and self.include_deleting:
            raise ValueError("give a controller `finalizer` or `include_deleting`, not both")
        if self.sharded and self.sources:
            raise ValueError(
                "a `sharded` controller has no `sources`: a key may be another replica's"
            )
        if self.workers < 1:
            raise ValueError(f"a controller needs at least one worker, not {self.workers}")
        for name in ("timeout_seconds", "resync_seconds"):
            if (seconds := getattr(self, name)) is not None and not seconds > 0:
                raise ValueError(f"{name} must be positive, not {seconds}")

    @property
    def label(self) -> str:
        return self.name or self.kind.info.kind.lower()

    @property
    def children(self) -> list[type[Resource]]:
        return [*dict.fromkeys([*self.owns, *self.owns_elsewhere])]

    @property
    def spans_namespaces(self) -> bool:
        return bool(self.owns_elsewhere) or not self.kind.info.namespaced

    @property
    def kinds(self) -> list[type[Resource]]:
        return [self.kind, *self.children, *(watch.kind for watch in self.watches)]

    def required_permissions(self) -> list[Permission]:
        needs = [Permission(kind, "get", "list", "watch") for kind in self.kinds]
        needs += [Permission(kind, "create", "patch", "delete") for kind in self.children]
        if self.writes_status and "status" in self.kind.__struct_fields__:
            needs.append(Permission(self.kind, "patch", subresource="status"))
        if self.children:  # some clusters require this to set blockOwnerDeletion
            needs.append(Permission(self.kind, "update", subresource="finalizers"))
        if self.finalizer:
            needs.append(Permission(self.kind, "patch"))
        return [*needs, *self.permissions]
