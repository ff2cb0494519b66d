"""Label a template, and keep its NetworkPolicy as it says."""

from collections.abc import Iterable

from api import Invalid, Key, NetworkPolicy, Pod, Resource, SandboxTemplate, unpack
from api.mergepatch import changes, diff, pruned
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import (
    Cache,
    Context,
    Controller,
    Permission,
    TerminalError,
    Watch,
    child_of,
    reported_as,
)
from controller.settings import Settings
from controller.templates.desired import is_managed, uses_default_policy
from controller.templates.isolation import collision_message, rival_of
from controller.templates.lookup import template_label, templates_hashing_to
from controller.templates.network_policy import (
    network_policy_key,
    network_policy_spec,
    template_named_by,
)


class TemplateReconciler:
    """Owns one NetworkPolicy for each managed template, and never edits someone else's."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxTemplate]:
        settings = self._settings
        sources: list[type[Resource]] = [Pod, *settings.range_sources]
        return Controller(
            SandboxTemplate,
            self.reconcile,
            owns=[NetworkPolicy],
            watches=[
                Watch(NetworkPolicy, _waiting_for_policy),
                Watch(SandboxTemplate, _namesakes),
                *(Watch(kind, _every_one, settings.cluster_ranges.is_news) for kind in sources),
            ],
            permissions=[Permission(SandboxTemplate, "patch")],
            workers=settings.template_workers,
        )

    async def reconcile(self, template: SandboxTemplate, ctx: Context) -> None:
        with self._settings.tracer.span("ReconcileSandboxTemplate", template):
            label = changes(template.labels, {names.TEMPLATE_HASH: names.name_hash(template.name)})
            await ctx.patch(template, pruned({"metadata": {"labels": label}}))
            if rival := rival_of(template.key, ctx.cache):
                raise TerminalError("NameHashCollision", collision_message(template.key, rival))
            refused = "its NetworkPolicy was refused, so none of its pods will start: "
            with reported_as("InvalidNetworkPolicy", refused, retry=(), terminal=(Invalid,)):
                await self._sync_network_policy(template, ctx)

    async def _sync_network_policy(self, template: SandboxTemplate, ctx: Context) -> None:
        key = network_policy_key(template.key)
        policy = ctx.cache.get(NetworkPolicy, key)
        if not is_managed(template):
            if policy and policy.controlled_by(template):
                await ctx.delete(policy)
            return
        spec = network_policy_spec(template, self._settings)
        for reason, warning in _pitfalls(template):
            ctx.warn(template, reason, warning)
        if policy is None:
            # The garbage collector may have taken it with a template that our cache still shows.
            await ctx.require_alive(template)
            metadata = child_of(template, key.name).replace(finalizers=(names.POLICY_FINALIZER,))
            await ctx.create(NetworkPolicy(metadata=metadata, spec=spec))
        elif policy.deleting:
            return  # its removal brings us back
        elif policy.controlled_by(template):
            await ctx.add_finalizer(policy, names.POLICY_FINALIZER)
            await ctx.patch(policy, diff({"spec": unpack(policy.spec)}, {"spec": spec}))
        else:
            raise TerminalError(
                "NetworkPolicyNotOwned",
                f'NetworkPolicy "{key.name}" is not this template\'s, so none of its pods will'
                " start; delete that policy, or set networkPolicyManagement to Unmanaged",
            )


def _pitfalls(template: SandboxTemplate) -> Iterable[tuple[str, str]]:
    pod = unpack(template.spec.pod_template.spec)
    if pod.get("hostNetwork"):
        yield "HostNetwork", "NetworkPolicy does not apply with hostNetwork, so no pod will start"
    if template.spec.network_policy and (policy := policy_named_by(template)):
        yield (
            "NetworkRulesReplaced",
            f'SandboxPolicy "{policy}" applies, and networkPolicy does not',
        )
    if uses_default_policy(template) and pod.get("dnsPolicy", "").startswith("ClusterFirst"):
        yield "ClusterDNSBlocked", "the default policy blocks cluster DNS; remove dnsPolicy"


def _waiting_for_policy(policy: NetworkPolicy, cache: Cache) -> Iterable[Key]:
    """A policy that is not a template's own can still hold its name, or its hash."""
    key = template_named_by(policy)
    return _hashing_like(key, cache) if key else ()


def _every_one(obj: Resource, cache: Cache) -> Iterable[Key]:
    return (template.key for template in cache.list(SandboxTemplate))


def _namesakes(template: SandboxTemplate, cache: Cache) -> Iterable[Key]:
    return (key for key in _hashing_like(template.key, cache) if key != template.key)


def _hashing_like(key: Key, cache: Cache) -> list[Key]:
    return [t.key for t in templates_hashing_to(cache, *template_label(key))]
