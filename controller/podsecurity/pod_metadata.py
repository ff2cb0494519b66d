"""Check the labels and annotations that a claim or a short form asks for. No I/O."""

from collections.abc import Iterable

from api import Sandbox, SandboxClaim, ShortSandbox
from api.sandboxes import names
from api.selectors import label_key_fault, label_value_fault
from controller import WaitingError
from controller.allowed_domains import MetadataDomains

_NOT_ALLOWED = "is not allowed in AdditionalPodMetadata"
_SYSTEM_DOMAINS = ("kubernetes.io", "k8s.io", names.GROUP)
# The autoscaler's, and the one that the official SDK's snapshot client sets.
_ALWAYS_ALLOWED_ANNOTATIONS = (names.SAFE_TO_EVICT, "podsnapshot.gke.io/ps-name")


def check_pod_metadata(
    asking: SandboxClaim | ShortSandbox, domains: MetadataDomains, sandbox: Sandbox | None = None
) -> None:
    """An annotation that its Sandbox has already passes: refusing it would not take it off."""
    requested = asking.spec.additional_pod_metadata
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
            raise WaitingError("InvalidMetadata", message)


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
