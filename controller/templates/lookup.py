"""Find templates, and what was made from them, in the cache."""

from collections.abc import Hashable, Iterable

from api import Key, Resource, Sandbox, SandboxTemplate, SandboxWarmPool
from api.sandboxes import names
from controller import Cache


def template_label(template: Key) -> tuple[str, str]:
    """What `by_template_label` files this template's Sandboxes and pods under."""
    return template.namespace, names.name_hash(template.name)


def by_template_label(obj: Resource) -> Iterable[Hashable]:
    label = obj.labels.get(names.TEMPLATE_HASH)
    return ((obj.namespace, label),) if label else ()


def _by_name_hash(template: SandboxTemplate) -> Iterable[Hashable]:
    return (template_label(template.key),)


def _by_template(pool: SandboxWarmPool) -> Iterable[Hashable]:
    return (pool.template_key,)


def active_template(cache: Cache, key: Key) -> SandboxTemplate | None:
    template = cache.get(SandboxTemplate, key)
    return None if template is None or template.deleting else template


def templates_hashing_to(cache: Cache, namespace: str, digest: str) -> list[SandboxTemplate]:
    return cache.lookup(SandboxTemplate, _by_name_hash, (namespace, digest))


def pools_of(template: SandboxTemplate, cache: Cache) -> list[Key]:
    return [pool.key for pool in cache.lookup(SandboxWarmPool, _by_template, template.key)]


def template_key_of(sandbox: Sandbox, cache: Cache) -> Key:
    """The template that a Sandbox belongs to for life, whatever its pool or claim says later."""
    recorded = sandbox.template_name
    digest = sandbox.labels.get(names.TEMPLATE_HASH, "")
    if names.name_hash(recorded) != digest:  # the label decides which policy applies
        for template in templates_hashing_to(cache, sandbox.namespace, digest):
            return template.key
    return Key(sandbox.namespace, recorded)
