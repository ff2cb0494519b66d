"""What every NetworkPolicy of ours keeps closed, and whom it lets in."""

import functools
import ipaddress
from collections.abc import Callable, Iterable
from typing import Any

from api.model import Json
from controller.cluster_ranges import Network, holds
from controller.networkrules.reserved import NEVER, PRIVATE, behind_nat64, through_nat64, with_nat64
from controller.settings import Settings

WORLD = ("0.0.0.0/0", "::/0")
_IPV4_MAPPED = "::ffff:0:0/96"  # which a NetworkPolicy cannot name
_parsed: Callable[[str], Network] = functools.lru_cache(maxsize=256)(ipaddress.ip_network)


def is_closed(cidr: str, settings: Settings) -> bool:
    """Whether a SandboxPolicy cannot open any of it, even by listing it."""
    try:
        listed = ipaddress.ip_network(cidr)
    except ValueError:  # an IPv6 range with host bits, which the CRD has no way to refuse
        return True
    never = with_nat64(*NEVER, _IPV4_MAPPED, *settings.blocked_cidrs)
    if any(holds(each, listed) for each in never):
        return True
    return any(map(settings.cluster_ranges.covers, filter(None, (listed, behind_nat64(listed)))))


def ip_block(cidr: str, settings: Settings) -> Json:
    """A peer for this range, without the private ranges and the cluster's own that it holds."""
    listed = _parsed(cidr)
    learnt = settings.cluster_ranges.within(listed)
    if ipv4 := behind_nat64(listed):
        learnt += tuple(map(through_nat64, settings.cluster_ranges.within(ipv4)))
    holes = _holes(listed, settings.blocked_cidrs, learnt)
    return {"ipBlock": {"cidr": str(listed), **({"except": [*holes]} if holes else {})}}


def same_rules(stored: Json, wanted: Json, settings: Settings) -> bool:
    """Apart from the cluster's own ranges, so that no pod waits while a new node's are added."""
    if stored == wanted:
        return True
    kept = {*map(str, _always_closed(settings.blocked_cidrs))}
    return bool(_with_holes(stored, kept) == _with_holes(wanted, kept))


def router_peer(settings: Settings) -> Json:
    return pods_in(settings.router_namespace, {"app": "sandbox-router"})


def pods_in(namespace: str, labels: dict[str, str]) -> Json:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": labels} if labels else {},
    }


def _always_closed(blocked: tuple[str, ...]) -> tuple[Network, ...]:
    """What "public addresses" leaves out on any cluster."""
    return with_nat64(*PRIVATE, *NEVER, *blocked)


@functools.lru_cache(maxsize=256)
def _holes(
    listed: Network, blocked: tuple[str, ...], learnt: tuple[Network, ...]
) -> tuple[str, ...]:
    closed = _always_closed(blocked)
    inside = [each for each in closed if each != listed and holds(listed, each)]
    outermost = [each for each in inside if not _is_within(each, set(inside) - {each})]
    return (*map(str, outermost), *(str(each) for each in learnt if not _is_within(each, inside)))


def _is_within(network: Network, others: Iterable[Network]) -> bool:
    return any(holds(other, network) for other in others)


def _with_holes(node: Any, kept: set[str]) -> Any:
    if isinstance(node, list):
        return [_with_holes(item, kept) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(block := node.get("ipBlock"), dict):
        return block["cidr"], kept.intersection(block.get("except", ()))
    return {key: _with_holes(value, kept) for key, value in node.items()}
