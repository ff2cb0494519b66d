"""Which headers cross the gateway. No I/O."""

from typing import TypeAlias

import h11

from dataplane.egress.errors import ERROR_HEADER, RULE_HEADER
from dataplane.proxy.headers import hop_by_hop

Headers: TypeAlias = list[tuple[bytes, bytes]]

_OURS = {name.lower() for name in (ERROR_HEADER, RULE_HEADER)}
# Frameworks and load balancers obey these in place of the request line or Host.
OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host x-forwarded-prefix x-host x-original-host forwarded".split()
)
UPGRADING: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Head: TypeAlias = h11.Request | h11.Response | h11.InformationalResponse


def value_of(head: Head, name: bytes) -> bytes:
    return b",".join(value for key, value in head.headers if key == name)


def end_to_end(head: Head, *also_dropped: str) -> Headers:
    """The headers that are for the far end, spelled as they came."""
    hop = hop_by_hop(value_of(head, b"connection").decode("latin-1"))
    dropped = {*(hop - {"host", "content-length"}), *_OURS, *also_dropped}
    if value_of(head, b"transfer-encoding"):
        dropped.add("content-length")
    return [each for each in head.headers.raw_items() if each[0].decode().lower() not in dropped]
