"""Which headers cross the gateway. No I/O."""

from typing import TypeAlias

import h11

from dataplane.egress.refusal import ERROR_HEADER, RULE_HEADER

Headers: TypeAlias = list[tuple[bytes, bytes]]

_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade http2-settings".split()
) | {name.lower().encode() for name in (ERROR_HEADER, RULE_HEADER)}
# Frameworks and load balancers obey these in place of the request line or Host.
OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host x-forwarded-prefix x-host x-original-host forwarded".split()
)
UPGRADING: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Head: TypeAlias = h11.Request | h11.Response | h11.InformationalResponse


def value_of(head: Head, name: bytes) -> bytes:
    return b",".join(value for key, value in head.headers if key == name)


def passing(head: Head, *also_dropped: bytes) -> Headers:
    """Those that are for the far end, spelled as they came."""
    named = {name.strip() for name in value_of(head, b"connection").lower().split(b",")}
    dropped = {*_ONE_HOP, *(named - {b"host", b"content-length"}), *also_dropped}
    if value_of(head, b"transfer-encoding"):
        dropped.add(b"content-length")
    return [
        (name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped
    ]
