"""The base of every typed object: a frozen struct that decodes only the fields it names."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeAlias, dataclass_transform

import msgspec
from msgspec import inspect
from msgspec.structs import force_setattr

from api.clock import nearest_time
from api.frozen import freeze

Json: TypeAlias = dict[str, Any]

# A JSON object that passes through undecoded. Give a mapping, and read it with `unpack`.
if TYPE_CHECKING:
    Opaque: TypeAlias = msgspec.Raw | Mapping[str, Any]
else:
    Opaque = msgspec.Raw

ABSENT = msgspec.Raw()


def unpack(opaque: Opaque) -> Json:
    """Decode an opaque field into a dict that the caller may change."""
    encoded = _pack(opaque)
    return (msgspec.json.decode(encoded) or {}) if len(encoded) else {}


def to_json(value: object) -> Any:
    """Convert models, at any depth, to plain writable data under their wire names."""
    return msgspec.json.decode(msgspec.json.encode(value))


def with_readable_times(encoded: bytes | msgspec.Raw, model: type) -> bytes:
    """The API server admits times that Python has no value for, such as the year 0."""
    return msgspec.json.encode(_mend_times(msgspec.json.decode(encoded), inspect.type_info(model)))


def _mend_times(value: Any, info: inspect.Type) -> Any:
    match info, value:
        case inspect.Metadata(type=inner), _:
            return _mend_times(value, inner)
        case inspect.UnionType(types=types), _:
            return functools.reduce(_mend_times, types, value)
        case inspect.StructType(fields=fields), dict():
            held = (field for field in fields if field.encode_name in value)
            return value | {f.encode_name: _mend_times(value[f.encode_name], f.type) for f in held}
        case inspect.DictType(value_type=inner), dict():
            return {key: _mend_times(item, inner) for key, item in value.items()}
        case inspect.CollectionType(item_type=inner), list():
            return [_mend_times(item, inner) for item in value]
        case inspect.DateTimeType(), str():
            try:
                return msgspec.convert(value, datetime)
            except msgspec.ValidationError:
                return nearest_time(value) or value
    return value


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(msgspec.field,))
class _ModelMeta(msgspec.StructMeta):
    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
    ) -> Any:
        # msgspec does not inherit kw_only, and rejects class options that it does not know.
        ours = {key: options.pop(key) for key in set(options) - _STRUCT_OPTIONS}
        created = super().__new__(cls, name, bases, namespace, kw_only=True, **options)
        created._declare(**ours)  # type: ignore[attr-defined]
        return created


_STRUCT_OPTIONS = {"frozen", "gc", "omit_defaults", "rename"}


class Model(
    msgspec.Struct, metaclass=_ModelMeta, frozen=True, gc=False, omit_defaults=True, rename="camel"
):
    """Part of an API object. `snake_case` fields are `camelCase` on the wire."""

    @classmethod
    def _declare(cls) -> None:
        """Receive the keywords of the class statement."""

    def __post_init__(self) -> None:
        for name, seal in _sealers(type(self)):
            force_setattr(self, name, seal(getattr(self, name)))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return type(self)(**(msgspec.structs.asdict(self) | changes))


@functools.cache
def _sealers(model: type[Model]) -> list[tuple[str, Callable[[Any], Any]]]:
    info = inspect.type_info(model)
    assert isinstance(info, inspect.StructType)
    return [(field.name, seal) for field in info.fields if (seal := _sealer(field.type))]


def _sealer(info: inspect.Type) -> Callable[[Any], Any] | None:
    match info:
        case inspect.Metadata():
            return _sealer(info.type)
        case inspect.RawType():
            return _pack
        case inspect.DictType() | inspect.ListType() | inspect.AnyType():
            return freeze
        case inspect.VarTupleType():
            seal_item = _sealer(info.item_type)
            return seal_item and (lambda items: tuple(map(seal_item, items)))
        case inspect.UnionType():
            seal = next(filter(None, map(_sealer, info.types)), None)
            return seal and (lambda value: None if value is None else seal(value))
    return None


def _pack(opaque: Opaque) -> msgspec.Raw:
    if not isinstance(opaque, msgspec.Raw):
        return _shared(msgspec.json.encode(opaque))
    # A decoded Raw is a view that keeps the whole response alive, hence the copy.
    return _shared(bytes(opaque)) if len(opaque) else ABSENT


_LARGEST_SHARED = 32 * 1024


def _shared(encoded: bytes) -> msgspec.Raw:
    """Thousands of objects carry the same pod spec: keep it once."""
    return _intern(encoded) if len(encoded) <= _LARGEST_SHARED else msgspec.Raw(encoded)


_intern: Callable[[bytes], msgspec.Raw] = functools.lru_cache(maxsize=256)(msgspec.Raw)
