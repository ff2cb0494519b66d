"""Dynamic volumes: a folder on the node for each PVC of the default storage class."""

import asyncio
import shutil
from pathlib import Path
from typing import Any

from api import Model, ObjectMeta, PersistentVolumeClaim, Resource, unpack
from api.model import Json
from api.resource import Key
from controller import Context, Controller, TerminalError
from envtest.node.plan import NODE_NAME

_PROVISIONER = "sandbox.k8s.io/local-folder"
_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
_CLASS = "local"

STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {
        "name": _CLASS,
        "annotations": {"storageclass.kubernetes.io/is-default-class": "true"},
    },
    "provisioner": _PROVISIONER,
    "volumeBindingMode": "Immediate",
}


class _VolumeSpec(Model):
    persistent_volume_reclaim_policy: str = ""


class _VolumeStatus(Model):
    phase: str = ""


class PersistentVolume(Resource, group="", version="v1", namespaced=False):
    spec: _VolumeSpec = _VolumeSpec()
    status: _VolumeStatus = _VolumeStatus()


def provisioners(root: Path) -> list[Controller[Any]]:
    """They keep each volume in a folder of `root`. Sizes are recorded, not enforced."""

    async def provision(claim: PersistentVolumeClaim, ctx: Context) -> None:
        request, name = unpack(claim.spec), f"pvc-{claim.uid}"
        if request.get("storageClassName") != _CLASS or request.get("volumeName"):
            return
        if request.get("volumeMode") == "Block" or request.get("dataSourceRef"):
            raise TerminalError("ProvisioningFailed", "this node provides only empty folders")
        if ctx.cache.get(PersistentVolume, Key("", name)) is None:
            folder = root / name
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # pods run as any user
            metadata = ObjectMeta(name=name, annotations={_PROVISIONED_BY: _PROVISIONER})
            spec = _volume_spec(claim, request, folder)
            await ctx.create(PersistentVolume(metadata=metadata), {"spec": spec})

    async def reclaim(volume: PersistentVolume, ctx: Context) -> None:
        ours = volume.annotations.get(_PROVISIONED_BY) == _PROVISIONER
        disposable = volume.spec.persistent_volume_reclaim_policy == "Delete"
        if ours and disposable and volume.status.phase == "Released":
            await ctx.delete_if_unchanged(volume)
            await asyncio.to_thread(shutil.rmtree, root / volume.name, ignore_errors=True)

    return [
        Controller(PersistentVolumeClaim, provision, workers=4),
        Controller(PersistentVolume, reclaim, workers=2),
    ]


def _volume_spec(claim: PersistentVolumeClaim, request: Json, folder: Path) -> Json:
    on_this_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_NAME]}
    return {
        "storageClassName": _CLASS,
        "accessModes": request["accessModes"],
        "capacity": {"storage": request["resources"]["requests"]["storage"]},
        "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid},
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_this_node]}]}},
    }
