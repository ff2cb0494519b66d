"""The kinds of CSI snapshots, cut down to the fields that we use."""

from typing import NamedTuple, Self

from api.model import Json, Model
from api.resource import Resource

_GROUP = "snapshot.storage.k8s.io"

DEFAULT_CLASS = "snapshot.storage.kubernetes.io/is-default-class"
NO_SOURCE = "none"  # in the annotation volume-source: the PVC starts as its template says


class VolumeSource(NamedTuple):
    """The value of the annotation volume-source, as in `before-1a2b3c4d/2Gi`."""

    snapshot: str
    size: str
    """Of the volume that it was taken of. A clone cannot be smaller."""

    def __str__(self) -> str:
        return f"{self.snapshot}/{self.size}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        snapshot, slash, size = text.partition("/")
        return cls(snapshot, size) if slash else None


def data_source(snapshot: str) -> Json:
    """For a PVC's spec."""
    return {"dataSource": {"apiGroup": _GROUP, "kind": "VolumeSnapshot", "name": snapshot}}


class VolumeSnapshotSource(Model):
    persistent_volume_claim_name: str | None = None


class VolumeSnapshotSpec(Model):
    source: VolumeSnapshotSource
    volume_snapshot_class_name: str | None = None


class VolumeSnapshotError(Model):
    message: str = ""


class VolumeSnapshotStatus(Model):
    creation_time: str | None = None
    """Set once the driver has cut it. The volume may then be written again."""
    ready_to_use: bool | None = None
    error: VolumeSnapshotError | None = None


class VolumeSnapshot(Resource, group=_GROUP, version="v1"):
    spec: VolumeSnapshotSpec
    status: VolumeSnapshotStatus = VolumeSnapshotStatus()


class VolumeSnapshotClass(
    Resource, group=_GROUP, version="v1", plural="volumesnapshotclasses", namespaced=False
):
    driver: str
    deletion_policy: str


class StorageClass(
    Resource, group="storage.k8s.io", version="v1", plural="storageclasses", namespaced=False
):
    provisioner: str
