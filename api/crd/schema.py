"""Turn a model into the structural OpenAPI schema that a CRD needs.

The docstrings of classes and their fields become the descriptions that `kubectl explain` shows.
"""

import ast
import functools
import itertools
import textwrap
from collections.abc import Iterator
from importlib import resources
from inspect import getsource
from typing import Any

import msgspec
from msgspec import inspect

from api.model import Json, to_json
from api.resource import ObjectMeta

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_SCALARS: dict[type, Json] = {
    inspect.BoolType: {"type": "boolean"},
    inspect.BytesType: {"type": "string", "format": "byte"},
    inspect.DateTimeType: {"type": "string", "format": "date-time"},
    inspect.FloatType: {"type": "number"},
    inspect.IntType: {"type": "integer", "format": "int64"},
    inspect.StrType: {"type": "string"},
    inspect.RawType: {"type": "object", **_ANYTHING},
    inspect.AnyType: _ANYTHING,
}
_BOUNDS = {"ge": "minimum", "gt": "minimum", "le": "maximum", "lt": "maximum", "pattern": "pattern"}
_EXCLUSIVE = {"gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_LENGTH_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}

_POD_SPEC = "io.k8s.api.core.v1.PodSpec"
# Most typos are made directly in a container, and kubectl refuses them only in a closed schema.
_CLOSED = ("io.k8s.api.core.v1.Container", "io.k8s.api.core.v1.EphemeralContainer")


def schema_of(model: type) -> Json:
    return _schema(inspect.type_info(model), ())


def unknown_pod_fields(spec: Json) -> list[str]:
    """The paths of those that are newer than our copy of the PodSpec schema, or misspelt."""
    return [*_unknown_fields(spec, {"$ref": _POD_SPEC}, "")]


def _schema(info: inspect.Type, parents: tuple[type, ...]) -> Json:
    if isinstance(info, inspect.Metadata):
        name = (info.extra or {}).get("kubernetes")
        inner = _inline({"$ref": name}, name == _POD_SPEC) if name else _schema(info.type, parents)
        return inner | (info.extra_json_schema or {})
    shape = _shape(info, parents)
    return shape | _constraints(info, shape.get("type", ""))


def _shape(info: inspect.Type, parents: tuple[type, ...]) -> Json:
    match info:
        case inspect.StructType():
            return _object(info, parents)
        case inspect.UnionType():
            return _union([t for t in info.types if not isinstance(t, inspect.NoneType)], parents)
        case inspect.LiteralType():
            return _choice(list(info.values))
        case inspect.EnumType():
            return _choice([member.value for member in info.cls])
        case inspect.VarTupleType() | inspect.ListType():
            return {"type": "array", "items": _schema(info.item_type, parents)}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _schema(info.value_type, parents)}
    if type(info) not in _SCALARS:
        raise TypeError(f"{parents[-1].__name__} has a field that a CRD cannot describe: {info}")
    return dict(_SCALARS[type(info)])


def _constraints(info: inspect.Type, json_type: str) -> Json:
    names = dict(_BOUNDS)
    if unit := _LENGTH_UNITS.get(json_type):
        names |= {"min_length": f"min{unit}", "max_length": f"max{unit}"}
    given = {name: value for name in names if (value := getattr(info, name, None)) is not None}
    exclusive = {_EXCLUSIVE[name]: True for name in given if name in _EXCLUSIVE}
    return {names[name]: value for name, value in given.items()} | exclusive


def _choice(values: list[Any]) -> Json:
    return {"type": "string" if isinstance(values[0], str) else "integer", "enum": values}


def _union(options: list[inspect.Type], parents: tuple[type, ...]) -> Json:
    if len(options) == 1:
        return _schema(options[0], parents)
    if {type(option) for option in options} == {inspect.IntType, inspect.StrType}:
        return {"x-kubernetes-int-or-string": True}
    raise TypeError(f"{parents[-1].__name__} has a union other than `X | None` or `int | str`")


def _object(info: inspect.StructType, parents: tuple[type, ...]) -> Json:
    if info.cls in parents:
        raise TypeError(f"{info.cls.__name__} contains itself, which a CRD cannot describe")
    if info.cls is ObjectMeta and len(parents) == 1:
        return {"type": "object"}  # the server owns the schema of top-level metadata
    descriptions = _field_descriptions(info.cls)
    properties = {}
    for field in info.fields:
        schema = _schema(field.type, (*parents, info.cls))
        if field.name in descriptions:
            schema["description"] = descriptions[field.name]
        if _is_worth_stating(field.default):
            schema["default"] = to_json(field.default)
        properties[field.encode_name] = schema
    optional = {
        "description": _one_line(info.cls.__dict__.get("__doc__") or ""),
        "required": [field.encode_name for field in info.fields if field.required],
    }
    return {"type": "object", "properties": properties} | {k: v for k, v in optional.items() if v}


def _is_worth_stating(default: object) -> bool:
    """Zero values and nested models stay unset, as in Kubernetes' own kinds."""
    return (
        default is not msgspec.NODEFAULT
        and bool(default)
        and not isinstance(default, msgspec.Struct)
    )


@functools.cache
def _kubernetes_schemas() -> dict[str, Json]:
    stored = resources.files("api.crd").joinpath("kubernetes_schemas.json").read_bytes()
    schemas: dict[str, Json] = msgspec.json.decode(stored)["schemas"]
    return schemas


def _inline(node: Any, keep_unknown: bool) -> Any:
    """A CRD cannot hold references, so copy each one in.

    A newer Kubernetes' field may be a security setting, so a pod spec keeps what we do not know.
    """
    if isinstance(node, list):
        return [_inline(item, keep_unknown) for item in node]
    if not isinstance(node, dict):
        return node
    target = _inline(_kubernetes_schemas()[node["$ref"]], keep_unknown) if "$ref" in node else {}
    if keep_unknown and "properties" in target and node["$ref"] not in _CLOSED:
        target |= _ANYTHING
    return target | {k: _inline(value, keep_unknown) for k, value in node.items() if k != "$ref"}


def _unknown_fields(value: Any, schema: Json, path: str) -> Iterator[str]:
    schema = _kubernetes_schemas()[schema["$ref"]] if "$ref" in schema else schema
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_fields(item, schema.get("items", {}), f"{path}[{index}]")
    elif isinstance(value, dict) and (known := schema.get("properties")):
        for name, item in value.items():
            inner = f"{path}.{name}" if path else name
            yield from _unknown_fields(item, known[name], inner) if name in known else [inner]


def _field_descriptions(model: type) -> dict[str, str]:
    """Python drops the string that follows a field, so read it from the source."""
    descriptions = {}
    for base in reversed(model.__mro__):
        for field, following in itertools.pairwise(_statements(base)):
            match field, following:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    descriptions[name] = _one_line(text)
    return descriptions


@functools.cache  # each look parses the whole file
def _statements(model: type) -> list[ast.stmt]:
    try:
        definition = ast.parse(textwrap.dedent(getsource(model))).body[0]
    except (OSError, TypeError, SyntaxError):  # built in, or typed at a prompt
        return []
    return definition.body if isinstance(definition, ast.ClassDef) else []


def _one_line(text: str) -> str:
    return " ".join(text.split())
