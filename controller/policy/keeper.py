"""Never let a sandbox lose the NetworkPolicy of its SandboxPolicy.

One whose policy has gone stays until its last sandbox has. One that is deleted is held by a
finalizer until a successor is in place.

A pod is put under a policy only after a live read has shown a lasting NetworkPolicy, by which time
its Sandbox names that policy. We let go only after marking ours deleted and then reading the
Sandboxes live. So one of the two sees the other.
"""

from collections.abc import Iterable
from typing import Any

from api import Key, NetworkPolicy, Pod, Resource, Sandbox, SandboxPolicy, Selector
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import Cache, Context, Controller, Permission, Watch
from controller.networkrules.network_policy import (
    is_lasting,
    network_policies_of,
    new_network_policy,
    sandbox_policy_of,
)
from controller.podsecurity.sandbox_policy import active_policy, by_policy
from informers import Change

_CONFINED: tuple[type[Resource], ...] = (Sandbox, Pod)


def keeper() -> Controller[NetworkPolicy]:
    return Controller(
        NetworkPolicy,
        _reconcile,
        name="sandboxpolicy-keeper",
        watches=[
            Watch(SandboxPolicy, lambda policy, cache: _carrier_keys(policy.key, cache)),
            *(Watch(kind, _carriers_left, when=_leaves_a_policy) for kind in _CONFINED),
        ],
        permissions=[Permission(NetworkPolicy, "create", "patch", "delete")],
        include_deleting=True,
        workers=2,
    )


async def _reconcile(carrier: NetworkPolicy, ctx: Context) -> None:
    if (policy := sandbox_policy_of(carrier)) is None:
        return
    if not carrier.deleting:
        if active_policy(ctx.cache, policy) or await _confines_anything(policy, ctx):
            await ctx.add_finalizer(carrier, names.POLICY_FINALIZER)
        else:
            await ctx.delete_if_unchanged(carrier)
    elif names.POLICY_FINALIZER in carrier.metadata.finalizers:
        if successor := next(filter(is_lasting, network_policies_of(policy, ctx.cache)), None):
            await ctx.touch(successor)  # fails unless it is still as the cache shows it
        elif await _confines_anything(policy, ctx):
            await ctx.create(new_network_policy(policy, carrier.spec, predecessor=carrier))
        await ctx.remove_finalizer(carrier, names.POLICY_FINALIZER)


async def _confines_anything(policy: Key, ctx: Context) -> bool:
    if any(ctx.cache.lookup(kind, by_policy, policy) for kind in _CONFINED):
        return True
    # Sandboxes first: a pod outlasts its Sandbox, and gets its label from it.
    sandboxes = await ctx.fetch_all(Sandbox, policy.namespace)
    if any(policy_named_by(sandbox) == policy.name for sandbox in sandboxes):
        return True
    return bool(
        await ctx.fetch_all(Pod, policy.namespace, Selector.of({names.POLICY: policy.name}))
    )


def _leaves_a_policy(change: Change[Any]) -> bool:
    before = change.old and policy_named_by(change.old)
    return bool(before) and before != (change.new and policy_named_by(change.new))


def _carriers_left(confined: Resource, cache: Cache) -> Iterable[Key]:
    return (key for policy in by_policy(confined) for key in _carrier_keys(policy, cache))


def _carrier_keys(policy: Key, cache: Cache) -> list[Key]:
    return [carrier.key for carrier in network_policies_of(policy, cache)]
