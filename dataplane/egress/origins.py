"""Resolves and dials origins. A connection to one is never shared between sessions."""

import asyncio
import contextlib
import functools
import itertools
import re
import ssl
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

import h11
from dns.asyncresolver import Resolver
from dns.exception import DNSException
from dns.resolver import LRUCache

from controller.networkrules.reserved import NAT64, NEVER, PRIVATE, with_nat64
from dataplane.egress.http1 import HttpConnection
from dataplane.egress.streams import Stream, TlsStream
from dataplane.egress.targets import Target
from dataplane.egress.upstream import Upstream, UpstreamError
from dataplane.proxy.http import ProxyError

_RESOLVE_SECONDS = 5
_CACHE_SIZE = 10_000
_DIAL_SECONDS = 5
_MAX_ADDRESSES_TRIED = 3
_CERTIFICATE = re.compile(
    r"-----BEGIN CERTIFICATE-----[\s\w+/=]+-----END CERTIFICATE-----", re.ASCII
)


class OriginResolver:
    """Resolves an origin. The gateway dials exactly what it returns, so DNS rebinding fails."""

    def __init__(
        self,
        private: Sequence[str],
        blocked: Sequence[str],
        is_the_clusters: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._private = [ip_network(cidr) for cidr in private]
        self._blocked = with_nat64(*NEVER, *blocked)
        self._is_the_clusters = is_the_clusters

    async def addresses_of(self, target: Target) -> list[str]:
        found = [target.host] if target.is_address else await self.resolve(target.host)
        if permitted := [address for address in found if self.permits(address)]:
            return permitted
        detail = f"{target.host} has only addresses that are private, reserved or the cluster's own"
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
        if any(address in listed for listed in self._private):
            return True
        private = any(
            each in closed for closed in with_nat64(*PRIVATE) for each in (written, address)
        )
        return address.is_global and not private and not self._is_the_clusters(str(address))


def _embedded(address: IPv4Address | IPv6Address) -> IPv4Address | None:
    """The IPv4 address that an IPv6 one leads to."""
    if isinstance(address, IPv4Address):
        return None
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


class Route(NamedTuple):
    """A kept connection serves only a request with the same route."""

    target: Target
    secure: bool = False
    ca_bundle: str = ""


class Origin(HttpConnection):
    """A connection to an origin server, which can be kept for the sandbox's next request."""

    def __init__(self, route: Route, socket: Stream, tls: TlsStream | None) -> None:
        super().__init__(h11.CLIENT, tls or socket)
        self.route, self.socket = route, socket
        self.is_reused = False
        self._watching: asyncio.Task[None] | None = None

    def keep(self) -> bool:
        """Keep it for another request, unless it hangs up or speaks unasked meanwhile."""
        if self.start_over():
            self._watching = asyncio.create_task(self._drop_if_disturbed())
        return self._watching is not None

    async def reuse(self) -> bool:
        watching, self._watching, self.is_reused = self._watching, None, True
        if watching is None or not watching.cancel():
            return False
        await asyncio.wait([watching])
        return watching.cancelled() and self.state.trailing_data == (b"", False)

    async def _drop_if_disturbed(self) -> None:
        with contextlib.suppress(OSError):
            await self.has_gone()
        self.socket.abort()


async def dial(route: Route, resolver: OriginResolver, upstream: Upstream) -> Origin:
    target, failure = route.target, "no response"
    by_name = upstream.resolves_name_of(target)
    hosts = [target.host] if by_name else await resolver.addresses_of(target)
    for host in _interleaved(hosts)[:_MAX_ADDRESSES_TRIED]:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                return await _secured(await upstream.connect(target, host), route)
        except ssl.SSLCertVerificationError as error:
            detail = f"the certificate of {target} is not trusted: {error.verify_message}"
            raise ProxyError(502, "UntrustedOrigin", detail) from None
        except ssl.SSLError:
            failure = "it does not speak TLS"
        except UpstreamError as error:
            failure = str(error)
        except OSError as error:
            failure = "connection refused" if isinstance(error, ConnectionRefusedError) else failure
    raise ProxyError(502, "Unreachable", f"cannot connect to {target}: {failure}")


async def _secured(socket: Stream, route: Route) -> Origin:
    if not route.secure:
        return Origin(route, socket, None)
    with contextlib.ExitStack() as unless_connected:
        unless_connected.callback(socket.abort)
        tls = TlsStream(socket, _verifying(route.ca_bundle), route.target.host)
        await tls.handshake()
        unless_connected.pop_all()
    return Origin(route, socket, tls)


def certificates_in(text: str) -> str:
    """Without the comments around them, which need not be ASCII."""
    return "".join(f"{block}\n" for block in _CERTIFICATE.findall(text))


def _interleaved(addresses: list[str]) -> list[str]:
    """So that a family that has no route does not use up every try."""
    families = (
        [each for each in addresses if (":" in each) == six]
        for six in (":" in addresses[0], ":" not in addresses[0])
    )
    return [each for pair in itertools.zip_longest(*families) for each in pair if each]


@functools.lru_cache(maxsize=64)
def _verifying(ca_bundle: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a caBundle may hold an intermediate
    context.set_alpn_protocols(["http/1.1"])
    if ca_bundle:
        with contextlib.suppress(ssl.SSLError, ValueError):  # the policy's status says so
            context.load_verify_locations(cadata=certificates_in(ca_bundle))
    return context
