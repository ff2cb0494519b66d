"""What every NetworkPolicy of ours keeps closed, and whom it lets in."""

import ipaddress
from typing import TypeAlias

from api.model import Json
from controller.settings import Settings

Network: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

_LINK_LOCAL = ("169.254.0.0/16", "fe80::/10")
_NOT_PUBLIC = (
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "169.254.0.0/16",
    "100.64.0.0/10",  # this and the next: cluster networks, and some clouds' metadata services
    "198.18.0.0/15",
    "fc00::/7",
    "fe80::/10",
)


def closed_ranges(settings: Settings) -> list[Network]:
    """What "public addresses" leaves out."""
    return _networks(*_NOT_PUBLIC, *settings.blocked_cidrs)


def blocked_ranges(settings: Settings) -> list[Network]:
    """What a SandboxPolicy cannot open even by listing it."""
    return _networks(*_LINK_LOCAL, *settings.blocked_cidrs)


def router_peer(settings: Settings) -> Json:
    return pods_in(settings.router_namespace, {"app": "sandbox-router"})


def pods_in(namespace: str, labels: dict[str, str]) -> Json:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": labels},
    }


def _networks(*cidrs: str) -> list[Network]:
    return [*dict.fromkeys(map(ipaddress.ip_network, cidrs))]
