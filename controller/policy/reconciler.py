"""Keep a SandboxPolicy's NetworkPolicy as it says."""

import ipaddress
from collections.abc import Hashable, Iterable
from typing import Any

from api import (
    AlreadyExists,
    Condition,
    Key,
    NetworkPolicy,
    Pod,
    Resource,
    SandboxPolicy,
    unpack,
)
from api.mergepatch import diff
from api.sandboxes import names
from api.sandboxes.policy import SANDBOX_DNS
from controller import (
    Cache,
    Context,
    Controller,
    Permission,
    RetryError,
    Watch,
    report_not_ready,
    reported_as,
)
from controller.cluster_ranges import address_changed, addresses_of, block_of
from controller.networkrules.dns import older_pods_policy, predates_sandbox_dns
from controller.networkrules.network_policy import (
    is_blocked,
    network_policies_of,
    network_policy_in_force,
    network_spec,
    new_network_policy,
    sandbox_policy_of,
)
from controller.overwrite import overwrite
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from informers import Change


class PolicyReconciler:
    """Keeps every NetworkPolicy of a SandboxPolicy up to date, and says so in Ready."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxPolicy]:
        ranges = self._settings.cluster_ranges
        sources: list[type[Resource]] = [Pod, *self._settings.range_sources]
        watches: list[Watch[Any]] = [
            Watch(NetworkPolicy, _its_policy),
            *(Watch(kind, _with_ranges, when=ranges.is_news) for kind in sources),
            Watch(Pod, _listing_its_block, when=address_changed),
            Watch(Pod, _policy_if_older, when=_gone_or_relabelled),
        ]
        return Controller(
            SandboxPolicy,
            self.reconcile,
            on_error=report_not_ready,
            watches=watches,
            permissions=[Permission(NetworkPolicy, "create", "patch", "delete")],
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, policy: SandboxPolicy, ctx: Context) -> None:
        spec = network_spec(policy, self._settings)
        existing = network_policies_of(policy.key, ctx.cache)
        with reported_as("NetworkPolicyRefused", "its NetworkPolicy was refused: "):
            await self._sync_older_pods_dns(policy, ctx)  # first, so that they never lack it
            if not existing:
                await _create(new_network_policy(policy.key, spec), ctx)
            for each in existing:  # a terminating one is enforced too
                await ctx.add_finalizer(each, names.POLICY_FINALIZER)
                await ctx.patch(each, diff({"spec": unpack(each.spec)}, {"spec": spec}))
        await ctx.set_condition(policy, self._ready(policy, ctx.cache))

    async def _sync_older_pods_dns(self, policy: SandboxPolicy, ctx: Context) -> None:
        spec, wanted = policy.spec, older_pods_policy(policy, self._settings)
        had_dns_for_peers = spec.calls_peers and spec.dns is None and not spec.may_use_dns
        if had_dns_for_peers and ctx.cache.lookup(Pod, _older_by_policy, policy.key):
            await overwrite(wanted, ctx)
        elif (found := ctx.cache.get(NetworkPolicy, wanted.key)) and found.controlled_by(policy):
            await ctx.delete(found)

    def _ready(self, policy: SandboxPolicy, cache: Cache) -> Condition:
        network_policy = network_policy_in_force(policy, cache, self._settings)
        if network_policy is None:
            return Condition.false("Ready", "Replacing", "its NetworkPolicy is being replaced")
        message = f'NetworkPolicy "{network_policy.name}" has its network rules'
        peers = (*policy.spec.allow_to, *policy.spec.allow_from)
        if blocked := [p.cidr for p in peers if is_blocked(p, self._settings)]:
            why = (
                "which is the cluster's own, is reserved, is closed by the operator,"
                " or has host bits"
            )
            note = f"{message}, without {', '.join(blocked)}, {why}"
            return Condition.true("Ready", "RangesLeftClosed", note)
        needs_ours = policy.spec.calls_peers and not policy.spec.may_use_dns
        if needs_ours and not self._settings.sandbox_dns_address():
            note = f"{message}, but peers' names do not resolve: {SANDBOX_DNS} is not installed"
            return Condition.true("Ready", "PeerNamesUnresolved", note)
        return Condition.true("Ready", "InForce", message)


async def _create(network_policy: NetworkPolicy, ctx: Context) -> None:
    try:
        await ctx.create(network_policy)
    except AlreadyExists:
        holder = ctx.cache.get(NetworkPolicy, network_policy.key)
        if holder is None or sandbox_policy_of(holder):
            raise
        message = f'NetworkPolicy "{network_policy.name}" is someone else\'s; delete or rename it'
        raise RetryError("NameTaken", message) from None


def _its_policy(network_policy: NetworkPolicy, cache: Cache) -> Iterable[Key]:
    return filter(
        None, [sandbox_policy_of(network_policy), network_policy.controller_key(SandboxPolicy)]
    )


def _by_listed_block(policy: SandboxPolicy) -> Iterable[Hashable]:
    """Under each block of which it lists a part, and under None if it has any range at all."""
    cidrs = [peer.cidr for peer in (*policy.spec.allow_to, *policy.spec.allow_from) if peer.cidr]
    blocks = {block_of(ipaddress.ip_network(cidr, strict=False)) for cidr in cidrs}
    return {*blocks, None} if cidrs or policy.spec.network == "internet" else ()


def _with_ranges(obj: Resource, cache: Cache) -> Iterable[Key]:
    return (policy.key for policy in cache.lookup(SandboxPolicy, _by_listed_block, None))


def _listing_its_block(pod: Pod, cache: Cache) -> Iterable[Key]:
    for block, _ in addresses_of(pod):
        yield from (policy.key for policy in cache.lookup(SandboxPolicy, _by_listed_block, block))


def _older_by_policy(pod: Pod) -> list[Key]:
    return [Key(pod.namespace, pod.labels[names.POLICY])] if predates_sandbox_dns(pod) else []


def _policy_if_older(pod: Pod, cache: Cache) -> Iterable[Key]:
    return _older_by_policy(pod)


def _gone_or_relabelled(change: Change[Pod]) -> bool:
    return change.new is None or (change.old is not None and change.old.labels != change.new.labels)
