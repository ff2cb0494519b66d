"""What a claim's Sandbox should look like. No I/O."""

from collections.abc import Mapping

from api import EMPTY, PodMetadata, PodTemplate, Sandbox, SandboxClaim, SandboxTemplate, unpack
from api.mergepatch import changes, diff, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.command_env import pod_env_of
from api.sandboxes.policy import policy_named_by
from api.sandboxes.snapshot import fork_mark_of
from controller import WaitingError, compat, controller_reference
from controller.claim.injection import command_env_annotation, inject_env, merge_volumes
from controller.settings import Settings
from controller.templates.desired import sandbox_from, sandbox_spec_of

_POOL_LABELS = (names.POOL_HASH, names.TEMPLATE_CONTENT_HASH, names.POD_TEMPLATE_HASH)


def cold_sandbox(
    claim: SandboxClaim,
    template: SandboxTemplate,
    settings: Settings,
    limits: Mapping[str, str] = EMPTY,
) -> Sandbox:
    if (chosen := policy_named_by(claim)) is not None:
        template = template.replace(
            metadata=template.metadata.replace(labels={**template.labels, names.POLICY: chosen})
        )
    spec, rules = sandbox_spec_of(template, settings), template.spec
    digest = names.name_hash(template.name)
    volumes = merge_volumes(
        spec.volume_claim_templates,
        claim.spec.volume_claim_templates,
        rules.volume_claim_templates_policy,
    )
    pod_metadata = pod_metadata_for(claim, spec.pod_template.metadata, digest)
    pod_spec = unpack(spec.pod_template.spec)
    annotations = inject_env(pod_spec, pod_env_of(claim), rules.env_vars_injection_policy)
    annotations |= {**command_env_annotation(claim), **limits}
    spec = spec.replace(
        pod_template=PodTemplate(spec=pod_spec, metadata=pod_metadata),
        volume_claim_templates=volumes,
    )
    labels = {k: v for k, v in _identity_labels(claim, digest).items() if v} | {
        names.LAUNCH_TYPE: "cold"
    }
    if trace := settings.tracer.context_for(claim):
        annotations[names.TRACE_CONTEXT] = trace
    return sandbox_from(
        template, spec, claim, claim.name, labels, annotations | fork_mark_of(claim)
    )


def bound_patch(claim: SandboxClaim, sandbox: Sandbox, template: SandboxTemplate | None) -> Json:
    """Keeps a bound Sandbox's metadata in step. `template` is the Sandbox's own."""
    current = sandbox.spec.pod_template.metadata
    digest = sandbox.labels.get(names.TEMPLATE_HASH, "")
    digest = digest or (names.name_hash(template.name) if template else "")
    base = (
        template.spec.pod_template.metadata if template else _in_place_of_template(claim, current)
    )
    wanted = pod_metadata_for(claim, base, digest)
    labels = (
        _identity_labels(claim, digest)
        | dict.fromkeys(_POOL_LABELS)
        | {names.LAUNCH_TYPE: compat.launch_type_of(sandbox, claim)}
    )
    variables = {names.COMMAND_ENV: None} | command_env_annotation(claim)
    pod_metadata = {
        "labels": diff(current.labels, wanted.labels),
        "annotations": diff(current.annotations, wanted.annotations),
    }
    return pruned(
        {
            "metadata": {
                "labels": changes(sandbox.labels, labels),
                "annotations": changes(sandbox.annotations, variables),
            },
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
    if annotations := fork_mark_of(claim) | ({names.TRACE_CONTEXT: trace} if trace else {}):
        metadata["annotations"] = metadata.get("annotations", {}) | annotations
    return patch


def pod_metadata_for(claim: SandboxClaim, template: PodMetadata, template_hash: str) -> PodMetadata:
    """The template's pod metadata, the claim's identity, and what the claim asks for."""
    requested = claim.spec.additional_pod_metadata
    _refuse_overrides("label", template.labels, requested.labels)
    _refuse_overrides("annotation", template.annotations, requested.annotations)
    identity = {k: v for k, v in _identity_labels(claim, template_hash).items() if v}
    return PodMetadata(
        labels={**template.labels, **identity, **requested.labels},
        annotations={**template.annotations, **requested.annotations},
    )


def _in_place_of_template(claim: SandboxClaim, current: PodMetadata) -> PodMetadata:
    """With the template gone, start from what the Sandbox has, less what its pool added."""
    requested = claim.spec.additional_pod_metadata
    dropped = {*_POOL_LABELS, names.CREATED_BY, *requested.labels}
    return PodMetadata(
        labels={k: v for k, v in current.labels.items() if k not in dropped},
        annotations={
            k: v
            for k, v in current.annotations.items()
            if k not in requested.annotations and (k, v) != (names.SAFE_TO_EVICT, "true")
        },
    )


def _identity_labels(claim: SandboxClaim, template_hash: str) -> dict[str, str | None]:
    return {
        names.CLAIM_UID: claim.uid,
        names.TEMPLATE_HASH: template_hash or None,
        names.CREATED_BY: claim.labels.get(names.CREATED_BY) or None,
    }


def _refuse_overrides(sort: str, template: Mapping[str, str], requested: Mapping[str, str]) -> None:
    for key, value in requested.items():
        if template.get(key, value) != value:
            raise WaitingError(
                "InvalidMetadata",
                f'metadata override conflict: {sort} "{key}" is defined in template with value'
                f' "{template[key]}", but claim requests "{value}"',
            )
