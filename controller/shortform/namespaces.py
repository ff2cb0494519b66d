"""A namespace for one short form, with a quota, default limits, Pod Security and pull secrets."""

import contextlib
from dataclasses import dataclass, field

from api import AlreadyExists, Key, Namespace, ObjectMeta, Opaque, Resource, Secret, ShortSandbox
from api.model import ABSENT, Json
from api.sandboxes import names
from controller import Context, Permission, RetryError
from controller.overwrite import overwrite
from controller.settings import Settings
from controller.shortform.desired import metadata_for, pull_secrets, resources

# In the controller's own namespace.
PULL_SECRET_PERMISSION = Permission(Secret, "get")

_NAME = "sandbox"
_PULL_SECRET_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")
_POD_SECURITY = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class ResourceQuota(Resource, group="", version="v1"):
    spec: Opaque = ABSENT


class LimitRange(Resource, group="", version="v1"):
    spec: Opaque = ABSENT


@dataclass
class _CopiedSecrets:
    names: set[str] = field(default_factory=set)


KINDS: tuple[type[Resource], ...] = (Namespace, ResourceQuota, LimitRange)


async def ensure(short: ShortSandbox, settings: Settings, ctx: Context) -> None:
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
    await overwrite(Namespace(metadata=metadata), ctx)
    await overwrite(ResourceQuota(metadata=metadata_for(short, _NAME), spec=_quota(short)), ctx)
    await overwrite(
        LimitRange(metadata=metadata_for(short, _NAME), spec=_limits(short, settings)), ctx
    )
    for name in pull_secrets(short.spec, settings):
        await _copy_pull_secret(short, Key(settings.home_namespace, name), ctx)


async def delete(short: ShortSandbox, ctx: Context) -> bool:
    """Return whether it is gone."""
    namespace = await ctx.fetch(Namespace, _key(short))
    return namespace is None or not _is_ours(namespace, short) or not await ctx.delete(namespace)


async def _copy_pull_secret(short: ShortSandbox, source: Key, ctx: Context) -> None:
    """Once only: the right to patch Secrets in any namespace would also let us read them."""
    copied = ctx.state(short, _CopiedSecrets).names
    if source.name in copied:
        return
    secret = await ctx.client.find(Secret, source)
    if secret is None or secret.type not in _PULL_SECRET_TYPES:
        raise RetryError("PullSecretNotFound", f'there is no image pull Secret "{source}" to copy')
    with contextlib.suppress(AlreadyExists):
        metadata = metadata_for(short, source.name)
        await ctx.client.create(Secret(metadata=metadata, type=secret.type, data=secret.data))
    copied.add(source.name)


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


def _limits(short: ShortSandbox, settings: Settings) -> Json:
    amounts = resources(short.spec, settings)
    rule = {
        "type": "Container",
        "max": amounts["limits"],
        "default": amounts["limits"],
        "defaultRequest": amounts["requests"],
    }
    return {"limits": [rule]}
