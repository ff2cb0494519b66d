"""What reconciles a claim besides its own Sandbox: whatever it may be waiting for."""

from collections.abc import Hashable, Iterable
from typing import Any

from api import (
    Key,
    NetworkPolicy,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
)
from api.sandboxes.policy import POLICY_NOT_FOUND
from controller import Cache, Watch, generation_changed, same_key
from controller.claim.giving_up import WILL_NOT_START
from controller.claim.warm_index import became_available
from controller.podsecurity.sandbox_policy import came_under_policy, sandbox_of
from controller.templates.lookup import pools_of
from informers import Change


def watches(policies: bool) -> list[Watch[Any]]:
    return [
        *([Watch(SandboxPolicy, _waiting_for_policy, when=generation_changed)] if policies else []),
        Watch(Sandbox, same_key),  # it may hold the claim's name
        Watch(Sandbox, _waiting_for_member, when=became_available),
        Watch(SandboxWarmPool, _waiting_for_pool, when=_was_edited),
        Watch(SandboxTemplate, _waiting_for_template),
        Watch(Pod, _served_by, when=came_under_policy),
        Watch(NetworkPolicy),
    ]


def _was_edited(change: Change[SandboxWarmPool]) -> bool:
    old, new = change.old, change.new
    return generation_changed(change) or bool(old and new and old.annotations != new.annotations)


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


def _by_namespace_if_policy_is_missing(claim: SandboxClaim) -> Iterable[Hashable]:
    is_missing = claim.status.reason("Ready") in (POLICY_NOT_FOUND, WILL_NOT_START)
    return (claim.namespace,) if is_missing else ()


def _waiting_for_policy(policy: SandboxPolicy, cache: Cache) -> Iterable[Key]:
    waiting = cache.lookup(SandboxClaim, _by_namespace_if_policy_is_missing, policy.namespace)
    return (claim.key for claim in waiting)


def _served_by(pod: Pod, cache: Cache) -> Iterable[Key]:
    sandbox = sandbox_of(pod, cache)
    return filter(None, [sandbox.controller_key(SandboxClaim)]) if sandbox else ()
