"""Declare a controller: the kind it is for, what it owns, and what else it watches."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeAlias

from api.rbac import Permission
from api.resource import Key, R, Resource
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.finalizers import Finalizer
from informers import Change
from workqueue import Priority


@dataclass(frozen=True)
class RequeueAfter:
    """Return this from a reconciler to run again after so many seconds."""

    seconds: float


Reconciler: TypeAlias = Callable[[R, Context], Awaitable[RequeueAfter | None]]
Predicate: TypeAlias = Callable[[Change[R]], bool]


def always(change: Change[Any]) -> bool:
    return True


def generation_changed(change: Change[Any]) -> bool:
    """Pass adds, deletes and spec edits; skip changes to status or metadata alone."""
    if change.old is None or change.new is None:
        return True
    return bool(change.old.metadata.generation != change.new.metadata.generation)


def same_key(obj: Resource, cache: Cache) -> Iterable[Key]:
    """Wake the object that has this one's namespace and name."""
    return (obj.key,)


def _no_keys(obj: Resource, cache: Cache) -> Iterable[Key]:
    return ()


@dataclass(frozen=True)
class Watch(Generic[R]):
    """Cache another kind. When one changes, reconcile the keys that `keys` gives for it."""

    kind: type[R]
    keys: Callable[[R, Cache], Iterable[Key]] = _no_keys
    when: Predicate[R] = always


@dataclass(frozen=True)
class Controller(Generic[R]):
    """Runs `reconcile` for an object of `kind` whenever it or something related has changed."""

    kind: type[R]
    reconcile: Reconciler[R]
    _: KW_ONLY
    owns: Sequence[type[Resource]] = ()
    watches: Sequence[Watch[Any]] = ()
    when: Predicate[R] = always
    finalizer: Finalizer[R] | None = None
    include_deleting: bool = False
    """Also call `reconcile` for terminating objects, for those who manage finalizers by hand."""
    workers: int = 10
    priority: Callable[[R, Cache], Priority] | None = None
    """HIGH if someone waits for this object, and LOW if its work can give way to all else."""
    rest_seconds: Callable[[R], float] | None = None
    """The least time between an object's passes, if they are costly and its children many."""
    longest_backoff: float = 1000.0
    timeout_seconds: float | None = 120.0
    """A pass that runs longer is cancelled and retried. None lets it run for ever."""
    name: str = ""
    permissions: Sequence[Permission] = ()
    """What it needs beyond reading what it watches, and writing its status and its children."""
    events: bool = True
    """False drops its Kubernetes events."""

    def __post_init__(self) -> None:
        if self.finalizer and self.include_deleting:
            raise ValueError("give a controller `finalizer` or `include_deleting`, not both")
        if self.workers < 1:
            raise ValueError(f"a controller needs at least one worker, not {self.workers}")
        if self.timeout_seconds is not None and not self.timeout_seconds > 0:
            raise ValueError(f"timeout_seconds must be positive, not {self.timeout_seconds}")

    @property
    def label(self) -> str:
        """Its name in logs and metrics."""
        return self.name or self.kind.info.kind.lower()

    @property
    def kinds(self) -> list[type[Resource]]:
        return [self.kind, *self.owns, *(watch.kind for watch in self.watches)]

    def required_permissions(self) -> list[Permission]:
        needs = [Permission(kind, "get", "list", "watch") for kind in self.kinds]
        needs += [Permission(kind, "create", "patch", "delete") for kind in self.owns]
        if "status" in self.kind.__struct_fields__:
            needs.append(Permission(self.kind, "patch", subresource="status"))
        if self.owns:  # some clusters require this to set blockOwnerDeletion
            needs.append(Permission(self.kind, "update", subresource="finalizers"))
        if self.finalizer:
            needs.append(Permission(self.kind, "patch"))
        return [*needs, *self.permissions]
