"""The flags of `sandbox-router`. docs/flags.md is generated from this table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from api import SetupError
from api.selectors import is_object_name
from controller.process.flags import (
    POSITIVE,
    Bound,
    Flag,
    FlagTable,
    boolean,
    duration,
    integer,
    items,
    one_of,
)
from dataplane import ports
from dataplane.proxy.server import ServerSettings, server_flags

STATIC_TOKEN_VARIABLE = "ROUTER_AUTH_TOKEN"
DEFAULT_AUTHZ_MODE = "port-forward-or-token"

_TIMEOUT_VARIABLE = "PROXY_TIMEOUT_SECONDS"
_PREFIX = Bound(
    lambda text: bool(re.fullmatch(r"(/[\w~-][\w.~-]*)*", text, re.ASCII)), "like /sandboxes"
)
_DOMAIN = Bound(
    lambda text: bool(re.fullmatch(r"([a-z0-9]([-a-z0-9.]*[a-z0-9])?(:[0-9]{1,5})?)?", text)),
    "a lower-case domain, as in sandboxes.example.com",
)
_OBJECT = Bound(lambda text: not text or is_object_name(text), "a name in the router's namespace")
_WORD = Bound(lambda text: bool(re.fullmatch(r"[\w.-]*", text, re.ASCII)), "one word")

# fmt: off
_SECTIONS = {
    "Process": (
        *server_flags(ports.ROUTER),
        Flag("access-log", boolean, "true", "Log each request, without its path"),
    ),
    "Routing": (
        Flag("path-routing-prefix", str, "", "Also route PREFIX/NAMESPACE/NAME/PORT/...", _PREFIX),
        Flag("path-routing-rewrite-responses", boolean, "true",
             "Keep redirects and cookies under that path"),
        Flag("path-routing-shared-origin", boolean, "false",
             "Let pages under that path share one web origin, and so call each other's sandboxes"),
        Flag("host-routing-domain", str, "", "Also route PORT-NAME--NAMESPACE.DOMAIN", _DOMAIN),
        Flag("trust-cache", boolean, "false",
             "Connect without asking the API server whether the pod still has its address"),
        Flag("allow-loopback-pod-ip", boolean, "false",
             "Accept a loopback X-Sandbox-Pod-IP. That header is never dialled"),
        Flag("cache-enabled", boolean, "true", "Ignored: the cache is always on"),
    ),
    "Access": (
        Flag("authz-mode", str, DEFAULT_AUTHZ_MODE,
             f"Who may reach a sandbox. With ${STATIC_TOKEN_VARIABLE} set, whoever sends that",
             one_of(DEFAULT_AUTHZ_MODE, "tokenreview", "scoped-token", "allow-all")),
        Flag("authz-tokenreview-require-token", boolean, "true",
             "Refuse calls with no token", Bound(bool, "true; to admit anyone, name allow-all")),
        Flag("authz-tokenreview-audiences", items, "",
             "Accept only tokens for these audiences; by default the API server's"),
        Flag("authz-key-file", str, "",
             "For scoped-token: a secret of 32 bytes or more, or Ed25519 public keys in PEM"),
        Flag("authz-cookie-name", str, "", "Keep browsers' tokens in this cookie", _WORD),
        Flag("authz-cookie-query-param", str, "sandbox_token", "What first brings it", _WORD),
        Flag("authz-cookie-insecure", boolean, "false", "Let browsers send it without TLS"),
        Flag("tls-cert-file", str, "", "Serve TLS instead of plain text"),
        Flag("tls-key-file", str, "", "That certificate's key"),
        Flag("tls-client-ca-file", str, "", "Who signs the certificates of clients"),
        Flag("mtls-mode", str, "off", "Whether clients need one",
             one_of("off", "optional", "required")),
    ),
    "The E2B API": (
        Flag("api-bind-address", str, "", "Where to serve it, in plain HTTP; by default nowhere"),
        Flag("api-secret", str, "", "The Secret in which it keeps what signs its tokens", _OBJECT),
        Flag("api-domain", str, "", "It gives each port the host PORT-ID.DOMAIN", _DOMAIN),
    ),
    "Audit": (
        Flag("audit", boolean, "false", "Log each command and file transfer, and measure usage"),
        Flag("kubelet-account", str, "",
             "The ServiceAccount as which it asks kubelets for CPU and memory", _OBJECT),
        Flag("kubelet-insecure-tls", boolean, "false", "Accept their self-signed certificates"),
    ),
    "Limits": (
        Flag("proxy-timeout", duration, "180s", "How long a sandbox may be silent, and the cap on"
             f" X-Sandbox-Timeout. ${_TIMEOUT_VARIABLE} sets it too", POSITIVE),
        Flag("wake-timeout", duration, "2m", "How long a request waits for an idle sandbox to wake",
             POSITIVE),
        Flag("header-timeout", duration, "10s", "For a handshake, or the headers", POSITIVE),
        Flag("client-timeout", duration, "60s",
             "How long a client may stall in sending or reading a body", POSITIVE),
        Flag("idle-timeout", duration, "15m", "For a connection between requests", POSITIVE),
        Flag("stream-idle-timeout", duration, "1h", "For a silent WebSocket or call", POSITIVE),
        Flag("stream-max-age", duration, "24h", "For any WebSocket or gRPC call", POSITIVE),
        Flag("max-connections", integer, "10000", "From clients, in each replica", POSITIVE),
        Flag("max-requests-per-sandbox", integer, "256", "At once, in each replica", POSITIVE),
        Flag("max-waiting-requests", integer, "2048", "For wakes, in each replica", POSITIVE),
        Flag("max-body-bytes", integer, str(16 * 2**30), "Of an HTTP request", POSITIVE),
        Flag("max-message-bytes", integer, str(16 * 2**20), "Of a WebSocket message", POSITIVE),
    ),
}
# fmt: on
FLAGS = FlagTable("sandbox-router", _SECTIONS)


@dataclass(frozen=True)
class Settings(ServerSettings):
    """A field for each flag. Durations are in seconds."""

    access_log: bool
    path_routing_prefix: str
    path_routing_rewrite_responses: bool
    path_routing_shared_origin: bool
    host_routing_domain: str
    api_bind_address: str
    api_secret: str
    api_domain: str
    audit: bool
    kubelet_account: str
    kubelet_insecure_tls: bool
    trust_cache: bool
    allow_loopback_pod_ip: bool
    cache_enabled: bool
    authz_mode: str
    authz_tokenreview_require_token: bool
    authz_tokenreview_audiences: list[str]
    authz_key_file: str
    authz_cookie_name: str
    authz_cookie_query_param: str
    authz_cookie_insecure: bool
    tls_cert_file: str
    tls_key_file: str
    tls_client_ca_file: str
    mtls_mode: str
    proxy_timeout: float
    header_timeout: float
    client_timeout: float
    idle_timeout: float
    stream_idle_timeout: float
    stream_max_age: float
    max_connections: int
    max_requests_per_sandbox: int
    max_body_bytes: int
    max_message_bytes: int
    static_token: str
    wake_timeout: float
    max_waiting_requests: int


def read_settings(given: Mapping[str, str], environment: Mapping[str, str]) -> Settings:
    if seconds := environment.get(_TIMEOUT_VARIABLE, "").strip():
        if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", seconds):
            raise SetupError(f"${_TIMEOUT_VARIABLE} is {seconds!r}", "It must be a number.")
        given = {"proxy-timeout": f"{seconds}s", **given}
    static_token = environment.get(STATIC_TOKEN_VARIABLE)
    if static_token is not None and not (static_token.strip() and "authz-mode" not in given):
        raise SetupError(
            f"${STATIC_TOKEN_VARIABLE} is empty, or goes with --authz-mode",
            "Give one or the other.",
        )
    settings = Settings.of({**FLAGS.read(given), "static-token": (static_token or "").strip()})
    _require_companions(settings)
    return settings


def _require_companions(s: Settings) -> None:
    """A setting that would silently protect nothing is an error."""
    reviews_tokens = s.authz_mode in (DEFAULT_AUTHZ_MODE, "tokenreview") and not s.static_token
    is_set = {
        **{name: getattr(s, name.replace("-", "_")) for name in FLAGS},
        "authz-mode=scoped-token": s.authz_mode == "scoped-token",
        "authz-mode=tokenreview": reviews_tokens,
        "mtls-mode": s.mtls_mode != "off",
        "host-routing-domain or --path-routing-prefix": s.host_routing_domain
        or s.path_routing_prefix,
    }
    for flag, companion in (
        ("authz-mode=scoped-token", "authz-key-file"),
        ("authz-key-file", "authz-mode=scoped-token"),
        ("authz-tokenreview-audiences", "authz-mode=tokenreview"),
        ("authz-cookie-name", "host-routing-domain or --path-routing-prefix"),
        ("api-bind-address", "api-secret"),
        ("api-domain", "api-bind-address"),
        ("kubelet-account", "audit"),
        ("tls-cert-file", "tls-key-file"),
        ("tls-key-file", "tls-cert-file"),
        ("mtls-mode", "tls-cert-file"),
        ("mtls-mode", "tls-client-ca-file"),
        ("tls-client-ca-file", "mtls-mode"),
    ):
        if is_set[flag] and not is_set[companion]:
            raise SetupError(f"--{flag} needs --{companion}", "Give both, or neither.")
