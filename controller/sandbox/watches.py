"""What reconciles a Sandbox besides its own children: whatever it may be waiting for."""

from collections.abc import Iterable
from typing import Any

from api import (
    Key,
    NetworkPolicy,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
    Service,
    unpack,
)
from api.sandboxes import names
from api.sandboxes.policy import POLICY_FAULTS, policy_named_by
from api.sandboxes.sandbox import by_volume
from controller import Cache, Watch, compat, generation_changed, same_key
from controller.networkrules.network_policy import sandbox_policy_of
from controller.podsecurity.sandbox_policy import by_policy, is_under_policy
from controller.settings import Settings
from controller.templates.lookup import by_template_label, template_label
from controller.templates.network_policy import template_named_by


def watches(settings: Settings) -> list[Watch[Any]]:
    found: list[Watch[Any]] = [
        Watch(Pod, same_key),
        Watch(Pod, compat.sandboxes_naming),
        Watch(Service, same_key),
        Watch(PersistentVolumeClaim, _mounting_it),
    ]
    if settings.extensions:
        found += [
            Watch(SandboxTemplate, lambda template, cache: _podless(template.key, cache)),
            Watch(NetworkPolicy, lambda policy, cache: _podless(template_named_by(policy), cache)),
        ]
    if settings.policies:
        found += [
            Watch(SandboxPolicy, lambda policy, cache: _unbound(policy.key, cache)),
            Watch(
                NetworkPolicy,
                lambda network_policy, cache: _unbound(sandbox_policy_of(network_policy), cache),
            ),
            Watch(SandboxPolicy, _depending_on_acceptance, when=generation_changed),
            Watch(NetworkPolicy, _it_may_open, when=generation_changed),
        ]
    return found


def _mounting_it(volume: PersistentVolumeClaim, cache: Cache) -> Iterable[Key]:
    return (sandbox.key for sandbox in cache.lookup(Sandbox, by_volume, volume.key))


def _podless(template: Key | None, cache: Cache) -> Iterable[Key]:
    if template is None:
        return ()
    made_from_it = cache.lookup(Sandbox, by_template_label, template_label(template))
    return (s.key for s in made_from_it if _is_refused(s) or not cache.owned_by(s, Pod))


def _unbound(policy: Key | None, cache: Cache) -> Iterable[Key]:
    if policy is None:
        return
    for sandbox in cache.lookup(Sandbox, by_policy, policy):
        if not any(is_under_policy(pod, policy.name) for pod in cache.owned_by(sandbox, Pod)):
            yield sandbox.key


def _is_refused(sandbox: Sandbox) -> bool:
    return sandbox.status.reason("Ready") in ("InvalidConfiguration", *POLICY_FAULTS)


def _depending_on_acceptance(policy: SandboxPolicy, cache: Cache) -> Iterable[Key]:
    under_it = cache.lookup(Sandbox, by_policy, policy.key)
    return (s.key for s in under_it if _is_refused(s) or s.controller_key(SandboxWarmPool))


def _it_may_open(network_policy: NetworkPolicy, cache: Cache) -> Iterable[Key]:
    owner = network_policy.controller_ref
    if sandbox_policy_of(network_policy) or (owner and owner.is_a(SandboxTemplate)):
        return ()
    selector = unpack(network_policy.spec).get("podSelector") or {}
    if name := (selector.get("matchLabels") or {}).get(names.POLICY):
        under_it = cache.lookup(Sandbox, by_policy, Key(network_policy.namespace, name))
        return (sandbox.key for sandbox in under_it)
    return (s.key for s in cache.list(Sandbox, network_policy.namespace) if policy_named_by(s))
