"""What a pool's members look like. No I/O."""

from api import PodMetadata, Sandbox, SandboxWarmPool, Selector
from api.sandboxes import names
from controller.templates.desired import sandbox_from, with_pod_metadata
from controller.templates.staleness import Revision


def member_selector(pool: SandboxWarmPool) -> Selector:
    return Selector.of({names.POOL_HASH: names.name_hash(pool.name)})


def membership_labels(pool: SandboxWarmPool) -> dict[str, str]:
    return {names.POOL_HASH: names.name_hash(pool.name), names.LAUNCH_TYPE: "warm"}


def is_offered(member: Sandbox, pool: SandboxWarmPool, revision: Revision | None) -> bool:
    """Under Recreate no claim gets an outdated member, so it does not count as ready."""
    return not pool.recreates or (revision is not None and not revision.outdates(member))


def new_member(pool: SandboxWarmPool, revision: Revision, name: str, evictable: bool) -> Sandbox:
    hashes = {
        names.POOL_HASH: names.name_hash(pool.name),
        names.TEMPLATE_HASH: names.name_hash(revision.template.name),
        names.TEMPLATE_CONTENT_HASH: revision.content_hash,
        names.POD_TEMPLATE_HASH: revision.pod_template_hash,
    }
    written = revision.spec.pod_template.metadata
    eviction = {names.SAFE_TO_EVICT: "true"} if evictable else {}
    pod_metadata = PodMetadata(
        labels={**written.labels, **hashes}, annotations={**eviction, **written.annotations}
    )
    labels = hashes | membership_labels(pool) | {names.CREATED_BY: "controller"}
    spec = with_pod_metadata(revision.spec, pod_metadata)
    member = sandbox_from(revision.template, spec, pool, name, labels, {})
    return member.replace(metadata=member.metadata.replace(generate_name=f"{pool.name}-"))
