"""What a Sandbox's pod should look like. No I/O."""

from collections.abc import Mapping

from api import Pod, Sandbox, SandboxClaim, SandboxWarmPool, unpack
from api.mergepatch import changes, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS, NO_MESH_LABELS
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import volume_key
from controller import child_of
from controller.sandbox.children import adoption, pod_selector
from controller.templates.isolation import comes_from_template

_RESERVED_PREFIXES = (f"{names.GROUP}/", f"{names.EXTENSIONS_GROUP}/")
_RESERVED_KEYS = (
    names.TRACE_CONTEXT,
    names.POLICY,
    names.PEER_NAME,
    names.DNS_RULES,
    names.CONFINEMENT,
    names.ARCHIVER,
    names.REPLACES,
    names.CPU_REQUEST,
    names.READY_ONCE_LISTENING,
    names.SUPERVISED,
)


def new_pod(sandbox: Sandbox, name: str, *, in_mesh: bool) -> Pod:
    labels, annotations = _wanted_metadata(sandbox, None)
    if not in_mesh:  # unless its template says otherwise
        labels, annotations = {**NO_MESH_LABELS, **labels}, {**NO_MESH_ANNOTATIONS, **annotations}
    present = [
        {k: v for k, v in wanted.items() if v is not None} for wanted in (labels, annotations)
    ]
    return Pod(metadata=child_of(sandbox, name, labels=present[0], annotations=present[1]))


def pod_spec(sandbox: Sandbox) -> Json:
    """The template as written, plus the Sandbox's volumes."""
    spec = unpack(sandbox.spec.pod_template.spec)
    claimed = {
        template.metadata.name: {"claimName": volume_key(sandbox, template).name}
        for template in sandbox.spec.volume_claim_templates
    }
    if claimed:
        spec["volumes"] = [
            *(volume for volume in spec.get("volumes") or () if volume["name"] not in claimed),
            *({"name": name, "persistentVolumeClaim": claim} for name, claim in claimed.items()),
        ]
    return spec


def metadata_patch(sandbox: Sandbox, pod: Pod) -> Json:
    """Adopts the pod if need be, and brings its labels and annotations in step."""
    labels, annotations = _wanted_metadata(sandbox, pod)
    drift = {
        "labels": changes(pod.labels, labels),
        "annotations": changes(pod.annotations, annotations),
    }
    return pruned({"metadata": drift | adoption(pod, sandbox)})


def ignored_keys(sandbox: Sandbox) -> list[str]:
    """Reserved keys in a pod template that a person wrote. Pools and claims add their own."""
    if comes_from_template(sandbox):
        return []
    metadata = sandbox.spec.pod_template.metadata
    return sorted(filter(_is_reserved, {*metadata.labels, *metadata.annotations} - {names.POLICY}))


def _wanted_metadata(
    sandbox: Sandbox, pod: Pod | None
) -> tuple[dict[str, str | None], dict[str, str | None]]:
    """Labels and annotations, with None for a key that must go."""
    template, earlier = sandbox.spec.pod_template.metadata, pod.annotations if pod else {}
    labels, label_list = _propagate(template.labels, earlier.get(names.PROPAGATED_LABELS))
    annotations, annotation_list = _propagate(
        template.annotations, earlier.get(names.PROPAGATED_ANNOTATIONS)
    )
    claim = sandbox.controller_key(SandboxClaim)
    return labels | _managed_labels(sandbox, pod), annotations | {
        names.PROPAGATED_LABELS: label_list,
        names.PROPAGATED_ANNOTATIONS: annotation_list,
        names.CLAIM_NAME: claim.name if claim else None,
    }


def _propagate(
    wanted: Mapping[str, str], listed: str | None
) -> tuple[dict[str, str | None], str | None]:
    """The pod lists the keys that we copied, so that we can remove ours and leave the rest."""
    copied = {key: value for key, value in wanted.items() if not _is_reserved(key)}
    dropped: dict[str, str | None] = dict.fromkeys(filter(None, (listed or "").split(",")))
    return dropped | copied, ",".join(sorted(copied)) if copied or listed is not None else None


def _managed_labels(sandbox: Sandbox, pod: Pod | None) -> dict[str, str | None]:
    own, owner = sandbox.labels, sandbox.controller_ref
    pooled = owner is not None and owner.is_a(SandboxWarmPool)
    creator = own.get(names.CREATED_BY)
    # This label picks the NetworkPolicy, so on a running pod it never changes.
    current_hash = pod.labels.get(names.TEMPLATE_HASH) if pod else None
    # NetworkPolicies add up, so the template's must not select a pod under a SandboxPolicy.
    under_policy = policy_named_by(sandbox) is not None or (pod and names.POLICY in pod.labels)
    by_template = comes_from_template(sandbox) and not under_policy
    return {
        **pod_selector(sandbox),
        names.TEMPLATE_HASH: current_hash or (own[names.TEMPLATE_HASH] if by_template else None),
        names.POOL_HASH: (pooled and own.get(names.POOL_HASH)) or None,
        names.CLAIM_UID: owner.uid if owner and owner.is_a(SandboxClaim) else None,
        names.CREATED_BY: names.known_creator(creator) if creator else None,
    }


def _is_reserved(key: str) -> bool:
    return key.startswith(_RESERVED_PREFIXES) or key in _RESERVED_KEYS
