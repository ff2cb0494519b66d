"""The NetworkPolicy that carries a SandboxPolicy's network rules.

It has no owner, because it must outlive the policy for as long as pods depend on it. One that is
deleted meanwhile is succeeded under another name, so it is known by an annotation.
"""

import ipaddress
from collections.abc import Hashable, Iterable

from api import Key, NetworkPolicy, ObjectMeta, Opaque, Peer, SandboxPolicy, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY, GATEWAY_PORT
from controller.addresses import Network, blocked_ranges, closed_ranges, pods_in, router_peer
from controller.runtime.cache import Cache
from controller.settings import Settings

_WORLD = ("0.0.0.0/0", "::/0")
_CLUSTER_DNS = pods_in("kube-system", {"k8s-app": "kube-dns"})


def new_carrier(
    policy: Key, spec: Opaque, predecessor: NetworkPolicy | None = None
) -> NetworkPolicy:
    suffix = f"-{names.name_hash(predecessor.uid)}" if predecessor else ""
    metadata = ObjectMeta(
        name=f"{policy.name}-sandbox-policy{suffix}",
        namespace=policy.namespace,
        annotations={names.ENFORCES: policy.name},
        finalizers=(names.POLICY_FINALIZER,),
    )
    return NetworkPolicy(metadata=metadata, spec=spec)


def carried_by(carrier: NetworkPolicy) -> Key | None:
    name = carrier.annotations.get(names.ENFORCES)
    named_for_it = name and carrier.name.startswith(f"{name}-sandbox-policy")
    return Key(carrier.namespace, name) if name and named_for_it else None


def carriers_of(policy: Key, cache: Cache) -> list[NetworkPolicy]:
    return cache.lookup(NetworkPolicy, _by_policy, policy)


def is_lasting(carrier: NetworkPolicy) -> bool:
    return not carrier.deleting and names.POLICY_FINALIZER in carrier.metadata.finalizers


def carrier_in_force(
    policy: SandboxPolicy, cache: Cache, settings: Settings
) -> NetworkPolicy | None:
    """NetworkPolicies add up, so one that is out of date spoils the rest."""
    carriers, wanted = carriers_of(policy.key, cache), network_spec(policy, settings)
    if any(unpack(carrier.spec) != wanted for carrier in carriers):
        return None
    return next(filter(is_lasting, carriers), None)


def network_spec(policy: SandboxPolicy, settings: Settings) -> Json:
    """In the form that the API server stores, so that it can be compared with what is there."""
    rules = {} if policy.spec.network == "none" else _rules(policy, settings)
    return {
        "podSelector": {"matchLabels": {names.POLICY: policy.name}},
        "policyTypes": ["Ingress", "Egress"],
        **{direction: listed for direction, listed in rules.items() if listed},
    }


def is_blocked(peer: Peer, settings: Settings) -> bool:
    """Whether it is in a range that no policy may open."""
    if not peer.cidr:
        return False
    listed = ipaddress.ip_network(peer.cidr)
    return any(_holds(blocked, listed) for blocked in blocked_ranges(settings))


def _rules(policy: SandboxPolicy, settings: Settings) -> Json:
    spec, closed = policy.spec, closed_ranges(settings)
    public = [Peer(cidr=world) for world in _WORLD] if spec.network == "internet" else []
    egress = [
        {"to": [_peer(peer, closed)], **_ports(peer)}
        for peer in (*public, *spec.allow_to)
        if not is_blocked(peer, settings)
    ]
    if spec.egress:
        gateway = pods_in(settings.router_namespace, {"app": GATEWAY})
        egress.append({"to": [gateway], "ports": [{"protocol": "TCP", "port": GATEWAY_PORT}]})
    if spec.may_use_dns:
        servers = [_CLUSTER_DNS, *({"ipBlock": {"cidr": c}} for c in settings.cluster_dns_cidrs)]
        egress.append(
            {"to": servers, "ports": [{"protocol": p, "port": 53} for p in ("UDP", "TCP")]}
        )
    listed = [
        {"from": [_peer(peer, closed)], **_ports(peer)}
        for peer in spec.allow_from
        if not is_blocked(peer, settings)
    ]
    return {"ingress": [{"from": [router_peer(settings)]}, *listed], "egress": egress}


def _peer(peer: Peer, closed: Iterable[Network]) -> Json:
    if not peer.cidr:
        label = {names.PEER_NAME: peer.sandbox} if peer.sandbox else {names.POLICY: peer.policy}
        return {"podSelector": {"matchLabels": label}}
    listed = ipaddress.ip_network(peer.cidr)
    holes = [str(each) for each in closed if each != listed and _holds(listed, each)]
    return {"ipBlock": {"cidr": str(listed), **({"except": holes} if holes else {})}}


def _ports(peer: Peer) -> Json:
    if peer.ports:
        return {"ports": [{"protocol": peer.protocol or "TCP", "port": p} for p in peer.ports]}
    return {"ports": [{"protocol": peer.protocol}]} if peer.protocol else {}


def _holds(outer: Network, inner: Network) -> bool:
    return inner.network_address in outer and inner.broadcast_address in outer


def _by_policy(carrier: NetworkPolicy) -> Iterable[Hashable]:
    key = carried_by(carrier)
    return (key,) if key else ()
