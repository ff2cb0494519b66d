"""Never let a sandbox lose its NetworkPolicy.

When a template's policy is deleted, with the template or alone, a finalizer holds it until an
unowned copy stands in for it. The copy goes when the policy is back, or the last sandbox has gone.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from api import (
    Key,
    NetworkPolicy,
    ObjectMeta,
    Pod,
    Resource,
    Sandbox,
    SandboxTemplate,
    Selector,
    unpack,
)
from api.mergepatch import diff
from api.sandboxes import names
from controller import Cache, Context, Controller, Permission, TerminalError, Watch
from controller.settings import Settings
from controller.templates.desired import is_managed
from controller.templates.isolation import is_in_force
from controller.templates.lookup import active_template, by_template_label, template_label
from controller.templates.network_policy import (
    policy_key,
    policy_keys,
    stand_in_key,
    template_named_by,
)
from informers import Change

_CONFINED: tuple[type[Resource], ...] = (Sandbox, Pod)


class PolicyKeeper:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[NetworkPolicy]:
        return Controller(
            NetworkPolicy,
            self.reconcile,
            watches=[
                Watch(SandboxTemplate, lambda template, _: policy_keys(template.key)),
                Watch(NetworkPolicy, _counterpart),
                *(Watch(kind, _leaving_policies, when=_is_removal) for kind in _CONFINED),
            ],
            permissions=[Permission(NetworkPolicy, "create", "patch", "delete")],
            include_deleting=True,
            workers=2,
        )

    async def reconcile(self, policy: NetworkPolicy, ctx: Context) -> None:
        template = template_named_by(policy)
        if template is None or not _is_leaving(policy):
            return
        if not (await self._is_needless(template, ctx) or await _cover(policy, template, ctx)):
            return
        if policy.deleting:
            await ctx.remove_finalizer(policy, names.POLICY_FINALIZER)
        else:
            # That stops new pods; the next pass checks once more.
            await ctx.delete_if_unchanged(policy)

    async def _is_needless(self, key: Key, ctx: Context) -> bool:
        template = active_template(ctx.cache, key)
        if template and (
            not is_managed(template) or is_in_force(template, ctx.cache, self._settings)
        ):
            return True
        return not await _confines_anything(key, ctx)


async def _cover(policy: NetworkPolicy, template: Key, ctx: Context) -> bool:
    """See to it that the other of the two confines the pods, and say whether that worked."""
    if policy.key == policy_key(template):
        return await _stand_in(policy, template, ctx)
    original = ctx.cache.get(NetworkPolicy, policy_key(template))
    if not (policy.deleting and original and original.deleting and _is_ours(original)):
        return False
    # Both are terminating. The original stays until a fresh copy has taken this one's name.
    await ctx.touch(original)
    return True


async def _stand_in(policy: NetworkPolicy, template: Key, ctx: Context) -> bool:
    key = stand_in_key(template)
    copy = ctx.cache.get(NetworkPolicy, key)
    if copy is None:
        metadata = ObjectMeta(
            name=key.name, namespace=key.namespace, finalizers=(names.POLICY_FINALIZER,)
        )
        await ctx.create(NetworkPolicy(metadata=metadata, spec=policy.spec))
        return True
    # A terminating copy may vanish even after a touch: the API server checks the version of a
    # patch that removes the last finalizer, and then deletes in a second step that checks none.
    if copy.deleting:
        return False
    found, wanted = unpack(copy.spec), unpack(policy.spec)
    # An uninstall leaves a copy with no finalizer. It is known by the pods that it selects.
    if not (_is_ours(copy) or found.get("podSelector") == wanted.get("podSelector")):
        raise TerminalError(
            "NameTaken", f'it stays until NetworkPolicy "{key.name}" is deleted or renamed'
        )
    await ctx.add_finalizer(copy, names.POLICY_FINALIZER)
    await ctx.patch(copy, diff({"spec": found}, {"spec": wanted}))  # it may predate an edit
    await ctx.touch(copy)  # a delete of the copy may be in flight; this makes it fail
    return True


async def _confines_anything(template: Key, ctx: Context) -> bool:
    _, digest = label = template_label(template)
    if any(ctx.cache.lookup(k, by_template_label, label) for k in _CONFINED):
        return True
    selector = Selector.of({names.TEMPLATE_HASH: digest})
    for kind in _CONFINED:  # this step cannot be undone, so ask the server as well
        if await ctx.fetch_all(kind, template.namespace, selector):
            return True
    return False


def _is_ours(policy: NetworkPolicy) -> bool:
    return names.POLICY_FINALIZER in policy.metadata.finalizers


def _is_leaving(policy: NetworkPolicy) -> bool:
    """A stand-in, or a policy that is being deleted: either goes as soon as it safely can."""
    template = template_named_by(policy)
    if template is None or not _is_ours(policy):
        return False
    return policy.deleting or policy.key == stand_in_key(template)


def _counterpart(policy: NetworkPolicy, cache: Cache) -> Iterable[Key]:
    template = template_named_by(policy)
    return [key for key in policy_keys(template) if key != policy.key] if template else ()


def _is_removal(change: Change[Any]) -> bool:
    return change.new is None


def _by_leaving_hash(policy: NetworkPolicy) -> Iterable[Hashable]:
    template = template_named_by(policy)
    if template is None or not _is_leaving(policy):
        return ()
    return (template_label(template),)


def _leaving_policies(confined: Resource, cache: Cache) -> Iterable[Key]:
    for label in by_template_label(confined):
        yield from (policy.key for policy in cache.lookup(NetworkPolicy, _by_leaving_hash, label))
