"""What a process remembers about an object from one reconcile to the next."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from api.resource import Resource
from informers import Change

P = ParamSpec("P")
T = TypeVar("T")


class ObjectStates:
    """Values in memory, by an object's UID and their own class. They go when the object does.

    So nothing leaks, and an object that is created again under its name starts afresh. A restart
    or a new leader loses them all: what must last belongs in the object's status.
    """

    def __init__(self, is_cached: Callable[[Resource], bool]) -> None:
        self._is_cached = is_cached
        self._by_uid: dict[str, dict[object, Any]] = {}

    def __len__(self) -> int:
        return len(self._by_uid)

    def of(self, obj: Resource, make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The object's value, which is `make(*args)` at first."""
        if make in (values := self._by_uid.get(obj.uid, {})):
            return cast(T, values[make])
        value = make(*args, **kwargs)
        if self._is_cached(obj):  # or no deletion would come to drop it
            self._by_uid.setdefault(obj.uid, {})[make] = value
        return value

    def find(self, obj: Resource, make: Callable[..., T]) -> T | None:
        return cast(T | None, self._by_uid.get(obj.uid, {}).get(make))

    def pop(self, obj: Resource, make: Callable[..., T]) -> T | None:
        value = (values := self._by_uid.get(obj.uid, {})).pop(make, None)
        if not values:
            self._by_uid.pop(obj.uid, None)
        return cast(T | None, value)

    def drop_if_deleted(self, change: Change[Any]) -> None:
        if change.new is None and change.old is not None:
            self._by_uid.pop(change.old.uid, None)
