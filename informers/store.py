"""Objects of one kind by key, with secondary indexes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeAlias

from api.resource import Key, R
from informers.callbacks import FAILURES, log_failure

# Gives the values that an object is filed under. The function itself names the index.
Index: TypeAlias = Callable[[R], Iterable[Hashable]]


class Store(Generic[R]):
    """Never evicts. The objects it returns are shared and read-only."""

    def __init__(self) -> None:
        self._objects: dict[Key, R] = {}
        self._indexes: dict[Index[R], dict[Hashable, dict[Key, None]]] = {}

    def __len__(self) -> int:
        return len(self._objects)

    def __iter__(self) -> Iterator[R]:
        return iter(list(self._objects.values()))

    def get(self, key: Key) -> R | None:
        return self._objects.get(key)

    def add_index(self, index: Index[R]) -> None:
        if index not in self._indexes:
            self._indexes[index] = {}
            for obj in self._objects.values():
                self._refile(index, obj.key, None, obj)

    def lookup(self, index: Index[R], value: Hashable) -> list[R]:
        """The objects filed under `value`, longest there first."""
        if index not in self._indexes:
            raise LookupError(f"the index {index!r} was never added to this store")
        keys = self._indexes[index].get(value, ())
        return [obj for key in keys if (obj := self._objects.get(key)) is not None]

    def put(self, obj: R) -> R | None:
        """Store an object, and return the one that it replaces."""
        key = obj.key
        old = self._objects.get(key)
        self._objects[key] = obj
        for index in self._indexes:
            self._refile(index, key, old, obj)
        return old

    def remove(self, key: Key) -> R | None:
        old = self._objects.pop(key, None)
        for index in self._indexes:
            self._refile(index, key, old, None)
        return old

    def _refile(self, index: Index[R], key: Key, old: R | None, new: R | None) -> None:
        before, after = _values(index, old), _values(index, new)
        if before == after:
            return
        files = self._indexes[index]
        # An index that does not answer the same twice may name values that it never filed.
        for value in files.keys() & (before - after):
            files[value].pop(key, None)
            if not files[value]:
                del files[value]
        for value in after - before:
            files.setdefault(value, {})[key] = None


def _values(index: Index[R], obj: R | None) -> set[Hashable]:
    if obj is None:
        return set()
    try:
        return set(index(obj))
    except FAILURES:
        log_failure("an index failed", kind=type(obj).__name__, object=str(obj.key))
        return set()
