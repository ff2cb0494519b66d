"""A deleted short form or policy stays until its last `keepArchive` is in its Sandboxes' records.

Without that, an edit could go with the object before the controller had seen it. The finalizer
also goes when the last archive does, so it is managed by hand and not with `Finalizer`.
"""

from collections.abc import Iterable
from typing import Any

from api import Key, Resource, Sandbox, SandboxPolicy, ShortSandbox
from api.sandboxes.hibernation import readable_record_of
from api.sandboxes.names import ARCHIVE_FINALIZER
from api.sandboxes.policy import policy_named_by
from api.sandboxes.short_form import short_form_of
from controller import Cache, Context, Controller, Permission, Watch
from controller.podsecurity.sandbox_policy import by_policy
from controller.settings import LONGEST_BACKOFF_SECONDS
from informers import Change


def retention_controllers() -> list[Controller[Any]]:
    return [
        Controller(
            kind,
            _reconcile,
            name=name,
            when=_has_finalizer,
            watches=[Watch(Sandbox, keys, when=_has_finalizer)],
            permissions=[Permission(kind, "patch")],
            include_deleting=True,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )
        for kind, name, keys in (
            (ShortSandbox, "shortsandbox-archives", _its_short_form),
            (SandboxPolicy, "sandboxpolicy-archives", _its_policy),
        )
    ]


def keeps_archive(sandbox: Sandbox, cache: Cache) -> bool | None:
    """By its short form or policy, even a terminating one. None if neither is left to say."""
    short = _short_form(sandbox, cache)
    rules = short.spec.policy if short else None
    if rules is None and (key := _policy_key(sandbox, short)):
        policy = cache.get(SandboxPolicy, key)
        # A short form's own policy is a copy, which may lack the last edit.
        rules = policy.spec if policy and not short_form_of(policy) else None
    return rules.idle.keep_archive if rules and rules.idle else None


async def fetch_keeps_archive(sandbox: Sandbox, ctx: Context) -> bool | None:
    if key := sandbox.controller_key(ShortSandbox):
        await ctx.fetch(ShortSandbox, key)
    if key := _policy_key(sandbox, _short_form(sandbox, ctx.cache)):
        await ctx.fetch(SandboxPolicy, key)
    return keeps_archive(sandbox, ctx.cache)


async def _reconcile(source: Resource, ctx: Context) -> None:
    dependents = filter(_has_archive, _sandboxes_of(source, ctx.cache))
    if not source.deleting and any(dependents):
        await ctx.add_finalizer(source, ARCHIVE_FINALIZER)
    elif all(_is_recorded(sandbox, ctx.cache) for sandbox in dependents):
        await ctx.remove_finalizer(source, ARCHIVE_FINALIZER)


def _sandboxes_of(source: Resource, cache: Cache) -> list[Sandbox]:
    if isinstance(source, ShortSandbox):
        return cache.owned_by(source, Sandbox)
    return [] if short_form_of(source) else cache.lookup(Sandbox, by_policy, source.key)


def _has_archive(sandbox: Sandbox) -> bool:
    """Or is about to have one, which its deletion would remove."""
    record = readable_record_of(sandbox)
    saved = record.archive or record.phase == "Archiving"
    return bool(saved) and ARCHIVE_FINALIZER in sandbox.metadata.finalizers


def _is_recorded(sandbox: Sandbox, cache: Cache) -> bool:
    """A terminating Sandbox's record is no longer updated: its finalizer reads the source."""
    keep = keeps_archive(sandbox, cache)
    return keep in (None, readable_record_of(sandbox).keep) or (sandbox.deleting and not keep)


def _short_form(sandbox: Sandbox, cache: Cache) -> ShortSandbox | None:
    key = sandbox.controller_key(ShortSandbox)
    short = cache.get(ShortSandbox, key) if key else None
    return short if short and sandbox.controlled_by(short) else None


def _policy_key(sandbox: Sandbox, short: ShortSandbox | None) -> Key | None:
    reference = short.spec.policy_ref if short else None
    name = reference.name if reference else policy_named_by(sandbox)
    return Key(sandbox.namespace, name) if name else None


def _has_finalizer(change: Change[Any]) -> bool:
    return any(ARCHIVE_FINALIZER in each.metadata.finalizers for each in change.versions)


def _its_short_form(sandbox: Sandbox, cache: Cache) -> Iterable[Key]:
    return filter(None, [sandbox.controller_key(ShortSandbox)])


def _its_policy(sandbox: Sandbox, cache: Cache) -> Iterable[Key]:
    return by_policy(sandbox)
