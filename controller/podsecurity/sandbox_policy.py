"""Which policy a pod is under, and whether it has been found to meet it."""

import functools
import hashlib
from collections.abc import Iterable

import msgspec

from api import (
    Condition,
    FilesystemRules,
    Key,
    Pod,
    ProcessRules,
    Resource,
    Sandbox,
    SandboxPolicy,
    SandboxPolicySpec,
)
from api.sandboxes import names
from api.sandboxes.policy import POLICY_NOT_FOUND, policy_named_by
from controller import Cache, WaitingError
from controller.podsecurity.supervision import supervision_of
from informers import Change

PENDING = "pending-"


def active_policy(cache: Cache, key: Key) -> SandboxPolicy | None:
    policy = cache.get(SandboxPolicy, key) if cache.tracked(SandboxPolicy) else None
    return None if policy is None or policy.deleting else policy


def policy_of(obj: Resource, cache: Cache) -> SandboxPolicy | None:
    """The active policy that its label names."""
    name = policy_named_by(obj)
    return active_policy(cache, Key(obj.namespace, name)) if name else None


def by_policy(obj: Resource) -> Iterable[Key]:
    name = policy_named_by(obj)
    return (Key(obj.namespace, name),) if name else ()


def require_policy(cache: Cache, key: Key) -> SandboxPolicy:
    if policy := active_policy(cache, key):
        return policy
    cause = "not found"
    if not cache.tracked(SandboxPolicy):
        cause = (
            "cannot be applied: the controller runs without policies."
            " Install their CRDs and RBAC, and restart it"
        )
    raise WaitingError(POLICY_NOT_FOUND, f'SandboxPolicy "{key.name}" {cause}')


def fingerprint(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:16]


def fixed_rules_of(policy: SandboxPolicySpec) -> str:
    """Stands for the rules that cannot change once a pod has been created."""
    placeholders = policy.egress and frozenset(each.variable for each in policy.egress.credentials)
    return _fixed_rules(policy.process, policy.filesystem, placeholders, supervision_of(policy))


@functools.lru_cache(maxsize=256)
def _fixed_rules(
    process: ProcessRules,
    filesystem: FilesystemRules | None,
    placeholders: frozenset[str] | None,
    supervision: str,
) -> str:
    parts = [rules and msgspec.structs.asdict(rules) for rules in (process, filesystem)]
    return fingerprint([*parts, placeholders, *filter(None, [supervision])])


def verified_rules(pod: Pod) -> str:
    """The fixed rules that the pod was found to meet. Empty until it has been."""
    recorded = pod.annotations.get(names.CONFINEMENT, "")
    return "" if recorded.startswith(PENDING) else recorded


def is_under_policy(pod: Pod, policy: str) -> bool:
    return pod.labels.get(names.POLICY) == policy and bool(verified_rules(pod))


def pending_policy_condition(sandbox: Sandbox, cache: Cache) -> Condition | None:
    """In place of a Ready that predates the policy which the Sandbox now names."""
    name = policy_named_by(sandbox)
    if name is None or not sandbox.ready:
        return None
    if any(is_under_policy(pod, name) for pod in cache.owned_by(sandbox, Pod)):
        return None
    return Condition.false("Ready", "SandboxNotReady", f'SandboxPolicy "{name}" is being applied')


def came_under_policy(change: Change[Pod]) -> bool:
    old, new = change.old, change.new
    name = new and new.labels.get(names.POLICY)
    return bool(
        new and name and is_under_policy(new, name) and not (old and is_under_policy(old, name))
    )


def sandbox_of(pod: Pod, cache: Cache) -> Sandbox | None:
    key = pod.controller_key(Sandbox)
    return cache.track(Sandbox).store.get(key) if key else None
