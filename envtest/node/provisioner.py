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


class Provisioner:
    """Sizes are recorded, not enforced."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def controllers(self) -> list[Controller[Any]]:
        return [
            Controller(PersistentVolumeClaim, self._provision, workers=4),
            Controller(PersistentVolume, self._reclaim, workers=2),
        ]

    async def _provision(self, claim: PersistentVolumeClaim, ctx: Context) -> None:
        request, name = unpack(claim.spec), f"pvc-{claim.uid}"
        if request.get("storageClassName") != _CLASS or request.get("volumeName"):
            return
        if request.get("volumeMode") == "Block" or request.get("dataSourceRef"):
            raise TerminalError("ProvisioningFailed", "this node provides only empty folders")
        if ctx.cache.get(PersistentVolume, Key("", name)) is None:
            folder = self._root / name
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # pods run as any user
            metadata = ObjectMeta(name=name, annotations={_PROVISIONED_BY: _PROVISIONER})
            spec = _volume_spec(claim, request, folder)
            await ctx.create(PersistentVolume(metadata=metadata), {"spec": spec})

    async def _reclaim(self, volume: PersistentVolume, ctx: Context) -> None:
        ours = volume.annotations.get(_PROVISIONED_BY) == _PROVISIONER
        disposable = volume.spec.persistent_volume_reclaim_policy == "Delete"
        if ours and disposable and volume.status.phase == "Released":
            await ctx.delete_if_unchanged(volume)
            await asyncio.to_thread(shutil.rmtree, self._root / volume.name, ignore_errors=True)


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
