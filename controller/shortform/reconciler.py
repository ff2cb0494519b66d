"""Reconcile a short form: its namespace, its policy, its Sandbox, then status."""

from collections.abc import Hashable, Iterable
from typing import Any

from api import (
    Condition,
    Key,
    Namespace,
    Pod,
    Resource,
    Sandbox,
    SandboxPolicy,
    Secret,
    ShortSandbox,
)
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.short_form import short_form_of
from api.sandboxes.snapshot import fork_mark_of
from controller import (
    Cache,
    Context,
    Controller,
    Finalizer,
    Permission,
    ReconcileError,
    RequeueAfter,
    RetryError,
    Watch,
    reported_as,
    same_key,
)
from controller.overwrite import overwrite
from controller.podsecurity.pod_metadata import check_pod_metadata
from controller.podsecurity.sandbox_policy import (
    active_policy,
    came_under_policy,
    pending_policy_condition,
    sandbox_of,
)
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.shortform import namespaces
from controller.shortform.desired import (
    new_placeholder,
    new_policy,
    new_sandbox,
    policy_name,
    shared_policy_of,
)
from controller.shortform.status import mirrored


class ShortFormReconciler:
    """Expands a short form into a Sandbox and a SandboxPolicy, and mirrors their status."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[ShortSandbox]:
        namespace_kinds = namespaces.KINDS if self._settings.dedicated_namespaces else ()
        pull_secrets = self._settings.image_pull_secrets + self._settings.short_form_pull_secrets
        copies_secrets = bool(namespace_kinds and pull_secrets)
        elsewhere: list[type[Resource]] = [Sandbox, SandboxPolicy, *namespace_kinds]
        watches: list[Watch[Any]] = [
            *(Watch(kind, _short_form_of_child) for kind in elsewhere),
            Watch(Sandbox, same_key),  # it may hold the name
            Watch(SandboxPolicy, _referring_to),
            Watch(Pod, _running_for, when=came_under_policy),
        ]
        return Controller(
            ShortSandbox,
            self.reconcile,
            on_error=_report,
            name="shortsandbox",
            owns=[Sandbox, SandboxPolicy],
            watches=watches,
            permissions=[
                Permission(ShortSandbox, "patch", "delete"),
                *(Permission(kind, "create", "patch") for kind in namespace_kinds),
                *([Permission(Namespace, "delete")] if namespace_kinds else []),
                *([Permission(Secret, "create")] if copies_secrets else []),
            ],
            finalizer=Finalizer(
                names.NAMESPACE_FINALIZER, self._delete_namespace, when=self._has_a_namespace
            ),
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, short: ShortSandbox, ctx: Context) -> None:
        sandbox = await self._expand(short, ctx)
        if not _is_current(sandbox):
            return  # its status brings us back
        policy = active_policy(ctx.cache, Key(sandbox.namespace, policy_name(short)))
        if policy and not _is_current(policy):
            return
        status = mirrored(
            short,
            sandbox,
            ctx.now,
            _policy_trouble(policy) or pending_policy_condition(sandbox, ctx.cache),
        )
        await ctx.set_status(short, status)
        if (
            sandbox.status.reason("Ready") == "SandboxExpired"
            and short.spec.shutdown_policy == "Delete"
        ):
            await ctx.delete_if_unchanged(short)

    async def _expand(self, short: ShortSandbox, ctx: Context) -> Sandbox:
        _require_one_policy(short)
        check_pod_metadata(short, self._settings.metadata_domains, _sandbox_of(short, ctx.cache))
        with reported_as("Refused"):
            if short.spec.dedicated_namespace:
                self._require_namespaces()
                await overwrite(new_placeholder(short), ctx)
                await namespaces.ensure(short, self._settings, ctx)
            await _sync_policy(short, ctx)
            desired = new_sandbox(short, self._settings)
            if (mark := fork_mark_of(short)) and ctx.cache.get(Sandbox, desired.key) is None:
                annotations = {**desired.annotations, **mark}  # once, since the fork removes it
                desired = desired.replace(
                    metadata=desired.metadata.replace(annotations=annotations)
                )
            return await overwrite(desired, ctx)

    def _has_a_namespace(self, short: ShortSandbox, cache: Cache) -> bool:
        return short.spec.dedicated_namespace and self._settings.dedicated_namespaces

    async def _delete_namespace(self, short: ShortSandbox, ctx: Context) -> RequeueAfter | None:
        self._require_namespaces()
        gone = await namespaces.delete(short, ctx)
        return None if gone else RequeueAfter(LONGEST_BACKOFF_SECONDS)  # or when the watch says

    def _require_namespaces(self) -> None:
        if not self._settings.dedicated_namespaces:
            message = "the controller manages namespaces only with --dedicated-namespaces"
            raise RetryError("DedicatedNamespacesDisabled", message)


async def _report(short: ShortSandbox, error: ReconcileError, ctx: Context) -> None:
    sandbox = _sandbox_of(short, ctx.cache)
    await ctx.set_status(short, mirrored(short, sandbox, ctx.now, error.condition()))


def _require_one_policy(short: ShortSandbox) -> None:
    labelled = policy_named_by(short)
    if labelled is not None and (short.spec.policy or shared_policy_of(short) != labelled):
        message = f"its label {names.POLICY} and its spec give different policies; remove one"
        raise RetryError("InvalidConfiguration", message)


async def _sync_policy(short: ShortSandbox, ctx: Context) -> None:
    spec, namespace = short.spec, short.sandbox_key.namespace
    if (shared := shared_policy_of(short)) is None:
        await overwrite(new_policy(short, short), ctx)
    elif spec.dedicated_namespace:
        if original := active_policy(ctx.cache, Key(short.namespace, shared)):
            await overwrite(new_policy(short, original), ctx)
        elif copy := ctx.cache.get(SandboxPolicy, Key(namespace, shared)):
            await ctx.delete(copy)
    nearby = (
        ctx.cache.list(SandboxPolicy, namespace)
        if spec.dedicated_namespace
        else ctx.cache.owned_by(short, SandboxPolicy)
    )
    for earlier in nearby:
        if earlier.name != policy_name(short) and short_form_of(earlier) == short.key:
            await ctx.delete(earlier)


def _policy_trouble(policy: SandboxPolicy | None) -> Condition | None:
    """An edit that could not be applied must not look as if it had been."""
    ready = policy and policy.status.condition("Ready")
    return ready if ready and ready.status != "True" and ready.reason != "Replacing" else None


def _is_current(child: Sandbox | SandboxPolicy) -> bool:
    ready = child.status.condition("Ready")
    return ready is not None and ready.observed_generation >= child.metadata.generation


def _sandbox_of(short: ShortSandbox, cache: Cache) -> Sandbox | None:
    sandbox = cache.get(Sandbox, short.sandbox_key)
    ours = sandbox and (short.spec.dedicated_namespace or sandbox.controlled_by(short))
    return sandbox if ours else None


def _short_form_of_child(child: Resource, cache: Cache) -> Iterable[Key]:
    return filter(None, [short_form_of(child)])


def _running_for(pod: Pod, cache: Cache) -> Iterable[Key]:
    sandbox = sandbox_of(pod, cache)
    return _short_form_of_child(sandbox, cache) if sandbox else ()


def _by_policy(short: ShortSandbox) -> Iterable[Hashable]:
    return (Key(short.namespace, policy_name(short)),)


def _referring_to(policy: SandboxPolicy, cache: Cache) -> Iterable[Key]:
    return (short.key for short in cache.lookup(ShortSandbox, _by_policy, policy.key))
