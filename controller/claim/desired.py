"""What a claim's Sandbox should look like. No I/O."""

from api import PodTemplate, Sandbox, SandboxClaim, SandboxTemplate, unpack
from api.mergepatch import changes, diff, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import controller_reference
from controller.claim.injection import inject_env, merge_volumes
from controller.claim.pod_metadata import POOL_LABELS, identity_labels, in_place_of_template, merged
from controller.settings import Settings
from controller.templates.desired import sandbox_spec_of, stamp


def cold_sandbox(claim: SandboxClaim, template: SandboxTemplate, settings: Settings) -> Sandbox:
    if (chosen := policy_named_by(claim)) is not None:
        template = template.replace(
            metadata=template.metadata.replace(labels={**template.labels, names.POLICY: chosen})
        )
    spec, rules, digest = (
        sandbox_spec_of(template, settings),
        template.spec,
        names.name_hash(template.name),
    )
    volumes = merge_volumes(
        spec.volume_claim_templates,
        claim.spec.volume_claim_templates,
        rules.volume_claim_templates_policy,
    )
    pod_metadata = merged(claim, spec.pod_template.metadata, digest)
    pod_spec = unpack(spec.pod_template.spec)
    annotations = inject_env(pod_spec, claim.spec.env, rules.env_vars_injection_policy)
    spec = spec.replace(
        pod_template=PodTemplate(spec=pod_spec, metadata=pod_metadata),
        volume_claim_templates=volumes,
    )
    labels = {k: v for k, v in identity_labels(claim, digest).items() if v} | {
        names.LAUNCH_TYPE: "cold"
    }
    if trace := settings.tracer.context_for(claim):
        annotations[names.TRACE_CONTEXT] = trace
    return stamp(template, spec, claim, claim.name, labels, annotations)


def bound_patch(claim: SandboxClaim, sandbox: Sandbox, template: SandboxTemplate | None) -> Json:
    """Keeps a bound Sandbox's metadata in step. `template` is the Sandbox's own."""
    current, digest = (
        sandbox.spec.pod_template.metadata,
        sandbox.labels.get(names.TEMPLATE_HASH, ""),
    )
    digest = digest or (names.name_hash(template.name) if template else "")
    base = template.spec.pod_template.metadata if template else in_place_of_template(claim, current)
    wanted = merged(claim, base, digest)
    launch_type = sandbox.labels.get(names.LAUNCH_TYPE) or (
        "cold" if sandbox.name == claim.name else "warm"
    )
    labels = (
        identity_labels(claim, digest)
        | dict.fromkeys(POOL_LABELS)
        | {names.LAUNCH_TYPE: launch_type}
    )
    pod_metadata = {
        "labels": diff(current.labels, wanted.labels),
        "annotations": diff(current.annotations, wanted.annotations),
    }
    return pruned(
        {
            "metadata": {"labels": changes(sandbox.labels, labels)},
            "spec": {"podTemplate": {"metadata": pod_metadata}},
        }
    )


def take_patch(
    claim: SandboxClaim, member: Sandbox, template: SandboxTemplate | None, trace: str | None
) -> Json:
    """The one write that moves a member from its pool to a claim."""
    patch = bound_patch(claim, member, template)
    metadata = patch.setdefault("metadata", {})
    metadata["ownerReferences"] = [controller_reference(claim)]
    if trace:
        metadata["annotations"] = {names.TRACE_CONTEXT: trace}
    return patch
