"""The CustomResourceDefinition of a kind."""

from api.crd.schema import schema_of
from api.model import Json
from api.resource import Column, KindInfo, Resource

_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


def crd_for(kind: type[Resource]) -> Json:
    """The manifest that teaches a cluster this kind."""
    info = kind.info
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
            "versions": [_version(info, _root_schema(kind))],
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


def _version(info: KindInfo, schema: Json) -> Json:
    version: Json = {"name": info.version, "served": True, "storage": True}
    if info.columns:
        version["additionalPrinterColumns"] = [_column(column) for column in info.columns]
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}} | (
            {"scale": dict(_SCALE)} if info.scalable else {}
        )
    return version | {"schema": {"openAPIV3Schema": schema}}


def _column(column: Column) -> Json:
    wide = {"priority": 1} if column.wide else {}
    return {"name": column.name, "type": column.type, "jsonPath": column.json_path} | wide
