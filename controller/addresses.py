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
    return {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": settings.router_namespace}
        },
        "podSelector": {"matchLabels": {"app": "sandbox-router"}},
    }


def _networks(*cidrs: str) -> list[Network]:
    return [*dict.fromkeys(map(ipaddress.ip_network, cidrs))]
