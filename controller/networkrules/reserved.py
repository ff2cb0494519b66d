"""The addresses that sandboxes must not reach, for NetworkPolicies and the gateway alike."""

import functools
import ipaddress

from controller.cluster_ranges import Network, holds

# No setting opens these.
NEVER = (
    *("169.254.0.0/16", "fe80::/10"),  # link-local, where most clouds serve credentials
    *("100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32"),  # Alibaba, Azure and Oracle
    *("fd00:ec2::/32", "fd20:ce::254/128"),  # AWS and Google
    *("0.0.0.0/8", "127.0.0.0/8", "::/96"),
    *("224.0.0.0/3", "ff00::/8"),  # multicast, and the range that some clusters take for pods
)
# These open only where they are listed.
PRIVATE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fec0::/10"),
    *("100.64.0.0/10", "198.18.0.0/15", "192.0.0.0/24"),
    *("64:ff9b:1::/48", "2002::/16"),  # each address here leads to an IPv4 one
)
NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


@functools.lru_cache(maxsize=16)
def with_nat64(*cidrs: str) -> tuple[Network, ...]:
    """These ranges, and the IPv6 ones through which NAT64 leads to them."""
    networks = [*dict.fromkeys(map(ipaddress.ip_network, cidrs))]
    return (*networks, *(through_nat64(each) for each in networks if each.version == 4))


def through_nat64(ipv4: Network) -> Network:
    first = NAT64[int(ipv4.network_address)]
    return ipaddress.IPv6Network((first, NAT64.prefixlen + ipv4.prefixlen))


def behind_nat64(listed: Network) -> Network | None:
    """The IPv4 addresses that this range leads to, if any."""
    if holds(listed, NAT64):
        return ipaddress.IPv4Network("0.0.0.0/0")
    if not holds(NAT64, listed):
        return None
    first = int(listed.network_address) - int(NAT64.network_address)
    return ipaddress.IPv4Network((first, listed.prefixlen - NAT64.prefixlen))
