"""The Sandbox kind, and the parts that it shares with templates and claims."""

import re
from collections.abc import Hashable, Iterable, Mapping
from datetime import datetime
from typing import Annotated, Literal

from msgspec import field

from api.conditions import Status
from api.crd.markers import kubernetes_schema, limits, validation
from api.frozen import EMPTY
from api.model import Model, Opaque
from api.resource import Column, Key, Resource
from api.sandboxes.names import (
    EXTENSIONS_GROUP,
    GROUP,
    LAUNCH_TYPE,
    POD_NAME,
    POOL_HASH,
    TEMPLATE_NAME,
)

READY_COLUMN = Column("Ready", ".status.conditions[?(@.type=='Ready')].status")
REASON_COLUMN = Column("Reason", ".status.conditions[?(@.type=='Ready')].reason")
MESSAGE_COLUMN = Column("Message", ".status.conditions[?(@.type=='Ready')].message", wide=True)
AGE_COLUMN = Column("Age", ".metadata.creationTimestamp", "date")


class PodMetadata(Model, omit_empty=True):
    labels: Mapping[str, str] = EMPTY
    """Labels for the pod."""
    annotations: Mapping[str, str] = EMPTY
    """Annotations for the pod."""


class PodTemplate(Model):
    spec: Annotated[Opaque, kubernetes_schema("io.k8s.api.core.v1.PodSpec")]
    """The pod's spec. An edit applies to the next pod, never to a running one."""
    metadata: PodMetadata = PodMetadata()
    """Labels and annotations, kept in step on the running pod."""


class VolumeMetadata(Model, omit_empty=True):
    name: str = ""
    """The name to use in volumeMounts. The PVC is called <name>-<sandbox>."""
    labels: Mapping[str, str] = EMPTY
    """Labels for the PVC."""
    annotations: Mapping[str, str] = EMPTY
    """Annotations for the PVC."""


class VolumeClaimTemplate(Model):
    """A persistent volume for each sandbox."""

    spec: Annotated[Opaque, kubernetes_schema("io.k8s.api.core.v1.PersistentVolumeClaimSpec")]
    """The PVC's spec."""
    metadata: VolumeMetadata = VolumeMetadata()
    """The volume's name, and the PVC's labels and annotations."""


class VolumeRetention(Model):
    when_deleted: Literal["Delete", "Retain"] = "Delete"
    """Whether the PVCs are deleted with the Sandbox."""


# A Go client drops an empty list, and a Sandbox's rule would take that for a change of its volumes.
class SharedSpec(Model, omit_empty=("volume_claim_templates",)):
    """What a template and a Sandbox have in common."""

    pod_template: PodTemplate
    """The pod to run."""
    volume_claim_templates: Annotated[tuple[VolumeClaimTemplate, ...], limits(maxItems=128)] = ()
    """Volumes that outlive the pod. A Sandbox's list cannot be changed."""
    service: bool | None = None
    """True creates a headless Service, false deletes it, and unset leaves it as it is."""
    failed_pod_policy: Literal["Retain", "Recreate"] = "Retain"
    """Whether a failed pod is kept, or replaced on the same volumes after a growing delay."""
    persistent_volume_claim_retention_policy: VolumeRetention = VolumeRetention()
    """What becomes of the volumes when the Sandbox is deleted."""


class SandboxSpec(SharedSpec):
    operating_mode: Literal["Running", "Suspended"] = "Running"
    """Suspended deletes the pod and keeps the volumes and the Service."""
    shutdown_time: datetime | None = None
    """When the sandbox expires, losing its pod and Service."""
    shutdown_policy: Literal["Delete", "Retain"] = "Retain"
    """Whether the Sandbox itself is deleted when it expires."""


class SandboxStatus(Status, omit_empty=True):
    service: str = ""
    """The name of the sandbox's Service."""
    service_fqdn: str = field(name="serviceFQDN", default="")
    """The DNS name of that Service."""
    selector: str = ""
    """A label selector that matches the sandbox's pod."""
    pod_ips: tuple[str, ...] = field(name="podIPs", default=())
    """The pod's addresses."""
    node_name: str = ""
    """The node that the pod runs on."""


_VOLUMES_ARE_FIXED = validation(
    "has(self.volumeClaimTemplates) ? has(oldSelf.volumeClaimTemplates)"
    " && oldSelf.volumeClaimTemplates == self.volumeClaimTemplates"
    " : !has(oldSelf.volumeClaimTemplates)",
    "volumeClaimTemplates is immutable",
)


class Sandbox(
    Resource,
    group=GROUP,
    version="v1beta1",
    zero_defaults=False,
    short_names=("sandbox",),
    columns=(
        READY_COLUMN,
        REASON_COLUMN,
        AGE_COLUMN,
        Column("Mode", ".spec.operatingMode", wide=True),
        Column("IP", ".status.podIPs[0]", wide=True),
        Column("Node", ".status.nodeName", wide=True),
        MESSAGE_COLUMN,
    ),
    rules=(
        {
            "rule": "size(self.metadata.name) < 64 || !has(self.spec.service)"
            " || !self.spec.service",
            "message": "a Sandbox with a Service needs a name of at most 63 characters",
        },
    ),
):
    """One long-lived pod with a stable name and, optionally, persistent volumes and a Service."""

    spec: Annotated[SandboxSpec, _VOLUMES_ARE_FIXED]
    """The desired state."""
    status: SandboxStatus = SandboxStatus()
    """The observed state. Conditions: Ready, Suspended, PodScheduled and Finished."""

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def launch_type(self) -> Literal["warm", "cold"]:
        return "warm" if self.labels.get(LAUNCH_TYPE) == "warm" else "cold"

    @property
    def template_name(self) -> str:
        """The SandboxTemplate that it was made from, if any."""
        return self.annotations.get(TEMPLATE_NAME, "")

    @property
    def suspended(self) -> bool:
        """Whether suspension is asked for; the Suspended condition says when it is complete."""
        return self.spec.operating_mode == "Suspended"

    @property
    def retains_volumes(self) -> bool:
        return self.spec.persistent_volume_claim_retention_policy.when_deleted == "Retain"


def is_service_name(name: str) -> bool:
    """Stricter than other objects' names: at most 63 characters, no dot, and a letter first."""
    return bool(re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name))


def service_name(name: str, suffix: str) -> str:
    """A name like this object's that also suits a Service, and so a host."""
    stem = name.replace(".", "-") if name[0].isalpha() else f"s{name.replace('.', '-')}"
    return f"{stem[: 62 - len(suffix)]}-{suffix}"


def volume_key(sandbox: Sandbox, template: VolumeClaimTemplate) -> Key:
    return Key(sandbox.namespace, f"{template.metadata.name}-{sandbox.name}")


def by_volume(sandbox: Sandbox) -> Iterable[Hashable]:
    return (volume_key(sandbox, template) for template in sandbox.spec.volume_claim_templates)


def is_unclaimed(sandbox: Resource) -> bool:
    """The label also marks a member that a deleted pool left behind."""
    owner = sandbox.controller_ref
    kind = owner.kind if owner and owner.group == EXTENSIONS_GROUP else ""
    return kind == "SandboxWarmPool" or (POOL_HASH in sandbox.labels and kind != "SandboxClaim")


def tracked_key(sandbox: Resource) -> Key:
    """Of its pod. An annotation gives the name where that is not the Sandbox's."""
    return Key(sandbox.namespace, sandbox.annotations.get(POD_NAME) or sandbox.name)
