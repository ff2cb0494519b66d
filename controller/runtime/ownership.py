"""Who owns a child. That gives garbage collection, and routes the child's changes to its owner.

An owner reference cannot leave its owner's namespace. A child elsewhere, which is called remote
here, names its owner in an annotation instead.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from api.frozen import EMPTY
from api.resource import Key, ObjectMeta, OwnerReference, Resource
from controller.runtime.errors import RetryError

if TYPE_CHECKING:
    from controller.runtime.cache import Cache

_REMOTE_OWNER = "sandbox.k8s.io/owner"


class RemoteOwner(NamedTuple):
    """The annotation's value, as in `mirrors.example.com/team-a/tls/6f1e...`."""

    resource: str
    namespace: str
    name: str
    uid: str

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)


def remote_owner(child: Resource) -> RemoteOwner | None:
    parts = child.annotations.get(_REMOTE_OWNER, "").split("/")
    # A Deployment copies its annotations to its ReplicaSets, which are its own.
    return RemoteOwner(*parts) if len(parts) == 4 and child.controller_ref is None else None


def owner_uid(child: Resource) -> str | None:
    """The UID of the object that controls it, in its namespace or elsewhere."""
    owner = child.controller_ref or remote_owner(child)
    return owner.uid if owner else None


def controller_reference(owner: Resource) -> OwnerReference:
    """The owner reference that `child_of` gives a child."""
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
    namespace: str | None = None,
    labels: Mapping[str, str] = EMPTY,
    annotations: Mapping[str, str] = EMPTY,
) -> ObjectMeta:
    """Metadata for an object that `owner` controls: by default with its name and its namespace.

    Give a cluster-scoped child `namespace=""`. If the owner has a namespace and the child is
    outside it, the controller must name the child's kind in `owns_elsewhere`.
    """
    namespace = owner.namespace if namespace is None else namespace
    if remote := owner.namespace not in ("", namespace):
        annotations = {**annotations, _REMOTE_OWNER: _naming(owner)}
    return ObjectMeta(
        name=name or owner.name,
        namespace=namespace,
        labels=labels,
        annotations=annotations,
        owner_references=() if remote else (controller_reference(owner),),
    )


def _naming(owner: Resource) -> str:
    return "/".join(RemoteOwner(owner.info.qualified_name, *owner.key, owner.uid))


def check_child(child: Resource, cache: "Cache") -> None:
    """Raise ValueError for a child that nothing would ever delete."""
    kind, owner = type(child).__name__, remote_owner(child)
    if child.info.namespaced and not child.namespace:
        raise ValueError(f"{kind} {child.name!r} needs a metadata.namespace")
    if not child.info.namespaced and child.namespace and child.controller_ref:
        raise ValueError(f'a {kind} has no namespace: give `child_of` namespace=""')
    if owner and not cache.is_owned_elsewhere(type(child), owner.resource):
        raise ValueError(
            f"{kind} {child.key} is outside its owner's namespace: name {kind} in `owns_elsewhere`"
        )


def require_same_owner(current: Resource, desired: Resource) -> None:
    """Raise a RetryError with the reason NameTaken, unless the two objects have one owner."""
    if owner_uid(current) == owner_uid(desired):
        return
    holder = "has no owner"
    if reference := current.controller_ref:
        holder = f"belongs to another {reference.kind}, {reference.name}"
    elif owner := remote_owner(current):
        holder = f"belongs to {owner.key} of {owner.resource}"
    raise RetryError("NameTaken", f"{current.info.kind} {current.key} already exists and {holder}")
