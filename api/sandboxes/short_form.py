"""The short form: a Sandbox of sandbox.k8s.io, which states an intent in a few lines."""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.crd.markers import keyed_by, limits, validation
from api.model import Model
from api.resource import Column, Key, Resource
from api.sandboxd import MOST_SERVICES, SERVICE_NAME
from api.sandboxes.egress import Port
from api.sandboxes.images import SANDBOXD_PORTS
from api.sandboxes.names import OUR_GROUP, SHORT_FORM
from api.sandboxes.policy import CheckedPolicySpec, ObjectName
from api.sandboxes.sandbox import (
    AGE_COLUMN,
    MESSAGE_COLUMN,
    READY_COLUMN,
    REASON_COLUMN,
    PodMetadata,
    SandboxStatus,
)

Runtime: TypeAlias = Literal["container", "gvisor", "kata", "firecracker", "wasm"]

_FIXED = "cannot be changed; create another sandbox"


def _at_least(least: str, example: str) -> Meta:
    return validation(
        f"isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('{least}'))",
        f"must be a quantity of at least {least}, such as {example}",
    )


_Cpu: TypeAlias = Annotated[int | str, limits(maxLength=32), _at_least("1m", '"1" or 500m')]
_Memory: TypeAlias = Annotated[int | str, limits(maxLength=32), _at_least("64Mi", "512Mi or 2Gi")]
_Bytes: TypeAlias = Annotated[int | str, limits(maxLength=32), _at_least("16Mi", "512Mi or 2Gi")]


class SandboxResources(Model):
    cpu: _Cpu = "1"
    """The limit, as in 2 or 500m. At most 100m of it is reserved, because agents are mostly idle."""
    memory: _Memory = "512Mi"
    """The limit, all of it reserved."""
    ephemeral_storage: _Bytes = "10Gi"
    """The limit on files outside `storage`. Past it, the pod is replaced."""


class SandboxStorage(Model):
    size: _Bytes
    """The volume's size."""
    storage_class_name: ObjectName | None = None
    """By default the cluster's default class."""


class Variable(Model):
    """An environment variable. It cannot come from a Secret."""

    name: Annotated[str, limits(maxLength=256, pattern="^[ -<>-~]+$")]
    """The variable's name."""
    value: str = ""
    """Its value, exactly as written."""


class PolicyReference(Model):
    name: ObjectName
    """The name of a SandboxPolicy in the same namespace."""


_Command: TypeAlias = Annotated[
    tuple[str, ...],
    limits(minItems=1, maxItems=256),
    validation("size(self) == 0 || !self[0].startsWith('-')", "must start with a program"),
]


_NOT_SANDBOXDS = validation(f"!(self in {list(SANDBOXD_PORTS)})", "is a port of sandboxd")


class DeclaredService(Model):
    """A program that starts with each new pod, once the one before it listens."""

    name: Annotated[str, limits(maxLength=63, pattern=f"^{SERVICE_NAME}$")]
    """Unique in the sandbox."""
    command: Annotated[str, limits(minLength=1, maxLength=2048)]
    """A line for the shell."""
    port: Annotated[Port, _NOT_SANDBOXDS] | None = None
    """The TCP port that it opens. A request for that waits until it has."""
    cwd: Annotated[str, limits(maxLength=1024)] = ""
    """Its working folder; by default the workspace."""


class ShortSandboxSpec(Model):
    runtime: Runtime = "container"
    """What isolates it. It cannot be changed."""
    resources: SandboxResources = SandboxResources()
    """What it may use."""
    policy: CheckedPolicySpec | None = None
    """What confines it; by default `network: restricted`. The fields are a SandboxPolicy's."""
    policy_ref: PolicyReference | None = None
    """A SandboxPolicy to use instead."""
    image: Annotated[str, limits(maxLength=512, pattern=r"^\S+$")] = ""
    """By default the runtime image that the operator chose."""
    inject_runtime: bool = False
    """Start sandboxd in `image`, which need not have it. It takes the place of the image's entry point, and runs `command`."""
    command: _Command = ()
    """Passed to the image's entry point, as by `docker run`. sandboxd runs it, and ends when it does."""
    ready_port: Port | None = None
    """It is Ready once this TCP port is open. By default sandboxd's, unless `image` is set without `injectRuntime`."""
    env: Annotated[tuple[Variable, ...], limits(maxItems=256)] = ()
    """Environment variables."""
    services: Annotated[
        tuple[DeclaredService, ...], limits(maxItems=MOST_SERVICES), keyed_by("name")
    ] = ()
    """What sandboxd starts, in this order, in each new pod."""
    additional_pod_metadata: PodMetadata = PodMetadata()
    """Labels and annotations for its pod, in the domains that the operator allows."""
    storage: Annotated[SandboxStorage, validation("self == oldSelf", _FIXED)] | None = None
    """A volume at /workspace that outlives the pod. It cannot be changed."""
    operating_mode: Literal["Running", "Suspended"] = "Running"
    """Suspended deletes the pod and keeps the volume."""
    shutdown_time: datetime | None = None
    """When it expires, losing its pod."""
    shutdown_policy: Literal["Delete", "Retain"] = "Retain"
    """Whether it is deleted when it expires, with its volume."""
    dedicated_namespace: bool = False
    """Run it in a namespace of its own, if the operator allows that. It cannot be changed."""


