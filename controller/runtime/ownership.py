"""Owner references, which give garbage collection and route a child's changes to its owner."""

from collections.abc import Mapping

from api.frozen import EMPTY
from api.resource import ObjectMeta, OwnerReference, Resource


def controller_reference(owner: Resource) -> OwnerReference:
    return OwnerReference(
        api_version=owner.info.api_version,
        kind=owner.info.kind,
        name=owner.name,
        uid=owner.uid,
        controller=True,
        block_owner_deletion=True,
    )


def child_of(
    owner: Resource,
    name: str | None = None,
    *,
    labels: Mapping[str, str] = EMPTY,
    annotations: Mapping[str, str] = EMPTY,
) -> ObjectMeta:
    """Metadata for an object that `owner` controls: in its namespace, by default with its name."""
    return ObjectMeta(
        name=name or owner.name,
        namespace=owner.namespace,
        labels=labels,
        annotations=annotations,
        owner_references=(controller_reference(owner),),
    )
