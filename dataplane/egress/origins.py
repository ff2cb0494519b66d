"""Connections to origins. Each belongs to one connection of one sandbox, and is never shared."""

import asyncio
import contextlib
import functools
import itertools
import re
import ssl
from typing import NamedTuple

import h11

from dataplane.egress.http1 import HttpConnection
from dataplane.egress.resolver import OriginResolver
from dataplane.egress.streams import BUFFER_BYTES, Stream, TlsStream
from dataplane.egress.targets import Target
from dataplane.proxy.errors import ProxyError

_DIAL_SECONDS = 5
_MAX_ADDRESSES_TRIED = 3
_CERTIFICATE = re.compile(
    r"-----BEGIN CERTIFICATE-----[\s\w+/=]+-----END CERTIFICATE-----", re.ASCII
)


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


async def dial(route: Route, resolver: OriginResolver) -> Origin:
    target, failure = route.target, "no response"
    for address in _interleaved(await resolver.addresses_of(target))[:_MAX_ADDRESSES_TRIED]:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                return await _connect(address, route)
        except ssl.SSLCertVerificationError as error:
            detail = f"the certificate of {target} is not trusted: {error.verify_message}"
            raise ProxyError(502, "UntrustedOrigin", detail) from None
        except ssl.SSLError:
            failure = "it does not speak TLS"
        except OSError as error:
            failure = "connection refused" if isinstance(error, ConnectionRefusedError) else failure
    raise ProxyError(502, "Unreachable", f"cannot connect to {target}: {failure}")


async def _connect(address: str, route: Route) -> Origin:
    socket = Stream(*await asyncio.open_connection(address, route.target.port, limit=BUFFER_BYTES))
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
    context.set_alpn_protocols(["http/1.1"])
    if ca_bundle:
        with contextlib.suppress(ssl.SSLError, ValueError):  # the policy's status says so
            context.load_verify_locations(cadata=certificates_in(ca_bundle))
    return context
