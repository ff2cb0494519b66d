"""The CustomResourceDefinition of a kind."""

from api.crd.schema import schema_of
from api.model import Json
from api.resource import Column, KindInfo, Resource

_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}


def crd_for(kind: type[Resource], *also_served: type[Resource], converted: bool = False) -> Json:
    """The manifest that teaches a cluster this kind. `also_served` are its other versions.

    Objects are stored in the first version. The others must have the same fields, unless they are
    `converted`, which an `Operator` that has a `Converter` for each says for you.
    """
    info = kind.info
    schemas = {each: _root_schema(each) for each in (kind, *also_served)}
    for other in also_served:
        _check_version(other, kind, schemas, converted)
    names: Json = {
        "kind": info.kind,
        "listKind": f"{info.kind}List",
        "plural": info.plural,
        "singular": info.kind.lower(),
    }
    if info.short_names:
        names["shortNames"] = list(info.short_names)
    metadata: Json = {"name": info.qualified_name}
    if f".{info.group}".endswith((".k8s.io", ".kubernetes.io")):  # refused without it
        metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved, experimental"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": {
            "group": info.group,
            "names": names,
            "scope": "Namespaced" if info.namespaced else "Cluster",
            "versions": [_version(each.info, s, each is kind) for each, s in schemas.items()],
        },
    }


def _root_schema(kind: type[Resource]) -> Json:
    schema = schema_of(kind)
    type_fields = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    schema["properties"] = type_fields | schema["properties"]
    if required := [name for name in schema.pop("required") if name != "metadata"]:
        schema["required"] = required
    if kind.info.rules:
        schema["x-kubernetes-validations"] = [dict(rule) for rule in kind.info.rules]
    return schema


def _version(info: KindInfo, schema: Json, stored: bool) -> Json:
    version: Json = {"name": info.version, "served": True, "storage": stored}
    if info.columns:
        version["additionalPrinterColumns"] = [_column(column) for column in info.columns]
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
    if info.scalable:
        scale = _scale(info, schema)
        version["subresources"]["scale"] = scale
    return version | {"schema": {"openAPIV3Schema": schema}}


def _scale(info: KindInfo, schema: Json) -> Json:
    paths = set(_paths(schema))
    if missing := [path for path in _SCALE.values() if path not in paths]:
        raise TypeError(f"{info.kind} is scalable, so it needs the field {missing[0][1:]}")
    selector = ".status.selector"
    return _SCALE | ({"labelSelectorPath": selector} if selector in paths else {})


def _check_version(
    other: type[Resource],
    stored: type[Resource],
    schemas: dict[type[Resource], Json],
    converted: bool,
) -> None:
    name = f"{other.__name__} ({other.info.api_version})"
    if (
        other.info.qualified_name != stored.info.qualified_name
        or other.info.kind != stored.info.kind
    ):
        raise TypeError(f"{name} is not a version of {stored.info.kind}: give it that `kind`")
    if other.info.namespaced != stored.info.namespaced:
        raise TypeError(f"{name} and {stored.__name__} differ in `namespaced`")
    if other.info.version == stored.info.version:
        raise TypeError(f"{name} has the same version as {stored.__name__}")
    ours, theirs = (set(_paths(schemas[each]).items()) for each in (stored, other))
    if ours != theirs and not converted:  # the server would drop what the other lacks
        path, _ = min(ours ^ theirs)
        raise TypeError(
            f"{name} differs from {stored.__name__} in {path[1:]}: it needs a Converter"
        )


def _paths(schema: Json, prefix: str = "") -> dict[str, str]:
    """Each field's type."""
    inner = {f".{name}": each for name, each in schema.get("properties", {}).items()}
    if item := schema.get("items") or schema.get("additionalProperties"):
        inner["[]"] = item
    found = {prefix: schema.get("type", "")}
    for step, each in inner.items():
        found |= _paths(each, prefix + step)
    return found


def _column(column: Column) -> Json:
    wide = {"priority": 1} if column.wide else {}
    return {"name": column.name, "type": column.type, "jsonPath": column.json_path} | wide
