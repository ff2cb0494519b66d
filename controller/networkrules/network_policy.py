"""The NetworkPolicy that enforces a SandboxPolicy's network rules.

It has no owner, because it must outlive the policy for as long as pods depend on it. One that is
deleted meanwhile is succeeded under another name, so it is known by an annotation.
"""

import ipaddress
import itertools
from collections.abc import Hashable, Iterable

from api import Key, NetworkPolicy, ObjectMeta, Opaque, Peer, Sandbox, SandboxPolicy, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY, GATEWAY_PORT
from api.sandboxes.images import SANDBOXD_PORTS
from api.sandboxes.policy import SANDBOX_DNS, SANDBOX_DNS_PORT, policy_named_by
from controller import Cache
from controller.networkrules.addresses import (
    WORLD,
    ip_block,
    is_closed,
    pods_in,
    router_peer,
    same_rules,
)
from controller.podsecurity.sandbox_policy import policy_of
from controller.settings import Settings

CLUSTER_DNS = pods_in("kube-system", {"k8s-app": "kube-dns"})

_NODE_LOCAL_DNS = pods_in("kube-system", {"k8s-app": "node-local-dns"})
_OPENSHIFT_DNS = pods_in("openshift-dns", {"dns.operator.openshift.io/daemonset-dns": "default"})
_OPENSHIFT_DNS_PORT = 5353
_NETWORKS = ("none", "restricted", "internet")  # each allows more than the last
_TCP_WITHOUT_SANDBOXD = [
    {"protocol": "TCP", "port": below + 1, "endPort": above - 1}
    for below, above in itertools.pairwise((0, *sorted(SANDBOXD_PORTS), 65536))
]


def new_network_policy(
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


def sandbox_policy_of(network_policy: NetworkPolicy) -> Key | None:
    name = network_policy.annotations.get(names.ENFORCES)
    named_for_it = name and network_policy.name.startswith(f"{name}-sandbox-policy")
    return Key(network_policy.namespace, name) if name and named_for_it else None


def network_policies_of(policy: Key, cache: Cache) -> list[NetworkPolicy]:
    return cache.lookup(NetworkPolicy, _by_policy, policy)


def is_protected(network_policy: NetworkPolicy) -> bool:
    """Whether it will be enforced until a successor takes over."""
    return (
        not network_policy.deleting and names.POLICY_FINALIZER in network_policy.metadata.finalizers
    )


def network_policy_in_force(
    policy: SandboxPolicy, cache: Cache, settings: Settings
) -> NetworkPolicy | None:
    """NetworkPolicies add up, so one that is out of date spoils the rest."""
    network_policies, wanted = (
        network_policies_of(policy.key, cache),
        network_spec(policy, settings),
    )
    if not all(
        same_rules(unpack(network_policy.spec), wanted, settings)
        for network_policy in network_policies
    ):
        return None
    return next(filter(is_protected, network_policies), None)


def network_spec(policy: SandboxPolicy, settings: Settings) -> Json:
    """In the form that the API server stores, so that it can be compared with what is there."""
    rules = {} if policy.spec.network == "none" else _rules(policy, settings)
    return {
        "podSelector": {"matchLabels": {names.POLICY: policy.name}},
        "policyTypes": ["Ingress", "Egress"],
        **{direction: listed for direction, listed in rules.items() if listed},
    }


def may_move_to(member: Sandbox, chosen: SandboxPolicy | None, cache: Cache) -> bool:
    """Whether a warm pod has nothing open that a claim's choice closes.

    Kubernetes never says when a rule has taken effect, so the claim's code could still use it.
    """
    if chosen is None or policy_named_by(member) in (None, chosen.name):
        return True
    if (current := policy_of(member, cache)) is None:
        return False
    old, new = current.spec, chosen.spec
    outbound = (peer for peer in old.allow_to if not (new.network == "internet" and _public(peer)))
    return (
        _NETWORKS.index(old.network) <= _NETWORKS.index(new.network)
        and old.may_use_dns <= new.may_use_dns
        and all(peer in new.allow_to for peer in outbound)
        and all(peer in new.allow_from for peer in old.allow_from)
    )


def is_blocked(peer: Peer, settings: Settings) -> bool:
    """Whether it is in a range that no policy may open."""
    return bool(peer.cidr) and is_closed(peer.cidr, settings)


def cluster_dns_rules(settings: Settings) -> list[Json]:
    """By label and by address: some servers are not pods, and to Cilium no address is a pod's."""
    addresses = dict.fromkeys((*settings.platform.name_servers, *settings.cluster_dns_cidrs))
    blocks = ({"ipBlock": {"cidr": cidr}} for cidr in addresses)
    rules = [_dns_rule([CLUSTER_DNS, _NODE_LOCAL_DNS, *blocks], 53)]
    if settings.platform.openshift:
        rules.append(_dns_rule([_OPENSHIFT_DNS], _OPENSHIFT_DNS_PORT))
    return rules


def _rules(policy: SandboxPolicy, settings: Settings) -> Json:
    spec = policy.spec
    public = [Peer(cidr=world) for world in WORLD] if spec.network == "internet" else []
    egress = [
        {"to": [_peer(peer, settings)], **_ports(peer)}
        for peer in (*public, *spec.allow_to)
        if not is_blocked(peer, settings)
    ]
    if spec.egress:
        gateway = pods_in(settings.router_namespace, {"app": GATEWAY})
        egress.append({"to": [gateway], "ports": [{"protocol": "TCP", "port": GATEWAY_PORT}]})
    if spec.may_use_dns:
        egress += cluster_dns_rules(settings)
    if spec.may_use_dns or spec.calls_peers:
        ours = pods_in(settings.home_namespace, {"app": SANDBOX_DNS})
        egress.append(_dns_rule([ours], SANDBOX_DNS_PORT))
    listed = [
        {"from": [_peer(peer, settings)], **_inbound_ports(peer)}
        for peer in spec.allow_from
        if not is_blocked(peer, settings)
    ]
    return {"ingress": [{"from": [router_peer(settings)]}, *listed], "egress": egress}


def _public(peer: Peer) -> bool:
    return bool(peer.cidr) and ipaddress.ip_network(peer.cidr, strict=False).is_global


def _dns_rule(servers: list[Json], port: int) -> Json:
    return {"to": servers, "ports": [{"protocol": each, "port": port} for each in ("UDP", "TCP")]}


def _peer(peer: Peer, settings: Settings) -> Json:
    if peer.cidr:
        return ip_block(peer.cidr, settings)
    if peer.namespace:
        return pods_in(peer.namespace, dict(peer.labels))
    label = {names.PEER_NAME: peer.sandbox} if peer.sandbox else {names.POLICY: peer.policy}
    return {"podSelector": {"matchLabels": label}}


def _ports(peer: Peer) -> Json:
    if peer.ports:
        return {"ports": [{"protocol": peer.protocol or "TCP", "port": p} for p in peer.ports]}
    return {"ports": [{"protocol": peer.protocol}]} if peer.protocol else {}


def _inbound_ports(peer: Peer) -> Json:
    """Whoever reaches sandboxd can run commands, so its ports open only where they are listed."""
    if peer.ports or peer.protocol not in (None, "TCP"):
        return _ports(peer)
    others = [] if peer.protocol else [{"protocol": "UDP"}, {"protocol": "SCTP"}]
    return {"ports": [*_TCP_WITHOUT_SANDBOXD, *others]}


def _by_policy(network_policy: NetworkPolicy) -> Iterable[Hashable]:
    key = sandbox_policy_of(network_policy)
    return (key,) if key else ()
