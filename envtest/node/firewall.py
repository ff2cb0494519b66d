"""NetworkPolicies as an nftables ruleset. No I/O."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from api import Model, NetworkPolicy, Opaque, Resource, unpack
from api.core import PodStatus
from api.model import Json
from controller.networkrules.conflicts import selects
from controller.podsecurity.pod_names import prefix_of
from envtest.node.plan import NODE_ADDRESS, POD_LINKS, POD_RANGE

_TABLE = "inet network-policy"
_DNS_PORT = 53


class _Container(Model):
    ports: tuple[Opaque, ...] = ()


class _PodSpec(Model):
    host_network: bool = False
    containers: tuple[_Container, ...] = ()


class NetworkedPod(Resource, kind="Pod", group="", version="v1"):
    spec: _PodSpec = _PodSpec()
    status: PodStatus = PodStatus()


class Endpoint(NamedTuple):
    address: str
    namespace: str
    labels: Mapping[str, str]
    named_ports: Mapping[tuple[str, str], int] = {}
    """By name and protocol."""
    name: str = ""


class Plugin(NamedTuple):
    """How other clusters' network plugins differ. By default it follows Kubernetes' own rules."""

    shares_rules_by_name: bool = False
    """As AWS's agent does, give pods whose names agree up to the last dash each other's rules."""
    blocks_skip_the_cluster: bool = False
    """As Cilium does, let no ipBlock match a pod or the node."""
    dns_app: str = "kube-dns"
    """CoreDNS runs on the node here. Rules for pods with this `k8s-app` label apply to it."""

    @property
    def dns(self) -> Endpoint:
        ports = {("dns", "UDP"): _DNS_PORT, ("dns-tcp", "TCP"): _DNS_PORT}
        return Endpoint(NODE_ADDRESS, "kube-system", {"k8s-app": self.dns_app}, ports)


def endpoints_of(pods: Sequence[NetworkedPod]) -> list[Endpoint]:
    """Of two pods that report one address, the newer has it."""
    by_address = {}
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.uid)):
        if pod.spec.host_network or pod.status.phase in ("Succeeded", "Failed"):
            continue
        ports = [unpack(port) for container in pod.spec.containers for port in container.ports]
        named = {(p["name"], p["protocol"]): p["containerPort"] for p in ports if "name" in p}
        for address in (ipaddress.ip_address(each.ip) for each in pod.status.pod_ips):
            if address in ipaddress.ip_network(POD_RANGE):
                by_address[address] = Endpoint(
                    str(address), pod.namespace, pod.labels, named, pod.name
                )
    return [by_address[address] for address in sorted(by_address)]


class Firewall(NamedTuple):
    """Computes the whole nftables ruleset from the cluster's pods, namespaces and policies."""

    endpoints: Sequence[Endpoint]
    policies: Sequence[NetworkPolicy]
    namespaces: Mapping[str, Mapping[str, str]]
    """Their labels."""
    plugin: Plugin = Plugin()

    def ruleset(self) -> str:
        """Replaces the last one in a single step. Traffic from the node itself always passes."""
        opening = [
            f'iifname != "{POD_LINKS}" accept',
            "meta nfproto ipv6 drop",  # pods have link-local addresses, which no policy names
            "ct state established,related accept",
            "jump leaving",
        ]
        chains = {
            "between-pods": [
                "type filter hook forward priority 0",
                *opening,
                f"ip daddr {POD_RANGE} jump entering",
            ],
            "to-the-node": ["type filter hook input priority 0", *opening],
            "leaving": self._rules("Egress", "saddr"),
            "entering": self._rules("Ingress", "daddr"),
        }
        body = (f"chain {name} {{\n" + "\n".join(rules) + "\n}" for name, rules in chains.items())
        return (
            f"table {_TABLE}\ndelete table {_TABLE}\ntable {_TABLE} {{\n"
            + "\n".join(body)
            + "\n}\n"
        )

    def _rules(self, direction: str, own_side: str) -> list[str]:
        """A pod whose address is not reported yet may be under any policy, so it gets nothing."""
        rules, isolated = [], set()
        for policy in sorted(self.policies, key=lambda policy: policy.key):
            spec = unpack(policy.spec)
            if direction not in spec["policyTypes"]:
                continue
            selected = self._selected(
                {"podSelector": spec.get("podSelector", {})}, policy.namespace, self.endpoints
            )
            if self.plugin.shares_rules_by_name:
                shared = {(each.namespace, prefix_of(each.name)) for each in selected}
                selected = [e for e in self.endpoints if (e.namespace, prefix_of(e.name)) in shared]
            isolated |= {endpoint.address for endpoint in selected}
            for rule in spec.get(direction.lower(), ()) if selected else ():
                matches = self._matches(direction, rule, policy.namespace, selected)
                rules += [f"{match} return" for match in matches]
        if free := [each for each in self.endpoints if each.address not in isolated]:
            rules.append(f"{_among(own_side, free)} return")
        return [*rules, "drop"]

    def _matches(
        self, direction: str, rule: Json, namespace: str, selected: list[Endpoint]
    ) -> Iterator[str]:
        """One for each pair of a peer and a port."""
        dns = self.plugin.dns
        if direction == "Ingress":
            own, destinations = _among("daddr", selected), selected
            peers = [self._peer(peer, namespace, "saddr") for peer in rule.get("from") or [None]]
        else:
            own, destinations, peers = _among("saddr", selected), [*self.endpoints, dns], []
            for peer in rule.get("to") or [None]:
                peers.append(self._peer(peer, namespace, "daddr"))
                if peer and "ipBlock" not in peer and self._selected(peer, namespace, [dns]):
                    peers.append(f"{_among('daddr', [dns])} th dport {_DNS_PORT}")
        ports = [p for port in rule.get("ports") or [None] for p in _ports(port, destinations)]
        return (f"{own} {peer} {port}" for peer in peers if peer is not None for port in ports)

    def _peer(self, peer: Json | None, namespace: str, side: str) -> str | None:
        """None if it matches nothing."""
        if peer is None:
            return ""
        if block := peer.get("ipBlock"):
            within, *holes = (
                ipaddress.ip_network(cidr, strict=False)
                for cidr in (block["cidr"], *block.get("except", ()))
            )
            if self.plugin.blocks_skip_the_cluster:
                holes.append(ipaddress.ip_network(POD_RANGE))
            terms = [f"ip {side} {within}", *(f"ip {side} != {hole}" for hole in holes)]
            return " ".join(terms) if within.version == 4 else None
        selected = self._selected(peer, namespace, self.endpoints)
        return _among(side, selected) if selected else None

    def _selected(self, peer: Json, namespace: str, among: Sequence[Endpoint]) -> list[Endpoint]:
        def in_scope(name: str) -> bool:
            if "namespaceSelector" not in peer:
                return name == namespace
            return name in self.namespaces and selects(
                peer["namespaceSelector"], self.namespaces[name]
            )

        pods = peer.get("podSelector", {})
        return [each for each in among if in_scope(each.namespace) and selects(pods, each.labels)]


def _ports(port: Json | None, destinations: Sequence[Endpoint]) -> list[str]:
    if port is None:
        return [""]
    protocol, number = f"meta l4proto {port['protocol'].lower()}", port.get("port")
    if number is None:
        return [protocol]
    if isinstance(number, int):
        last = port.get("endPort", number)
        return [f"{protocol} th dport {number}" + (f"-{last}" if last != number else "")]
    return [
        f"{_among('daddr', [each])} {protocol} th dport {resolved}"
        for each in destinations
        if (resolved := each.named_ports.get((number, port["protocol"])))
    ]


def _among(side: str, endpoints: Sequence[Endpoint]) -> str:
    return f"ip {side} {{ {', '.join(endpoint.address for endpoint in endpoints)} }}"
