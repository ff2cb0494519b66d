"""The cluster's own addresses: those of its pods, Services and nodes.

ServiceCIDRs and Nodes declare them, for whoever may read those. Many network plugins ignore a
node's podCIDRs, so each pod in the cache also stands for the block of addresses around it.
"""

import contextlib
import ipaddress
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from cachetools import LRUCache
from msgspec import field

from api import Model, Pod, Resource
from controller import Cache
from informers import Change

Network: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

# By IP version. Plugins give each node a block of about this size, or less.
_BLOCK_PREFIX = {4: 24, 6: 64}


class _NodeSpec(Model):
    pod_cidrs: tuple[str, ...] = field(name="podCIDRs", default=())


class _NodeAddress(Model):
    address: str = ""


class _NodeStatus(Model):
    addresses: tuple[_NodeAddress, ...] = ()


class Node(Resource, group="", version="v1", namespaced=False):
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()

    @property
    def cidrs(self) -> tuple[str, ...]:
        return (*self.spec.pod_cidrs, *(each.address for each in self.status.addresses))


class _ServiceCIDRSpec(Model):
    cidrs: tuple[str, ...] = ()


class ServiceCIDR(Resource, group="networking.k8s.io", version="v1", namespaced=False):
    spec: _ServiceCIDRSpec = _ServiceCIDRSpec()

    @property
    def cidrs(self) -> tuple[str, ...]:
        return self.spec.cidrs


RangeSource: TypeAlias = type[Node] | type[ServiceCIDR]
RANGE_SOURCES: tuple[RangeSource, ...] = (Node, ServiceCIDR)


class ClusterRanges:
    """Empty until it follows a cache."""

    def __init__(self) -> None:
        self._declared: dict[str, list[Network]] = {}  # by UID
        # By block, then UID. A block outlasts its pods, or policies would change with each.
        self._pods: dict[Network, dict[str, Network]] = {}
        self._overlaps = LRUCache[Network, tuple[Network, ...]](maxsize=1024)
        self._last_news: Change[Any] | None = None

    def follow(self, cache: Cache, sources: Iterable[RangeSource]) -> None:
        """Call it before adding controllers, so that their watches see what it has learnt."""
        cache.track(Pod).subscribe(self._note_pod)
        for kind in sources:
            cache.track(kind).subscribe(self._note_declaration)

    def is_news(self, change: Change[Any]) -> bool:
        """A predicate for watches: whether this change has just added or removed a range."""
        return change is self._last_news

    def covers(self, listed: Network) -> bool:
        """Whether all of it counts as the cluster's. For one address, give a range of one."""
        if self._overlapping(listed) == (listed,):
            return True
        # A block is only a guess, so a part of it counts only while a pod is there.
        block = block_of(listed)
        return block in self._pods and any(holds(listed, p) for p in self._pods[block].values())

    def may_hold(self, address: Network) -> bool:
        """Whether one address may be the cluster's, for a cache that has only some of the pods.

        Plugins that ignore podCIDRs give IPv6 pods addresses beside their nodes' own.
        """
        block = block_of(address) or address
        beside_a_node = address.version == 6 and bool(self._overlapping(block))
        return block in self._pods or beside_a_node or self.covers(address)

    def within(self, listed: Network) -> tuple[Network, ...]:
        """The parts that are the cluster's, of a range that it does not cover."""
        return () if (parts := self._overlapping(listed)) == (listed,) else parts

    def _overlapping(self, listed: Network) -> tuple[Network, ...]:
        if listed not in self._overlaps:
            known = [each for ranges in self._declared.values() for each in ranges]
            known += () if block_of(listed) else self._pods
            parts: list[Any] = [each for each in known if holds(listed, each)]
            parts += [listed for each in known if holds(each, listed)]
            self._overlaps[listed] = (*ipaddress.collapse_addresses(parts),)
        return self._overlaps[listed]

    def _note_declaration(self, change: Change[Any]) -> None:
        uid = change.versions[0].uid
        before = self._declared.pop(uid, [])
        if change.new:
            self._declared[uid] = [*_parsed(change.new.cidrs)]
        if self._declared.get(uid, []) != before:
            self._learnt(change)

    def _note_pod(self, change: Change[Pod]) -> None:
        if not address_changed(change):
            return
        uid = change.versions[0].uid
        for block, _ in addresses_of(change.old):
            self._pods.get(block, {}).pop(uid, None)
        for block, address in addresses_of(change.new):
            if block not in self._pods:
                self._learnt(change)
            self._pods.setdefault(block, {})[uid] = address

    def _learnt(self, change: Change[Any]) -> None:
        self._overlaps.clear()
        self._last_news = change


def holds(outer: Network, inner: Network) -> bool:
    return inner.network_address in outer and inner.broadcast_address in outer


def block_of(network: Network) -> Network | None:
    """None if it is wider than a block."""
    prefix = _BLOCK_PREFIX[network.version]
    return network.supernet(new_prefix=prefix) if network.prefixlen >= prefix else None


def address_changed(change: Change[Pod]) -> bool:
    before, after = (pod.status.pod_ips if pod else () for pod in (change.old, change.new))
    return before != after


def addresses_of(pod: Pod | None) -> Iterator[tuple[Network, Network]]:
    """Each of its own, after its block."""
    if pod and not pod.spec.host_network:
        for address in _parsed(each.ip for each in pod.status.pod_ips):
            yield block_of(address) or address, address


def _parsed(texts: Iterable[str]) -> Iterator[Network]:
    for text in texts:
        with contextlib.suppress(ValueError):  # a node's addresses include its host names
            yield ipaddress.ip_network(text, strict=False)
