"""Turn a model into the structural OpenAPI schema that a CRD needs.

The docstrings of classes and their fields become the descriptions that `kubectl explain` shows.
"""

import functools
from collections.abc import Iterator
from importlib import resources
from typing import Any

import msgspec
from msgspec import inspect

from api.crd.descriptions import field_descriptions, one_line
from api.crd.immutability import MARK, enforce_immutability
from api.model import Json, Model, classes_in, fields_of, to_wire
from api.resource import ObjectMeta, Resource

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_RULES = "x-kubernetes-validations"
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
    return enforce_immutability(_schema(inspect.type_info(model), ()))


def unknown_pod_fields(spec: Json) -> list[str]:
    """The paths of those that are newer than our copy of the PodSpec schema, or misspelt."""
    return [*_unknown_fields(spec, {"$ref": _POD_SPEC}, "")]


def _schema(info: inspect.Type, parents: tuple[type, ...]) -> Json:
    if isinstance(info, inspect.Metadata):
        extra = info.extra or {}
        name = extra.get("kubernetes")
        inner = _inline({"$ref": name}, name == _POD_SPEC) if name else _schema(info.type, parents)
        marks = {MARK: extra["immutable"]} if "immutable" in extra else {}
        return _extended(inner, info.extra_json_schema or {}) | marks
    shape = _shape(info, parents)
    return shape | _constraints(info, shape.get("type", ""))


def _extended(schema: Json, keywords: Json) -> Json:
    rules = [*schema.get(_RULES, ()), *keywords.get(_RULES, ())]
    return schema | keywords | ({_RULES: rules} if rules else {})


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
    descriptions = field_descriptions(info.cls)
    properties = {}
    for field in info.fields:
        schema = _schema(field.type, (*parents, info.cls))
        if field.name in descriptions:
            schema["description"] = descriptions[field.name]
        if _is_worth_stating(field, schema, (*parents, info.cls)):
            # Whole, because the server checks it against CEL rules as it stands.
            schema["default"] = with_defaults(to_wire(field.default), schema)
        properties[field.encode_name] = schema
    optional = {
        "description": one_line(info.cls.__dict__.get("__doc__") or ""),
        "required": [field.encode_name for field in info.fields if field.required],
    }
    return {"type": "object", "properties": properties} | {k: v for k, v in optional.items() if v}


def with_defaults(value: Any, schema: Json) -> Any:
    """As the API server would fill them in."""
    if isinstance(value, list):
        return [with_defaults(item, schema.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return value
    known, other = schema.get("properties", {}), schema.get("additionalProperties", {})
    defaults = {name: field["default"] for name, field in known.items() if "default" in field}
    return defaults | {k: with_defaults(v, known.get(k, other)) for k, v in value.items()}


def _is_worth_stating(field: inspect.Field, schema: Json, parents: tuple[type, ...]) -> bool:
    """Whether the server should fill in the default, so that kubectl and CEL rules see it too."""
    default, root = field.default, parents[0]
    if default is msgspec.NODEFAULT or default is None:
        return False
    if default and not isinstance(default, msgspec.Struct):
        return True
    if not (issubclass(root, Resource) and root.info.zero_defaults) or ObjectMeta in parents:
        return False
    status = next((f.type for f in fields_of(root) if f.name == "status"), None)
    if (len(parents), field.name) == (1, "status") or any(
        cls in parents for cls in classes_in(status)
    ):
        return False  # only its controller writes a status
    if isinstance(default, Model):  # or the defaults inside it would not apply
        inner = schema.get("properties", {}).values()
        return bool(to_wire(default)) or any("default" in each for each in inner)
    # A zero that is out of bounds means "not set", and an empty string or list says nothing.
    lowest = schema.get("minimum", 0)
    in_bounds = lowest < 0 or (lowest == 0 and "exclusiveMinimum" not in schema)
    return isinstance(default, int | float) and in_bounds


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
