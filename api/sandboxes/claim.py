"""The SandboxClaim kind."""

import re
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, field

from api.conditions import Status
from api.crd.markers import INT32
from api.model import Model
from api.resource import Column, Key, Resource
from api.sandboxes.names import EXTENSIONS_GROUP
from api.sandboxes.sandbox import (
    AGE_COLUMN,
    MESSAGE_COLUMN,
    READY_COLUMN,
    REASON_COLUMN,
    PodMetadata,
    VolumeClaimTemplate,
)
from api.sandboxes.warmpool import LocalReference

# The official SDK gives up on a claim, and deletes it, the first time Ready has one of these.
FATAL_REASONS = frozenset(
    {"TemplateNotFound", "WarmPoolNotFound", "ClaimExpired", "SandboxExpired"}
    | {"InvalidMetadata", "EnvVarsInjectionRejected", "VolumeClaimTemplatesError"}
    | {"InvalidConfiguration", "PodFailed", "PodSucceeded"}
)
# Only causes that are known to last. After any other, such as a busy registry, a caller waits on.
_BAD_IMAGE = re.compile(
    r"waiting: (InvalidImageName|ErrImageNeverPull|(ErrImagePull|ImagePullBackOff): .*("
    r"not found|(manifest|name) unknown|no match for platform|x509: "
    r"|denied|unauthorized|forbidden|authorization failed|authentication required"
    r"|no such host|network is unreachable|//localhost\b.*connection refused))",
    re.IGNORECASE,
)


def is_bad_image(message: str) -> bool:
    """Whether a Ready condition tells of an image that another pull will not bring."""
    return bool(_BAD_IMAGE.search(message))


class Lifecycle(Model):
    shutdown_time: datetime | None = None
    """When the claim expires."""
    ttl_seconds_after_finished: Annotated[int, Meta(ge=0), INT32] | None = None
    """Expire this long after the pod has ended."""
    shutdown_policy: Literal["Delete", "DeleteForeground", "Retain"] = "Retain"
    """At expiry the Sandbox is always deleted. Retain keeps the claim as a record."""


class EnvVar(Model):
    """An environment variable."""

    name: str
    """The variable's name."""
    value: str
    """Its value."""
    container_name: str = ""
    """The container that gets it; the first one by default."""


class SandboxClaimSpec(Model):
    warm_pool_ref: LocalReference
    """The SandboxWarmPool to take a sandbox from."""
    lifecycle: Lifecycle = Lifecycle()
    """When and how the claim ends."""
    additional_pod_metadata: PodMetadata = PodMetadata()
    """Labels and annotations for the pod. Labels need an allowed domain: sandbox.users.io."""
    env: tuple[EnvVar, ...] = ()
    """Extra environment variables, if the template allows them. They force a cold start,
    unless the claim has the label sandbox.k8s.io/env-for-commands=true."""
    volume_claim_templates: tuple[VolumeClaimTemplate, ...] = ()
    """Extra volumes, if the template allows them. They force a cold start."""


class BoundSandbox(Model):
    name: str = ""
    """The Sandbox's name, which is also its pod's."""
    pod_ips: tuple[str, ...] = field(name="podIPs", default=())
    """The pod's addresses."""
    service_fqdn: str = field(name="serviceFQDN", default="")
    """The DNS name of the sandbox's Service, if it has one."""


class SandboxClaimStatus(Status, omit_empty=True):
    sandbox: BoundSandbox = BoundSandbox()
    """The Sandbox that serves this claim."""


class SandboxClaim(
    Resource,
    group=EXTENSIONS_GROUP,
    version="v1beta1",
    zero_defaults=False,
    short_names=("sandboxclaim",),
    columns=(
        READY_COLUMN,
        Column("Sandbox", ".status.sandbox.name"),
        REASON_COLUMN,
        AGE_COLUMN,
        Column("Pool", ".spec.warmPoolRef.name", wide=True),
        MESSAGE_COLUMN,
    ),
):
    """A request for one sandbox: a warm one from a pool, or else a new one from its template."""

    spec: SandboxClaimSpec
    """The desired state."""
    status: SandboxClaimStatus = SandboxClaimStatus()
    """The observed state. Conditions: Ready and Finished."""

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def pool_key(self) -> Key:
        return Key(self.namespace, self.spec.warm_pool_ref.name)

    @property
    def sandbox_key(self) -> Key | None:
        name = self.status.sandbox.name
        return Key(self.namespace, name) if name else None
