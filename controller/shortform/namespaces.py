"""A namespace for one short form, with a quota, default limits and Pod Security."""

from api import Key, Namespace, ObjectMeta, Opaque, Resource, ShortSandbox
from api.model import ABSENT, Json
from api.sandboxes import names
from controller import Context, RetryError
from controller.shortform.desired import metadata_for, resources

_NAME = "sandbox"
_POD_SECURITY = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class ResourceQuota(Resource, group="", version="v1"):
    spec: Opaque = ABSENT


class LimitRange(Resource, group="", version="v1"):
    spec: Opaque = ABSENT


KINDS: tuple[type[Resource], ...] = (Namespace, ResourceQuota, LimitRange)


async def ensure(short: ShortSandbox, ctx: Context) -> None:
    key = _key(short)
    if (existing := ctx.cache.get(Namespace, key)) and not _is_ours(existing, short):
        raise RetryError("NameTaken", f'namespace "{key.name}" exists, and is not this sandbox\'s')
    if existing and existing.deleting:
        raise RetryError("NamespaceTerminating", f'namespace "{key.name}" is being deleted')
    metadata = ObjectMeta(
        name=key.name,
        labels={**_POD_SECURITY, names.SHORT_FORM_UID: short.uid},
        annotations={names.SHORT_FORM: str(short.key)},
    )
    await ctx.ensure(Namespace(metadata=metadata))
    await ctx.ensure(ResourceQuota(metadata=metadata_for(short, _NAME), spec=_quota(short)))
    await ctx.ensure(LimitRange(metadata=metadata_for(short, _NAME), spec=_limits(short)))


async def delete(short: ShortSandbox, ctx: Context) -> bool:
    """Return whether it is gone."""
    namespace = await ctx.fetch(Namespace, _key(short))
    return namespace is None or not _is_ours(namespace, short) or not await ctx.delete(namespace)


def _key(short: ShortSandbox) -> Key:
    return Key("", short.sandbox_key.namespace)


def _is_ours(namespace: Namespace, short: ShortSandbox) -> bool:
    return namespace.labels.get(names.SHORT_FORM_UID) == short.uid


def _quota(short: ShortSandbox) -> Json:
    """The LimitRange bounds its one pod. A quota on that would count the runtime's overhead too."""
    storage = short.spec.storage
    return {
        "hard": {
            "pods": 1,
            "services": 1,
            "persistentvolumeclaims": int(storage is not None),
            "requests.storage": storage.size if storage else 0,
        }
    }


def _limits(short: ShortSandbox) -> Json:
    amounts = resources(short.spec)
    rule = {
        "type": "Container",
        "max": amounts["limits"],
        "default": amounts["limits"],
        "defaultRequest": amounts["requests"],
    }
    return {"limits": [rule]}
