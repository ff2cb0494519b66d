"""Read-only containers. Cached objects are shared, so a change to one would corrupt the cache."""

import functools
from typing import Any, NoReturn


def _refuse(*_args: object, **_kwargs: object) -> NoReturn:
    raise TypeError("API objects are read-only: copy this container before changing it")


class FrozenDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (dict(self),)  # so that copy.deepcopy gives a writable copy


class FrozenList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return list, (list(self),)


EMPTY = FrozenDict()
"""The default for a `Mapping` field."""
NO_ITEMS = FrozenList()
"""The default for a `Sequence` field."""


LONGEST_SHARED = 64


# Not sys.intern, whose strings are never freed in Python 3.12.
@functools.lru_cache(maxsize=4096, typed=True)
def shared(text: str) -> str:
    """An equal string that other objects hold already. Labels and reasons repeat in thousands."""
    return text


def freeze_list(items: Any) -> Any:
    """A `Sequence` field may be given a tuple, and must still equal what is decoded."""
    return freeze([*items] if type(items) is tuple else items)


def freeze(value: Any) -> Any:
    """Return `value` with every plain dict and list in it made read-only."""
    kind = type(value)
    if kind is str:
        return shared(value) if len(value) <= LONGEST_SHARED else value
    if kind is dict:
        if not value:
            return EMPTY
        return FrozenDict({shared(k): freeze(v) for k, v in value.items()})
    if kind is list:
        return FrozenList(map(freeze, value))
    if kind is tuple:
        return tuple(map(freeze, value))
    return value
