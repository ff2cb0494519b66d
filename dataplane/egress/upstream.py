"""The proxy through which the gateway itself gets out, on a network that has no other way."""

import asyncio
from dataclasses import dataclass

from python_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError
from python_socks.async_.asyncio import Proxy

from api.proxies import bypasses_proxy
from dataplane.egress.streams import BUFFER_BYTES, Stream
from dataplane.egress.targets import Target


class UpstreamError(OSError):
    """The text is for the sandbox, so it never has the proxy's address or password."""


@dataclass(frozen=True)
class Upstream:
    """With no `url`, it dials everything directly."""

    url: str = ""
    no_proxy: str = ""
    resolves: bool = False
    """The operator trusts the proxy to refuse private addresses, so it gets names unchecked."""

    def carries(self, target: Target) -> bool:
        return bool(self.url) and not bypasses_proxy(target.host, target.port, self.no_proxy)

    def resolves_name_of(self, target: Target) -> bool:
        return self.resolves and self.carries(target) and not target.is_address

    async def connect(self, target: Target, host: str) -> Stream:
        """To `target` at `host`, which is one of its addresses, or a name for the proxy."""
        if not (self.carries(target) and self.carries(Target(host, target.port))):
            return Stream(*await asyncio.open_connection(host, target.port, limit=BUFFER_BYTES))
        try:
            tunnel = await Proxy.from_url(self.url, rdns=True).connect(host, target.port)
        except (ProxyConnectionError, ProxyTimeoutError):
            raise UpstreamError("the upstream proxy cannot be reached") from None
        except ProxyError as error:
            hint = "" if self.resolves else "; if it takes only names, see --upstream-resolves"
            code = f" with {error.error_code}" if error.error_code else ""
            raise UpstreamError(f"the upstream proxy refused{code}{hint}") from None
        return Stream(*await asyncio.open_connection(sock=tunnel, limit=BUFFER_BYTES))
