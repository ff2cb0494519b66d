"""The two sources of our NetworkPolicies, as far as they differ: a template and a SandboxPolicy.

A template's own NetworkPolicy is the *original*. One is *maintained* while its source keeps it up
to date, and *protected* while it has our finalizer and is not terminating.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, TypeAlias

from api import Key, NetworkPolicy, ObjectMeta, Opaque, Pod, Resource, Sandbox, Selector, unpack
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import Cache, Context
from controller.networkrules.network_policy import (
    network_policies_of,
    new_network_policy,
    sandbox_policy_of,
)
from controller.podsecurity.sandbox_policy import active_policy, by_policy
from controller.settings import Settings
from controller.templates.desired import is_managed
from controller.templates.isolation import is_in_force
from controller.templates.lookup import active_template, by_template_label, template_label
from controller.templates.network_policy import (
    by_template_hash,
    network_policies_named_for,
    network_policy_key,
    pod_selector,
    successor_name,
    template_named_by,
)

_SANDBOXES_AND_PODS: tuple[type[Resource], ...] = (Sandbox, Pod)


@dataclass(frozen=True)
class TemplateRules:
    """The template owns and maintains the original. Successors stand in while that is gone."""

    key: Key

    @classmethod
    def of(cls, policy: NetworkPolicy) -> Self | None:
        """An uninstall leaves a successor with no finalizer. Its selector then identifies it."""
        if (key := template_named_by(policy)) is None:
            return None
        if names.POLICY_FINALIZER in policy.metadata.finalizers:
            return cls(key)
        selects_its_pods = unpack(policy.spec).get("podSelector") == pod_selector(key)
        return cls(key) if selects_its_pods and policy.key != network_policy_key(key) else None

    def network_policies(self, cache: Cache) -> list[NetworkPolicy]:
        return [each for each in network_policies_named_for(self.key, cache) if self.of(each)]

    def is_original(self, policy: NetworkPolicy) -> bool:
        return policy.key == network_policy_key(self.key)

    def is_maintained(self, policy: NetworkPolicy, cache: Cache) -> bool:
        return self.is_original(policy)

    async def need_a_successor(self, ctx: Context, settings: Settings) -> bool:
        template = active_template(ctx.cache, self.key)
        if template and (not is_managed(template) or is_in_force(template, ctx.cache, settings)):
            return False
        _, digest = label = template_label(self.key)
        if any(ctx.cache.lookup(kind, by_template_label, label) for kind in _SANDBOXES_AND_PODS):
            return True
        selector = Selector.of({names.TEMPLATE_HASH: digest})
        for kind in _SANDBOXES_AND_PODS:  # letting go cannot be undone, so ask the server as well
            if await ctx.fetch_all(kind, self.key.namespace, selector):
                return True
        return False

    def successor(self, predecessor: NetworkPolicy, spec: Opaque) -> NetworkPolicy:
        metadata = ObjectMeta(
            name=successor_name(self.key, predecessor),
            namespace=self.key.namespace,
            finalizers=(names.POLICY_FINALIZER,),
        )
        return NetworkPolicy(metadata=metadata, spec=spec)


@dataclass(frozen=True)
class PolicyRules:
    """While the SandboxPolicy exists, it maintains all of them alike, and owns none."""

    key: Key

    @classmethod
    def of(cls, policy: NetworkPolicy) -> Self | None:
        return cls(key) if (key := sandbox_policy_of(policy)) else None

    def network_policies(self, cache: Cache) -> list[NetworkPolicy]:
        return network_policies_of(self.key, cache)

    def is_original(self, policy: NetworkPolicy) -> bool:
        return False

    def is_maintained(self, policy: NetworkPolicy, cache: Cache) -> bool:
        return active_policy(cache, self.key) is not None

    async def need_a_successor(self, ctx: Context, settings: Settings) -> bool:
        namespace, name = self.key
        if any(ctx.cache.lookup(kind, by_policy, self.key) for kind in _SANDBOXES_AND_PODS):
            return True
        # Sandboxes first: a pod outlasts its Sandbox, and gets its label from it.
        if any(policy_named_by(each) == name for each in await ctx.fetch_all(Sandbox, namespace)):
            return True
        return bool(await ctx.fetch_all(Pod, namespace, Selector.of({names.POLICY: name})))

    def successor(self, predecessor: NetworkPolicy, spec: Opaque) -> NetworkPolicy:
        return new_network_policy(self.key, spec, predecessor)


Rules: TypeAlias = TemplateRules | PolicyRules


def rules_of(policy: NetworkPolicy) -> Rules | None:
    """None for someone else's NetworkPolicy."""
    return PolicyRules.of(policy) or TemplateRules.of(policy)


def rules_over(sandbox_or_pod: Resource, cache: Cache) -> Iterator[Rules]:
    yield from map(PolicyRules, by_policy(sandbox_or_pod))
    for label in by_template_label(sandbox_or_pod):
        named = map(template_named_by, cache.lookup(NetworkPolicy, by_template_hash, label))
        yield from map(TemplateRules, filter(None, named))
