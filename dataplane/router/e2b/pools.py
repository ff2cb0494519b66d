"""An E2B template is a pool. This says what its sandboxes are like."""

import contextlib
import math
from typing import NamedTuple

from api import Key, SandboxPolicy, SandboxTemplate, SandboxWarmPool, unpack
from api.model import Json
from api.quantities import parse_quantity
from api.sandboxes.policy import policy_named_by
from api.selectors import is_object_name
from dataplane.router.e2b.errors import refused
from dataplane.router.e2b.requests import BY_POLICY, Create
from dataplane.router.e2b.store import Store


class Size(NamedTuple):
    """Each is 0 where the template sets no limit."""

    cpu_count: int = 0
    memory_mb: int = 0
    disk_mb: int = 0


async def find_pool(store: Store, key: Key) -> SandboxWarmPool | None:
    if not is_object_name(key.name):
        return None
    return store.pools.store.get(key) or await store.pools.refresh(key)


def template_of(store: Store, pool: Key) -> SandboxTemplate | None:
    found = store.pools.store.get(pool)
    return store.templates.store.get(found.template_key) if found else None


def size_of(template: SandboxTemplate | None) -> Size:
    if template is None:
        return Size()
    [container, *_] = unpack(template.spec.pod_template.spec).get("containers") or [{}]
    limits = container.get("resources", {}).get("limits", {})
    volumes = (unpack(each.spec) for each in template.spec.volume_claim_templates)
    requests = next(volumes, {}).get("resources", {}).get("requests", {})
    return Size(
        _amount(limits, "cpu", 1),
        _amount(limits, "memory", 2**20),
        _amount(requests, "storage", 2**20),
    )


def _amount(resources: Json, name: str, unit: int) -> int:
    with contextlib.suppress(KeyError, ValueError, ArithmeticError):
        return math.ceil(parse_quantity(resources[name]) / unit)
    return 0


async def require_honoured(store: Store, pool: Key, asked: Create) -> None:
    """A request may ask for a size, or for no internet, if that is what the pool gives anyway."""
    if not (asked.cpu_count or asked.memory_mb or asked.allow_internet_access is False):
        return
    found = await store.pools.refresh(pool)
    template = await store.templates.refresh(found.template_key) if found else None
    size = size_of(template)
    if asked.cpu_count not in (None, size.cpu_count) or asked.memory_mb not in (
        None,
        size.memory_mb,
    ):
        raise refused(
            f"A sandbox's size is set by its pool. The limits of {pool.name} are {size.cpu_count}"
            f" CPUs and {size.memory_mb} MiB, where 0 is none."
        )
    if asked.allow_internet_access is False and not await _is_offline(store, template):
        raise refused(f"allow_internet_access=False cannot be honoured: {BY_POLICY}.")


async def _is_offline(store: Store, template: SandboxTemplate | None) -> bool:
    name = template and policy_named_by(template)
    policy = (
        template and name and await store.client.find(SandboxPolicy, Key(template.namespace, name))
    )
    if not policy:
        return False
    spec = policy.spec
    reaches_out = any(peer.cidr for peer in spec.allow_to) or spec.accept_network_policies
    return spec.network != "internet" and not (spec.egress or spec.dns or reaches_out)
