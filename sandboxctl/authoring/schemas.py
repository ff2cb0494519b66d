"""Find kinds and their OpenAPI schemas, in CRD manifests or on a cluster."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from api import Client, NotServed, SetupError
from api.client.apply import discover
from api.client.client import group_path
from api.model import Json
from api.resource import KindInfo
from api.selectors import is_namespace_name, is_object_name
from sandboxctl.convert.documents import Document


class Kind(NamedTuple):
    class_name: str
    info: KindInfo
    schema: Json


class Schemas(NamedTuple):
    kinds: list[Kind]
    components: dict[str, Json]
    """What a `$ref` may name."""


async def from_cluster(client: Client, api_versions: Iterable[str]) -> Schemas:
    """Every kind that can be listed."""
    found = Schemas([], {})
    for api_version in api_versions:
        if not (served := await discover(client, api_version)):
            remedy = "`kubectl api-versions` lists those that it does."
            raise SetupError(f"the cluster does not serve {api_version}", remedy)
        try:
            document = await client.request("GET", f"/openapi/v3{group_path(api_version)}")
        except NotServed:
            raise SetupError(f"the cluster has no schema for {api_version}", "Try again.") from None
        found.components.update(components := document["components"]["schemas"])
        names = {
            (each["group"], each["version"], each["kind"]): name
            for name, schema in components.items()
            for each in schema.get("x-kubernetes-group-version-kind", ())
        }
        for info in sorted(served, key=lambda info: info.kind):
            name = names.get((info.group, info.version, info.kind))
            if name and (info.group, info.version, f"{info.kind}List") in names:
                found.kinds.append(Kind(info.kind, info, {"$ref": name}))
    return found


def from_documents(documents: Iterable[Document]) -> Schemas:
    """Every served version of every CRD. Other objects are passed over, as in a whole install."""
    kinds: list[Kind] = []
    for document in documents:
        for obj in document.objects:
            if obj.get("kind") != "CustomResourceDefinition":
                continue
            if obj.get("apiVersion") != "apiextensions.k8s.io/v1":
                raise document.error(0, "the CRD is not of apiextensions.k8s.io/v1")
            try:
                kinds += _versions_of(_plain(obj)["spec"])
            except ValueError as error:
                raise document.error(0, str(error)) from None
            except KeyError as error:
                raise document.error(0, f"the CRD has no {error.args[0]}") from None
            except (AttributeError, TypeError, RecursionError):
                raise document.error(0, "the CRD's spec is malformed") from None
    return Schemas(kinds, {})


def _versions_of(spec: Json) -> Iterator[Kind]:
    kind, plural = spec["names"]["kind"], spec["names"]["plural"]
    if not (kind.isascii() and is_namespace_name(kind.lower()) and is_namespace_name(plural)):
        raise ValueError(f"no cluster takes the kind {kind!r} with the plural {plural!r}")
    if not is_object_name(spec["group"]) or spec["scope"] not in ("Cluster", "Namespaced"):
        raise ValueError(f"no cluster takes the group {spec['group']!r} in {spec['scope']!r} scope")
    served = [version for version in spec["versions"] if version["served"]]
    served.sort(key=lambda version: not version["storage"])
    for version in served:
        info = KindInfo(kind, spec["group"], version["name"], plural, spec["scope"] != "Cluster")
        name = kind if version is served[0] else kind + version["name"].capitalize()
        yield Kind(name, info, version["schema"]["openAPIV3Schema"])


def _plain(obj: object) -> Json:
    plain: Json = json.loads(json.dumps(obj, default=str))
    return plain
