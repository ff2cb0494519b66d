"""Apply plain manifests of any kind, as `kubectl apply --server-side` does."""

from collections.abc import Mapping
from typing import Any

from api.client.client import APPLY_PATCH, Client, group_path, object_path
from api.errors import NotFound, NotServed
from api.model import Json
from api.resource import Key, KindInfo


async def discover(client: Client, api_version: str) -> list[KindInfo]:
    """The kinds that the cluster serves in one group and version."""
    try:
        served = await client.request("GET", group_path(api_version))
    except NotServed:
        return []
    group, _, version = api_version.rpartition("/")
    return [
        KindInfo(entry["kind"], group, version, entry["name"], entry["namespaced"])
        for entry in served["resources"]
        if "/" not in entry["name"]
    ]


async def apply(client: Client, manifest: Mapping[str, Any], namespace: str = "default") -> Json:
    """Create or update one object, refusing unknown fields. `namespace` is the fallback."""
    applied: Json = await client.request(
        "PATCH",
        await _path_of(client, manifest, namespace),
        manifest,
        params={"fieldManager": "agent-sandbox-py", "force": "true", "fieldValidation": "Strict"},
        content_type=APPLY_PATCH,
    )
    return applied


async def find_manifest(client: Client, manifest: Mapping[str, Any]) -> Json | None:
    """The stored object that a manifest names."""
    try:
        stored: Json = await client.request("GET", await _path_of(client, manifest, "default"))
    except (NotFound, NotServed):
        return None
    return stored


async def delete_manifest(client: Client, manifest: Mapping[str, Any]) -> bool:
    """Delete the object that a manifest names, and say whether there was one."""
    try:
        await client.request("DELETE", await _path_of(client, manifest, "default"))
    except (NotFound, NotServed):
        return False
    return True


async def _path_of(client: Client, manifest: Mapping[str, Any], namespace: str) -> str:
    kinds = await discover(client, manifest["apiVersion"])
    info = next((info for info in kinds if info.kind == manifest["kind"]), None)
    if info is None:
        raise NotServed(
            f"the cluster serves no {manifest['kind']} in {manifest['apiVersion']}", 404
        )
    key = Key(manifest["metadata"].get("namespace", namespace), manifest["metadata"]["name"])
    return object_path(info, key)
