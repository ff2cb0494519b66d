"""What wakes a claim besides its own Sandbox: whatever it may be waiting for."""

from collections.abc import Hashable, Iterable
from typing import Any

from api import Key, NetworkPolicy, Pod, Sandbox, SandboxClaim, SandboxTemplate, SandboxWarmPool
from controller.blueprint.lookup import pools_of
from controller.claim.stock import became_available
from controller.runtime.cache import Cache
from controller.runtime.controller import Watch, generation_changed, same_key


def watches() -> list[Watch[Any]]:
    return [
        Watch(Sandbox, same_key),  # it may hold the claim's name
        Watch(Sandbox, _waiting_for_member, when=became_available),
        Watch(SandboxWarmPool, _waiting_for_pool, when=generation_changed),
        Watch(SandboxTemplate, _waiting_for_template, when=generation_changed),
        Watch(Pod),
        Watch(NetworkPolicy),
    ]


def _by_pool_if_waiting(claim: SandboxClaim) -> Iterable[Hashable]:
    served = claim.sandbox_key and claim.status.reason("Ready") != "InvalidMetadata"
    return () if served or claim.status.reason("Ready") == "ClaimExpired" else (claim.pool_key,)


def _waiting_on(pool: Key, cache: Cache) -> list[Key]:
    return [claim.key for claim in cache.lookup(SandboxClaim, _by_pool_if_waiting, pool)]


def _waiting_for_pool(pool: SandboxWarmPool, cache: Cache) -> Iterable[Key]:
    return _waiting_on(pool.key, cache)


def _waiting_for_member(member: Sandbox, cache: Cache) -> Iterable[Key]:
    pool = member.controller_key(SandboxWarmPool)
    return _waiting_on(pool, cache) if pool else ()


def _waiting_for_template(template: SandboxTemplate, cache: Cache) -> Iterable[Key]:
    return (key for pool in pools_of(template, cache) for key in _waiting_on(pool, cache))
