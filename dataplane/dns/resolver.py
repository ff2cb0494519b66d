"""Resolves a peer's name, but only if the asking pod's NetworkPolicy lets it reach that peer."""

import ipaddress
from collections.abc import Hashable, Iterable, Iterator

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from api import Key, NetworkPolicy, Pod, Sandbox, unpack
from api.model import Json
from api.sandboxes import names
from controller import Cache
from controller.networkrules.conflicts import selects
from controller.networkrules.network_policy import CLUSTER_DNS, network_policies_of

CACHED = (Pod, NetworkPolicy)

_TTL_SECONDS = 5
_TYPES = {4: dns.rdatatype.A, 6: dns.rdatatype.AAAA}


def pod_at(address: str, cache: Cache) -> Pod | None:
    """Of two that report one address, the newer has it."""
    return max(cache.lookup(Pod, _by_address, address), key=lambda p: p.created, default=None)


def resolve(query: dns.message.Message, client: Pod, cache: Cache) -> dns.message.Message | None:
    """None if the pod may ask the cluster's DNS, which then responds in our place."""
    destinations = [*_destinations(client, cache)]
    if CLUSTER_DNS in destinations:
        return None
    [question] = query.question
    response = dns.message.make_response(query, recursion_available=True)
    labels = [label.decode(errors="replace").lower() for label in question.name.labels]
    # NAME.NAMESPACE.svc, in whatever domain the cluster has
    named = labels[1:3] == [client.namespace, "svc"]
    pods = cache.lookup(Pod, _by_sandbox, Key(client.namespace, labels[0])) if named else []
    peers = [each["podSelector"] for each in destinations if each.keys() == {"podSelector"}]
    reachable = [pod for pod in pods if any(selects(peer, pod.labels) for peer in peers)]
    if not reachable:
        response.set_rcode(dns.rcode.NXDOMAIN)
    for address in (ipaddress.ip_address(each.ip) for p in reachable for each in p.status.pod_ips):
        if question.rdtype == _TYPES[address.version]:
            record = (question.name, _TTL_SECONDS, "IN", question.rdtype, str(address))
            response.answer.append(dns.rrset.from_text(*record))
    return response


def _destinations(pod: Pod, cache: Cache) -> Iterator[Json]:
    for carrier in network_policies_of(Key(pod.namespace, pod.labels[names.POLICY]), cache):
        for rule in unpack(carrier.spec).get("egress", ()):
            yield from rule.get("to", ())


def _by_address(pod: Pod) -> Iterable[Hashable]:
    return () if pod.ended or pod.spec.host_network else [each.ip for each in pod.status.pod_ips]


def _by_sandbox(pod: Pod) -> Iterable[Hashable]:
    """Only while it is ready, as its Service would list it."""
    sandbox = pod.controller_key(Sandbox)
    return (sandbox,) if sandbox and pod.ready and not pod.deleting else ()
