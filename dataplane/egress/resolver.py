"""Resolve a name once, and keep only the addresses that the gateway may dial."""

import asyncio
import functools
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from dns.asyncresolver import Resolver
from dns.exception import DNSException
from dns.resolver import LRUCache

from dataplane.egress.targets import Target
from dataplane.proxy.errors import ProxyError

_NEVER = (
    *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
    *("::/96", "fe80::/10", "ff00::/8"),
    # Clouds' metadata services outside the link-local range
    *(
        "100.100.100.200/32",
        "168.63.129.16/32",
        "192.0.0.192/32",
        "fd00:ec2::/32",
        "fd20:ce::254/128",
    ),
)
# Some releases of Python take these for public.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "64:ff9b:1::/48", "fec0::/10")))
_RESOLVE_SECONDS = 5
_CACHE_SIZE = 10_000
_NAT64 = ip_network("64:ff9b::/96")


class OriginResolver:
    """Resolves an origin. The gateway dials exactly what it returns, so DNS rebinding fails."""

    def __init__(self, private: Sequence[str], blocked: Sequence[str]) -> None:
        self._private = [ip_network(cidr) for cidr in private]
        self._blocked = [ip_network(cidr) for cidr in (*_NEVER, *blocked)]

    async def addresses_of(self, target: Target) -> list[str]:
        found = [target.host] if target.is_address else await self.resolve(target.host)
        if permitted := [address for address in found if self.permits(address)]:
            return permitted
        detail = f"{target.host} has only private, loopback or link-local addresses"
        raise ProxyError(403, "AddressRefused", f"{detail}; the operator can list a private range")

    async def resolve(self, name: str) -> list[str]:
        """Not by getaddrinfo, whose few threads one slow zone could take from everyone."""
        found = await asyncio.gather(*(self._look_up(name, type_) for type_ in ("A", "AAAA")))
        if not any(found):
            raise ProxyError(502, "Unresolved", f"cannot resolve {name}")
        return [address for family in found for address in family]

    @functools.cached_property
    def resolver(self) -> Resolver:
        resolver = Resolver()
        resolver.cache = LRUCache(_CACHE_SIZE)
        return resolver

    async def _look_up(self, name: str, type_: str) -> list[str]:
        try:  # with the last dot, or the cluster's search domains would be tried too
            response = await self.resolver.resolve(f"{name}.", type_, lifetime=_RESOLVE_SECONDS)
        except (DNSException, OSError):
            return []
        return [record.to_text() for record in response]

    def permits(self, text: str) -> bool:
        written = ip_address(text)
        address = _embedded(written) or written
        if any(each in closed for closed in self._blocked for each in (written, address)):
            return False
        public = address.is_global and not any(address in each for each in _NOT_PUBLIC)
        return public or any(address in listed for listed in self._private)


def _embedded(address: IPv4Address | IPv6Address) -> IPv4Address | None:
    """The IPv4 address that an IPv6 one leads to."""
    if isinstance(address, IPv4Address):
        return None
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour
