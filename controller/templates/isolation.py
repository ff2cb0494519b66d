"""Whether a template's pods are isolated as it says. Until they are, none starts."""

from api import Key, NetworkPolicy, Sandbox, SandboxTemplate, unpack
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import Cache
from controller.networkrules.addresses import same_rules
from controller.networkrules.network_policy import is_protected
from controller.settings import Settings
from controller.templates.desired import is_managed, uses_default_policy
from controller.templates.lookup import (
    active_template,
    template_key_of,
    template_label,
    templates_hashing_to,
)
from controller.templates.network_policy import (
    by_template_hash,
    network_policies_named_for,
    network_policy_key,
    network_policy_spec,
    template_named_by,
)


def comes_from_template(sandbox: Sandbox) -> bool:
    """Anyone can set the label. It counts only on a Sandbox of a pool or a claim."""
    owner = sandbox.controller_ref
    ours = owner is not None and owner.group == names.EXTENSIONS_GROUP
    return ours and bool(sandbox.labels.get(names.TEMPLATE_HASH))


def needs_network_policy(sandbox: Sandbox, cache: Cache) -> bool:
    if policy_named_by(sandbox) is not None:
        return True
    knowable = comes_from_template(sandbox) and cache.tracked(SandboxTemplate)
    if knowable and (template := active_template(cache, template_key_of(sandbox, cache))):
        return is_managed(template)
    return sandbox.annotations.get(names.NETWORK_POLICY) == "required"


def has_our_network_rules(sandbox: Sandbox, cache: Cache) -> bool:
    """A SandboxPolicy's or the default ones, under which no mesh reaches its control plane."""
    if policy_named_by(sandbox) is not None:
        return True
    knowable = comes_from_template(sandbox) and cache.tracked(SandboxTemplate)
    template = active_template(cache, template_key_of(sandbox, cache)) if knowable else None
    return template is not None and uses_default_policy(template)


def isolating_policies(sandbox: Sandbox, cache: Cache) -> list[NetworkPolicy]:
    """Those of its template that `missing_isolation` relies on."""
    if policy_named_by(sandbox) is not None or not comes_from_template(sandbox):
        return []
    if not cache.tracked(SandboxTemplate):
        return []
    return network_policies_named_for(template_key_of(sandbox, cache), cache)


def missing_isolation(sandbox: Sandbox, cache: Cache, settings: Settings) -> str:
    """Why this Sandbox's pod must not start yet. Empty if it may."""
    if policy_named_by(sandbox) is not None:
        return ""  # that takes the place of the template's, and its scheduling gate waits for it
    required = sandbox.annotations.get(names.NETWORK_POLICY) == "required"
    if not (settings.extensions and comes_from_template(sandbox)):
        if not required:
            return ""
        return (
            "its template's NetworkPolicy applies only under a pool or claim, with --extensions;"
            f" remove the annotation {names.NETWORK_POLICY} to run without it"
        )
    key = template_key_of(sandbox, cache)
    if rival := rival_of(key, cache):
        return collision_message(key, rival)
    if (template := active_template(cache, key)) is not None:
        isolated = not is_managed(template) or is_in_force(template, cache, settings)
    else:
        isolated = not required or any(map(is_protected, network_policies_named_for(key, cache)))
    return "" if isolated else f'waiting for NetworkPolicy "{network_policy_key(key).name}"'


def is_in_force(template: SandboxTemplate, cache: Cache, settings: Settings) -> bool:
    policy = cache.get(NetworkPolicy, network_policy_key(template.key))
    if policy is None or not (is_protected(policy) and policy.controlled_by(template)):
        return False
    stored, wanted = unpack(policy.spec), network_policy_spec(template, settings)
    if template.spec.network_policy is None:
        return same_rules(stored, wanted, settings)
    return stored == wanted


def rival_of(template: Key, cache: Cache) -> str | None:
    """Another template whose name has the same 32-bit hash, and that had it first."""
    label = template_label(template)
    policies = cache.lookup(NetworkPolicy, by_template_hash, label)
    holders = {key.name for policy in policies if (key := template_named_by(policy))}
    if holders:
        return min(holders - {template.name}, default=None)
    namesakes = templates_hashing_to(cache, *label)
    first = min(namesakes, key=lambda other: (other.created, other.name), default=None)
    return first.name if first and first.name != template.name else None


def collision_message(template: Key, rival: str) -> str:
    return (
        f'the names of templates "{template.name}" and "{rival}" have the same hash, so their pods'
        f' would share a NetworkPolicy; rename "{template.name}"'
    )
