"""NetworkPolicies add up, so any that selects a pod and allows something opens it. No I/O."""

from collections.abc import Hashable, Iterable, Mapping

from api import Key, NetworkPolicy, SandboxPolicy, unpack
from api.model import Json
from controller import Cache
from controller.networkrules.network_policy import sandbox_policy_of


def opens(network_policy: NetworkPolicy, labels: Mapping[str, str], direction: str) -> bool:
    """Whether it allows a pod with these labels any "Ingress", or any "Egress"."""
    spec = unpack(network_policy.spec)
    allows = direction in spec.get("policyTypes", ()) and spec.get(direction.lower())
    return bool(allows) and selects(spec.get("podSelector") or {}, labels)


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """For a LabelSelector, as the API server stores it."""

    def holds(term: Json) -> bool:
        key, operator = term["key"], term["operator"]
        found = labels.get(key) in term["values"] if operator.endswith("In") else key in labels
        return bool(found == (operator in ("In", "Exists")))

    exact = selector.get("matchLabels", {}).items() <= labels.items()
    return exact and all(map(holds, selector.get("matchExpressions", ())))


def conflicts(policy: SandboxPolicy, labels: Mapping[str, str], cache: Cache) -> list[str]:
    """The NetworkPolicies, by name, that open such a pod and that its policy does not accept."""
    places = (Key(policy.namespace, label) for label in ("", *map("=".join, labels.items())))
    return sorted(
        each.name
        for place in places
        for each in cache.lookup(NetworkPolicy, _by_required_label, place)
        if not is_accepted(each, policy) and opens_at_all(each, labels)
    )


def is_accepted(network_policy: NetworkPolicy, policy: SandboxPolicy) -> bool:
    own = sandbox_policy_of(network_policy) == policy.key or network_policy.controlled_by(policy)
    return own or network_policy.name in policy.spec.accept_network_policies


def opens_at_all(network_policy: NetworkPolicy, labels: Mapping[str, str]) -> bool:
    return opens(network_policy, labels, "Ingress") or opens(network_policy, labels, "Egress")


def _by_required_label(network_policy: NetworkPolicy) -> Iterable[Hashable]:
    """A namespace may have thousands, so each is filed under one label that its pods must have."""
    required = (unpack(network_policy.spec).get("podSelector") or {}).get("matchLabels") or {}
    return (Key(network_policy.namespace, min(map("=".join, required.items()), default="")),)
