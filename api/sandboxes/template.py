"""The SandboxTemplate kind."""

from typing import Annotated, Literal, TypeAlias

from api.crd.markers import kubernetes_schema
from api.model import Model, Opaque
from api.resource import Column, Resource
from api.sandboxes.names import EXTENSIONS_GROUP
from api.sandboxes.sandbox import AGE_COLUMN, SharedSpec

InjectionPolicy: TypeAlias = Literal["Allowed", "Overrides", "Disallowed"]

_IngressRule: TypeAlias = Annotated[
    Opaque, kubernetes_schema("io.k8s.api.networking.v1.NetworkPolicyIngressRule")
]
_EgressRule: TypeAlias = Annotated[
    Opaque, kubernetes_schema("io.k8s.api.networking.v1.NetworkPolicyEgressRule")
]


class NetworkRules(Model):
    ingress: tuple[_IngressRule, ...] = ()
    """The traffic allowed in. With no rule, none is."""
    egress: tuple[_EgressRule, ...] = ()
    """The traffic allowed out. With no rule, none is."""


class SandboxTemplateSpec(SharedSpec):
    network_policy: NetworkRules | None = None
    """Replaces the default rules: in from the router only, out to public addresses only."""
    network_policy_management: Literal["Managed", "Unmanaged"] = "Managed"
    """Managed keeps a NetworkPolicy for the template's pods; Unmanaged leaves that to you."""
    env_vars_injection_policy: InjectionPolicy = "Disallowed"
    """Whether a claim may add environment variables, or also override the template's."""
    volume_claim_templates_policy: InjectionPolicy = "Disallowed"
    """Whether a claim may add volumes, or also override the template's."""


class SandboxTemplate(
    Resource,
    group=EXTENSIONS_GROUP,
    version="v1beta1",
    zero_defaults=False,
    short_names=("sandboxtemplate",),
    columns=(
        AGE_COLUMN,
        Column("Image", ".spec.podTemplate.spec.containers[0].image", wide=True),
        Column("Network", ".spec.networkPolicyManagement", wide=True),
    ),
):
    """What the sandboxes of a pool look like, and what they may reach on the network."""

    spec: SandboxTemplateSpec
    """What its sandboxes look like, and what claims may change."""
