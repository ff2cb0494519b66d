"""Refresh api/crd/kubernetes_schemas.json from the OpenAPI of envtest's API server."""

import asyncio
import json
import re
from pathlib import Path

from api import Client
from api.model import Json
from envtest.cluster import Cluster

TARGET = Path(__file__).parent.parent / "api/crd/kubernetes_schemas.json"
DOCUMENTS = ("/openapi/v3/api/v1", "/openapi/v3/apis/networking.k8s.io/v1")
ROOTS = (
    "io.k8s.api.core.v1.PodSpec",
    "io.k8s.api.core.v1.PersistentVolumeClaimSpec",
    "io.k8s.api.networking.v1.NetworkPolicyIngressRule",
    "io.k8s.api.networking.v1.NetworkPolicyEgressRule",
)
KEPT = {
    "type",
    "format",
    "required",
    "x-kubernetes-list-type",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-map-type",
}
STRINGS = {"type": "object", "additionalProperties": {"type": "string"}}
INT_OR_STRING = {
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "x-kubernetes-int-or-string": True,
}
QUANTITY = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$"

# Types whose published schema a CRD cannot hold.
SPECIAL: dict[str, Json] = {
    "io.k8s.apimachinery.pkg.util.intstr.IntOrString": INT_OR_STRING,
    "io.k8s.apimachinery.pkg.api.resource.Quantity": INT_OR_STRING | {"pattern": QUANTITY},
    "io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "namespace": {"type": "string"},
            "labels": STRINGS,
            "annotations": STRINGS,
            "finalizers": {"type": "array", "items": {"type": "string"}},
        },
    },
}


class Extractor:
    def __init__(self, published: dict[str, Json]) -> None:
        self._published = published
        self.schemas: dict[str, Json] = {}

    def add(self, name: str) -> None:
        if name not in self.schemas:
            self.schemas[name] = SPECIAL.get(name) or self._convert(self._published[name])
            self.schemas[name].pop("description", None)  # the field that uses it has its own

    def _convert(self, node: Json) -> Json:
        schema = {key: value for key, value in node.items() if key in KEPT}
        if reference := node.get("allOf", [node])[0].get("$ref"):
            schema["$ref"] = reference.rpartition("/")[2]
            self.add(schema["$ref"])
        if "description" in node:
            schema["description"] = first_sentence(node["description"])
        if "properties" in node:
            schema["properties"] = {k: self._convert(v) for k, v in node["properties"].items()}
            for name, field in node["properties"].items():
                if _is_declared_default(name, field, node):
                    schema["properties"][name]["default"] = field["default"]
        for key in {"items", "additionalProperties"} & node.keys():
            schema[key] = self._convert(node[key])
        for key in node.get("x-kubernetes-list-map-keys", ()):
            self._default_list_key(schema["items"]["$ref"], key)
        return schema

    def _default_list_key(self, item: str, key: str) -> None:
        """A CRD insists that the key of a list is required or has a default."""
        if key not in self.schemas[item].get("required", ()):
            default = self._published[item]["properties"][key]["default"]
            self.schemas[item]["properties"][key]["default"] = default


def _is_declared_default(name: str, field: Json, parent: Json) -> bool:
    """Others are only Go's zero values, or constants that a generated CRD leaves out."""
    optional = name not in parent.get("required", ())
    return optional and field.get("default", {}) != {} and "enum" not in field


def first_sentence(text: str) -> str:
    """Whole descriptions would not fit in the 256 KiB that `kubectl apply` allows."""
    return re.split(r"(?<=[^.]{3}\.)\s+(?=[A-Z])|\n", text.strip(), maxsplit=1)[0]


async def extract(client: Client) -> Json:
    published: dict[str, Json] = {}
    for path in DOCUMENTS:
        published |= (await client.request("GET", path))["components"]["schemas"]
    extractor = Extractor(published)
    for root in ROOTS:
        extractor.add(root)
    version = await client.request("GET", "/version")
    return {"kubernetes": f"{version['major']}.{version['minor']}", "schemas": extractor.schemas}


async def main() -> None:
    async with Cluster(crds=()) as cluster, Client(cluster.kubeconfig) as client:
        TARGET.write_text(json.dumps(await extract(client), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
