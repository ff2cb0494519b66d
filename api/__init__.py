"""Typed Kubernetes objects, their CRDs, and the REST client."""

from api.client.client import Client
from api.conditions import Condition, Status
from api.core import (
    ConfigMap,
    Event,
    Lease,
    Namespace,
    NetworkPolicy,
    PersistentVolumeClaim,
    Pod,
    Service,
    ServicePort,
    ServiceSpec,
)
from api.crd.definition import crd_for
from api.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Expired,
    Forbidden,
    Invalid,
    MalformedObject,
    NamespaceTerminating,
    NotFound,
    SetupError,
    TooManyRequests,
    Unauthorized,
    Unavailable,
)
from api.model import Model, Opaque, unpack
from api.resource import Column, Key, ObjectMeta, OwnerReference, Resource
from api.sandboxes.claim import EnvVar, Lifecycle, SandboxClaim, SandboxClaimSpec
from api.sandboxes.sandbox import (
    PodMetadata,
    PodTemplate,
    Sandbox,
    SandboxSpec,
    VolumeClaimTemplate,
    VolumeMetadata,
    VolumeRetention,
)
from api.sandboxes.template import NetworkRules, SandboxTemplate, SandboxTemplateSpec
from api.sandboxes.warmpool import (
    LocalReference,
    SandboxWarmPool,
    SandboxWarmPoolSpec,
    UpdateStrategy,
)
from api.selectors import Selector

__all__ = [
    "AlreadyExists",
    "ApiError",
    "Client",
    "Column",
    "Condition",
    "ConfigMap",
    "Conflict",
    "EnvVar",
    "Event",
    "Expired",
    "Forbidden",
    "Invalid",
    "Key",
    "Lease",
    "Lifecycle",
    "LocalReference",
    "MalformedObject",
    "Model",
    "Namespace",
    "NamespaceTerminating",
    "NetworkPolicy",
    "NetworkRules",
    "NotFound",
    "ObjectMeta",
    "Opaque",
    "OwnerReference",
    "PersistentVolumeClaim",
    "Pod",
    "PodMetadata",
    "PodTemplate",
    "Resource",
    "Sandbox",
    "SandboxClaim",
    "SandboxClaimSpec",
    "SandboxSpec",
    "SandboxTemplate",
    "SandboxTemplateSpec",
    "SandboxWarmPool",
    "SandboxWarmPoolSpec",
    "Selector",
    "Service",
    "ServicePort",
    "ServiceSpec",
    "SetupError",
    "Status",
    "TooManyRequests",
    "Unauthorized",
    "Unavailable",
    "UpdateStrategy",
    "VolumeClaimTemplate",
    "VolumeMetadata",
    "VolumeRetention",
    "crd_for",
    "unpack",
]
