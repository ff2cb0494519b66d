"""The NetworkPolicy that a template asks for."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

from api import Key, NetworkPolicy, SandboxTemplate, unpack
from api.model import Json
from api.sandboxes import names
from controller import Cache
from controller.networkrules.addresses import WORLD, ip_block, router_peer
from controller.settings import Settings
from controller.templates.lookup import template_label

# The original, or a successor. That has no hash if it was stored so, or would be too long.
_NAME = re.compile(r"(.+)-network-policy(-kept(-[0-9a-f]{8})?)?")
_LONGEST_NAME = 253


def network_policy_key(template: Key) -> Key:
    return Key(template.namespace, f"{template.name}-network-policy")


def successor_name(template: Key, predecessor: NetworkPolicy) -> str:
    """Of the copy that applies to a template's pods while the original is gone."""
    name = f"{network_policy_key(template).name}-kept-{names.name_hash(predecessor.uid)}"
    return name if len(name) <= _LONGEST_NAME else name.rpartition("-")[0]


def template_named_by(policy: NetworkPolicy) -> Key | None:
    return Key(policy.namespace, found[1]) if (found := _NAME.fullmatch(policy.name)) else None


def by_template_hash(policy: NetworkPolicy) -> Iterable[Hashable]:
    return (template_label(key),) if (key := template_named_by(policy)) else ()


def network_policies_named_for(template: Key, cache: Cache) -> list[NetworkPolicy]:
    alike = cache.lookup(NetworkPolicy, by_template_hash, template_label(template))
    return [policy for policy in alike if template_named_by(policy) == template]


def pod_selector(template: Key) -> Json:
    return {"matchLabels": {names.TEMPLATE_HASH: names.name_hash(template.name)}}


def network_policy_spec(template: SandboxTemplate, settings: Settings) -> Json:
    """In the form that the API server stores, so that it can be compared with what is there."""
    if (custom := template.spec.network_policy) is None:
        rules = _default_rules(settings)
    else:
        rules = {
            "ingress": [_as_stored(unpack(rule)) for rule in custom.ingress],
            "egress": [_as_stored(unpack(rule)) for rule in custom.egress],
        }
    return {
        "podSelector": pod_selector(template.key),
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
