"""Check and merge the labels and annotations that a claim asks for. No I/O."""

from collections.abc import Iterable, Mapping

from api import PodMetadata, Sandbox, SandboxClaim
from api.sandboxes import names
from api.selectors import label_key_fault, label_value_fault
from controller.allowed_domains import MetadataDomains
from controller.claim.rejection import Rejection

POOL_LABELS = (names.POOL_HASH, names.TEMPLATE_CONTENT_HASH, names.POD_TEMPLATE_HASH)

_NOT_ALLOWED = "is not allowed in AdditionalPodMetadata"
_SYSTEM_DOMAINS = ("kubernetes.io", "k8s.io", names.GROUP)
# The autoscaler's, and the one that the official SDK's snapshot client sets.
_ALWAYS_ALLOWED_ANNOTATIONS = (names.SAFE_TO_EVICT, "podsnapshot.gke.io/ps-name")


def check_requested(
    claim: SandboxClaim, domains: MetadataDomains, sandbox: Sandbox | None = None
) -> None:
    """An annotation that its Sandbox has already passes: refusing it would not take it off."""
    requested = claim.spec.additional_pod_metadata
    present = sandbox.spec.pod_template.metadata.annotations if sandbox else {}
    faults = [
        *(("label", k, _label_fault(k, v, domains.labels)) for k, v in requested.labels.items()),
        *(
            ("annotation", k, _annotation_fault(k, domains.annotations))
            for k, v in requested.annotations.items()
            if present.get(k) != v
        ),
    ]
    for sort, key, fault in faults:
        if fault:
            message = f'invalid additionalPodMetadata: failed to validate {sort} "{key}": {fault}'
            raise Rejection("InvalidMetadata", message)


def merged(claim: SandboxClaim, template: PodMetadata, template_hash: str) -> PodMetadata:
    """The template's pod metadata, the claim's identity, and what the claim asks for."""
    requested = claim.spec.additional_pod_metadata
    _refuse_overrides("label", template.labels, requested.labels)
    _refuse_overrides("annotation", template.annotations, requested.annotations)
    identity = {k: v for k, v in identity_labels(claim, template_hash).items() if v}
    return PodMetadata(
        labels={**template.labels, **identity, **requested.labels},
        annotations={**template.annotations, **requested.annotations},
    )


def in_place_of_template(claim: SandboxClaim, current: PodMetadata) -> PodMetadata:
    """With the template gone, start from what the Sandbox has, less what its pool added."""
    requested = claim.spec.additional_pod_metadata
    dropped = {*POOL_LABELS, names.CREATED_BY, *requested.labels}
    return PodMetadata(
        labels={k: v for k, v in current.labels.items() if k not in dropped},
        annotations={
            k: v
            for k, v in current.annotations.items()
            if k not in requested.annotations and (k, v) != (names.SAFE_TO_EVICT, "true")
        },
    )


def identity_labels(claim: SandboxClaim, template_hash: str) -> dict[str, str | None]:
    return {
        names.CLAIM_UID: claim.uid,
        names.TEMPLATE_HASH: template_hash or None,
        names.CREATED_BY: claim.labels.get(names.CREATED_BY) or None,
    }


def _refuse_overrides(sort: str, template: Mapping[str, str], requested: Mapping[str, str]) -> None:
    for key, value in requested.items():
        if template.get(key, value) != value:
            raise Rejection(
                "InvalidMetadata",
                f'metadata override conflict: {sort} "{key}" is defined in template with value'
                f' "{template[key]}", but claim requests "{value}"',
            )


def _label_fault(key: str, value: str, allowed: Iterable[str]) -> str | None:
    domain = key.rpartition("/")[0]
    if fault := label_key_fault(key):
        return f'invalid label key: "{key}": {fault}'
    if (key.lower(), value.lower()) == ("app", "sandbox-router"):
        return f'restricted system label value: "{key}"="{value}" {_NOT_ALLOWED}'
    if domain == names.OUR_GROUP:
        return f'restricted system domain: "{key}" {_NOT_ALLOWED}'
    if not domain:
        return (
            f"label \"{key}\" must have a domain prefix (e.g. 'sandbox.users.io/my-label') to"
            " prevent opting into unintended policy domains"
        )
    if not _is_within(domain, allowed):
        return f'label domain "{domain}" is not in the allowlist'
    if fault := label_value_fault(value):
        return f'invalid label value: "{value}" does not match allowed pattern: {fault}'
    return None


def _annotation_fault(key: str, allowed: tuple[str, ...]) -> str | None:
    domain = key.rpartition("/")[0]
    if fault := label_key_fault(key):
        return f'invalid annotation key: "{key}": {fault}'
    if key in _ALWAYS_ALLOWED_ANNOTATIONS:
        return None
    if _is_within(domain, _SYSTEM_DOMAINS):
        return f'restricted system domain: "{key}" {_NOT_ALLOWED}'
    if not domain:  # container runtimes read such keys, as in io.katacontainers.config
        return f"annotation \"{key}\" must have a domain prefix (e.g. '{allowed[0]}/my-note')"
    if not _is_within(domain, allowed):
        return f'annotation domain "{domain}" is not in the allowlist'
    return None


def _is_within(domain: str, parents: Iterable[str]) -> bool:
    return any(domain == parent or domain.endswith(f".{parent}") for parent in parents)
