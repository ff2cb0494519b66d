"""Make a Sandbox from a template, the same way for a pool and for a cold claim."""

from collections.abc import Mapping

from api import PodMetadata, PodTemplate, Resource, Sandbox, SandboxSpec, SandboxTemplate, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.snapshot import SEEDING, snapshot_named_by
from controller import child_of
from controller.podsecurity.runtime import injection_of
from controller.settings import Settings


def is_managed(template: SandboxTemplate) -> bool:
    return template.spec.network_policy_management == "Managed"


def uses_default_policy(template: SandboxTemplate) -> bool:
    own_rules = template.spec.network_policy is not None or policy_named_by(template) is not None
    return is_managed(template) and not own_rules


def with_secure_defaults(pod_spec: Json, dns_servers: tuple[str, ...]) -> Json:
    """No API token unless asked for. With `dns_servers`, resolve through them by default."""
    secured = {"automountServiceAccountToken": False} | pod_spec
    if dns_servers and not pod_spec.get("dnsPolicy"):
        given = pod_spec.get("dnsConfig") or {}
        servers = given.get("nameservers") or list(dns_servers)
        secured |= {"dnsPolicy": "None", "dnsConfig": given | {"nameservers": servers}}
    return secured


def dns_servers_for(template: SandboxTemplate, settings: Settings) -> tuple[str, ...]:
    """The default policy blocks the cluster's own DNS, so its pods need public resolvers."""
    return settings.dns_servers if uses_default_policy(template) else ()


def sandbox_spec_of(template: SandboxTemplate, settings: Settings) -> SandboxSpec:
    given = template.spec
    pod_spec = unpack(given.pod_template.spec)
    return SandboxSpec(
        pod_template=PodTemplate(
            spec=with_secure_defaults(pod_spec, dns_servers_for(template, settings)),
            metadata=given.pod_template.metadata,
        ),
        volume_claim_templates=given.volume_claim_templates,
        service=given.service,
        failed_pod_policy=given.failed_pod_policy,
        persistent_volume_claim_retention_policy=given.persistent_volume_claim_retention_policy,
    )


def with_pod_metadata(spec: SandboxSpec, metadata: PodMetadata) -> SandboxSpec:
    return spec.replace(pod_template=spec.pod_template.replace(metadata=metadata))


def sandbox_from(
    template: SandboxTemplate,
    spec: SandboxSpec,
    owner: Resource,
    name: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
) -> Sandbox:
    recorded = {
        names.TEMPLATE_NAME: template.name,
        # So that the Sandbox still knows that it needs a policy if the template is deleted.
        names.NETWORK_POLICY: "required" if is_managed(template) else "unmanaged",
    }
    if injection := injection_of(template):
        recorded[names.INJECT_RUNTIME] = injection
    if snapshot := snapshot_named_by(template):
        recorded[names.SNAPSHOT] = snapshot.name
        annotations = {names.AWAITING_FILES: SEEDING + snapshot.name, **annotations}
    labels = {**labels, names.TEMPLATE_HASH: names.name_hash(template.name)}
    if (policy := policy_named_by(template)) is not None:
        labels[names.POLICY] = policy
    metadata = child_of(owner, name, labels=labels, annotations={**annotations, **recorded})
    return Sandbox(metadata=metadata, spec=spec)
