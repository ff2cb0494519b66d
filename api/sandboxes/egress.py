"""The `egress` part of a policy, and the names that the controller and the gateway share."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.crd.markers import keyed_by, limits, validation
from api.model import Model

GATEWAY = "sandbox-egress"  # its pods' label, its Service, and its ConfigMap in each namespace
GATEWAY_AUTHORITY = f"{GATEWAY}-ca"  # the Secret with its keys
GATEWAY_PORT = 3128
SECRET_READER_ROLE = f"{GATEWAY}-secrets"  # a ClusterRole, bound only where credentials are used
ADDRESS_KEY, BUNDLE_KEY = "address", "ca.crt"  # in that ConfigMap
PLACEHOLDER_PREFIX = "sandbox-placeholder-"
MOST_RULES, MOST_PATHS = 128, 32
MOST_CREDENTIALS = 16

_NAME = "^([*][.])?[-a-z0-9_]+([.][-a-z0-9_]+)*$"

Port: TypeAlias = Annotated[int, Meta(ge=1, le=65535)]
_HOST_FORM = "must be a host name in lower case, or *.NAME, with no scheme, port or path"
Host: TypeAlias = Annotated[
    str, limits(maxLength=253), validation(f"self == '*' || self.matches('{_NAME}')", _HOST_FORM)
]
_BoundHost: TypeAlias = Annotated[
    str, limits(maxLength=253), validation(f"self.matches('{_NAME}')", _HOST_FORM)
]
_Path: TypeAlias = Annotated[
    str,
    limits(maxLength=256),
    validation(
        r"self.matches('^(/[^/*?#%;]*[*]?[^/*?#%;]*)*(/[*][*])?$') && self.startsWith('/')"
        " && !self.contains('//')",
        "must start with /, and have at most one * in each part, ** only as the last part,"
        " and no query or % escape",
    ),
]
_Paths: TypeAlias = Annotated[tuple[_Path, ...], limits(minItems=1, maxItems=MOST_PATHS)]
# A closed list, because a mistyped method would deny nothing.
METHODS = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "QUERY",
    "WEBSOCKET",
    "COPY",
    "LOCK",
    "MKCOL",
    "MOVE",
    "PROPFIND",
    "PROPPATCH",
    "PURGE",
    "REPORT",
    "SEARCH",
    "UNLOCK",
]
_Method: TypeAlias = Annotated[str, limits(enum=METHODS)]
_Program: TypeAlias = Annotated[
    str,
    limits(maxLength=256),
    validation(
        "self.matches('^(/[^/* ]*[*]?[^/* ]*)+(/[*][*])?$') && !self.matches('/[.]{0,2}(/|$)')",
        "must be an absolute path such as /usr/bin/git, with no space, . or ..,"
        " at most one * in each part, and ** only as the last part",
    ),
]
RuleName: TypeAlias = Annotated[str, limits(maxLength=63, pattern=r"^[A-Za-z0-9][-\w.]*$")]


class EgressRule(Model):
    name: RuleName
    """What refusals and the log call it."""
    hosts: Annotated[tuple[Host, ...], limits(minItems=1, maxItems=64)]
    """Names in lower case, or IPv4 addresses. `*.example.com` is any name below it, and `*` any at all."""
    action: Literal["allow", "deny"] = "allow"
    """A denial wins, wherever it stands."""
    ports: Annotated[tuple[Port, ...], limits(minItems=1, maxItems=64)] = ()
    """By default 443 to allow, and all to deny."""
    methods: Annotated[tuple[_Method, ...], limits(minItems=1, maxItems=16)] = ()
    """By default all. Opening a WebSocket counts as the method WEBSOCKET."""
    paths: _Paths = ()
    """By default all. `*` stays within one part of a path, and `/**` at the end is anything or nothing."""
    programs: Annotated[tuple[_Program, ...], limits(minItems=1, maxItems=32)] = ()
    """By default all. Absolute paths, with `*` as in paths. A rule that denies also covers any program that has no identity."""
    inspect: bool = False
    """Open TLS even where no method, path or credential needs that, to check the Host header and log each request."""


class Credential(Model):
    """Give one of secret and fromClaim."""

    variable: Annotated[str, limits(maxLength=63, pattern=r"^[A-Za-z_]\w*$")]
    """The environment variable that holds the placeholder."""
    hosts: Annotated[tuple[_BoundHost, ...], limits(minItems=1, maxItems=16)]
    """Where the real value may go."""
    secret: Annotated[str, limits(maxLength=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")] = ""
    """A Secret in this namespace, labelled sandbox.k8s.io/credential=true. You must be allowed to read it."""
    from_claim: bool = False
    """Use the Secret that the sandbox's claim names. You must be allowed to read every Secret here."""
    key: Annotated[str, limits(maxLength=253, pattern=r"^[-\w.]+$")] = "token"
    """The entry of that Secret."""
    port: Port = 443
    """The port of those hosts."""
    paths: _Paths = ()
    """By default all."""
    header: Annotated[str, limits(maxLength=63, pattern="^[A-Za-z][-A-Za-z0-9_]*$")] = (
        "Authorization"
    )
    """The one header in which the placeholder is replaced."""
    query: Annotated[str, limits(maxLength=63, pattern=r"^[-\w.]+$")] = ""
    """A query parameter whose value it may also be, as `key` for `?key=$KEY`. By default none."""


_ONE_SOURCE = validation(
    "has(self.secret) != (has(self.fromClaim) && self.fromClaim)",
    "give exactly one of secret and fromClaim",
)


class Egress(Model):
    mode: Literal["enforce", "audit"] = "enforce"
    """With audit, what the rules would refuse is logged and let through."""
    rules: Annotated[tuple[EgressRule, ...], limits(maxItems=MOST_RULES), keyed_by("name")] = ()
    """What no rule allows is refused."""
    credentials: Annotated[
        tuple[Annotated[Credential, _ONE_SOURCE], ...],
        limits(maxItems=MOST_CREDENTIALS),
        keyed_by("variable"),
    ] = ()
    """Values that the gateway adds to requests. A rule must still allow each request."""
    requests_per_second: Annotated[int, Meta(ge=1, le=100_000)] = 100
    """For each sandbox, in each replica of the gateway. Twice as many may come at once."""
    ca_bundle: Annotated[str, limits(maxLength=65536, pattern="-----BEGIN CERTIFICATE-----")] = ""
    """More authorities, in PEM, for the gateway to trust in origins."""
