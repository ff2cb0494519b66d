"""The base of every typed object: a frozen struct that decodes only the fields it names."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    dataclass_transform,
)

import msgspec
from msgspec import inspect
from msgspec.structs import force_setattr

from api.frozen import freeze, freeze_list

Json: TypeAlias = dict[str, Any]

if TYPE_CHECKING:
    _Opaque: TypeAlias = "msgspec.Raw | Mapping[str, Any] | Model"
else:
    _Opaque = msgspec.Raw
Opaque: TypeAlias = _Opaque
"""A field for any JSON object, left undecoded. Give it a dict or a model, and `unpack` it."""

ABSENT = msgspec.Raw()


def unpack(opaque: Opaque) -> Json:
    """Decode an `Opaque` field into a dict that the caller may change."""
    encoded = _pack(opaque)
    return (msgspec.json.decode(encoded) or {}) if len(encoded) else {}


def to_json(value: object) -> Any:
    """Models, at any depth, as plain data under their wire names. For comparing: no defaults."""
    return msgspec.json.decode(msgspec.json.encode(value))


def encode(value: object) -> bytes:
    """The JSON to send. It has each field that the author wrote, even one that equals its default.

    The server's default may not be the class's, and it applies to any field that is left out.
    """
    return msgspec.json.encode(_as_written(value))


def to_wire(value: object) -> Any:
    """What `encode` gives, as plain data."""
    return msgspec.json.decode(encode(value))


class Provenance(NamedTuple):
    """What a model's values do not show about it. It takes no part in equality."""

    written: frozenset[str] = frozenset()
    """The fields that were named when it was made, or in a `replace` since."""
    whole: bool = False
    """Whether it was made from nothing, rather than read and then changed."""
    generation: int = 0
    """For a status: its object's, if that has moved on since some condition was set."""


_AS_READ = Provenance()


class _HasProvenance:
    __slots__ = ("_provenance",)  # a struct's own slots are all fields


set_provenance: Callable[[object, Provenance], None] = vars(_HasProvenance)["_provenance"].__set__


def provenance(model: "Model") -> Provenance:
    return getattr(model, "_provenance", _AS_READ)


class _ModelMeta(msgspec.StructMeta):
    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
    ) -> Any:
        if "omit_empty" in options:
            namespace["_omit_empty"] = options.pop("omit_empty")
        # msgspec does not inherit kw_only, and rejects class options that it does not know.
        ours = {key: options.pop(key) for key in set(options) - _STRUCT_OPTIONS}
        created = super().__new__(cls, name, bases, namespace, kw_only=True, **options)
        for default in created.__struct_defaults__:
            if isinstance(default, _HasProvenance):  # it stands for a part that was not sent
                set_provenance(default, _made_with())
        created._declare(**ours)  # type: ignore[attr-defined]
        return created

    if not TYPE_CHECKING:  # or it would hide each class's own signature

        def __call__(cls, /, *positional, **values):  # decoding does not come here
            made = _construct(cls, *positional, **values)
            set_provenance(made, _made_with(*values))
            return made


_STRUCT_OPTIONS = {"frozen", "gc", "omit_defaults", "rename"}
_construct: Callable[..., Any] = msgspec.StructMeta.__call__


@functools.lru_cache(maxsize=4096)
def _made_with(*names: str) -> Provenance:
    return Provenance(frozenset(names), whole=True)


@functools.lru_cache(maxsize=4096)
def _changed(before: Provenance, *names: str) -> Provenance:
    # An empty model is also what stands for a part that the server did not send.
    whole = before.whole and bool(before.written)
    return Provenance(before.written.union(names), whole, before.generation)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(msgspec.field,))
class Model(
    _HasProvenance,
    msgspec.Struct,
    metaclass=_ModelMeta,
    frozen=True,
    gc=False,
    omit_defaults=True,
    rename="camel",
):
    """Part of an API object. Fields are keyword-only, read-only, and `camelCase` on the wire.

    A field that you give a value is sent to the server, and one that you leave out is not.
    None always means "left out".
    """

    # As Go's omitempty: a default is not sent even if it was written. For all fields, or some.
    _omit_empty: ClassVar[Literal[True] | tuple[str, ...]] = ()

    @classmethod
    def _declare(cls) -> None:
        """Receive the keywords of the class statement."""

    def __post_init__(self) -> None:
        for name, default, seal in _sealers(type(self)):
            if (value := getattr(self, name)) is not default:  # whose identity marks it left out
                force_setattr(self, name, seal(value))

    def replace(self, /, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        made: Self = _construct(type(self), **(msgspec.structs.asdict(self) | changes))
        set_provenance(made, _changed(provenance(self), *changes))
        return made

    def __copy__(self) -> Self:
        return self  # it is read-only, and msgspec's copy would lose its provenance

    def __reduce__(self) -> tuple[Any, ...]:
        held = ((field, getattr(self, field.name)) for field in fields_of(type(self)))
        values = {field.name: value for field, value in held if not _is_default(field, value)}
        return _restored, (type(self), values, provenance(self))


def _restored(model: type[Model], values: Json, origin: Provenance) -> Model:
    set_provenance(made := model(**values), origin)
    return made


@functools.cache
def fields_of(model: type[Model]) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(model)
    assert isinstance(info, inspect.StructType)
    return info.fields


def classes_in(info: inspect.Type | None) -> Iterator[type]:
    """The models that a field of this type may hold."""
    match info:
        case inspect.Metadata():
            yield from classes_in(info.type)
        case inspect.UnionType():
            yield from (each for option in info.types for each in classes_in(option))
        case inspect.StructType():
            yield info.cls


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v if type(v) is str else _as_written(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_written, value)]
    if not isinstance(value, Model) or value._omit_empty is True:
        return value
    written, sent = provenance(value).written.difference(value._omit_empty), {}
    always = not value.__struct_config__.omit_defaults
    for field in fields_of(type(value)):
        held = getattr(value, field.name)
        absent = held is None or held is ABSENT or held is msgspec.UNSET
        if always or (not absent and (field.name in written or not _is_default(field, held))):
            sent[field.encode_name] = _as_written(held)
    return sent


def _is_default(field: inspect.Field, value: object) -> bool:
    return value is field.default or (field.default_factory in (dict, list, set) and not value)


@functools.cache
def _sealers(model: type[Model]) -> list[tuple[str, object, Callable[[Any], Any]]]:
    return [(f.name, f.default, seal) for f in fields_of(model) if (seal := _sealer(f.type))]


def _sealer(info: inspect.Type) -> Callable[[Any], Any] | None:
    match info:
        case inspect.Metadata():
            return _sealer(info.type)
        case inspect.RawType():
            return _pack
        case inspect.ListType():
            return freeze_list
        case inspect.DictType() | inspect.AnyType():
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
        return _shared(encode(opaque))
    # A decoded Raw is a view that keeps the whole response alive, hence the copy.
    return _shared(bytes(opaque)) if len(opaque) else ABSENT


_LARGEST_SHARED = 32 * 1024


def _shared(encoded: bytes) -> msgspec.Raw:
    """Thousands of objects carry the same pod spec: keep it once."""
    return _intern(encoded) if len(encoded) <= _LARGEST_SHARED else msgspec.Raw(encoded)


_intern: Callable[[bytes], msgspec.Raw] = functools.lru_cache(maxsize=256)(msgspec.Raw)
