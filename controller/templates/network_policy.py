"""The NetworkPolicy that a template asks for."""

from typing import Any

from api import Key, NetworkPolicy, SandboxTemplate, unpack
from api.model import Json
from api.sandboxes import names
from controller.networkrules.addresses import WORLD, ip_block, router_peer
from controller.settings import Settings

_SUFFIX = "-network-policy"
_STAND_IN_SUFFIX = "-network-policy-kept"


def policy_key(template: Key) -> Key:
    return Key(template.namespace, template.name + _SUFFIX)


def stand_in_key(template: Key) -> Key:
    """The copy that confines a template's pods while the policy itself is gone."""
    return Key(template.namespace, template.name + _STAND_IN_SUFFIX)


def policy_keys(template: Key) -> list[Key]:
    return [policy_key(template), stand_in_key(template)]


def template_named_by(policy: NetworkPolicy) -> Key | None:
    for suffix in (_SUFFIX, _STAND_IN_SUFFIX):
        if policy.name.endswith(suffix):
            return Key(policy.namespace, policy.name.removesuffix(suffix))
    return None


def policy_spec(template: SandboxTemplate, settings: Settings) -> Json:
    """In the form that the API server stores, so that it can be compared with what is there."""
    if (custom := template.spec.network_policy) is None:
        rules = _default_rules(settings)
    else:
        rules = {
            "ingress": [_as_stored(unpack(rule)) for rule in custom.ingress],
            "egress": [_as_stored(unpack(rule)) for rule in custom.egress],
        }
    return {
        "podSelector": {"matchLabels": {names.TEMPLATE_HASH: names.name_hash(template.name)}},
        "policyTypes": ["Ingress", "Egress"],
        **{direction: listed for direction, listed in rules.items() if listed},
    }


def _default_rules(settings: Settings) -> Json:
    public = [ip_block(world, settings) for world in WORLD]
    return {"ingress": [{"from": [router_peer(settings)]}], "egress": [{"to": public}]}


def _as_stored(node: Any, key: str = "") -> Any:
    if isinstance(node, list):
        return [_as_stored(item, key) for item in node]
    if not isinstance(node, dict) or key == "matchLabels":
        return node
    # An empty selector means "all" and stays. Empty lists and label maps are dropped.
    kept = {k: v for k, v in node.items() if v not in (None, []) and (v or k != "matchLabels")}
    defaults = {"protocol": "TCP"} if key == "ports" else {}
    return defaults | {k: _as_stored(v, k) for k, v in kept.items()}
