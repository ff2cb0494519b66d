"""Which headers cross the router. No I/O."""

from typing import TypeAlias

from api.sandboxd import COMMAND_ENV_HEADER, E2B_HEADER, PASSIVE_HEADER, RESTART_HEADER
from dataplane.proxy.http import hop_by_hop
from dataplane.router.errors import REASON_HEADER

Headers: TypeAlias = list[tuple[str, str]]

OWN_AUTHORIZATION = "x-sandbox-authorization"

_NOT_FOR_SANDBOXES = frozenset(
    [
        *(OWN_AUTHORIZATION, PASSIVE_HEADER, RESTART_HEADER, COMMAND_ENV_HEADER, E2B_HEADER),
        *("authorization", "host", "expect", "forwarded", "x-real-ip"),
        *(f"x-forwarded-{part}" for part in ("for", "host", "port", "prefix", "proto")),
    ]
)
_NOT_FOR_CLIENTS = frozenset([REASON_HEADER.lower()])


def for_sandbox(headers: Headers, peer: str, host: str, scheme: str, mount: str) -> Headers:
    """The X-Forwarded headers say only what the router itself saw."""
    forwarded = {"For": peer, "Host": host, "Proto": scheme, "Prefix": mount}
    told = [(f"X-Forwarded-{name}", value) for name, value in forwarded.items() if value]
    return _without(headers, _NOT_FOR_SANDBOXES) + told


def for_client(headers: Headers) -> Headers:
    return _without(headers, _NOT_FOR_CLIENTS)


def _without(headers: Headers, unwanted: frozenset[str]) -> Headers:
    hop = hop_by_hop(",".join(value for name, value in headers if name.lower() == "connection"))
    return [h for h in headers if (name := h[0].lower()) not in hop and name not in unwanted]
