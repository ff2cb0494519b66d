"""What reconcilers read: the informers' stores, which include this process's own writes."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from controller.runtime.ownership import remote_owner
from controller.runtime.state import ObjectStates
from informers import Index, Informer, InformerFactory, Scope


def _by_controller(obj: Resource) -> Iterable[Hashable]:
    owner = obj.controller_ref
    return (owner.uid,) if owner else ()


def _by_remote_owner(obj: Resource) -> Iterable[Hashable]:
    owner = remote_owner(obj)
    return (owner.uid,) if owner else ()


def _by_namespace(obj: Resource) -> Iterable[Hashable]:
    return (obj.namespace,)


class Cache:
    """One informer for each kind that a manager's controllers name. Reading it costs no request.

    It may lag behind other writers, but never behind this process's own writes.
    """

    def __init__(
        self,
        factory: InformerFactory,
        namespace: str | None,
        selectors: Mapping[type[Resource], Selector],
    ) -> None:
        self._factory = factory
        self._namespace = namespace
        self._selectors = selectors
        self._informers: dict[type[Resource], Informer[Any]] = {}
        self._owned_elsewhere: set[tuple[type[Resource], str]] = set()
        self.state = ObjectStates(self._holds)

    def track(self, kind: type[R]) -> Informer[R]:
        """Cache a kind, from when the manager starts."""
        if kind not in self._informers:
            scope = Scope(self._namespace, self._selectors.get(kind, EVERYTHING))
            self._informers[kind] = self._factory.informer(kind, scope)
            self._informers[kind].subscribe(self.state.drop_if_deleted)
        return self._informers[kind]

    def tracked(self, kind: type[R]) -> Informer[R] | None:
        return self._informers.get(kind)

    def get(self, kind: type[R], key: Key) -> R | None:
        """None if there is no such object. A kind that is not cached raises LookupError."""
        return self._informer(kind).get(key)

    def owned_by(self, owner: Resource, kind: type[R]) -> list[R]:
        """The objects that `owner` controls, terminating ones included."""
        children = self.lookup(kind, _by_controller, owner.uid)
        # Anyone can write any UID in a reference, but a reference never crosses namespaces.
        children = [child for child in children if owner.namespace in ("", child.namespace)]
        if self._owned_elsewhere and self.is_owned_elsewhere(kind, owner.info.qualified_name):
            children += self.lookup(kind, _by_remote_owner, owner.uid)
        return children

    def own_elsewhere(self, kind: type[Resource], owner: type[Resource]) -> None:
        # For a controller's `owns_elsewhere`.
        self._owned_elsewhere.add((kind, owner.info.qualified_name))

    def is_owned_elsewhere(self, kind: type[Resource], owner_resource: str) -> bool:
        return (kind, owner_resource) in self._owned_elsewhere

    def lookup(self, kind: type[R], index: Index[R], value: Hashable) -> list[R]:
        """Look up by an index, built at first use. Pass the same function each time."""
        store = self._informer(kind).store
        store.add_index(index)
        return store.lookup(index, value)

    def list(
        self, kind: type[R], namespace: str | None = None, selector: Selector = EVERYTHING
    ) -> list[R]:
        """The objects in one namespace, or in all, whose labels match."""
        if namespace is None:
            found = [*self._informer(kind).store]
        else:
            found = self.lookup(kind, _by_namespace, namespace)
        return found if selector is EVERYTHING else [o for o in found if selector.matches(o.labels)]

    def _holds(self, obj: Resource) -> bool:
        cached = self._informer(type(obj)).store.get(obj.key)
        return cached is not None and cached.uid == obj.uid

    def _informer(self, kind: type[R]) -> Informer[R]:
        if (informer := self.tracked(kind)) is None:
            same = (k for k in self._informers if k.info.qualified_name == kind.info.qualified_name)
            if other := next(same, None):
                names = [f"{each.__module__}.{each.__name__}" for each in (other, kind)]
                raise LookupError(f"{names[0]} is cached, and not {names[1]}: use one class")
            raise LookupError(f"{kind.__name__} is not cached: name it in `owns` or `watches`")
        return informer
