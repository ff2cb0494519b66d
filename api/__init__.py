"""Typed Kubernetes objects, their CRDs, and the REST client."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
        Secret,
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
        NotServed,
        SetupError,
        TooManyRequests,
        Unauthorized,
        Unavailable,
    )
    from api.model import Model, Opaque, unpack
    from api.resource import Column, Key, ObjectMeta, OwnerReference, Resource
    from api.sandboxes.activity import SandboxActivity
    from api.sandboxes.claim import EnvVar, Lifecycle, SandboxClaim, SandboxClaimSpec
    from api.sandboxes.egress import Credential, Egress, EgressRule
    from api.sandboxes.idle import IdleRules
    from api.sandboxes.policy import (
        FilesystemRules,
        Peer,
        ProcessRules,
        SandboxPolicy,
        SandboxPolicySpec,
    )
    from api.sandboxes.sandbox import (
        PodMetadata,
        PodTemplate,
        Sandbox,
        SandboxSpec,
        VolumeClaimTemplate,
        VolumeMetadata,
        VolumeRetention,
    )
    from api.sandboxes.short_form import (
        PolicyReference,
        SandboxResources,
        SandboxStorage,
        ShortSandbox,
        ShortSandboxSpec,
        Variable,
    )
    from api.sandboxes.template import NetworkRules, SandboxTemplate, SandboxTemplateSpec
    from api.sandboxes.warmpool import (
        LocalReference,
        SandboxWarmPool,
        SandboxWarmPoolSpec,
        UpdateStrategy,
    )
    from api.selectors import Selector
else:
    _MODULES = (
        "errors model resource conditions selectors core client.client crd.definition"
        " sandboxes.sandbox sandboxes.claim sandboxes.template sandboxes.warmpool sandboxes.policy"
        " sandboxes.egress sandboxes.idle sandboxes.short_form sandboxes.activity"
    )

    def __getattr__(name):
        """Names load at first use, so that a program that needs no sandbox kind loads none."""
        for module in _MODULES.split() if name in __all__ else ():
            if found := getattr(importlib.import_module(f"api.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AlreadyExists",
    "ApiError",
    "Client",
    "Column",
    "Condition",
    "ConfigMap",
    "Conflict",
    "Credential",
    "Egress",
    "EgressRule",
    "EnvVar",
    "Event",
    "Expired",
    "FilesystemRules",
    "Forbidden",
    "IdleRules",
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
    "NotServed",
    "ObjectMeta",
    "Opaque",
    "OwnerReference",
    "Peer",
    "PersistentVolumeClaim",
    "Pod",
    "PodMetadata",
    "PodTemplate",
    "PolicyReference",
    "ProcessRules",
    "Resource",
    "Sandbox",
    "SandboxActivity",
    "SandboxClaim",
    "SandboxClaimSpec",
    "SandboxPolicy",
    "SandboxPolicySpec",
    "SandboxResources",
    "SandboxSpec",
    "SandboxStorage",
    "SandboxTemplate",
    "SandboxTemplateSpec",
    "SandboxWarmPool",
    "SandboxWarmPoolSpec",
    "Secret",
    "Selector",
    "Service",
    "ServicePort",
    "ServiceSpec",
    "SetupError",
    "ShortSandbox",
    "ShortSandboxSpec",
    "Status",
    "TooManyRequests",
    "Unauthorized",
    "Unavailable",
    "UpdateStrategy",
    "Variable",
    "VolumeClaimTemplate",
    "VolumeMetadata",
    "VolumeRetention",
    "crd_for",
    "unpack",
]
