"""The flags of `sandbox-egress`. docs/flags.md is generated from this table."""

from collections.abc import Mapping
from dataclasses import dataclass

from api.sandboxes.egress import GATEWAY, GATEWAY_PORT
from controller.process.flags import (
    NAMESPACE,
    POSITIVE,
    Bound,
    Flag,
    FlagTable,
    duration,
    integer,
    networks,
)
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
    max_requests_per_second: int
    max_connections: int
    max_stalled_connections: int
    max_connections_per_sandbox: int
    header_timeout: float
    idle_timeout: float
    stream_idle_timeout: float


def read_settings(given: Mapping[str, str]) -> Settings:
    return Settings.of(FLAGS.read(given))