class ShortSandboxStatus(SandboxStatus):
    namespace: str = ""
    """Where its pod and its Sandbox of agents.x-k8s.io are."""


def _fixed(field: str, value: str) -> Meta:
    rule = f"{value.format('self')} == {value.format('oldSelf')}"
    return validation(rule, _FIXED, f".{field}")


_CheckedSpec: TypeAlias = Annotated[
    ShortSandboxSpec,
    _fixed("runtime", "{}.runtime"),
    _fixed("storage", "has({}.storage)"),
    _fixed("dedicatedNamespace", "{}.?dedicatedNamespace.orValue(false)"),
    validation(
        "!self.?injectRuntime.orValue(false) || self.runtime != 'wasm'",
        "a wasm sandbox runs no program of its image; build that from the runtime image",
        ".injectRuntime",
    ),
    validation(
        "!(has(self.policy) && has(self.policyRef))",
        "give policy or policyRef, not both",
        ".policyRef",
    ),
    validation(
        "!has(self.policy)"
        " || ((!has(self.policy.allowTo) || !self.policy.allowTo.exists(peer, has(peer.__namespace__)))"
        " && (!has(self.policy.allowFrom) || !self.policy.allowFrom.exists(peer, has(peer.__namespace__))))",
        "only a SandboxPolicy can name a namespace as a peer; refer to one with policyRef",
        ".policy",
    ),
    validation(
        "!self.?dedicatedNamespace.orValue(false) || !has(self.policy)"
        " || ((!has(self.policy.allowTo) || self.policy.allowTo.all(peer, has(peer.cidr)))"
        " && (!has(self.policy.allowFrom) || self.policy.allowFrom.all(peer, has(peer.cidr))))",
        "peers must share a namespace, so a sandbox in a dedicated one can list only CIDRs",
        ".policy",
    ),
    validation(
        "!self.?dedicatedNamespace.orValue(false) || !self.?policy.?egress.?credentials.hasValue()",
        "Secrets stay in their namespace, so a sandbox in a dedicated one has no credentials",
        ".policy",
    ),
    validation(
        "!self.?dedicatedNamespace.orValue(false) || !self.?policy.?idle.?archiveAfter.hasValue()",
        "Secrets stay in their namespace, so a sandbox in a dedicated one cannot be archived",
        ".policy",
    ),
]


class ShortSandbox(
    Resource,
    kind="Sandbox",
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbx",),
    columns=(
        Column("Runtime", ".spec.runtime"),
        READY_COLUMN,
        REASON_COLUMN,
        AGE_COLUMN,
        Column("Address", ".status.serviceFQDN", wide=True),
        MESSAGE_COLUMN,
    ),
    rules=(
        {
            "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,53}[a-z0-9])?$')",
            "message": "metadata.name becomes a host name: up to 55 lower-case letters, digits"
            " and '-', starting with a letter",
        },
    ),
):
    """An isolated sandbox in a few lines. It becomes a Sandbox of agents.x-k8s.io and a policy."""

    spec: _CheckedSpec
    """The desired state."""
    status: ShortSandboxStatus = ShortSandboxStatus()
    """The observed state, which mirrors that Sandbox's."""

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def sandbox_key(self) -> Key:
        """A dedicated namespace is named from the UID, which nobody can choose or foresee."""
        if not self.spec.dedicated_namespace:
            return self.key
        unique = self.uid.replace("-", "")[:12]
        return Key(f"sandbox-{self.name[:40].rstrip('-')}-{unique}", self.name)


def short_form_of(child: Resource) -> Key | None:
    """What it says that it was made for. In a dedicated namespace, an annotation says that."""
    namespace, _, name = child.annotations.get(SHORT_FORM, "").partition("/")
    return child.controller_key(ShortSandbox) or (Key(namespace, name) if name else None)
