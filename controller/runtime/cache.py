"""What reconcilers read: the informers' stores, which include this process's own writes."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from controller.runtime.state import ObjectStates
from informers import Index, Informer, InformerFactory, Scope


def _by_controller(obj: Resource) -> Iterable[Hashable]:
    owner = obj.controller_ref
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
        return self._informer(kind).get(key)

    def owned_by(self, owner: Resource, kind: type[R]) -> list[R]:
        """The objects that `owner` controls, terminating ones included."""
        children = self.lookup(kind, _by_controller, owner.uid)
        # Anyone can write any UID in a reference, but ownership never crosses namespaces.
        return [child for child in children if owner.namespace in ("", child.namespace)]

    def lookup(self, kind: type[R], index: Index[R], value: Hashable) -> list[R]:
        """Look up by an index, built at first use. Pass the same function each time."""
        store = self._informer(kind).store
        store.add_index(index)
        return store.lookup(index, value)

    def list(self, kind: type[R], namespace: str | None = None) -> list[R]:
        if namespace is None:
            return [*self._informer(kind).store]
        return self.lookup(kind, _by_namespace, namespace)

    def _holds(self, obj: Resource) -> bool:
        cached = self._informer(type(obj)).store.get(obj.key)
        return cached is not None and cached.uid == obj.uid

    def _informer(self, kind: type[R]) -> Informer[R]:
        if (informer := self.tracked(kind)) is None:
            raise LookupError(f"{kind.__name__} is not cached: name it in `owns` or `watches`")
        return informer
