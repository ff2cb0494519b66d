"""Never let a pod lose its NetworkPolicy, whether a template or a SandboxPolicy asked for it.

A terminating NetworkPolicy is still enforced. So a finalizer holds one that is deleted until a
successor, a copy under another name, is in place. A successor goes once no pod needs it.

This races with the Sandbox reconciler, which may be putting a new pod under a SandboxPolicy. That
reconciler reads the NetworkPolicy live, after its Sandbox names the SandboxPolicy. This one reads
the Sandboxes live, after the NetworkPolicy is marked as deleted. If this one reads second, it finds
the Sandbox and makes a successor. If it reads first, the other finds the mark and waits.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from api import Key, NetworkPolicy, Pod, Resource, Sandbox, SandboxPolicy, SandboxTemplate, unpack
from api.mergepatch import diff
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import Cache, Context, Controller, Finalizer, Permission, TerminalError, Watch
from controller.networkpolicy.sources import PolicyRules, Rules, TemplateRules, rules_of, rules_over
from controller.networkrules.network_policy import is_protected
from controller.settings import Settings
from informers import Change


class NetworkPolicyReconciler:
    """Decides when one of our NetworkPolicies may go. Other reconcilers decide what it says."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[NetworkPolicy]:
        watches: list[Watch[Any]] = [
            Watch(NetworkPolicy, self._siblings),
            Watch(Sandbox, self._left_behind, when=_leaves_its_rules),
            Watch(Pod, self._left_behind, when=_leaves_its_rules),
        ]
        if self._settings.extensions:
            watches.append(Watch(SandboxTemplate, lambda t, c: _keys([TemplateRules(t.key)], c)))
        if self._settings.policies:
            watches.append(Watch(SandboxPolicy, lambda p, c: _keys([PolicyRules(p.key)], c)))
        return Controller(
            NetworkPolicy,
            self.reconcile,
            watches=watches,
            finalizer=Finalizer(names.POLICY_FINALIZER, self.hand_over, when=self._should_protect),
            permissions=[Permission(NetworkPolicy, "create", "patch", "delete")],
            workers=2,
        )

    async def reconcile(self, policy: NetworkPolicy, ctx: Context) -> None:
        """Delete one that has outlived its purpose. `hand_over` then checks once more."""
        rules = self._rules_of(policy)
        if rules is None or rules.is_maintained(policy, ctx.cache):
            return
        # Two that are deleted at once may each have made a successor. The elder is enough.
        surplus = any(
            is_protected(other)
            and not rules.is_original(other)
            and _creation_order(other) < _creation_order(policy)
            for other in rules.network_policies(ctx.cache)
        )
        if surplus or not await rules.need_a_successor(ctx, self._settings):
            await ctx.delete_if_unchanged(policy)

    async def hand_over(self, leaving: NetworkPolicy, ctx: Context) -> None:
        if (rules := self._rules_of(leaving)) is None:
            raise TerminalError(
                "RulesUnknown", "it stays, because this controller cannot tell which pods need it"
            )
        siblings = rules.network_policies(ctx.cache)
        original = next(filter(rules.is_original, siblings), None)
        if leaving == original:
            for sibling in siblings:  # a successor may predate an edit
                stale, wanted = ({"spec": unpack(each.spec)} for each in (sibling, leaving))
                await ctx.patch(sibling, diff(stale, wanted))
        # A terminating sibling may vanish even after a touch: the API server checks the version of
        # a patch that removes the last finalizer, and then deletes in a step that checks none.
        if successor := next(filter(is_protected, siblings), None):
            await ctx.touch(successor)  # a delete of it may be in flight; this makes that fail
        elif await rules.need_a_successor(ctx, self._settings):
            await ctx.create(rules.successor(leaving, (original or leaving).spec))

    def _rules_of(self, policy: NetworkPolicy) -> Rules | None:
        rules, settings = rules_of(policy), self._settings
        enabled = settings.policies if isinstance(rules, PolicyRules) else settings.extensions
        return rules if enabled else None

    def _should_protect(self, policy: NetworkPolicy, cache: Cache) -> bool:
        """Even one that an uninstall has left. Only a template protects its own original."""
        rules = self._rules_of(policy)
        return rules is not None and not rules.is_original(policy)

    def _siblings(self, policy: NetworkPolicy, cache: Cache) -> Iterable[Key]:
        return _keys(filter(None, [self._rules_of(policy)]), cache)

    def _left_behind(self, sandbox_or_pod: Resource, cache: Cache) -> Iterable[Key]:
        return _keys(rules_over(sandbox_or_pod, cache), cache)


def _creation_order(policy: NetworkPolicy) -> tuple[datetime, str]:
    return policy.created, policy.name


def _keys(found: Iterable[Rules], cache: Cache) -> Iterable[Key]:
    for rules in found:
        for policy in rules.network_policies(cache):
            if policy.deleting or not rules.is_maintained(policy, cache):
                yield policy.key


def _leaves_its_rules(change: Change[Any]) -> bool:
    old, new = change.old, change.new
    return old is not None and (new is None or policy_named_by(old) != policy_named_by(new))
