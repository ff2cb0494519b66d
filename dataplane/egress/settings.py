"""The flags of `sandbox-egress`. docs/flags.md is generated from this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from api.proxies import proxy_url, proxy_variable
from api.sandboxes.egress import GATEWAY, GATEWAY_PORT
from controller.process.flags import (
    NAMESPACE,
    POSITIVE,
    Bound,
    Flag,
    FlagTable,
    UsageError,
    boolean,
    duration,
    integer,
    networks,
)
from dataplane.egress.upstream import Upstream
from dataplane.proxy.server import ServerSettings, server_flags

# fmt: off
_SECTIONS = {
    "Process": (
        *server_flags(GATEWAY_PORT),
        Flag("home-namespace", str, "",
             "Where its Service and its authorities' Secret are; by default the pod's", NAMESPACE),
    ),
    "Origins": (
        Flag("private-cidrs", networks, "",
             "Private ranges that any policy may reach. Loopback and link-local ones never open"),
        Flag("blocked-cidrs", networks, "", "More ranges to close, such as public node addresses"),
        Flag("ca-lifetime", duration, "8760h", "Of each authority. A new one is made at a third",
             Bound(lambda seconds: seconds >= 6, "at least 6s")),
    ),
    "Upstream proxy": (
        Flag("upstream-proxy", str, "",
             "An HTTP or SOCKS5 proxy through which to reach origins; by default $HTTPS_PROXY"),
        Flag("upstream-no-proxy", str, "",
             "Domains, addresses and CIDRs to dial directly; by default $NO_PROXY"),
        Flag("upstream-resolves", boolean, "false",
             "Give the proxy names, not checked addresses. It must refuse private ones itself"),
    ),
    "Limits": (
        Flag("max-requests-per-second", integer, "1000",
             "The cap on a policy's requestsPerSecond", POSITIVE),
        Flag("max-connections", integer, "2000", "In each replica; sized for 1Gi", POSITIVE),
        Flag("max-stalled-connections", integer, "256",
             "Whose reader lags, each with about 1 MiB of buffers", POSITIVE),
        Flag("max-connections-per-sandbox", integer, "128", "In each replica", POSITIVE),
        Flag("header-timeout", duration, "10s", "For a handshake, or the headers", POSITIVE),
        Flag("idle-timeout", duration, "5m", "For a connection between requests", POSITIVE),
        Flag("stream-idle-timeout", duration, "1h",
             "For a silent request, tunnel or WebSocket", POSITIVE),
    ),
}
# fmt: on
FLAGS = FlagTable(GATEWAY, _SECTIONS)


@dataclass(frozen=True)
class Settings(ServerSettings):
    """A field for each flag. Durations are in seconds."""

    home_namespace: str
    private_cidrs: tuple[str, ...]
    blocked_cidrs: tuple[str, ...]
    ca_lifetime: float
    upstream_proxy: str = field(repr=False)
    upstream_no_proxy: str
    upstream_resolves: bool
    max_requests_per_second: int
    max_connections: int
    max_stalled_connections: int
    max_connections_per_sandbox: int
    header_timeout: float
    idle_timeout: float
    stream_idle_timeout: float

    @property
    def upstream(self) -> Upstream:
        return Upstream(self.upstream_proxy, self.upstream_no_proxy, self.upstream_resolves)


def read_settings(given: Mapping[str, str]) -> Settings:
    settings = Settings.of(FLAGS.read(given))
    proxy = settings.upstream_proxy or proxy_variable("https_proxy")
    try:
        proxy = proxy and proxy_url(proxy, ("http", "socks5"))
    except ValueError as error:
        raise UsageError(f"--upstream-proxy or $HTTPS_PROXY: {error}") from None
    no_proxy = settings.upstream_no_proxy or proxy_variable("no_proxy")
    return replace(settings, upstream_proxy=proxy, upstream_no_proxy=no_proxy)
